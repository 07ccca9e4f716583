//! Seals (encrypts) and opens (decrypts) payloads, headers and failure texts.
//!
//! The MongoDB store seals whatever it writes, so no caller can forget to. Reads return the sealed
//! data, and only a caller that needs the contents opens them. So most operator commands need no
//! encryption key.

use std::any::Any;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::{EventTemplate, Row, StoredEvent};
use crate::common::failure::ERASED;
use crate::common::task::lock;
use crate::{Error, Failure, Headers, Result};

/// The prefix of a sealed failure text, which is followed by the ciphertext in hex. No plain text
/// begins with it, since control characters are replaced before a text is stored.
const SEALED_TEXT: char = '\u{1}';
/// What is shown in place of a sealed failure text that cannot be opened.
const HIDDEN: &str = "sealed";
const OF_FAILURES: &str = "failure";
const OF_KEY_CHECK: &str = "keyCheck";

/// A user's codec, as the bus uses it. `binding` is associated data: what was sealed with one
/// binding cannot be opened with another.
#[async_trait]
pub(crate) trait Cipher: Any + Send + Sync {
    async fn seal(&self, binding: &str, plain: &[u8]) -> Result<Vec<u8>>;

    async fn open(&self, binding: &str, sealed: &[u8]) -> Result<Vec<u8>, Unopened>;
}

/// Why sealed data could not be opened.
pub(crate) struct Unopened {
    pub why: String,
    /// Whether no process will ever open it.
    pub is_lasting: bool,
}

impl From<Unopened> for Error {
    fn from(Unopened { why, .. }: Unopened) -> Self {
        Self::extension("codec", why)
    }
}

/// What a process asks for when it connects.
#[derive(Clone, Default)]
pub(crate) struct Sealing {
    pub cipher: Option<Arc<dyn Cipher>>,
    /// Whether to turn sealing on for the store.
    pub begins: bool,
    /// Whether to turn sealing off for the store. It takes precedence over `begins`.
    pub ends: bool,
    /// Whether the process may connect without the encryption key. It then cannot store payloads,
    /// headers or failure texts.
    pub may_lack_key: bool,
}

/// What a process knows of its store.
#[derive(Default)]
enum StoreState {
    #[default]
    Clear,
    /// The store is sealed. This is its key check, which this process has opened.
    Opened(Vec<u8>),
    /// It is sealed with a key that this process lacks. The text says so, with the remedy.
    Locked(String),
}

#[derive(Default)]
pub(crate) struct Sealer {
    settings: Sealing,
    store: Mutex<StoreState>,
}

impl Sealer {
    pub fn new(settings: Sealing) -> Self {
        Self { settings, store: Mutex::default() }
    }

    pub fn cipher(&self) -> Option<&Arc<dyn Cipher>> {
        self.settings.cipher.as_ref()
    }

    /// Creates a *key check*, which is a fixed text in sealed form. A store that has a key check is
    /// sealed, and only a process that can open the key check may store contents.
    pub async fn new_key_check(cipher: &dyn Cipher) -> Result<Vec<u8>> {
        cipher.seal(OF_KEY_CHECK, b"relaybus").await
    }

    /// Updates this process's state from the store's current key check. Fails if the process cannot
    /// open the key check, unless it may run without the key.
    pub async fn follow(&self, key_check: Option<Vec<u8>>) -> Result<()> {
        if matches!((&*lock(&self.store), &key_check), (StoreState::Opened(known), Some(check)) if known == check)
        {
            return Ok(());
        }
        let state = match (key_check, self.cipher()) {
            (None, _) => StoreState::Clear,
            (Some(_), None) => StoreState::Locked(
                "this process has no codec; give `MongoEventStore::codec` the store's keys".into(),
            ),
            (Some(check), Some(cipher)) => match cipher.open(OF_KEY_CHECK, &check).await {
                Ok(_) => StoreState::Opened(check),
                Err(Unopened { why, .. }) => {
                    // If the codec cannot seal either, it has a temporary outage and not a wrong
                    // key. Its error is then returned, and the state stays as it is.
                    Self::new_key_check(&**cipher).await?;
                    StoreState::Locked(format!(
                        "this process's codec does not open them ({why}); an old key can go only after `relaybus reseal`"
                    ))
                }
            },
        };
        *lock(&self.store) = state;
        if self.settings.may_lack_key { Ok(()) } else { self.sealing_cipher().map(drop) }
    }

    /// Whether the store was sealed when its key check was last read.
    pub fn is_store_sealed(&self) -> bool {
        !matches!(*lock(&self.store), StoreState::Clear)
    }

    /// Whether it seals what is stored.
    pub fn seals(&self) -> bool {
        self.sealing_cipher().is_ok_and(|cipher| cipher.is_some())
    }

