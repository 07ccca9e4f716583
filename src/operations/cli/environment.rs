//! What the command takes from its environment. No error message includes a value, since the values
//! are secrets.

use std::env;
use std::time::Duration;

use mongodb::error::ErrorKind;
use mongodb::options::ClientOptions;
use mongodb::{Client, Database};

use crate::{Error, Result};

pub(super) const HELP: &str = "\
Environment:
  MONGODB_URI               The server and the database, such as mongodb://localhost/shop
  RELAYBUS_DASHBOARD_TOKEN  The token for `dashboard`, in place of --token
  RELAYBUS_SEALING_KEYS     base64 keys of 32 bytes, separated by commas. The first seals, and each opens
  RELAYBUS_WEBHOOK_SECRET   What `relay` signs with: whsec_ and base64. Two, with a comma, rotate one
  RELAYBUS_WEBHOOK_URL      Where `relay` posts to, in place of --url
  RELAYBUS_WEBHOOK_HEADERS  Further headers for `relay`, one a line, such as Authorization: Bearer TOKEN
  RUST_LOG                  What to log on standard error [default: relaybus=info]

Exit status:
  0  Done
  1  Failed
  2  Bad input, something that does not exist, or a change that was not confirmed
  3  Something is left to do: a part was busy or left out, work remains, or a check failed";

const CONNECT_WAIT: Duration = Duration::from_secs(5);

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

/// The driver's message names the option at fault and quotes no credentials, so it is normally
/// passed on. But if a password contains an unescaped `?`, the driver parses the rest of the
/// password as options and may quote it. That case gets a message of our own.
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

pub(super) fn variable(name: &'static str) -> Result<Option<String>> {
    match env::var(name) {
        Err(env::VarError::NotUnicode(_)) => Err(Error::invalid(name, "it is not UTF-8")),
        value => {
            Ok(value.ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()))
        }
    }
}
