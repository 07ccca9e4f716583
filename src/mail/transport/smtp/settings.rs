//! What an SMTP URL says. No error repeats the URL, which may hold a password.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use lettre::transport::smtp::extension::ClientId;
use percent_encoding::percent_decode_str;
use rustls_platform_verifier::Verifier;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{self, ClientConfig, crypto};
use url::Url;

use super::login::Login;
use crate::{Error, Result, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tls {
    Implicit,
    Required,
    Opportunistic,
    None,
}

type MakeConnector = Box<dyn FnOnce() -> Result<TlsConnector, String> + Send>;

#[derive(Clone)]
pub(super) struct SmtpSettings {
    pub host: String,
    pub port: u16,
    pub tls: Tls,
    /// The TLS connector, or why it could not be built. Building it reads all of the system's
    /// certificates, so that is put off until TLS is needed.
    pub connector: Arc<LazyLock<Result<TlsConnector, String>, MakeConnector>>,
    pub server_name: ServerName<'static>,
    pub login: Option<Login>,
    /// The name for EHLO. Without one, each connection gives its own address.
    pub hello: Option<String>,
    pub connect_timeout: Duration,
    pub command_timeout: Duration,
    /// For each block of the body.
    pub block_timeout: Duration,
    /// For the reply to the final dot.
    pub final_timeout: Duration,
}

fn invalid(problem: impl Into<String>) -> Error {
    Error::invalid("SMTP URL", problem)
}

impl SmtpSettings {
    pub fn parse(url: &str) -> Result<Self> {
        const FORM: &str = "write it as smtp://host:port and give the login apart, or as smtp://user:password@host:port with both percent-encoded";
        limits::check_id("SMTP URL", url, 4096)?;
        let url = Url::parse(url.trim()).map_err(|error| invalid(format!("{error}; {FORM}")))?;
        // A `/`, `?` or `#` in a password ends the host early, and would send part of it elsewhere.
        let is_cut = !matches!(url.path(), "" | "/")
            || url.fragment().is_some()
            || url.query().is_some_and(|q| q.contains('@'));
        let host = url.host_str().filter(|_| !is_cut).ok_or_else(|| invalid(FORM))?;
        let host = decoded(host.trim_matches(['[', ']']))?;
        let host = if host.is_ascii() {
            host
        } else {
            idna::domain_to_ascii(&host).map_err(|_| invalid(FORM))?
        };
        let (mut tls, default_port) = match url.scheme() {
            "smtps" => (Tls::Implicit, 465),
            "smtp" if is_loopback(&host) => (Tls::Opportunistic, 587),
            "smtp" => (Tls::Required, 587),
            _ => return Err(invalid("it must begin with smtp:// or smtps://")),
        };
        let mut hello = qualified_host_name();
        let mut timeout = None;
        let mut extra_roots = Vec::new();
        for (option, value) in url.query_pairs() {
            match (&*option, &*value) {
                ("tls", _) if tls == Tls::Implicit => {
                    return Err(invalid("smtps:// always uses TLS; drop `tls`"));
                }
                ("tls", "required") => tls = Tls::Required,
                ("tls", "opportunistic") => tls = Tls::Opportunistic,
                ("tls", "none") => tls = Tls::None,
                ("tls", _) => return Err(invalid("`tls` must be required, opportunistic or none")),
                ("ca", path) => extra_roots.extend(read_certificates(path)?),
                ("hello", name) => hello = Some(hello_name(name)?),
                ("timeout", seconds) => {
                    let parsed = seconds
                        .parse()
                        .ok()
                        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    let parsed =
                        parsed.ok_or_else(|| invalid("`timeout` must be a number of seconds"))?;
                    limits::check_wait("`timeout` of the SMTP URL", parsed)?;
                    timeout = Some(parsed);
                }
                _ => {
                    return Err(invalid(
                        "its query may hold only `tls`, `ca`, `hello` and `timeout`",
                    ));
                }
            }
        }
        let login = match (url.username(), url.password()) {
            ("", None) => None,
            (user, Some(password)) => {
                Some(Login::Password { user: decoded(user)?, password: decoded(password)? })
            }
            (_, None) => return Err(invalid(format!("it has a user and no password; {FORM}"))),
        };
        let make: MakeConnector = Box::new(|| {
            connector(extra_roots).map_err(|error| {
                format!(
                    "{error}; install the system's CA certificates, or add ?ca= with a PEM file"
                )
            })
        });
        let connector = Arc::new(LazyLock::new(make));
        if matches!(tls, Tls::Implicit | Tls::Required)
            && let Err(problem) = &**connector
        {
            return Err(invalid(problem));
        }
        let or_seconds = |seconds| timeout.unwrap_or(Duration::from_secs(seconds));
        Ok(Self {
            port: url.port().unwrap_or(default_port),
            server_name: ServerName::try_from(host.clone())
                .map_err(|_| invalid("its host is no valid name"))?,
            connector,
            connect_timeout: or_seconds(15),
            command_timeout: or_seconds(30),
            // These two timeouts are from RFC 5321, 4.5.3.2. The last is long, because a timeout on
            // the final reply leaves the mail in doubt.
            block_timeout: or_seconds(3 * 60),
            final_timeout: or_seconds(10 * 60),
            host,
            tls,
            login,
            hello,
        })
    }
}

pub(super) fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

fn decoded(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| invalid("a percent-encoded part is not UTF-8"))?.into())
}

