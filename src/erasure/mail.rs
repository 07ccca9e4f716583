//! The part of an erasure that is in mail.

use std::collections::{BTreeSet, HashSet};
use std::time::SystemTime;

use super::pass::ErasurePass;
use super::scope::{ErasureScope, ErasureTarget};
use crate::Result;
use crate::common::erasure::Action;
use crate::common::lineage::Label;
use crate::mail::audit::About;
use crate::mail::{ErasableMail, Job, JobId, QueueScan};
use crate::store::PAYLOADS_AT_ONCE;

/// The jobs that a pass has dealt with, by location, id and enqueue time. Two outboxes may share
/// one store, so a job can be found twice. Two different stores may report the same location, so
/// the location and the id alone do not identify a job.
type Seen = HashSet<(String, JobId, SystemTime)>;

/// One pass over one outbox.
struct MailWalk<'w, S> {
    pass: &'w mut ErasurePass,
    scope: &'w ErasureScope<'w, S>,
    outbox: &'w dyn ErasableMail,
    seen: &'w mut Seen,
}

/// Continues a pass through every outbox in the scope.
pub(super) async fn walk_outboxes<S: Send + 'static>(
    pass: &mut ErasurePass,
    scope: &ErasureScope<'_, S>,
) -> Result<()> {
    let mut seen = Seen::new();
    for outbox in &scope.outboxes.open {
        let mut walk = MailWalk { pass, scope, outbox: &**outbox, seen: &mut seen };
        // The bus's migration and its purges see only the mail in its own database. Mail elsewhere
        // may lack a lineage, or refer to one that has been purged, so the index cannot find all of
        // it.
        let has_all_lineages =
            scope.operator.is_none() || scope.outboxes.is_beside_bus(&outbox.location());
        if !(walk.by_index().await? && has_all_lineages) {
            walk.by_reading_all().await?;
        }
        walk.erase_trails().await?;
    }
    Ok(())
}

impl<S: Send + 'static> MailWalk<'_, S> {
    /// Whether a job is known to come from a handler of another bus than the erasure's.
    fn is_from_other_bus(&self, job: &Job) -> bool {
        let own = self.scope.operator.map(|operator| operator.home().location());
        own.zip(bus_of(job)).is_some_and(|(own, bus)| own != bus)
    }

    /// Handles the jobs that the store's lineage index finds. Returns false if the store has no
    /// such index, or if there are no labels to look up.
    async fn by_index(&mut self) -> Result<bool> {
        for (labels, is_mixed) in self.pass.pages_of_labels() {
            let mut after = None;
            loop {
                let Some(jobs) = self.outbox.of_lineage(labels.clone(), after).await? else {
                    return Ok(false);
                };
                after = jobs.last().map(|job| job.id.clone());
                if after.is_none() {
                    break;
                }
                self.erase_jobs(jobs, is_mixed).await?;
            }
        }
        Ok(!self.pass.labels.is_empty())
    }

    async fn by_reading_all(&mut self) -> Result<()> {
        let events = HashSet::<String>::from_iter(
            self.pass.findings.events.iter().map(|event| event.id.clone()),
        );
        let mut scan = QueueScan::default();
        while let Some(mut jobs) = self.outbox.next_page(&mut scan).await? {
            if let ErasureTarget::Address(address) = &self.scope.target {
                let named = self.outbox.naming(address, jobs).await?;
                self.erase_jobs(named, false).await?;
                continue;
            }
            // A job of format 2 has no lineage, so it can be matched only by its event and its
            // tenant.
            let has = |job: &Job, is_mixed| {
                let tenant = job.tenant.as_deref().map(|tenant| Label::Tenant.of(tenant));
                job.lineage
                    .iter()
                    .flatten()
                    .chain(&tenant)
                    .any(|label| self.pass.labels.get(label) == Some(&is_mixed))
            };
            let own = Vec::from_iter(jobs.extract_if(.., |job| {
                has(job, false) || event_without_lineage(job).is_some_and(|id| events.contains(id))
            }));
            let mut mixed = Vec::from_iter(jobs.extract_if(.., |job| has(job, true)));
            jobs.retain(|job| !self.is_from_other_bus(job));
            mixed.extend(untraceable(self.scope, jobs).await?);
            self.erase_jobs(own, false).await?;
            self.erase_jobs(mixed, true).await?;
        }
        Ok(())
    }

