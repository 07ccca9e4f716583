//! What a Redis URL says. No error repeats the URL, which may hold a password.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use bullmq::options::{RedisConnectionOptions, TlsCerts};
use redis::{Client, ConnectionAddr, TlsCertificates};
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::CertificateDer;
use url::Url;

use crate::{Error, Result, limits};

const DEFAULT_PREFIX: &str = "bull";

/// Where the queues are, and how to reach them.
pub(super) struct Location {
    pub client: Client,
    /// The same server, for BullMQ's connections.
    pub options: RedisConnectionOptions,
    pub prefix: String,
    pub accepts_data_loss: bool,
}

fn invalid(problem: impl Into<String>) -> Error {
    Error::invalid("Redis URL", problem)
}

/// The value of an option in the URL's query.
pub(super) fn option(url: &str, name: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    let found = url.query_pairs().find(|(option, _)| option.eq_ignore_ascii_case(name));
    found.map(|(_, value)| value.trim().into())
}

impl Location {
    pub fn parse(url: &str, prefix: Option<&str>) -> Result<Self> {
        limits::check_id("Redis URL", url, 4096)?;
        let malformed = |_| invalid("write it like redis://user:password@localhost:6379/0");
        let mut client = Client::open(url).map_err(malformed)?;
        let mut options = RedisConnectionOptions { url: url.into(), ..Default::default() };
        let address = client.get_connection_info().addr();
        // Clients in other languages obey a `db` in the query, but this client does not. Ignoring
        // it would put the queue in another database than theirs.
        let database = client.get_connection_info().redis_settings().db().to_string();
        if option(url, "db").is_some_and(|named| named != database) {
            return Err(invalid("give the database as its path, such as /2, in place of `db`"));
        }
        let ca = option(url, "ca");
        if !matches!(address, ConnectionAddr::TcpTls { .. }) {
            if ca.is_some() {
                return Err(invalid("`ca` is for TLS; begin it with rediss://"));
            }
        } else if let Some(roots) = trusted_roots(ca.as_deref())? {
            let certificates = TlsCertificates { client_tls: None, root_cert: Some(roots.clone()) };
            client = Client::build_with_tls(url, certificates).map_err(malformed)?;
            options.tls_certs = Some(TlsCerts { root_cert: Some(roots), ..Default::default() });
        }
        let accepts_data_loss = match option(url, "accept_data_loss") {
            Some(value) => value
                .to_lowercase()
                .parse()
                .map_err(|_| invalid("`accept_data_loss` must be true or false"))?,
            None => false,
        };
        Ok(Self { client, options, prefix: prefix_of(url, prefix)?, accepts_data_loss })
    }
}

pub(super) fn prefix_of(url: &str, given: Option<&str>) -> Result<String> {
    const WHAT: &str = "BullMQ prefix";
    let in_url = option(url, "prefix");
    let prefix = given.map(str::trim).or(in_url.as_deref()).unwrap_or(DEFAULT_PREFIX);
    limits::check_id(WHAT, prefix, limits::NAME_BYTES)?;
    if in_url.as_ref().is_some_and(|it| it != prefix) {
        return Err(Error::invalid(WHAT, "the Redis URL names another; give only one"));
    }
    if prefix.ends_with(':') {
        return Err(Error::invalid(WHAT, "leave out its last `:`, which BullMQ adds"));
    }
    Ok(prefix.into())
}

/// The system's root certificates and those in the file `ca`, as PEM. If there are none at all, it
/// returns `None`, and the Redis client uses its built-in public roots.
fn trusted_roots(ca: Option<&str>) -> Result<Option<Vec<u8>>> {
    // One certificate that cannot be a root would make the client refuse them all.
    let usable = |mut roots: Vec<CertificateDer<'static>>| {
        roots.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
        roots
    };
    let mut roots = usable(rustls_native_certs::load_native_certs().certs);
    if let Some(path) = ca {
        let file = rustls_native_certs::load_certs_from_paths(Some(Path::new(path)), None);
        if let Some(error) = file.errors.first() {
            return Err(invalid(format!("`ca`: {error}")));
        }
        let own = usable(file.certs);
        if own.is_empty() {
            return Err(invalid(format!("`ca` {path:?} holds no PEM certificate")));
        }
        roots.extend(own);
    }
    let pem = |root| {
        let text = BASE64_STANDARD.encode(root);
        format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")
    };
    Ok((!roots.is_empty()).then(|| String::from_iter(roots.iter().map(pem)).into_bytes()))
}
