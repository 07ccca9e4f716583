//! What holds up a key. An operator may have only an id at hand, so that is followed to its keys.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::queries::RELATED;
use super::{Admin, Answer, timers, views};
use crate::{EventRecord, Events, Operator};

/// What a search text stands for.
struct Found {
    /// `key`, `event`, `correlation` or `mail`.
    kind: &'static str,
    keys: BTreeSet<String>,
    events: Vec<EventRecord>,
}

impl<S: Send + 'static> Admin<S> {
    /// For one subscriber or each, and with what became of the latest events.
    pub async fn why(&self, only: Option<String>, typed: &str) -> Answer {
        let operator = self.operator()?;
        let mut text = typed;
        let mut found = self.find(&operator, text).await?;
        if found.is_none() && !["", typed].contains(&typed.trim()) {
            text = typed.trim();
            found = self.find(&operator, text).await?;
        }
        let kind = found.as_ref().map(|it| it.kind);
        // Deliveries may have outlasted their events.
        let (keys, events) =
            found.map_or(([text.into()].into(), Vec::new()), |it| (it.keys, it.events));
        let job = (kind == Some("mail")).then_some(text);
        let ids = match &only {
            Some(id) => vec![id.clone()],
            None => operator.subscribers().await?,
        };
        let (mut subscribers, mut waiting) = (Vec::new(), Vec::new());
        for key in &keys {
            waiting.extend(operator.timers(Some(key)).limit(RELATED).await?.items);
            for id in &ids {
                subscribers.push(standing(&operator, id, key).await?);
            }
        }
        Ok(json!({
            "key": text,
            "found": kind,
            "mailQueue": self.mail_queue(),
            "subscribers": subscribers,
            "intake": views::intake(&operator.intake(Some(keys.first().map_or(text, |it| it))).await?),
            "timers": views::each(&waiting, timers::timer),
            "events": views::each(&events, views::event),
            "mail": self.mail_of_key(&events, only.as_deref(), job).await?,
            "purgedMail": self.purged_mail(&events, job).await?,
        }))
    }

    async fn find(&self, operator: &Operator<S>, text: &str) -> Answer<Option<Found>> {
        let latest = async |filter: Events| operator.events(&filter).limit(RELATED).await;
        let of_events = |kind, events: Vec<EventRecord>| {
            let keys = events.iter().filter_map(|event| event.key.clone()).collect();
            Ok(Some(Found { kind, keys, events }))
        };
        let events = latest(Events::all().key(text)).await?.items;
        let intake = operator.intake(Some(text)).await?;
        if !events.is_empty()
            || intake.waiting + intake.set_aside > 0
            || !operator.timers(Some(text)).limit(1).await?.items.is_empty()
        {
            return Ok(Some(Found { kind: "key", keys: [text.into()].into(), events }));
        }
        // The first event of a chain gives its id to all of them.
        let chain = latest(Events::all().correlation_id(text)).await?.items;
        if chain.iter().any(|event| event.id != text) {
            return of_events("correlation", chain);
        }
        if let Some(event) = operator.event(text).await? {
            return of_events("event", vec![event]);
        }
        match self.event_of_mail(text).await? {
            Some(Some(id)) => of_events("mail", Vec::from_iter(operator.event(&id).await?)),
            Some(None) => of_events("mail", Vec::new()),
            None => Ok(None),
        }
    }
}

async fn standing<S: Send + 'static>(operator: &Operator<S>, id: &str, key: &str) -> Answer<Value> {
    let it = operator.why(id, key).await?;
    Ok(json!({
        "id": id,
        "key": key,
        "head": it.head.as_ref().map(views::delivery),
        "obstacles": views::each(&it.obstacles, views::obstacle),
        "deadLetters": views::each(&it.dead_letters, views::delivery),
    }))
}
