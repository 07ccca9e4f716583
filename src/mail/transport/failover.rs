//! Several transports in order of preference.

use async_trait::async_trait;

use super::{Deferred, Prepared, SendError, SendErrorKind, Transport};
use crate::mail::Message;

/// Tries the next transport when one cannot take a mail.
///
/// It never moves on from a mail that may have gone out, nor from one that was rejected for good.
#[must_use]
pub struct Failover(Vec<Box<dyn Transport>>);

impl Failover {
    /// Begins with the preferred transport.
    pub fn new(first: impl Transport) -> Self {
        Self(vec![Box::new(first)])
    }

    /// Adds the next one to try.
    pub fn or(mut self, next: impl Transport) -> Self {
        self.0.push(Box::new(next));
        self
    }

    /// The first transport from `start` on that gets as far as the hand-over, and its position.
    async fn prepare_from<'a>(
        &'a self,
        start: usize,
        message: &'a Message,
        mut worst: Option<SendError>,
    ) -> Result<(usize, Box<dyn Prepared + 'a>), SendError> {
        for (position, transport) in self.0.iter().enumerate().skip(start) {
            match transport.prepare(message).await {
                Ok(prepared) => return Ok((position, prepared)),
                Err(error) if error.kind == SendErrorKind::Rejected => return Err(error),
                Err(error) => worst = Some(most_hopeful(worst, error, position)),
            }
        }
        Err(worst.unwrap_or_else(|| SendError::new(SendErrorKind::Configuration, "no transport")))
    }
}

/// The error to report if all fail. One transport's wrong password must not delay the retry of a
/// mail that another could take in a moment.
fn most_hopeful(earlier: Option<SendError>, latest: SendError, position: usize) -> SendError {
    tracing::warn!(
        position,
        code = latest.kind.code(),
        "a transport of a failover could not take a mail"
    );
    let despair = |error: &SendError| match error.kind {
        SendErrorKind::Temporary => 0,
        SendErrorKind::RateLimited => 1,
        SendErrorKind::Unsupported => 3,
        _ => 2,
    };
    earlier.filter(|earlier| despair(earlier) < despair(&latest)).unwrap_or(latest)
}

#[async_trait]
impl Transport for Failover {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        let (mut position, mut prepared) = self.prepare_from(0, message, None).await?;
        Ok(Box::new(Deferred(async move {
            let mut earlier = None;
            loop {
                let error = match prepared.hand_over().await {
                    Err(error)
                        if !matches!(
                            error.kind,
                            SendErrorKind::Unknown | SendErrorKind::Rejected
                        ) =>
                    {
                        error
                    }
                    settled => return settled,
                };
                earlier = Some(most_hopeful(earlier, error, position));
                let next = self.prepare_from(position + 1, message, earlier.clone()).await;
                (position, prepared) = next.map_err(SendError::unsent)?;
                // The worker looked at its lease before the first hand-over, and that may be long ago.
                if !(message.custody.is_leased)() {
                    return Err(SendError::new(
                        SendErrorKind::Temporary,
                        "the lease ran out between two transports",
                    ));
                }
            }
        })))
    }
}

opaque_debug!(Failover);
