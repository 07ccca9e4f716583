//! What holds up a key. An operator may have only an id at hand, so that is followed to its keys.

use std::collections::BTreeSet;

use super::admin::RELATED;
use super::search::{FoundMail, MailSearch};
use super::views::{ExplanationView, FoundKind, KeyStanding, WithObstacles, each};
use super::{Admin, Answer};
use crate::{DeliveryState, EventRecord, Events, Explanation, Intake, Operator, limits};

/// How many of a key's or a correlation's events are followed.
const EVENTS_FOLLOWED: usize = 100_000;
/// How many keys and unkeyed events of a correlation are explained.
const ROUTES_EXPLAINED: usize = 50;

/// The unit within which deliveries are ordered: a key, or a single event without a key.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum OrderingUnit {
    Key(String),
    UnkeyedEvent(String),
}

/// What a search text stands for.
#[derive(Default)]
struct Found {
    kind: Option<FoundKind>,
    routes: BTreeSet<OrderingUnit>,
    /// The ids of all the events that were found, latest first.
    event_ids: Vec<String>,
    latest: Vec<EventRecord>,
    notes: Vec<String>,
}

impl<S: Send + 'static> Admin<S> {
    /// Explains what holds up the key or id that the user has `typed`, for the subscriber `only` or
    /// else for every subscriber. The answer also shows what became of the latest events.
    pub async fn why(&self, only: Option<String>, typed: &str) -> Answer<ExplanationView> {
        if only.is_some() || self.mail_queue().is_none() {
            self.operator()?;
        }
        limits::check_id("key", typed, limits::ID_BYTES)?;
        let answer = self.explain(only.as_deref(), typed).await?;
        if answer.found.is_none() && !["", typed].contains(&typed.trim()) {
            return self.explain(only.as_deref(), typed.trim()).await;
        }
        Ok(answer)
    }

    async fn explain(&self, only: Option<&str>, text: &str) -> Answer<ExplanationView> {
        let mut found = self.find(text).await?;
        let mut answer = ExplanationView {
            key: text.into(),
            has_bus: self.operator.is_some(),
            mail_queue: self.mail_queue().map(Into::into),
            ..ExplanationView::default()
        };
        if let Ok(operator) = self.operator() {
            answer.subscribers = standings(&operator, only, text, &mut found).await?;
            unpublished(&operator, &mut found, &mut answer).await?;
        }
        let Found { mut kind, mut event_ids, latest, mut notes, .. } = found;
        let mut search = MailSearch { job: Some(text), ..MailSearch::default() };
        if kind != Some(FoundKind::Mail) {
            // Mail may have outlasted its event.
            event_ids.extend(kind.is_none().then(|| text.to_owned()));
            let (event_ids, latest) = (&event_ids, &latest);
            search = MailSearch {
                event_ids,
                latest,
                correlation: Some(text),
                job: None,
                subscriber: only,
            };
        }
        let FoundMail { mail, is_of_correlation, notes: notes_on_mail } =
            self.find_mail(search).await?;
        if kind.is_none() && mail.mail.len() + mail.purged_mail.len() > 0 {
            kind = Some(if is_of_correlation { FoundKind::Correlation } else { FoundKind::Event });
        }
        notes.extend(notes_on_mail);
        Ok(ExplanationView { found: kind, events: each(latest), mail, notes, ..answer })
    }

    async fn find(&self, text: &str) -> Answer<Found> {
        let operator = self.operator().ok();
        if let Some(operator) = &operator {
            let (mut of_key, first_sequence) = follow(operator, Events::all().key(text)).await?;
            if let Some(first @ 2..) = first_sequence.filter(|_| self.mail_queue().is_some()) {
                of_key.notes.push(format!(
                    "The key's events before number {first} have been purged. Mail that has \
                     outlasted them is found by its own id or its event's, or by its state."
                ));
            }
            if !of_key.latest.is_empty() {
                return Ok(Found { kind: Some(FoundKind::Key), ..of_key });
            }
            // The id of a chain's first event is the correlation id of the whole chain.
            let (chain, _) = follow(operator, Events::all().correlation_id(text)).await?;
            if chain.event_ids.iter().any(|id| id != text) {
                return Ok(Found { kind: Some(FoundKind::Correlation), ..chain }.or_key(text));
            }
            if let Some(event) = operator.event(text).await? {
                return Ok(Found::of_event(FoundKind::Event, Some(event)).or_key(text));
            }
        }
        Ok(match (self.event_of_mail(text).await?, operator) {
            (Some(Some(id)), Some(operator)) => {
                Found::of_event(FoundKind::Mail, operator.event(&id).await?)
            }
            (Some(_), _) => Found::of_event(FoundKind::Mail, None),
            (None, _) => Found::default().or_key(text),
        })
    }
}

impl OrderingUnit {
    fn of(event: &EventRecord) -> Self {
        event.key.clone().map_or_else(|| Self::UnkeyedEvent(event.id.clone()), Self::Key)
    }
}

impl Found {
    fn of_event(kind: FoundKind, event: Option<EventRecord>) -> Self {
        Self {
            kind: Some(kind),
            routes: event.iter().map(OrderingUnit::of).collect(),
            event_ids: event.iter().map(|event| event.id.clone()).collect(),
            latest: Vec::from_iter(event),
            notes: Vec::new(),
        }
    }

