//! Mail that stays in the process.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::{Deferred, Prepared, Receipt, SendError, Transport};
use crate::common::task::lock;
use crate::mail::Message;

const MAX_KEPT: usize = 10_000;

/// Keeps the latest 10,000 mails for a test to look at. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryTransport(Arc<Mutex<MemoryTransportState>>);

#[derive(Default)]
struct MemoryTransportState {
    sent: VecDeque<Message>,
    failures: VecDeque<SendError>,
}

impl MemoryTransport {
    /// A transport that has sent nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The mails that it has accepted, oldest first.
    pub fn sent(&self) -> Vec<Message> {
        lock(&self.0).sent.iter().cloned().collect()
    }

    /// Makes one more hand-over fail with `error`.
    pub fn fail_next(&self, error: SendError) {
        lock(&self.0).failures.push_back(error);
    }
}

#[async_trait]
impl Transport for MemoryTransport {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        Ok(Box::new(Deferred(async move {
            let mut state = lock(&self.0);
            state.failures.pop_front().map_or(Ok(()), Err)?;
            if state.sent.len() == MAX_KEPT {
                state.sent.pop_front();
            }
            state.sent.push_back(message.clone());
            Ok(Receipt::new("memory"))
        })))
    }
}

opaque_debug!(MemoryTransport);
