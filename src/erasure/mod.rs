//! Erasing or exporting one person's data, on the bus and in mail.
//!
//! A first pass only counts, so that a refused erasure changes nothing. The second pass erases, and
//! it erases an event only in a transaction that finds all of the event's deliveries finished.
//! Handlers may meanwhile store more data where the pass has already been, so the erasure is
//! complete only when a further counting pass finds nothing.

#[cfg(feature = "mail")]
mod mail;
mod outboxes;
mod pass;
mod scope;

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;

use self::outboxes::Outboxes;
use self::pass::ErasurePass;
use self::scope::ErasureScope;
pub(crate) use self::scope::ErasureTarget;
use crate::common::erasure::{Action, DataItem, Erased, ErasureTally, ErasureTerms};
use crate::common::lineage::Label;
#[cfg(feature = "mail")]
use crate::mail::{Mailbox, Outbox};
use crate::{BoxError, Error, Operator, Result, limits};

/// The most erasing passes. A further pass handles the data that was added, and the work that
/// finished, during the previous one.
const ROUNDS: usize = 3;
/// How many items an error names.
const ITEMS_NAMED: usize = 10;

type Hook<'o> = Box<dyn FnOnce(Vec<DataItem>) -> BoxFuture<'o, Result<(), BoxError>> + Send + 'o>;

/// An erasure that runs when it is awaited. It cannot be undone. One that is cut off can be run again.
///
/// If it returns `Ok`, none of the person's data is left in this crate's collections. If it cannot know that, it
/// fails with [`Error::NotErased`], and says what it could not reach.
#[must_use = "an erasure runs only when it is awaited"]
pub struct Erasure<'o, S = ClientSession> {
    scope: ErasureScope<'o, S>,
    terms: ErasureTerms,
    is_dry: bool,
    hooks: Vec<Hook<'o>>,
}

impl<S: Send + 'static> Operator<S> {
    /// Erases the payloads, headers and failure texts of everything that is about a
    /// [subject](crate::Event::subjects), and of everything that it caused, directly or indirectly.
    /// It covers events, timers, schedules, the intake, and every outbox in the bus's database.
    ///
    /// It fails with [`Error::NotErased`] while any of that work is unfinished or a dead letter,
    /// unless it is allowed to [cancel](Erasure::cancel_unfinished) such work.
    ///
    /// ```
    /// # use relaybus::{Draft, testing::TestBus};
    /// # #[tokio::main] async fn main() -> relaybus::Result<()> {
    /// # let kit = TestBus::memory();
    /// # let bus = kit.bus();
    /// let placed = Draft::json("order.placed", r#"{"email": "ada@example.com"}"#).key("o1").about("user-7");
    /// bus.transaction(async |tx| tx.publish(placed).await).await?;
    /// assert_eq!(bus.operator().erase_subject("user-7").cancel_unfinished().await?.events, 1);
    /// # Ok(()) }
    /// ```
    pub fn erase_subject(&self, subject: impl Into<String>) -> Erasure<'_, S> {
        Erasure::new(ErasureTarget::Named(Label::Subject, subject.into()), Some(self))
    }

    /// Like [`erase_subject`](Self::erase_subject), but for everything that has this key, and
    /// everything that it caused.
    pub fn erase_key(&self, key: impl Into<String>) -> Erasure<'_, S> {
        Erasure::new(ErasureTarget::Named(Label::Key, key.into()), Some(self))
    }

    /// Like [`erase_subject`](Self::erase_subject), but for everything that has this tenant, and
    /// everything that it caused.
    pub fn erase_tenant(&self, tenant: impl Into<String>) -> Erasure<'_, S> {
        Erasure::new(ErasureTarget::Named(Label::Tenant, tenant.into()), Some(self))
    }
}

#[cfg(feature = "mail")]
impl<S: Send + 'static> Outbox<S> {
    /// Erases every mail from or to this address, in any letter case. It reads the whole queue, and needs
    /// the codec if any mail is sealed. See [`Operator::erase_subject`](crate::Operator::erase_subject).
    pub fn erase_address(&self, address: impl Into<Mailbox>) -> Erasure<'_, S> {
        Erasure::new(ErasureTarget::Address(address.into()), None).with_mail(self)
    }

    /// Erases the mail that is [about](crate::mail::MailBuilder::about) a subject, where there is no bus.
    pub fn erase_subject(&self, subject: impl Into<String>) -> Erasure<'_, S> {
        Erasure::new(ErasureTarget::Named(Label::Subject, subject.into()), None).with_mail(self)
    }

    /// Like [`erase_subject`](Self::erase_subject), but for a tenant's mail.
    pub fn erase_tenant(&self, tenant: impl Into<String>) -> Erasure<'_, S> {
        Erasure::new(ErasureTarget::Named(Label::Tenant, tenant.into()), None).with_mail(self)
    }
}

