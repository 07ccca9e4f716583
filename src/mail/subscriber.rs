//! The subscriber that turns events into mail jobs. It does no network I/O of its own.

use mongodb::ClientSession;

use super::compose::HandlerCall;
use super::{Enqueued, Mail, Outbox};
use crate::bus::{Policy, subscriber_settings};
use crate::{
    AnySubscriber, Context, Error, Event, Failure, HandlerError, HandlerResult, Tx, TxHandler,
    TxSubscriber,
};

/// A transactional subscriber whose handlers return mails. Their jobs commit together with the
/// delivery's completion, so each is enqueued exactly once.
///
/// ```no_run
/// # #[derive(serde::Serialize, serde::Deserialize)] struct Placed { order: String }
/// # impl relaybus::Event for Placed { const NAME: &str = "order.placed"; }
/// # use relaybus::mail::{Mail, Outbox};
/// # fn run(outbox: Outbox) {
/// let confirmation = outbox.subscriber("confirmation", ()).on(async |(), event: Placed, _| {
///     Ok(vec![Mail::template("confirmation", &event).to("ada@example.com").build()?])
/// });
/// # }
/// ```
#[must_use]
pub struct MailSubscriber<T, S: Send + 'static = ClientSession> {
    outbox: Outbox<S>,
    inner: TxSubscriber<T, S>,
}

impl<S: Send + 'static> Outbox<S> {
    /// A subscriber that enqueues into this outbox. The outbox and the bus must share one MongoDB
    /// client, or else the driver refuses every enqueue.
    pub fn subscriber<T: Clone + Send + Sync + 'static>(
        &self,
        id: impl Into<String>,
        state: T,
    ) -> MailSubscriber<T, S> {
        // Mails have no order, so a dead letter has no reason to hold back the later ones.
        let inner = TxSubscriber::new(id, state).release_key_when_dead();
        MailSubscriber { outbox: self.clone(), inner }
    }

    /// Enqueues the mails that answer an event, from a plain handler. This is for an outbox that cannot
    /// share the bus's transactions. Call it once in a handler, with all the mails.
    ///
    /// The jobs' ids derive from the event and the subscriber, so a handler that runs again adds no
    /// second mail. If it gives other mails than the first time, its delivery fails with `key_reused`.
    pub async fn send_for(&self, cx: &Context, mails: Vec<Mail>) -> HandlerResult {
        check_enqueued(self.send_all(answering(cx, mails)).await?)
    }
}

/// Marks the mails as the answer to the context's event.
fn answering(cx: &Context, mut mails: Vec<Mail>) -> Vec<Mail> {
    for (position, Mail { options, .. }) in mails.iter_mut().enumerate() {
        options.origin = Some(HandlerCall {
            subscriber: cx.subscriber().into(),
            event_id: cx.event_id().into(),
            published_at: cx.published_at(),
            position,
            generation: if cx.is_replayed() { cx.generation() } else { 0 },
        });
        options.set_cause(cx);
    }
    mails
}

fn check_enqueued(answers: Vec<Result<Enqueued, Error>>) -> HandlerResult {
    match answers.into_iter().find_map(Result::err) {
        None => Ok(()),
        Some(error @ Error::KeyReused { .. }) => Err(HandlerError::fatal(error).code("key_reused")),
        Some(error) => Err(error.into()),
    }
}

impl<T: Clone + Send + Sync + 'static, S: Send + 'static> MailSubscriber<T, S> {
    /// Answers the events of type `E` with any number of mails.
    pub fn on<E, F, Fut>(self, handler: F) -> Self
    where
        E: Event,
        F: FnOnce(T, E, Context) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<Vec<Mail>>> + Send + 'static,
    {
        self.on_named_future(move |state, event, cx, _: &mut Tx<S>| handler(state, event, cx))
    }

    /// Like [`on`](Self::on), for a handler that reads or writes in the delivery's transaction. Use
    /// it to look up a secret for the mail, since an event should not carry one.
    pub fn on_tx<E, F>(self, handler: F) -> Self
    where
        E: Event,
        F: AsyncFnOnce(T, E, Context, &mut Tx<S>) -> HandlerResult<Vec<Mail>>,
        F: for<'t> TxHandler<'t, S, T, E, HandlerResult<Vec<Mail>>> + Clone + Send + Sync + 'static,
    {
        self.on_named_future(handler)
    }

    fn on_named_future<E: Event, F>(self, handler: F) -> Self
    where
        F: for<'t> TxHandler<'t, S, T, E, HandlerResult<Vec<Mail>>> + Clone + Send + Sync + 'static,
    {
        let outbox = self.outbox.clone();
        let inner = self.inner.on_boxed(move |state, event, cx: Context, tx| {
            let handler = handler.clone();
            let outbox = outbox.clone();
            Box::pin(async move {
                let mails = handler(state, event, cx.clone(), &mut *tx).await?;
                check_enqueued(outbox.enqueue_all(tx.session(), answering(&cx, mails)).await?)
            })
        });
        Self { inner, ..self }
    }

    /// See [`TxSubscriber::without_group_commit`].
    pub fn without_group_commit(self) -> Self {
        Self { inner: self.inner.without_group_commit(), ..self }
    }

    /// As [`Subscriber::on_dead_letter`](crate::Subscriber::on_dead_letter).
    pub fn on_dead_letter<F>(self, hook: F) -> AnySubscriber<S>
    where
        F: AsyncFnOnce(T, Failure, Context, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxHandler<'t, S, T, Failure, HandlerResult> + Clone + Send + Sync + 'static,
    {
        self.inner.on_dead_letter::<F>(hook)
    }

    fn policy(&mut self) -> &mut Policy {
        self.inner.policy()
    }

    subscriber_settings!();
}

impl<T, S: Send + 'static> From<MailSubscriber<T, S>> for AnySubscriber<S> {
    fn from(subscriber: MailSubscriber<T, S>) -> Self {
        subscriber.inner.into()
    }
}

opaque_debug!(MailSubscriber<T, S> where S: Send + 'static);
