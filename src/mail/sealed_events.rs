//! Lets a bus seal its events with the codec that mail has.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Codec, CodecError};
use crate::common::failure::describe;
use crate::store::{Cipher, Unopened};
use crate::{Error, MongoEventStore, Result};

impl MongoEventStore {
    /// Seals the payloads, headers and failure texts of events, timers and schedules before they
    /// are stored.
    ///
    /// The store remembers this. A process that lacks the key is refused when it connects, and one that is already
    /// running stops within a second. To avoid that in a deploy, first give every process a
    /// [standby codec](Self::standby_codec). [`Operator::reseal`](crate::Operator::reseal) seals what is already stored.
    pub fn codec(mut self, codec: impl Codec) -> Self {
        self.sealing.begins = true;
        self.sealing.cipher = Some(Arc::new(CodecCipher(Arc::new(codec))));
        self
    }

    /// Seals and opens with `codec` from the moment that another process has sealed the store. It has no
    /// effect beside a [`codec`](Self::codec).
    pub fn standby_codec(mut self, codec: impl Codec) -> Self {
        self.sealing.cipher.get_or_insert_with(|| Arc::new(CodecCipher(Arc::new(codec))));
        self
    }

    /// Stores in clear although the store has been sealed, and lets other processes do so. Give the
    /// [codec](Self::codec) as well, so that what is already sealed can still be opened.
    pub fn stop_sealing(mut self) -> Self {
        self.sealing.ends = true;
        self
    }
}

struct CodecCipher(Arc<dyn Codec>);

/// The codec that a bus was given.
pub(super) fn codec_of(cipher: &Arc<dyn Cipher>) -> Option<Arc<dyn Codec>> {
    (&**cipher as &dyn Any).downcast_ref().map(|CodecCipher(codec)| codec.clone())
}

#[async_trait]
impl Cipher for CodecCipher {
    async fn seal(&self, binding: &str, plain: &[u8]) -> Result<Vec<u8>> {
        self.0.seal(&binding.into(), plain).await.map_err(|error| Error::extension("codec", error))
    }

    async fn open(&self, binding: &str, sealed: &[u8]) -> Result<Vec<u8>, Unopened> {
        let unopened = |error| Unopened {
            why: describe(&error),
            is_lasting: matches!(error, CodecError::Invalid(_)),
        };
        self.0.open(&binding.into(), sealed).await.map_err(unopened)
    }
}
