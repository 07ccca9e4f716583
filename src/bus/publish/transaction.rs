//! Business transactions.

use std::marker::PhantomData;
use std::time::Duration;

use futures::future::BoxFuture;

use super::Tx;
use super::key_queues::KeyTurns;
use crate::common::session::{Attempts, Session, TxFailure};
use crate::common::task::nesting;
use crate::{Cause, Error, RelayBus, limits};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(30);

/// The closure of [`RelayBus::transaction`]: an async closure that takes a [`Tx`], returns `R`, and
/// whose future is `Send`.
///
/// Every such closure implements this trait, so you never do. It exists because Rust has no other
/// way to require that an async closure's future is `Send`. If the compiler says that a closure
/// does not implement it, look for a value that is held across an `await` and is not `Send`, such
/// as an `Rc` or the guard of a `std::sync::Mutex`.
pub trait TxFn<'t, S: Send + 'static, R>: FnOnce(&'t mut Tx<S>) -> Self::Fut {
    /// What calling it returns.
    type Fut: Future<Output = R> + Send;
}

impl<'t, S: Send + 'static, R, F, Fut> TxFn<'t, S, R> for F
where
    F: FnOnce(&'t mut Tx<S>) -> Fut,
    Fut: Future<Output = R> + Send,
{
    type Fut = Fut;
}

/// A transaction that runs when it is awaited. See [`RelayBus::transaction`].
#[must_use = "a transaction runs only when it is awaited"]
pub struct Transaction<'b, S, F, T, E, M> {
    bus: &'b RelayBus<S>,
    work: F,
    deadline: Duration,
    is_independent: bool,
    types: PhantomData<fn(M) -> Result<T, E>>,
}

impl<S: Send + 'static> RelayBus<S> {
    /// Runs `work` in a transaction: commits if it returns `Ok`, and rolls back otherwise.
    ///
    /// After a transient error, such as a write conflict, a clone of `work` runs again. So keep
    /// out of it whatever a rollback does not undo. The error is recognised however `E` wraps it.
    ///
    /// Inside another transaction or a transactional handler it fails with
    /// [`Error::NestedTransaction`]. A function that serves both takes a [`Publisher`](crate::Publisher).
    ///
    /// Where the error type cannot be inferred, end the closure with `Ok::<_, MyError>(value)`.
    ///
    /// ```no_run
    /// # #[derive(serde::Serialize, serde::Deserialize)] struct Placed { order: String }
    /// # impl relaybus::Event for Placed { const NAME: &str = "order.placed"; }
    /// # use relaybus::mongodb::{Database, bson::doc};
    /// # async fn run(bus: relaybus::RelayBus, db: Database) -> anyhow::Result<()> {
    /// bus.transaction(async |tx| {
    ///     db.collection("orders").insert_one(doc! { "_id": "o1" }).session(tx.session()).await?;
    ///     tx.publish(Placed { order: "o1".into() }).await?;
    ///     anyhow::Ok(())
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    pub fn transaction<F, T, E, M>(&self, work: F) -> Transaction<'_, S, F, T, E, M>
    where
        // `AsyncFnOnce` drives inference, and `TxFn` makes the future `Send`.
        F: AsyncFnOnce(&mut Tx<S>) -> Result<T, E>
            + for<'t> TxFn<'t, S, Result<T, E>>
            + Clone
            + Send,
        E: From<Error> + Cause<M>,
    {
        Transaction {
            bus: self,
            work,
            deadline: DEFAULT_DEADLINE,
            is_independent: false,
            types: PhantomData,
        }
    }
}

impl<S, F, T, E, M> Transaction<'_, S, F, T, E, M> {
    /// How long the work may take, all its tries together. The default is 30 seconds. A commit
    /// that has been sent by then gets a few seconds more to answer.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Allows this transaction inside another one, as to forward an event to another cluster. It
    /// commits by itself on every try of the outer one, so make it idempotent, as with an event id.
    pub fn independent(self) -> Self {
        Self { is_independent: true, ..self }
    }
}

impl<'b, S, F, T, E, M> IntoFuture for Transaction<'b, S, F, T, E, M>
where
    S: Send + 'static,
    F: for<'t> TxFn<'t, S, Result<T, E>> + Clone + Send + 'b,
    T: Send + 'b,
    E: From<Error> + Cause<M> + Send + 'b,
{
    type Output = Result<T, E>;
    type IntoFuture = BoxFuture<'b, Result<T, E>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { bus, work, deadline, is_independent, .. } = self;
        Box::pin(async move {
            limits::check_wait("transaction deadline", deadline)?;
            if nesting::is_in_transaction() && !is_independent {
                return Err(Error::NestedTransaction.into());
            }
            let mut attempts = Attempts::within(deadline);
            let mut tx = Tx::new(bus, Session::open(&bus.backend().business).await?);
            // A nested transaction does not queue for keys, since it would deadlock on a key that
            // the outer transaction holds.
            if !nesting::is_in_transaction() {
                tx.state.turns = Some(KeyTurns::new(&bus.0.key_queues));
            }
            loop {
                let work = work.clone();
                let tx_ref = &mut tx;
                let one_try = async move {
                    if let Some(turns) = &mut tx_ref.state.turns {
                        turns.wait().await;
                    }
                    // Refresh the subscriptions first, while the transaction holds no connection
                    // yet.
                    if bus.cached_subscriptions().is_none() {
                        bus.subscriptions().await?;
                    }
                    tx_ref.begin().await?;
                    let result = nesting::scope(work(tx_ref)).await;
                    result.map_err(|error| TxFailure::of_wrapped(error, E::as_cause))
                };
                let Ok(result) = tokio::time::timeout(attempts.remaining(), one_try).await else {
                    // This resets its session, in the background.
                    drop(tx);
                    let has_answer = bus.answers().await;
                    let error =
                        if has_answer { attempts.expired() } else { attempts.expired_unanswered() };
                    return Err(error.into());
                };
                let result = tx.fail_if_interrupted(result).await;
                if let (Err(_), Some(turns)) = (&result, &mut tx.state.turns) {
                    turns.note_failure();
                }
                if let Some(outcome) = attempts.conclude(&mut tx.session, result).await {
                    if outcome.is_ok() {
                        tx.wake_subscribers();
                    }
                    return outcome;
                }
            }
        })
    }
}

opaque_debug!(Transaction<'b, S, F, T, E, M>);
