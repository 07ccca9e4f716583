//! Computes the lineage of the documents of format 2, as far as the events that caused them still
//! exist.
//!
//! A document whose cause has been purged is an *orphan*, and so is whatever descends from an
//! orphan. There is no way to tell whose data orphans hold, so they are counted, and an erasure
//! fails until an operator has acknowledged them.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt};
use mongodb::Collection;
use mongodb::bson::{Bson, Document, doc};

use super::stamps::{BUS, Format};
use crate::Result;
use crate::common::lineage::{self, Label, Lineage, SharedLineage};
use crate::common::session::Conn;
use crate::mongo::outboxes::{self, ERASURE_NOTES};
use crate::mongo::{Statement, causal_session, update};

const PAGE: usize = 500;
/// The label of an orphan. It is stored permanently, so that a restarted migration arrives at the
/// same count.
const ORPHAN: &str = "?";

/// What the migration reads of an event.
struct Link {
    cause: Option<String>,
    /// The labels of its own key and tenant.
    own: Lineage,
    /// Absent if it has yet to be filled in.
    lineage: Option<Lineage>,
}

pub(super) async fn fill_in_bus(format: &Format) -> Result<()> {
    let events = format.collection("events");
    let unfilled = doc! { "causationId": { "$type": "string" }, "lineage": { "$exists": false } };
    let mut pages = events
        .find(unfilled)
        .projection(doc! { "_id": 1 })
        .sort(doc! { "_id": 1 })
        .await?
        .chunks(PAGE);
    while let Some(page) = pages.next().await {
        let page = page.into_iter().collect::<Result<Vec<_>, _>>()?;
        fill_in_events(format, page.iter().filter_map(|it| text(it, "_id")).collect()).await?;
    }
    let mut orphans =
        events.count_documents(doc! { "lineage": ORPHAN, "erased": { "$ne": "whole" } }).await?;
    for name in ["timers", "schedules"] {
        let fields = ("event.causationId", "event.lineage");
        orphans += inherit(format, &format.collection(name), doc! {}, fields, None).await?;
    }
    let mail = outboxes::beside_bus(&format.db, &format.prefix).await?;
    let (bus, fields) =
        (Label::Bus.of(&outboxes::location(&format.db, &format.prefix)), ("event", "lineage"));
    for jobs in mail.jobs(&format.db) {
        let has_data =
            doc! { "$or": [{ "data": { "$exists": true } }, { "failures": { "$exists": true } }] };
        orphans += inherit(format, &jobs, has_data, fields, Some(&bus)).await?;
    }
    for entries in mail.trail_entries(&format.db) {
        orphans += inherit(format, &entries, doc! { "failure": { "$exists": true } }, fields, None)
            .await?;
    }
    // If nothing was ever purged, a causation id that matches no event is the application's own id,
    // such as a request's. The documents are then not reported as orphans.
    let notes = format.collection(BUS);
    if orphans > 0 && notes.find_one(doc! { "_id": "purge" }).await?.is_some() {
        let count = doc! { "$max": { "orphans": i64::try_from(orphans).unwrap_or(i64::MAX) } };
        notes.update_one(doc! { "_id": ERASURE_NOTES }, count).upsert(true).await?;
    }
    Ok(())
}

/// Labels each job with its own tenant, which follows the first colon of its lane.
pub(super) async fn fill_in_outbox(format: &Format) -> Result<()> {
    let tenant = doc! { "$substrBytes": ["$lane", { "$add": [{ "$indexOfBytes": ["$lane", ":"] }, 1] }, -1] };
    let labels = doc! { "$setUnion": [{ "$ifNull": ["$lineage", []] }, [{ "$concat": [Label::Tenant.prefix(), tenant] }]] };
    let has_tenant = doc! { "lane": { "$regex": "^[^:]*:[\\s\\S]" } };
    format
        .collection("mail")
        .update_many(has_tenant, vec![doc! { "$set": { "lineage": labels } }])
        .await?;
    Ok(())
}

