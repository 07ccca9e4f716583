//! Erasing one person's data.
//!
//! A first pass only counts, so that a refusal changes nothing. The second erases an event only in a
//! transaction that finds all of its deliveries finished, and looks for the event's timers, mail and
//! consequences afterwards. Handlers may add to what it has passed, so the erasure is done only when a
//! further count finds nothing.

mod events;
mod pass;

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use mongodb::ClientSession;

use self::pass::Pass;
use super::Operator;
use crate::store::{StoredEvent, Whose};
use crate::{Error, Result, limits};

/// How often an erasure goes over what has come or ended meanwhile.
const ROUNDS: usize = 3;

/// What an erasure has changed, or would change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Erased {
    /// The events that had something to erase.
    pub events: u64,
    /// The timers, which are deleted.
    pub timers: u64,
    /// The documents of the intake, which are deleted.
    pub intake: u64,
    /// The mails that had something to erase.
    pub mails: u64,
    /// After a dry run, the deliveries, dead letters, timers, documents and mails that are unfinished.
    pub unfinished: u64,
}

/// An erasure that runs when it is awaited. It cannot be undone. One that is cut off can be run again.
#[must_use = "an erasure runs only when it is awaited"]
pub struct Erasure<'o, S = ClientSession> {
    operator: &'o Operator<S>,
    owner: Whose,
    fields: Vec<String>,
    mode: ErasureMode,
    pub(crate) dependents: Vec<Box<dyn Dependent + 'o>>,
}

/// How far an erasure may go.
#[derive(Clone, Copy, Default)]
pub(crate) struct ErasureMode {
    pub is_dry: bool,
    pub cancels: bool,
}

/// Something beside the bus that holds data of its events, which is an outbox.
#[async_trait]
pub(crate) trait Dependent: Send + Sync {
    /// Erases what these events have led to. If the owner is a tenant, it leaves that one's own for later.
    async fn erase_for_events(
        &self,
        events: &[StoredEvent],
        owner: &Whose,
        mode: ErasureMode,
        total: &mut Erased,
    ) -> Result<()>;

    /// Erases what is left, after the last events.
    async fn erase_rest(&self, owner: &Whose, mode: ErasureMode, total: &mut Erased) -> Result<()>;
}

impl<S: Send + 'static> Operator<S> {
    /// Erases the payloads, headers and failure texts of a key's events, and of all events that those
    /// caused. Pass each outbox to `with_mail`, so that their mail is erased too.
    ///
    /// It fails with [`Error::NotErased`] while any of that work is unfinished or a dead letter, unless it
    /// may [cancel](Erasure::cancel_unfinished) that.
    ///
    /// ```
    /// # use relaybus::{Draft, testing::TestBus};
    /// # #[tokio::main] async fn main() -> relaybus::Result<()> {
    /// # let kit = TestBus::memory();
    /// # let bus = kit.bus();
    /// let joined = Draft::json("user.joined", r#"{"email": "ada@example.com"}"#).key("user-7");
    /// bus.transaction(async |tx| tx.publish(joined).await).await?;
    /// assert_eq!(bus.operator().erase_key("user-7").cancel_unfinished().await?.events, 1);
    /// # Ok(()) }
    /// ```
    pub fn erase_key(&self, key: impl Into<String>) -> Erasure<'_, S> {
        self.erase(Whose::Key(key.into()))
    }

    /// The same for all events and all mail of a tenant.
    pub fn erase_tenant(&self, tenant: impl Into<String>) -> Erasure<'_, S> {
        self.erase(Whose::Tenant(tenant.into()))
    }

    fn erase(&self, owner: Whose) -> Erasure<'_, S> {
        let mode = ErasureMode::default();
        Erasure { operator: self, owner, fields: Vec::new(), mode, dependents: Vec::new() }
    }
}

impl<S: Send + 'static> Erasure<'_, S> {
    /// Keeps payloads and headers but for this field, so that the events can still be replayed. Call it for
    /// each field. Failure texts and mail are erased all the same.
    ///
    /// A path such as `customer.email` begins at the top of the payload, and goes through lists. Text becomes
    /// empty, a number 0, a list empty and a boolean false, and an object has that done to each of its values.
    /// A header of that name becomes empty. A field that no event has is refused, as a slip of the pen.
    pub fn field(mut self, path: impl AsRef<str>) -> Self {
        self.fields.push(path.as_ref().trim().into());
        self
    }

    /// Cancels deliveries, dead letters, timers and queued mail, and deletes documents of the intake.
    pub fn cancel_unfinished(mut self) -> Self {
        self.mode.cancels = true;
        self
    }

    /// Counts what would be erased and what is unfinished, and changes nothing.
    pub fn dry_run(mut self) -> Self {
        self.mode.is_dry = true;
        self
    }

    async fn run(self) -> Result<Erased> {
        match &self.owner {
            Whose::Key(key) => limits::check_id("key", key, limits::ID_BYTES)?,
            Whose::Tenant(tenant) => limits::check_id("tenant", tenant, limits::ID_BYTES)?,
        }
        limits::check_range("number of fields", self.fields.len(), 0..=limits::HEADERS)?;
        self.fields.iter().try_for_each(|it| limits::check_id("field", it, limits::ID_BYTES))?;
        let survey = Pass::run(&self, ErasureMode { is_dry: true, ..self.mode }).await?;
        self.check_fields(survey.fields_found)?;
        let erasure = &self;
        let pass = |mode| Pass::run(erasure, mode).map_ok(|pass| pass.total).boxed();
        self.mode.carry_out(survey.total, pass).await
    }

    /// `found` is absent if there was no payload to look in.
    fn check_fields(&self, found: Option<BTreeSet<String>>) -> Result<()> {
        let is_missing = |field: &&String| found.as_ref().is_some_and(|it| !it.contains(*field));
        let Some(field) = self.fields.iter().find(is_missing) else { return Ok(()) };
        let problem = format!(
            "none of these events has {field:?}; write its whole path in its exact letters, as in \
             `customer.email`, or leave it out"
        );
        Err(Error::invalid("field", problem))
    }
}

impl ErasureMode {
    /// Goes on from the first count, the `survey`, until a count finds nothing.
    pub async fn carry_out<'p>(
        self,
        survey: Erased,
        pass: impl Fn(Self) -> BoxFuture<'p, Result<Erased>>,
    ) -> Result<Erased> {
        if self.is_dry {
            return Ok(survey);
        }
        if survey.unfinished > 0 && !self.cancels {
            let problem = format!(
                "its work is unfinished ({} in all), so nothing was changed; wait for that and decide its \
                 dead letters, or let the erasure cancel it",
                survey.unfinished
            );
            return Err(Error::NotErased { problem });
        }
        let mut total = Erased::default();
        for _ in 0..ROUNDS {
            let Erased { events, timers, intake, mails, unfinished: _ } = pass(self).await?;
            total.events += events;
            total.timers += if self.cancels { timers } else { 0 };
            total.intake += if self.cancels { intake } else { 0 };
            total.mails += mails;
            if pass(Self { is_dry: true, ..self }).await? == Erased::default() {
                return Ok(total);
            }
        }
        let problem = "some of its work is running or keeps coming, and only the rest was erased; run \
                       the erasure again in a moment";
        Err(Error::NotErased { problem: problem.into() })
    }
}

impl<'o, S: Send + 'static> IntoFuture for Erasure<'o, S> {
    type Output = Result<Erased>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

opaque_debug!(Erasure<'o, S>);