    /// The cipher to seal with, or `None` if data is stored in clear. Fails if the store is sealed
    /// and this process lacks the key.
    pub fn sealing_cipher(&self) -> Result<Option<&dyn Cipher>> {
        let Sealing { cipher, begins, ends, .. } = &self.settings;
        match &*lock(&self.store) {
            // A process that turned sealing on keeps sealing even without a key check, in case the
            // store has lost it.
            StoreState::Clear if *ends || !begins => Ok(None),
            StoreState::Clear | StoreState::Opened(_) => Ok(cipher.as_deref()),
            StoreState::Locked(problem) => Err(Error::Sealed { problem: problem.clone() }),
        }
    }

    /// The ciphertext to store in place of the event's payload and headers, or `None` if they are
    /// stored in clear.
    pub async fn seal_event(&self, event: &StoredEvent) -> Result<Option<Vec<u8>>> {
        if event.is_erased() || event.sealed.is_some() {
            return Ok(event.sealed.clone());
        }
        self.seal(|| of_event(event), &event.headers, &event.payload).await
    }

    pub async fn seal_template(&self, event: &EventTemplate) -> Result<Option<Vec<u8>>> {
        if event.sealed.is_some() {
            return Ok(event.sealed.clone());
        }
        self.seal(|| of_template(event), &event.headers, &event.payload).await
    }

    /// Seals the failure's text in place. On an error, the text is replaced by a placeholder, so
    /// that the failure can still be stored.
    pub async fn seal_failure(&self, Failure { message, .. }: &mut Failure) -> Result<()> {
        if message == ERASED || message.starts_with(SEALED_TEXT) {
            return Ok(());
        }
        let plain = std::mem::replace(message, HIDDEN.into());
        *message = match self.sealing_cipher()? {
            Some(cipher) => format!(
                "{SEALED_TEXT}{}",
                hex::encode(cipher.seal(OF_FAILURES, plain.as_bytes()).await?)
            ),
            None => plain,
        };
        Ok(())
    }

    pub async fn open_event(&self, event: &mut StoredEvent) -> Result<(), Unopened> {
        if let Some(sealed) = &event.sealed {
            (event.headers, event.payload) = self.open(&of_event(event), sealed).await?;
            event.sealed = None;
        }
        Ok(())
    }

    pub async fn open_template(&self, event: &mut EventTemplate) -> Result<(), Unopened> {
        if let Some(sealed) = &event.sealed {
            (event.headers, event.payload) = self.open(&of_template(event), sealed).await?;
            event.sealed = None;
        }
        Ok(())
    }

    /// Opens the texts of a row's failures. Each text that cannot be opened is replaced by a
    /// placeholder, and the last such error is returned.
    pub async fn open_failures(&self, row: &mut Row) -> Result<(), Unopened> {
        let answer = row.put_off.as_mut().and_then(|it| it.answer.as_mut());
        let mut outcome = Ok(());
        for Failure { message, .. } in row.failures.iter_mut().chain(answer) {
            let Some(sealed) = message.strip_prefix(SEALED_TEXT) else { continue };
            match self.open_text(OF_FAILURES, &hex::decode(sealed).unwrap_or_default()).await {
                Ok(text) => *message = text,
                Err(unopened) => (*message, outcome) = (HIDDEN.into(), Err(unopened)),
            }
        }
        outcome
    }

    /// The plaintext is one line with the headers as JSON, followed by the payload.
    async fn seal(
        &self,
        binding: impl FnOnce() -> String,
        headers: &Headers,
        payload: &str,
    ) -> Result<Option<Vec<u8>>> {
        let Some(cipher) = self.sealing_cipher()? else { return Ok(None) };
        let plain = format!("{}\n{payload}", serde_json::json!(headers));
        cipher.seal(&binding(), plain.as_bytes()).await.map(Some)
    }

    async fn open(&self, binding: &str, sealed: &[u8]) -> Result<(Headers, String), Unopened> {
        let plain = self.open_text(binding, sealed).await?;
        let (headers, payload) = plain.split_once('\n').ok_or_else(garbled)?;
        Ok((serde_json::from_str(headers).map_err(|_| garbled())?, payload.into()))
    }

    async fn open_text(&self, binding: &str, sealed: &[u8]) -> Result<String, Unopened> {
        let no_codec = || Unopened {
            why: "it is sealed, and this process has no key".into(),
            is_lasting: false,
        };
        let plain =
            self.settings.cipher.as_ref().ok_or_else(no_codec)?.open(binding, sealed).await?;
        String::from_utf8(plain).map_err(|_| garbled())
    }
}

fn of_event(event: &StoredEvent) -> String {
    format!("event:{}", event.id)
}

fn of_template(event: &EventTemplate) -> String {
    format!("planned:{}/{}", event.event_type, event.key)
}

fn garbled() -> Unopened {
    Unopened { why: "the sealed data is garbled".into(), is_lasting: true }
}
