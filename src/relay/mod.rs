//! A ready subscriber that posts each event to a URL, as a CloudEvent.
//!
//! ```no_run
//! # async fn serve(bus: relaybus::RelayBus, secret: String) -> relaybus::Result<relaybus::Worker> {
//! use relaybus::relay::{Relay, Webhook};
//!
//! let endpoint = Webhook::new("https://billing.example.com/events")?.secret(&secret)?;
//! bus.worker().subscribe(Relay::new("billing", endpoint).matching("order.*")).register().await
//! # }
//! ```

mod cloud_event;
mod outcome;
mod signature;
mod webhook;

use std::sync::Arc;

use serde::de::IgnoredAny;

use self::cloud_event::CloudEvent;
use self::outcome::FailureClassifier;
pub use self::webhook::Webhook;
use crate::bus::{Policy, subscriber_settings};
use crate::{AnySubscriber, Context, Subscriber};

/// Sends events on, at least once and in order per key. Within a key it waits for each answer.
///
/// A request may take half of the [timeout](Self::timeout). It posts in a [replay](crate::Operator::replay) too,
/// under each event's own id.
#[must_use]
pub struct Relay {
    subscriber: Subscriber<()>,
    patterns: Vec<String>,
    source: String,
    webhook: Webhook,
}

impl Relay {
    /// A relay with no event types yet. Its deliveries are stored under `id`, so keep that fixed.
    pub fn new(id: impl Into<String>, webhook: Webhook) -> Self {
        let subscriber = Subscriber::new(id, ());
        Self { subscriber, patterns: Vec::new(), source: "/relaybus".into(), webhook }
    }

    /// Adds an event type's name, a prefix such as `order.*`, or `*`.
    pub fn matching(mut self, pattern: impl Into<String>) -> Self {
        self.patterns.push(pattern.into());
        self
    }

    /// The `source` of its CloudEvents, a URI reference. The default is `/relaybus`.
    pub fn source(self, source: impl Into<String>) -> Self {
        Self { source: source.into().trim().into(), ..self }
    }

    fn policy(&mut self) -> &mut Policy {
        self.subscriber.policy()
    }

    subscriber_settings!();
}

impl<S: Send + 'static> From<Relay> for AnySubscriber<S> {
    fn from(mut relay: Relay) -> Self {
        let request_time = relay.policy().timeout.unwrap_or(Policy::PLAIN_TIMEOUT) / 2;
        let checked = relay.webhook.check().and(cloud_event::check_source(&relay.source));
        relay.policy().refusal = checked.err();
        let Relay { subscriber, patterns, source, webhook } = relay;
        let shared = Arc::new((webhook, source, FailureClassifier::default()));
        let handler = async move |(), _: IgnoredAny, cx: Context| {
            let (webhook, source, classifier) = &*shared;
            let body = serde_json::to_string(&CloudEvent::of(&cx, source)?)?;
            let request = webhook.post(cx.event_id(), body, request_time);
            classifier.deliver(&cx, request_time, request).await
        };
        patterns
            .iter()
            .fold(subscriber, |it, pattern| it.on_matching(pattern, handler.clone()))
            .into()
    }
}

opaque_debug!(Relay);
