//! How an error ends the command: with which message, and with which status.

use mongodb::error::ErrorKind;

use crate::Error;
use crate::common::failure::describe;
use crate::mongo::code_of;
use crate::operations::Refusal;

const NOT_PRIMARY_OR_SECONDARY: i32 = 13436;

/// The command did what it could, and something is left for the operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct WorkLeft(pub String);

fn library_error(error: &anyhow::Error) -> Option<&Error> {
    match error.downcast_ref() {
        Some(Refusal::Failed(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

pub(super) fn message(error: &anyhow::Error) -> String {
    // The driver's own text adds the server's whole reply, in hex.
    match library_error(error) {
        Some(Error::Database(error))
            if matches!(*error.kind, ErrorKind::ServerSelection { .. }) =>
        {
            format!(
                "cannot reach the server in MONGODB_URI; check that it is up, and its address. {}",
                error.kind
            )
        }
        Some(Error::Database(error)) if code_of(error) == Some(NOT_PRIMARY_OR_SECONDARY) => {
            "the server in MONGODB_URI is in no working replica set; if it is new, run `rs.initiate()`".into()
        }
        Some(Error::Database(error)) => {
            format!("cannot use the database in MONGODB_URI: {}", error.kind)
        }
        // The library's messages name Rust methods. These replacements name the command's variables
        // and flags.
        Some(Error::Invalid { what: "codec", .. }) => {
            "the queue is sealed, and this mail would be stored in clear; set RELAYBUS_SEALING_KEYS \
             to the queue's keys"
                .into()
        }
        Some(Error::Sealed { .. }) => {
            "the events are sealed with a key that this process lacks; set RELAYBUS_SEALING_KEYS to the \
             store's keys. An old key can go only after `relaybus reseal`"
                .into()
        }
        Some(Error::Invalid { what: "id secret", problem }) if problem.contains("`id_secret`") => {
            "the queue derives its job ids in another way, so one key would make two mails; set \
             RELAYBUS_ID_SECRET as the queue's other producers have it. If they have an id format of \
             their own, only they can enqueue"
                .into()
        }
        _ => describe(&**error),
    }
}

/// The statuses are listed in the command's help.
pub(super) fn status(error: &anyhow::Error) -> u8 {
    match library_error(error) {
        Some(
            Error::Invalid { .. }
            | Error::Changed { .. }
            | Error::Sealed { .. }
            | Error::IdReused { .. }
            | Error::KeyReused { .. }
            | Error::UnknownSubscriber { .. }
            | Error::UnknownJob { .. },
        ) => 2,
        Some(Error::NotErased { .. }) => 3,
        _ if matches!(error.downcast_ref(), Some(Refusal::NotFound(_))) => 2,
        _ if error.is::<WorkLeft>() => 3,
        _ => 1,
    }
}
