//! Finding the mail of a key, an event or a correlation, in every queue.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::jobs::{explained, with_data};
use crate::mail::audit::{About, Entry};
use crate::mail::{Job, JobId, JobState, Outbox};
use crate::operations::admin::READS_AT_ONCE;
use crate::operations::search::{FoundMail, MailSearch};
use crate::operations::views::{PurgedJob, each};
use crate::operations::{Admin, Answer};
use crate::{Result, limits};

/// How many mails are explained, and how many purged ones are shown.
const SHOWN: usize = 50;
/// The most events whose audit trails are read. Each takes one query.
const EVENTS_TRAILED: usize = 200;

impl<S: Send + 'static> Admin<S> {
    /// Finds the mail that `search` describes. Mail that is neither accepted nor cancelled is
    /// listed first, and within each group the latest comes first.
    pub(in crate::operations) async fn find_mail(
        &self,
        search: MailSearch<'_>,
    ) -> Answer<FoundMail> {
        let mut found = FoundMail::default();
        let Some(outbox) = &self.outbox else { return Ok(found) };
        let queues = outbox.every_queue().await?;
        let mut jobs = outbox.get_all(Vec::from_iter(search.job.map(JobId::from))).await?;
        if let Some(id) = search.correlation {
            jobs.extend(of_correlation(outbox, id, &mut found).await?);
        }
        for queue in &queues {
            jobs.extend(of_events(queue, search.event_ids, &mut found.notes).await?);
        }
        jobs.retain(|job| {
            search.subscriber.is_none() || job.subscriber.as_deref() == search.subscriber
        });
        let has_ended =
            |job: &Job| [JobState::Accepted, JobState::Cancelled].contains(&job.state());
        jobs.sort_by_cached_key(|job| (has_ended(job), Reverse((job.enqueued_at, job.id.clone()))));
        jobs.dedup_by(|a, b| a.id == b.id);
        if jobs.len() > SHOWN {
            let open = jobs[SHOWN..].iter().filter(|job| !has_ended(job)).count();
            found.notes.push(format!(
                "{} older mails are not shown, of which {open} are waiting, failed or in doubt.",
                jobs.len() - SHOWN
            ));
            jobs.truncate(SHOWN);
        }
        for (job, view) in jobs.iter().zip(with_data(outbox, &jobs).await?) {
            let queue = queues.iter().find(|it| it.queue() == job.queue);
            found.mail.mail.push(explained(queue.unwrap_or(outbox), job, view).await?);
        }
        if outbox.has_trail() {
            add_purged(outbox, &search, &mut found).await?;
        }
        Ok(found)
    }

    /// The id of the event that caused the mail job `id`. The outer `None` means that neither the
    /// job nor its audit trail exists, and the inner `None` that the job has no known event.
    pub(in crate::operations) async fn event_of_mail(
        &self,
        id: &str,
    ) -> Answer<Option<Option<String>>> {
        let Some(outbox) = self.outbox.as_ref().filter(|_| id.len() <= limits::NAME_BYTES) else {
            return Ok(None);
        };
        Ok(match outbox.get_all(vec![id.into()]).await?.pop() {
            Some(job) => Some(job.event_id),
            None => outbox.trail(About::Job(id.into())).await?.pop().map(|entry| entry.event_id),
        })
    }
}

async fn of_correlation<S: Send + 'static>(
    outbox: &Outbox<S>,
    id: &str,
    found: &mut FoundMail,
) -> Result<Vec<Job>> {
    let Some(jobs) = outbox.of_correlation(id).await? else {
        found.notes.push("This outbox's store cannot find mail by its correlation id.".into());
        return Ok(Vec::new());
    };
    found.is_of_correlation = !jobs.is_empty();
    if jobs.len() >= limits::PAGE_ITEMS {
        found.notes.push(format!("Only {} mails of this correlation were looked at.", jobs.len()));
    }
    Ok(jobs)
}

/// The jobs that these events have caused. A result that fills a page may be truncated, so its
/// event ids are then split in halves and queried again.
async fn of_events<S: Send + 'static>(
    queue: &Outbox<S>,
    ids: &[String],
    notes: &mut Vec<String>,
) -> Result<Vec<Job>> {
    let mut unasked = Vec::from_iter(ids.chunks(limits::PAGE_ITEMS));
    let mut all = Vec::new();
    while let Some(ids) = unasked.pop() {
        let jobs = queue.of_events(&Vec::from_iter(ids.iter().map(String::as_str))).await?;
        match ids {
            _ if jobs.len() < limits::PAGE_ITEMS => {}
            [id] => {
                notes.push(format!("Only {} mails of the event {id:?} were looked at.", jobs.len()))
            }
            _ => {
                unasked.extend(ids.chunks(ids.len().div_ceil(2)));
                continue;
            }
        }
        all.extend(jobs);
    }
    Ok(all)
}

/// Adds the audit trails whose jobs are gone.
async fn add_purged<S: Send + 'static>(
    outbox: &Outbox<S>,
    search: &MailSearch<'_>,
    found: &mut FoundMail,
) -> Result<()> {
    if search.event_ids.len() > EVENTS_TRAILED {
        found.notes.push(format!(
            "Purged mail was looked for only among its latest {EVENTS_TRAILED} events."
        ));
    }
    // An entry without an event may belong to any event of its correlation.
    let correlations = search.latest.iter().map(|event| event.correlation_id.as_str());
    let correlations = BTreeSet::from_iter(correlations.chain(search.correlation));
    let mut trails = Vec::from_iter(search.job.map(|id| About::Job(id.into())));
    trails.extend(search.event_ids.iter().take(EVENTS_TRAILED).cloned().map(About::Event));
    trails.extend(correlations.into_iter().map(|id| About::Correlation(id.into())));
    let reads = Vec::from_iter(trails.into_iter().map(|about| outbox.trail(about)));
    let entries: Vec<Entry> = stream::iter(reads).buffered(READS_AT_ONCE).try_concat().await?;

    let events = HashSet::<&String>::from_iter(search.event_ids);
    let mut by_job = BTreeMap::<JobId, Vec<Entry>>::new();
    for entry in entries {
        let has_correlation = search.correlation == Some(&entry.correlation_id);
        found.is_of_correlation |= has_correlation;
        if has_correlation
            || search.job.is_some()
            || entry.event_id.as_ref().is_none_or(|id| events.contains(id))
        {
            let trail = by_job.entry(entry.job.clone()).or_default();
            if !trail.contains(&entry) {
                trail.push(entry);
            }
        }
    }
    let ids = Vec::from_iter(by_job.keys().cloned());
    for ids in ids.chunks(SHOWN) {
        for retained in outbox.get_all(ids.into()).await? {
            by_job.remove(&retained.id);
        }
    }
    let mut purged = Vec::from_iter(by_job);
    purged.sort_by_key(|(_, trail)| Reverse(trail.last().map(|entry| entry.at)));
    if purged.len() > SHOWN {
        found.notes.push(format!("{} older purged mails are not shown.", purged.len() - SHOWN));
    }
    let view =
        |(id, trail): (JobId, Vec<Entry>)| PurgedJob { id: id.to_string(), audit: each(trail) };
    found.mail.purged_mail = purged.into_iter().take(SHOWN).map(view).collect();
    Ok(())
}
