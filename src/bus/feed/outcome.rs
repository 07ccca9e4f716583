//! What both kinds of subscriber do around a handler: its context before, and the verdict after.

use tracing::Span;

use super::batch::Batch;
use super::{Feed, Item};
use crate::handler::{Attempt, Verdict};
use crate::store::{Effect, Row};
use crate::telemetry::spans::{self, Process};
use crate::{CancellationToken, Context, HandlerError, HandlerResult};

impl<S: Send + 'static> Feed<S> {
    /// The handler for a batch, and what to call it with.
    pub(super) fn prepare<'h, H: ?Sized>(
        &self,
        batch: &Batch<'_, 'h, H>,
        cancellation: &CancellationToken,
    ) -> HandlerResult<(&'h H, Vec<Context>, Span)> {
        let context = |Item { row, event, generation }: &Item| {
            let attempt = row.attempts.saturating_add(1);
            Some(Context {
                event: event.clone()?,
                subscriber: self.policy.id.clone(),
                attempt,
                is_last_attempt: self.policy.retry.is_last(attempt),
                generation: *generation,
                is_replayed: row.replayed.is_some(),
                cancellation: cancellation.clone(),
            })
        };
        let contexts: Option<Vec<_>> = batch.items().map(context).collect();
        let (Some(handler), Some(contexts)) = (batch.handler, contexts) else {
            return Err(HandlerError::fatal("its event has been deleted").code("missing_event"));
        };
        let (now, instruments) = (self.settings.clock.now(), &self.settings.meter.instruments);
        batch.items().for_each(|item| instruments.record_lag(now.since(item.row.due_at)));
        let span = self.span_of(&contexts);
        Ok((handler, contexts, span))
    }

    fn span_of(&self, contexts: &[Context]) -> Span {
        let (first, count) = (&contexts[0], contexts.len());
        let process = Process {
            destination: first.event_type(),
            subscriber: Some(self.id()),
            id: (count == 1).then(|| first.event_id()),
            count,
            attempt: first.attempt,
        };
        let span = process.span();
        contexts.iter().for_each(|cx| spans::link(&span, cx.trace()));
        span
    }

    /// What becomes of a delivery whose handler did not finish.
    pub(super) fn verdict(&self, row: &Row, error: &HandlerError) -> Effect {
        let attempt = Attempt {
            part: self.id(),
            event_type: Some(&row.event_type),
            number: row.attempts.saturating_add(1),
            now: self.settings.clock.now(),
        };
        match error.verdict(&self.policy.retry, attempt) {
            Verdict::Defer(due_at) => Effect::Reschedule { due_at, failure: None },
            Verdict::Retry(due_at, failure) => {
                Effect::Reschedule { due_at, failure: Some(failure) }
            }
            Verdict::GiveUp(failure) => Effect::Fail { hold: self.announce_dead(row), failure },
        }
    }

    /// Logs a new dead letter, and says whether it holds its key.
    pub(super) fn announce_dead(&self, row: &Row) -> bool {
        let holds_key = self.policy.hold_key_when_dead && row.route().is_keyed();
        let (part, event_id, event_type) = (self.id(), &row.event_id, &row.event_type);
        if holds_key {
            tracing::error!(
                part,
                event_id,
                event_type,
                "a dead letter holds its key, whose later events wait; requeue or bury it"
            );
        } else {
            tracing::warn!(part, event_id, event_type, "a dead letter waits for an operator");
        }
        holds_key
    }
}
