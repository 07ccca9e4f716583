//! Seals payloads, headers and failure texts, and opens them.
//!
//! The MongoDB store seals whatever it writes, so no caller can forget that. It gives back what it has stored, and
//! only a caller that needs the contents opens them. So most of an operator's work takes no key.

use std::any::Any;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::{EventTemplate, Row, StoredEvent};
use crate::common::failure::ERASED;
use crate::common::task::lock;
use crate::{Error, Failure, Headers, Result};

/// A failure's text that is sealed begins with this, and goes on in hex. No other text has a control character.
const SEALED_TEXT: char = '\u{1}';
/// What is shown in place of such a text that is not opened.
const HIDDEN: &str = "sealed";
const OF_FAILURES: &str = "failure";
const OF_KEY_CHECK: &str = "keyCheck";

/// What a user's codec does for a bus. What is sealed under one `binding` opens under no other.
#[async_trait]
pub(crate) trait Cipher: Any + Send + Sync {
    async fn seal(&self, binding: &str, plain: &[u8]) -> Result<Vec<u8>>;

    async fn open(&self, binding: &str, sealed: &[u8]) -> Result<Vec<u8>, Unopened>;
}

/// Why something stays sealed.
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
    /// Whether it begins to seal the store.
    pub begins: bool,
    /// Whether it ends that, even if it `begins`.
    pub ends: bool,
    /// Whether it may connect without the key. It then stores no contents.
    pub may_lack_key: bool,
}

/// What a process knows of its store.
#[derive(Default)]
enum StoreState {
    #[default]
    Clear,
    /// It is sealed, and this process has opened this key check.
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

    /// A *key check* is a fixed text, sealed. A store that has one is sealed, and only who opens it may store contents.
    pub async fn new_key_check(cipher: &dyn Cipher) -> Result<Vec<u8>> {
        cipher.seal(OF_KEY_CHECK, b"relaybus").await
    }

    /// Takes note of the store's key check, and refuses a process that must not go on with that.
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
                    // A codec that cannot seal either has an outage, which passes.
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

    /// What the store has last said.
    pub fn is_store_sealed(&self) -> bool {
        !matches!(*lock(&self.store), StoreState::Clear)
    }

    /// Whether it seals what is stored.
    pub fn seals(&self) -> bool {
        self.sealing_cipher().is_ok_and(|cipher| cipher.is_some())
    }

    /// What it seals with, unless the store is in clear.
    pub fn sealing_cipher(&self) -> Result<Option<&dyn Cipher>> {
        let Sealing { cipher, begins, ends, .. } = &self.settings;
        match &*lock(&self.store) {
            // One that has begun goes on, in case the store has lost its note.
            StoreState::Clear if *ends || !begins => Ok(None),
            StoreState::Clear | StoreState::Opened(_) => Ok(cipher.as_deref()),
            StoreState::Locked(problem) => Err(Error::Sealed { problem: problem.clone() }),
        }
    }

    /// What to store in place of its payload and headers, if anything.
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

    /// If this fails, the text is hidden, so that the failure can be stored all the same.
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

    /// Opens the texts of a row's failures. Those that it cannot open are hidden, and the error is that of the last.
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

    /// The headers take the first line.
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