/// Fills in these events, and first those of their ancestors that need it.
async fn fill_in_events(format: &Format, ids: BTreeSet<String>) -> Result<()> {
    let mut links = HashMap::<String, Option<Link>>::new();
    let mut wanted = ids;
    while !wanted.is_empty() {
        let mut found = read_links(format, &wanted).await?;
        let causes =
            found.values().filter(|it| it.lineage.is_none()).filter_map(|it| it.cause.clone());
        let causes = BTreeSet::from_iter(causes);
        links.extend(wanted.into_iter().map(|id| (id.clone(), found.remove(&id))));
        wanted = causes.into_iter().filter(|id| !links.contains_key(id)).collect();
    }
    let mut statements = Vec::new();
    for id in Vec::from_iter(links.keys().cloned()) {
        // Follow the causes from this event back, and collect the events that have no lineage yet.
        // Removing each cause as it is followed keeps a cycle from looping forever.
        let (mut line, mut next) = (Vec::new(), id);
        while let Some(Some(link @ Link { lineage: None, .. })) = links.get_mut(&next)
            && let Some(cause) = link.cause.take()
        {
            line.push(std::mem::replace(&mut next, cause));
        }
        let mut inherited = passed_on(links.get(&next).and_then(Option::as_ref));
        for id in line.into_iter().rev() {
            let Some(Some(link)) = links.get_mut(&id) else { continue };
            inherited.retain(|label| !link.own.contains(label));
            let is_orphan = inherited.contains(ORPHAN);
            if let Some(shared) = SharedLineage::overflow_of(&mut inherited) {
                share(format, shared).await?;
                inherited.extend(is_orphan.then(|| ORPHAN.into()));
            }
            let unfilled = doc! { "_id": id, "lineage": { "$exists": false } };
            statements.push(Statement::one(
                unfilled,
                doc! { "$set": { "lineage": Bson::from_iter(&inherited) } },
            ));
            link.lineage = Some(inherited);
            inherited = passed_on(Some(link));
        }
    }
    write(format, &format.collection("events"), statements).await
}

/// Gives each matching document the lineage of the event that it names as its cause, and returns
/// the number of orphans. A document whose cause still exists also gets the `bus` label.
async fn inherit(
    format: &Format,
    collection: &Collection<Document>,
    mut filter: Document,
    (cause, lineage): (&str, &str),
    bus: Option<&String>,
) -> Result<u64> {
    filter.insert(cause, doc! { "$type": "string" });
    let found = collection.find(filter).projection(doc! { "cause": format!("${cause}") }).await?;
    let (mut pages, mut orphans) = (found.chunks(PAGE), 0);
    while let Some(page) = pages.next().await {
        let page = page.into_iter().collect::<Result<Vec<_>, _>>()?;
        let links =
            read_links(format, &page.iter().filter_map(|it| text(it, "cause")).collect()).await?;
        let statement = |document: &Document| {
            let link = links.get(document.get_str("cause").unwrap_or_default());
            let mut labels = passed_on(link);
            labels.extend(link.and(bus).cloned());
            orphans += u64::from(labels.contains(ORPHAN));
            let same = doc! { "_id": document.get("_id"), cause: document.get("cause") };
            Statement::all(
                same,
                doc! { "$addToSet": { lineage: { "$each": Bson::from_iter(labels) } } },
            )
        };
        write(format, collection, page.iter().map(statement).collect()).await?;
    }
    Ok(orphans)
}

async fn share(
    format: &Format,
    SharedLineage { label, lineage, is_mixed }: SharedLineage,
) -> Result<()> {
    let put = doc! { "$set": { "lineage": Bson::from_iter(lineage), "mixed": is_mixed }, "$currentDate": { "usedAt": true } };
    Ok(format
        .collection("lineages")
        .update_one(doc! { "_id": label }, put)
        .upsert(true)
        .await
        .map(drop)?)
}

fn passed_on(cause: Option<&Link>) -> Lineage {
    match cause {
        Some(Link { own, lineage, .. }) => {
            own.iter().chain(lineage.iter().flatten()).cloned().collect()
        }
        None => Lineage::from([ORPHAN.into()]),
    }
}

async fn read_links(format: &Format, ids: &BTreeSet<String>) -> Result<HashMap<String, Link>> {
    let fields = doc! { "key": 1, "tenant": 1, "causationId": 1, "lineage": 1 };
    let events = format.collection("events");
    let found =
        events.find(doc! { "_id": { "$in": Bson::from_iter(ids) } }).projection(fields).await?;
    let link = |event: Document| {
        let labels =
            |all: &Vec<Bson>| all.iter().filter_map(|it| Some(it.as_str()?.to_owned())).collect();
        let link = Link {
            cause: text(&event, "causationId"),
            own: lineage::own_labels(event.get_str("key").ok(), event.get_str("tenant").ok())
                .collect(),
            lineage: event.get_array("lineage").ok().map(labels),
        };
        (text(&event, "_id").unwrap_or_default(), link)
    };
    Ok(found.map_ok(link).try_collect().await?)
}

async fn write(
    format: &Format,
    collection: &Collection<Document>,
    mut statements: Vec<Statement>,
) -> Result<()> {
    let session = &mut causal_session(format.db.client()).await?;
    let conn = &mut Conn { session, in_transaction: false };
    while !statements.is_empty() {
        let page = statements.drain(..PAGE.min(statements.len())).collect();
        update(conn, (format.db.name(), collection.name()), page).await?;
    }
    Ok(())
}

fn text(document: &Document, field: &str) -> Option<String> {
    document.get_str(field).ok().map(Into::into)
}
