//! What the command takes from its environment. No error repeats a value, since all are secret.

use std::env;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use mongodb::error::ErrorKind;
use mongodb::options::ClientOptions;
use mongodb::{Client, Database};

use crate::mail::{AesGcm, OutboxBuilder, SigningKey};
use crate::{Error, Result, limits};

pub(super) const HELP: &str = "\
Environment:
  MONGODB_URI               The server and the database, such as mongodb://localhost/shop
  RELAYBUS_SIGNING_KEYS     id:base64 pairs, separated by commas. The first signs, and each verifies
  RELAYBUS_SEALING_KEYS     base64 keys of 32 bytes, separated by commas. The first seals, and each opens
  RELAYBUS_ID_SECRET        A base64 secret that job ids are derived with
  RELAYBUS_DASHBOARD_TOKEN  The token for `dashboard`, in place of --token
  SMTP_URL                  The server for `mail work`, in place of --smtp
  SMTP_USER, SMTP_PASSWORD  The login for `mail work`, which then needs no percent-encoding
  RUST_LOG                  What to log on standard error [default: relaybus=info]

Exit status:
  0  Done
  1  Failed
  2  Bad input, something that does not exist, or a change that was not confirmed
  3  Something is left to do: deliveries were busy, a replay stopped a purge, or a check failed";

const CONNECT_WAIT: Duration = Duration::from_secs(5);

pub(super) fn with_keys(mut outbox: OutboxBuilder) -> Result<OutboxBuilder> {
    for pair in list("RELAYBUS_SIGNING_KEYS")? {
        let no_id = || {
            Error::invalid(
                "RELAYBUS_SIGNING_KEYS",
                "write each key as id:base64, with commas between them",
            )
        };
        let (id, secret) = pair.rsplit_once(':').ok_or_else(no_id)?;
        // With a slip in the list, what stands for the id may hold a secret.
        limits::check_name("key id", id).map_err(|_| no_id())?;
        outbox =
            outbox.signing_key(SigningKey::new(id, &decode("RELAYBUS_SIGNING_KEYS", secret)?)?);
    }
    let mut codec = None::<AesGcm>;
    for key in list("RELAYBUS_SEALING_KEYS")? {
        let key = decode("RELAYBUS_SEALING_KEYS", &key)?;
        codec = Some(codec.map_or_else(|| AesGcm::new(&key), |codec| codec.or_open_with(&key))?);
    }
    if let Some(codec) = codec {
        outbox = outbox.codec(codec);
    }
    if let Some(secret) = variable("RELAYBUS_ID_SECRET")? {
        outbox = outbox.id_secret(&decode("RELAYBUS_ID_SECRET", &secret)?);
    }
    Ok(outbox)
}

pub(super) async fn database() -> Result<Database> {
    let invalid = |problem: &str| {
        Error::invalid("MONGODB_URI", format!("{problem}; write it like mongodb://localhost/shop"))
    };
    let uri = variable("MONGODB_URI")?.ok_or_else(|| invalid("it is not set"))?;
    let mut options = ClientOptions::parse(&uri).await.map_err(|error| uri_error(&uri, &error))?;
    options.server_selection_timeout.get_or_insert(CONNECT_WAIT);
    let client = Client::with_options(options).map_err(|error| uri_error(&uri, &error))?;
    client.default_database().ok_or_else(|| invalid("it names no database"))
}

/// The driver's text names the option at fault, and quotes no credentials. But after a bare `?` in a
/// password it takes the rest of that for options, which it may quote.
fn uri_error(uri: &str, error: &mongodb::error::Error) -> Error {
    let (address, options) = uri.split_once('?').unwrap_or((uri, ""));
    let problem = match &*error.kind {
        _ if options.contains('@') && !address.contains('@') => {
            "it cannot be read; percent-encode any `?` in its password, and any `@` in its options"
                .into()
        }
        ErrorKind::InvalidArgument { message, .. } => message.clone(),
        other => other.to_string(),
    };
    Error::invalid("MONGODB_URI", problem)
}

fn variable(name: &'static str) -> Result<Option<String>> {
    match env::var(name) {
        Err(env::VarError::NotUnicode(_)) => Err(Error::invalid(name, "it is not UTF-8")),
        value => {
            Ok(value.ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()))
        }
    }
}

fn list(name: &'static str) -> Result<Vec<String>> {
    Ok(variable(name)?.iter().flat_map(|all| all.split(',')).map(|one| one.trim().into()).collect())
}

fn decode(name: &'static str, text: &str) -> Result<Vec<u8>> {
    let not_base64 =
        |_| Error::invalid(name, "a key is not base64; make one with `openssl rand -base64 32`");
    BASE64_STANDARD.decode(text).map_err(not_base64)
}