impl<'o, S: Send + 'static> Erasure<'o, S> {
    pub(crate) fn new(target: ErasureTarget, operator: Option<&'o Operator<S>>) -> Self {
        let scope = ErasureScope { target, operator, outboxes: Outboxes::default() };
        Self { scope, terms: ErasureTerms::default(), is_dry: false, hooks: Vec::new() }
    }

    /// Also covers this outbox. That is needed for an outbox outside the bus's database, such as
    /// one on BullMQ, and for an outbox with an audit sink of your own. An export also needs it for
    /// mail that is sealed with other keys than the bus's.
    #[cfg(feature = "mail")]
    pub fn with_mail<T: Send + 'static>(mut self, outbox: &Outbox<T>) -> Self {
        self.scope.outboxes.open.push(std::sync::Arc::new(outbox.clone()));
        self.terms.lists_events = true;
        self
    }

    /// Blanks only this field and keeps the rest of the payloads and headers, so that the events
    /// can still be replayed. Call it once for each field. Mail and the failure texts of finished
    /// work are still erased in full. Other work that has none of the fields is left alone.
    ///
    /// A path such as `customer.email` begins at the top of the payload, and applies to each
    /// element of any list on its way. Text becomes empty, a number 0, a list empty and a boolean
    /// false, and an object has each of its values blanked in this way. A header of that name
    /// becomes empty. A field that no event has is refused, since it is probably a typo.
    pub fn field(mut self, path: impl AsRef<str>) -> Self {
        self.terms.fields.push(path.as_ref().trim().into());
        self
    }

    /// Cancels deliveries, dead letters and queued mail, and deletes timers, schedules and
    /// documents of the intake. Mail whose delivery is unknown is erased, and can then not be sent
    /// again. [`Erased::cancelled`] lists all of this work.
    pub fn cancel_unfinished(mut self) -> Self {
        self.terms.cancels = true;
        self
    }

    /// Treats the [mixed](Erased::mixed) item with this id as the person's, and erases it.
    pub fn include(mut self, id: impl Into<String>) -> Self {
        self.terms.included.insert(id.into());
        self
    }

    /// Leaves the [mixed](Erased::mixed) item with this id alone.
    pub fn exempt(mut self, id: impl Into<String>) -> Self {
        self.terms.exempted.insert(id.into());
        self
    }

    /// Erases every mixed item that is not exempted. Other people's data in those items is lost
    /// too.
    pub fn include_mixed(mut self) -> Self {
        self.terms.takes_other_mixed = Some(true);
        self
    }

    /// Leaves every mixed item alone that is not included. This suits batch handlers that pass on no personal data.
    pub fn exempt_mixed(mut self) -> Self {
        self.terms.takes_other_mixed = Some(false);
        self
    }

    /// Calls `hook` to erase the application's own copies of the data, once no handler can make any
    /// more copies. The hook gets the person's retained events, with their keys. If the hook fails,
    /// so does the erasure, and the next erasure calls it again. A dry run does not call it.
    pub fn with_hook<Fut>(mut self, hook: impl FnOnce(Vec<DataItem>) -> Fut + Send + 'o) -> Self
    where
        Fut: Future<Output = Result<(), BoxError>> + Send + 'o,
    {
        self.hooks.push(Box::new(|events| hook(events).boxed()));
        self.terms.lists_events = true;
        self
    }

    /// Counts what would be erased, lists what stands in the way, and changes nothing.
    pub fn dry_run(mut self) -> Self {
        self.is_dry = true;
        self
    }

    /// Gives all that this would erase as JSON, for a person who asks what is stored, and changes nothing. It is a
    /// list with one object for each event, timer, schedule, intake document and mail.
    ///
    /// It needs the sealing keys for any sealed data. It is refused whenever an erasure would be
    /// unable to tell that it has found all of the data.
    pub async fn export(mut self) -> Result<String> {
        if !self.terms.fields.is_empty() {
            return Err(Error::invalid(
                "field",
                "an export has whole payloads; leave the field out",
            ));
        }
        self.prepare().await?;
        let found = self.pass(Action::Export).await?;
        if let Some(problem) = doubt(&found.erased) {
            return Err(Error::invalid("export", format!("it may be incomplete, since {problem}")));
        }
        Ok(format!("[{}]", Vec::from_iter(found.exported.iter().map(|it| it.get())).join(",\n")))
    }

    async fn run(mut self) -> Result<Erased> {
        self.prepare().await?;
        let survey = self.pass(Action::Count).await?;
        self.check_fields(survey.fields_found)?;
        if self.is_dry {
            return Ok(survey.erased);
        }
        if let Some(problem) = doubt(&survey.erased).or_else(|| self.unfinished(&survey.erased)) {
            return Err(Error::NotErased {
                problem: format!("nothing was changed, since {problem}"),
            });
        }
        let mut total = Erased::default();
        for _ in 0..ROUNDS {
            total.add(Erased {
                unfinished: 0,
                mixed: Vec::new(),
                declared_schedules: Vec::new(),
                ..self.pass(Action::Erase).await?.erased
            });
            let left = self.pass(Action::Count).await?;
            if let Some(problem) = doubt(&left.erased) {
                return Err(cut_short(&problem, &total));
            }
            if left.erased == Erased::default() {
                for hook in std::mem::take(&mut self.hooks) {
                    let failed = |error: BoxError| {
                        format!("its hook failed ({})", crate::common::failure::describe(&*error))
                    };
                    hook(left.events.clone())
                        .await
                        .map_err(|error| cut_short(&failed(error), &total))?;
                }
                return Ok(total);
            }
        }
        Err(cut_short("some of its work is running or keeps coming", &total))
    }

    async fn prepare(&mut self) -> Result<()> {
        let ErasureScope { target, operator, outboxes } = &mut self.scope;
        target.check()?;
        let fields = &self.terms.fields;
        limits::check_range("number of fields", fields.len(), 0..=limits::HEADERS)?;
        fields.iter().try_for_each(|it| limits::check_id("field", it, limits::ID_BYTES))?;
        if let Some(id) = self.terms.included.intersection(&self.terms.exempted).next() {
            return Err(Error::invalid(
                "request",
                format!("{id:?} is both included and exempted; drop one"),
            ));
        }
        match operator {
            Some(operator) => outboxes.add_those_of(operator).await,
            None if fields.is_empty() => Ok(()),
            None => Err(Error::invalid(
                "field",
                "it is for events, and mail is erased whole; leave it out",
            )),
        }
    }

    /// One walk over the person's data, first on the bus and then in mail.
    fn pass(&self, action: Action) -> impl Future<Output = Result<ErasureTally>> {
        let mut pass = ErasurePass::new(ErasureTerms { action, ..self.terms.clone() });
        let scope = &self.scope;
        async move {
            pass.walk_bus(scope).await?;
            #[cfg(feature = "mail")]
            mail::walk_outboxes(&mut pass, scope).await?;
            Ok(pass.findings)
        }
    }

    /// Refuses a field that no event has. `found` has the fields that were found, and is `None` if
    /// there was no payload to look in.
    fn check_fields(&self, found: Option<BTreeSet<String>>) -> Result<()> {
        let is_missing = |field: &&String| found.as_ref().is_some_and(|it| !it.contains(*field));
        let Some(field) = self.terms.fields.iter().find(is_missing) else { return Ok(()) };
        let problem = format!(
            "none of these events has {field:?}; write its whole path in its exact letters, as in \
             `customer.email`, or leave it out"
        );
        Err(Error::invalid("field", problem))
    }

    fn unfinished(&self, survey: &Erased) -> Option<String> {
        (survey.unfinished > 0 && !self.terms.cancels).then(|| {
            format!(
                "its work is unfinished ({} in all): {}; wait for that and decide its dead letters, or let the erasure cancel it",
                survey.unfinished,
                some_of(&survey.cancelled)
            )
        })
    }
}