    /// Also treats `text` as a key. A key without events may still have timers, documents in the
    /// intake, or deliveries.
    fn or_key(mut self, text: &str) -> Self {
        self.routes.insert(OrderingUnit::Key(text.into()));
        self
    }

    /// Notes that work was found under a key. The search text then counts as a key, unless it has
    /// already been recognised as something else.
    fn note_key(&mut self) {
        self.kind.get_or_insert(FoundKind::Key);
    }
}

/// Reads the selected events. Also returns the sequence of the oldest, if all of them have been
/// read. The routes in the result are those of the latest events, and of any event with a delivery
/// that is unfinished or a dead letter.
async fn follow<S: Send + 'static>(
    operator: &Operator<S>,
    filter: Events,
) -> Answer<(Found, Option<u64>)> {
    let (mut found, mut oldest, mut after) = (Found::default(), None, None);
    let mut has_more_routes = false;
    loop {
        let page = operator.events(&filter).limit(limits::PAGE_ITEMS).after(after).await?;
        for event in page.items {
            let is_latest = found.latest.len() < RELATED;
            let has_ended =
                |state| [DeliveryState::Completed, DeliveryState::Cancelled].contains(&state);
            if is_latest || !event.deliveries.iter().all(|it| has_ended(it.state)) {
                let route = OrderingUnit::of(&event);
                if found.routes.len() < ROUTES_EXPLAINED {
                    found.routes.insert(route);
                } else {
                    has_more_routes |= !found.routes.contains(&route);
                }
            }
            oldest = event.sequence;
            found.event_ids.push(event.id.clone());
            found.latest.extend(is_latest.then_some(event));
        }
        after = page.next;
        if after.is_none() || found.event_ids.len() >= EVENTS_FOLLOWED {
            break;
        }
    }
    if after.is_some() {
        found.notes.push(format!("Only its latest {EVENTS_FOLLOWED} events were looked at."));
    }
    if has_more_routes {
        found.notes.push(format!(
            "More than {ROUTES_EXPLAINED} of its keys have work left, and only those of the latest \
             events are explained. List the events by their correlation id to see all."
        ));
    }
    Ok((found, oldest.filter(|_| after.is_none())))
}

/// Where each route stands for each subscriber. A removed subscriber is included only if it still
/// has an unfinished delivery or a dead letter there.
async fn standings<S: Send + 'static>(
    operator: &Operator<S>,
    only: Option<&str>,
    text: &str,
    found: &mut Found,
) -> Answer<Vec<KeyStanding>> {
    let live = operator.subscribers().await?;
    let ids = match only {
        Some(id) => vec![id.to_owned()],
        None => operator.subscribers_with_removed().await?,
    };
    let (mut standings, mut is_troubled) = (Vec::new(), false);
    for route in &found.routes {
        let is_an_id = found.kind.is_some_and(|kind| kind != FoundKind::Key)
            && *route == OrderingUnit::Key(text.into());
        for id in &ids {
            let (key, explanation) = match route {
                OrderingUnit::Key(key) => (Some(key), operator.why(id, key).await?),
                OrderingUnit::UnkeyedEvent(event) => (None, operator.why_unkeyed(id, event).await?),
            };
            let Explanation { head, obstacles, dead_letters, .. } = explanation;
            let has_any = head.is_some() || !dead_letters.is_empty();
            is_troubled |= has_any;
            if dead_letters.len() >= RELATED {
                found.notes.push(format!(
                    "Only the first {RELATED} dead letters of `{id}` are shown. List its deliveries to see all."
                ));
            }
            if has_any || (!is_an_id && (only.is_some() || live.contains(id))) {
                standings.push(KeyStanding {
                    id: id.clone(),
                    key: key.cloned(),
                    removed: !live.contains(id),
                    head: head.map(Into::into),
                    obstacles: each(obstacles),
                    dead_letters: each(dead_letters),
                });
            }
        }
    }
    if is_troubled {
        found.note_key();
    }
    Ok(standings)
}

/// Adds to `answer` what has yet to become the keys' events: timers, ticks and the intake.
async fn unpublished<S: Send + 'static>(
    operator: &Operator<S>,
    found: &mut Found,
    answer: &mut ExplanationView,
) -> Answer<()> {
    let mut intake = Intake::default();
    for route in &found.routes {
        let OrderingUnit::Key(key) = route else { continue };
        let next = operator.timers(Some(key)).limit(RELATED).await?.items;
        for timer in &next {
            let obstacles =
                operator.why_unfired((&timer.name, key), timer.due_at, next.first()).await?;
            answer
                .timers
                .push(WithObstacles { item: timer.clone().into(), obstacles: each(obstacles) });
        }
        for schedule in operator.schedules_of(key).limit(RELATED).await?.items {
            let obstacles = match schedule.next_tick {
                Some(tick) => operator.why_unfired((&schedule.name, key), tick, None).await?,
                None => Vec::new(),
            };
            answer
                .schedules
                .push(WithObstacles { item: schedule.into(), obstacles: each(obstacles) });
        }
        let of_key = operator.intake(Some(key)).await?;
        intake.waiting += of_key.waiting;
        intake.oldest = intake.oldest.max(of_key.oldest);
        intake.held += of_key.held;
        intake.obstacles.extend(of_key.obstacles);
        intake.set_aside += of_key.set_aside;
        intake.examples.extend(of_key.examples);
    }
    if answer.timers.len() + answer.schedules.len() > 0 || intake != Intake::default() {
        found.note_key();
    }
    answer.intake = intake.into();
    Ok(())
}
