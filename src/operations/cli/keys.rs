//! The outbox's keys, from the environment. No error repeats a value.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::environment::variable;
use crate::mail::{AesGcm, OutboxBuilder, SigningKey};
use crate::{Error, Result, limits};

pub(super) const HELP: &str = "\
Environment:
  RELAYBUS_SIGNING_KEYS     id:base64 pairs, separated by commas. The first signs, and each verifies
  RELAYBUS_SEALING_KEYS     base64 keys of 32 bytes, separated by commas. The first seals, and each opens
  RELAYBUS_ID_SECRET        A base64 secret that job ids are derived with
  SMTP_URL                  The server for `mail work`, in place of --smtp
  SMTP_USER, SMTP_PASSWORD  The login for `mail work`, which then needs no percent-encoding
  SMTP_USER_1, SMTP_PASSWORD_1   The login for the first --transport, and so on with 2 and 3
  RESEND_API_KEY            The key for resend://
  AWS_PROFILE, AWS_ACCESS_KEY_ID, ...   ses:// finds its credentials as the AWS command does, also those of a role";

pub(super) fn with_keys<S: Send + 'static>(
    mut outbox: OutboxBuilder<S>,
) -> Result<OutboxBuilder<S>> {
    for pair in list("RELAYBUS_SIGNING_KEYS")? {
        let no_id = || {
            Error::invalid(
                "RELAYBUS_SIGNING_KEYS",
                "write each key as id:base64, with commas between them",
            )
        };
        let (id, secret) = pair.rsplit_once(':').ok_or_else(no_id)?;
        // If the list is mistyped, the part that is read as the id may contain a secret, so the
        // error must not quote it.
        limits::check_name("key id", id).map_err(|_| no_id())?;
        outbox =
            outbox.signing_key(SigningKey::new(id, &decode("RELAYBUS_SIGNING_KEYS", secret)?)?);
    }
    if let Some(codec) = codec()? {
        outbox = outbox.codec(codec);
    }
    if let Some(secret) = variable("RELAYBUS_ID_SECRET")? {
        outbox = outbox.id_secret(&decode("RELAYBUS_ID_SECRET", &secret)?);
    }
    Ok(outbox)
}

pub(super) fn codec() -> Result<Option<AesGcm>> {
    let mut codec = None::<AesGcm>;
    for key in list("RELAYBUS_SEALING_KEYS")? {
        let key = decode("RELAYBUS_SEALING_KEYS", &key)?;
        codec = Some(codec.map_or_else(|| AesGcm::new(&key), |codec| codec.or_open_with(&key))?);
    }
    Ok(codec)
}

fn list(name: &'static str) -> Result<Vec<String>> {
    Ok(variable(name)?.iter().flat_map(|all| all.split(',')).map(|one| one.trim().into()).collect())
}

fn decode(name: &'static str, text: &str) -> Result<Vec<u8>> {
    let not_base64 =
        |_| Error::invalid(name, "a key is not base64; make one with `openssl rand -base64 32`");
    BASE64_STANDARD.decode(text).map_err(not_base64)
}