    /// Erases the jobs that this pass has not seen yet. In an erasure by key, mail from another bus
    /// is treated as mixed and left to the operator's decision, since that bus may use the same key
    /// for another person.
    async fn erase_jobs(&mut self, mut jobs: Vec<Job>, is_mixed: bool) -> Result<()> {
        let location = self.outbox.location();
        jobs.retain(|job| self.seen.insert((location.clone(), job.id.clone(), job.enqueued_at)));
        let is_by_key = matches!(self.scope.target, ErasureTarget::Named(Label::Key, _));
        let mixed = Vec::from_iter(
            jobs.extract_if(.., |job| is_mixed || is_by_key && self.is_from_other_bus(job)),
        );
        for (jobs, is_mixed) in [(jobs, false), (mixed, true)] {
            if !jobs.is_empty() {
                self.pass
                    .findings
                    .add(self.outbox.erase(jobs, is_mixed, &self.pass.terms).await?)?;
            }
        }
        Ok(())
    }

    /// Erases the failure texts in the audit trails. A trail outlasts its job, and can then no
    /// longer be listed for the operator to decide on. So the texts of mixed trails are erased too,
    /// unless the erasure exempts all mixed items. A job that is exempted by its id keeps its own
    /// copy of those texts.
    async fn erase_trails(&self) -> Result<()> {
        if self.pass.terms.action != Action::Erase {
            return Ok(());
        }
        let takes_mixed = self.pass.terms.takes_other_mixed != Some(false);
        let labels = self.pass.labels.iter().filter(|(_, is_mixed)| takes_mixed || !**is_mixed);
        let events = self.pass.findings.events.iter().map(|event| About::Event(event.id.clone()));
        let trails =
            Vec::from_iter(labels.map(|(label, _)| About::Lineage(label.clone())).chain(events));
        for trails in trails.chunks(PAYLOADS_AT_ONCE) {
            self.outbox.erase_trails(trails.into()).await?;
        }
        Ok(())
    }
}

fn bus_of(job: &Job) -> Option<&str> {
    Label::Bus.among(job.lineage.iter().flatten()).next()
}

/// The id of the event that caused a job, if the job is of format 2 and no bus's migration has
/// filled in its lineage.
fn event_without_lineage(job: &Job) -> Option<&String> {
    job.event_id.as_ref().filter(|_| bus_of(job).is_none())
}

/// Returns the jobs whose event or shared lineage has been purged from the bus, so that they may be
/// anybody's. That can happen because a purge cannot see which of those the mail outside the bus's
/// database still refers to.
async fn untraceable<S: Send + 'static>(
    scope: &ErasureScope<'_, S>,
    mut jobs: Vec<Job>,
) -> Result<Vec<Job>> {
    let Some(operator) = scope.operator else { return Ok(Vec::new()) };
    // Format 2 had no subjects.
    let needs_events = !matches!(scope.target, ErasureTarget::Named(Label::Subject, _));
    let event_of = |job: &Job| event_without_lineage(job).filter(|_| needs_events).cloned();
    let shared_of = |job: &Job| {
        Vec::from_iter(
            Label::Shared.among(job.lineage.iter().flatten()).map(|id| Label::Shared.of(id)),
        )
    };
    let (events, shared) = (
        Vec::from_iter(jobs.iter().filter_map(event_of)),
        BTreeSet::from_iter(jobs.iter().flat_map(shared_of)),
    );
    if events.is_empty() && shared.is_empty() {
        return Ok(Vec::new());
    }
    let stored = operator.still_stored(events, shared.into_iter().collect()).await?;
    jobs.retain(|job| {
        event_of(job).into_iter().chain(shared_of(job)).any(|needed| !stored.contains(&needed))
    });
    Ok(jobs)
}
