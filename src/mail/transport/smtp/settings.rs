//! What an SMTP URL says. No error repeats the URL, which may hold a password.

use std::sync::Arc;
use std::time::Duration;

use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::extension::ClientId;
use percent_encoding::percent_decode_str;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use url::Url;

use crate::mail::transport::is_loopback;
use crate::{Error, Result, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tls {
    Implicit,
    Required,
    Opportunistic,
    None,
}

pub(super) struct Settings {
    pub host: String,
    pub port: u16,
    pub tls: Tls,
    pub connector: TlsConnector,
    pub server_name: ServerName<'static>,
    pub credentials: Option<Credentials>,
    pub hello: ClientId,
    pub connect_timeout: Duration,
    pub command_timeout: Duration,
    /// For the body, and again for the reply to the final dot.
    pub data_timeout: Duration,
}

fn invalid(problem: impl Into<String>) -> Error {
    Error::invalid("SMTP URL", problem)
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self> {
        const FORM: &str = "write it as smtp://user:password@host:port, with the user and the password percent-encoded";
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
        let (mut hello, mut timeout, mut roots) = (ClientId::default(), None, usual_roots());
        for (option, value) in url.query_pairs() {
            match (&*option, &*value) {
                ("tls", _) if tls == Tls::Implicit => {
                    return Err(invalid("smtps:// always uses TLS; drop `tls`"));
                }
                ("tls", "required") => tls = Tls::Required,
                ("tls", "opportunistic") => tls = Tls::Opportunistic,
                ("tls", "none") => tls = Tls::None,
                ("tls", _) => return Err(invalid("`tls` must be required, opportunistic or none")),
                ("ca", path) => add_roots(&mut roots, path)?,
                ("hello", name) => {
                    limits::check_name("`hello` of the SMTP URL", name)?;
                    hello = ClientId::Domain(name.into());
                }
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
        let credentials = match (url.username(), url.password()) {
            ("", None) => None,
            (user, Some(password)) => Some(Credentials::new(decoded(user)?, decoded(password)?)),
            (_, None) => return Err(invalid(format!("it has a user and no password; {FORM}"))),
        };
        let or_seconds = |seconds| timeout.unwrap_or(Duration::from_secs(seconds));
        Ok(Self {
            port: url.port().unwrap_or(default_port),
            server_name: ServerName::try_from(host.clone())
                .map_err(|_| invalid("its host is no valid name"))?,
            connector: connector(roots)?,
            connect_timeout: or_seconds(15),
            command_timeout: or_seconds(30),
            data_timeout: or_seconds(60),
            host,
            tls,
            credentials,
            hello,
        })
    }
}

fn decoded(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| invalid("a percent-encoded part is not UTF-8"))?.into())
}

/// The system's certificates, and Mozilla's for a system that has none.
fn usual_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots
}

fn add_roots(roots: &mut RootCertStore, path: &str) -> Result<()> {
    let certificates = CertificateDer::pem_file_iter(path)
        .map_err(|error| invalid(format!("`ca` {path:?}: {error}")))?;
    match roots.add_parsable_certificates(certificates.map_while(Result::ok)) {
        (0, _) => Err(invalid(format!("`ca` {path:?} holds no PEM certificate"))),
        _ => Ok(()),
    }
}

fn connector(roots: RootCertStore) -> Result<TlsConnector> {
    let config =
        ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::extension("TLS library", error))?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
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
            let settings = Settings::parse(url).unwrap();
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
            let error = Settings::parse(url).err().expect(url).to_string();
            assert!(error.contains("SMTP URL") && !error.contains("hunter2"), "{error}");
        }
    }
}