/// The reason, if any, why an erasure cannot be sure to cover all of the person's data and nobody
/// else's.
fn doubt(found: &Erased) -> Option<String> {
    if !found.missing_outboxes.is_empty() {
        let remedy = if cfg!(feature = "mail") {
            "pass each to `with_mail`"
        } else {
            "erase from a program with the feature `mail`"
        };
        let outboxes = &found.missing_outboxes;
        return Some(format!(
            "it cannot reach the mail in {outboxes:?}; {remedy}, or call `forget_outbox` for one that is gone"
        ));
    }
    if found.orphans > 0 {
        return Some(format!(
            "{} documents from before the upgrade have a cause that was purged, and may be anybody's; call `acknowledge_orphans` once",
            found.orphans
        ));
    }
    if !found.declared_schedules.is_empty() {
        return Some(format!(
            "a worker's code declares the schedules {:?}, and would store them again; take them out of the code, and call `remove_schedule`",
            found.declared_schedules
        ));
    }
    (!found.mixed.is_empty()).then(|| {
        format!("it cannot tell whether this is theirs: {}; include or exempt each, as a dry run lists them", some_of(&found.mixed))
    })
}

fn cut_short(problem: &str, done: &Erased) -> Error {
    let cancelled = match &done.cancelled[..] {
        [] => String::new(),
        items => format!(". It has cancelled {}", some_of(items)),
    };
    Error::NotErased {
        problem: format!(
            "{problem}, and only the rest was erased; run the erasure again in a moment{cancelled}"
        ),
    }
}

fn some_of(items: &[DataItem]) -> String {
    let named = Vec::from_iter(items.iter().take(ITEMS_NAMED).map(DataItem::to_string)).join(", ");
    match items.len().saturating_sub(ITEMS_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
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