/// RFC 5321 allows no bare name in EHLO, such as a container's, and servers refuse one.
fn qualified_host_name() -> Option<String> {
    let name = idna::domain_to_ascii_strict(&ClientId::default().to_string()).ok()?;
    name.contains('.').then_some(name)
}

fn hello_name(name: &str) -> Result<String> {
    match name.trim_matches(['[', ']']).trim_start_matches("IPv6:").parse() {
        Ok(address) => Ok(address_literal(address)),
        Err(_) => limits::check_name("`hello` of the SMTP URL", name).map(|()| name.into()),
    }
}

pub(super) fn address_literal(address: IpAddr) -> String {
    match address.to_canonical() {
        IpAddr::V4(address) => format!("[{address}]"),
        IpAddr::V6(address) => format!("[IPv6:{address}]"),
    }
}

fn read_certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(|error| invalid(format!("`ca` {path:?}: {error}")))?;
    if certificates.is_empty() {
        return Err(invalid(format!("`ca` {path:?} holds no PEM certificate")));
    }
    Ok(certificates)
}

fn connector(extra_roots: Vec<CertificateDer<'static>>) -> Result<TlsConnector, rustls::Error> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let verifier = Verifier::new_with_extra_roots(extra_roots, provider.clone())?;
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        // This is how rustls takes any verifier but its own. Certificates are checked in full.
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_required_unless_the_url_or_loopback_says_otherwise() {
        for (url, port, tls) in [
            ("smtp://mail.example.com", 587, Tls::Required),
            ("smtp://127.0.0.1.example.com:25", 25, Tls::Required),
            ("smtps://u:p%40%2F@mail.example.com", 465, Tls::Implicit),
            ("smtp://mail.example.com:25?tls=none", 25, Tls::None),
            ("smtp://localhost:1025", 1025, Tls::Opportunistic),
            ("smtp://[::1]:1025?tls=required", 1025, Tls::Required),
        ] {
            let settings = SmtpSettings::parse(url).unwrap();
            assert_eq!((settings.port, settings.tls), (port, tls), "{url}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in [
            "http://u:hunter2@example.com",
            "smtp://u:12/hunter2@example.com",
            "smtp://u:12?hunter2@example.com",
            "smtp://u:12#hunter2@example.com",
            "smtp://u:hunter2@example.com:99999",
            "smtp://u:hunter2@example.com?tls=maybe",
            "smtp://u:hunter2@example.com?timeout=-1",
            "smtp://hunter2@example.com",
        ] {
            let error = SmtpSettings::parse(url).err().expect(url).to_string();
            assert!(error.contains("SMTP URL") && !error.contains("hunter2"), "{error}");
        }
    }
}
