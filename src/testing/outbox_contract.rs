//! What every [`OutboxStore`] must do. Run [`check`] on a store of your own.

use std::time::Duration;

use super::ManualClock;
use crate::common::lineage::Label;
use crate::mail::store::{Claim, Count, JobGuard, Lane, OutboxStore, Update};
use crate::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use crate::mail::{
    Job, JobId, JobState, Mail, MailBuilder, MailPause, Outbox, Priority, Progress, Resolution,
    Scope,
};
use crate::{Clock, Error, Result, Worker};

const MINUTE: Duration = Duration::from_secs(60);

/// Checks that `store` keeps the contract. The store must be empty, and must follow `clock`.
/// Transactions are not covered, since each store begins and ends them in its own way.
///
/// # Panics
/// If the store breaks the contract.
pub async fn check<T: OutboxStore + Clone>(store: T, clock: ManualClock) -> Result<()> {
    check_each(|| store.clone(), clock).await
}

/// Like [`check`], but for a store that serves only one queue. `new_store` is called for each
/// queue.
///
/// # Panics
/// If the store breaks the contract.
pub async fn check_each<T: OutboxStore + Clone>(
    new_store: impl Fn() -> T,
    clock: ManualClock,
) -> Result<()> {
    let case = async |queue: &'static str| {
        let store = new_store();
        let outbox = Outbox::builder(store.clone()).queue(queue).sender("from@example.com").await?;
        Ok::<_, Error>(Case { store, clock: clock.clone(), queue, outbox })
    };
    case("keys").await?.a_key_is_taken_once().await?;
    case("claims").await?.a_job_is_leased_once_and_in_order().await?;
    case("fencing").await?.guards_fence_off_an_old_holder().await?;
    case("recovery").await?.the_checkpoint_decides_what_an_expiry_means().await?;
    case("gates").await?.pauses_hold().await?;
    case("bookings").await?.bookings_follow_each_other().await?;
    case("policy").await?.a_policy_is_replaced_by_revision().await?;
    case("finished").await?.finished_jobs_are_listed_and_purged().await
}

struct Case<T: OutboxStore> {
    store: T,
    clock: ManualClock,
    queue: &'static str,
    outbox: Outbox<T::Session>,
}

fn mail(subject: &str) -> MailBuilder {
    Mail::with_subject(subject).text("$text").to("to@example.com")
}

impl<T: OutboxStore> Case<T> {
    async fn add(&self, mail: MailBuilder) -> Result<JobId> {
        self.clock.advance(Duration::from_millis(1));
        Ok(self.outbox.send(mail.build()?).await?.id)
    }

    async fn job(&self, id: &JobId) -> Result<Job> {
        Ok(self
            .store
            .get(std::slice::from_ref(id))
            .await?
            .pop()
            .expect("a job that was inserted is gone"))
    }

    async fn claim(&self, token: &str, count: usize, bytes: usize) -> Result<Vec<Job>> {
        let now = self.clock.now();
        let lanes = vec![(Lane::new(None, Priority::Normal), count)];
        let claim = Claim {
            queue: self.queue.into(),
            lanes,
            bytes,
            now,
            token: token.into(),
            until: now + MINUTE,
        };
        self.store.claim(&claim).await
    }

    async fn drain(&self, transport: &MemoryTransport) -> Result<Vec<String>> {
        Worker::from(self.outbox.worker(transport.clone()).concurrency(1)).drain().await?;
        Ok(transport.sent().into_iter().map(|message| message.subject).collect())
    }

    async fn a_key_is_taken_once(self) -> Result<()> {
        let keyed = |subject| {
            mail(subject)
                .idempotency_key("key")
                .tenant("$tenant.a:b")
                .correlation_id("c")
                .about("ada")
        };
        let mails =
            [keyed("one"), keyed("one"), keyed("other"), mail("free")].map(MailBuilder::build);
        let answers = self.outbox.send_all(mails.into_iter().collect::<Result<_>>()?).await?;
        let duplicates =
            Vec::from_iter(answers.iter().map(|answer| answer.as_ref().ok().map(|e| e.duplicate)));
        assert_eq!(duplicates, [Some(false), Some(true), None, Some(false)]);

        let first = self.job(&self.add(keyed("one")).await?).await?;
        assert_eq!(
            (first.tenant.as_deref(), first.correlation_id.as_str()),
            (Some("$tenant.a:b"), "c")
        );
        let labels = Vec::from_iter(first.lineage.clone().unwrap_or_default());
        assert!(labels.contains(&Label::Subject.of("ada")), "a job must keep its lineage");
        let found = self.store.of_lineage(&labels[..1], None, 10).await?;
        assert!(
            found.is_none_or(|jobs| jobs.iter().any(|job| job.id == first.id)),
            "a job must be found by its lineage"
        );
        let copy = Job {
            id: "copy".into(),
            expires_at: Some(first.enqueued_at + MINUTE),
            max_attempts: Some(2),
            ..first
        };
        assert_eq!(self.store.insert(None, std::slice::from_ref(&copy)).await?, [None]);
        assert!(self.job(&copy.id).await? == copy, "a job must come back as it went in");

        self.drain(&MemoryTransport::new()).await?;
        for (days, is_duplicate) in [(29, true), (1, false)] {
            self.clock.advance(days * 24 * 60 * MINUTE);
            self.outbox.purge().await?;
            let again = self.outbox.send(keyed("one").build()?).await?;
            assert_eq!(again.duplicate, is_duplicate, "a key holds for 30 days");
        }
        Ok(())
    }

    async fn a_job_is_leased_once_and_in_order(self) -> Result<()> {
        let later = self.add(mail("later").scheduled_at(self.clock.now() + MINUTE)).await?;
        let mut ids = Vec::new();
        for _ in 0..12 {
            ids.push(self.add(mail("now")).await?);
        }
        let has_lanes = self.store.has_lanes();
        let soonest = self.job(&ids[0]).await?.progress.due_at;
        let mut expected = vec![(Lane::new(None, Priority::Normal), soonest)];
        if has_lanes {
            self.add(mail("urgent").priority(Priority::High).tenant("t")).await?;
            expected.push((Lane::new(Some("t".into()), Priority::High), self.clock.now()));
        }
        let mut lanes = self.store.lanes(self.queue).await?;
        lanes.sort();
        assert_eq!(lanes, expected);

        let id_of = |jobs: Vec<Job>| Vec::from_iter(jobs.into_iter().map(|job| job.id));
        assert_eq!(id_of(self.claim("first", 2, usize::MAX).await?), ids[..2]);
        assert_eq!(id_of(self.claim("small", 2, 1).await?), ids[2..3], "the limit on bytes");
        let (a, b) =
            tokio::try_join!(self.claim("a", 99, usize::MAX), self.claim("b", 99, usize::MAX))?;
        let mut raced = id_of([a, b].concat());
        raced.sort();
        assert_eq!(raced, ids[3..], "racing claims share the due jobs");

        let now = self.clock.now();
        let mut counts = Vec::new();
        for which in
            [Count::Due(now), Count::Delayed(now), Count::Leased, Count::In(JobState::Queued)]
        {
            counts.push(self.store.count(self.queue, which, 13).await?);
        }
        assert_eq!(
            counts,
            [has_lanes.into(), 1, 12, 13],
            "counts, the last of which stops at its limit"
        );
        self.clock.advance(MINUTE);
        assert_eq!(
            id_of(self.claim("last", 99, usize::MAX).await?),
            [later],
            "an expired lease is not claimed"
        );
        Ok(())
    }

    async fn guards_fence_off_an_old_holder(self) -> Result<()> {
        let id = self.add(mail("fenced")).await?;
        let claimed = self.claim("mine", 1, 1).await?.remove(0).progress;
        let update =
            |guard| Update::new(id.clone(), guard, Progress { attempts: 7, ..claimed.clone() });
        let leases = ["mine", "theirs"].map(|token| (id.clone(), token.to_owned()));
        let renew = async |at: usize| {
            self.store
                .renew(&leases[at..=at], self.clock.now(), self.clock.now() + 2 * MINUTE)
                .await
        };
        assert_eq!([renew(1).await?, renew(0).await?], [[false], [true]]);
        self.clock.advance(MINUTE);
        assert_eq!(self.store.expired(self.queue, self.clock.now(), 9).await?, []);
        self.clock.advance(MINUTE);
        assert_eq!(renew(0).await?, [false], "an expired lease is never renewed");
        assert_eq!(self.store.expired(self.queue, self.clock.now(), 9).await?.len(), 1);

        let stale = [
            JobGuard::Token("theirs".into()),
            JobGuard::LiveLease("mine".into(), self.clock.now()),
            JobGuard::Revision(claimed.revision.clone()),
        ];
        assert_eq!(self.store.update(&stale.map(update)).await?, [false; 3]);
        let mut settle =
            Update::new(id.clone(), JobGuard::Token("mine".into()), claimed.clone().waiting());
        settle.drop_data = true;
        for _ in 0..2 {
            assert_eq!(
                self.store.update(std::slice::from_ref(&settle)).await?,
                [true],
                "safe to repeat"
            );
        }
        let job = self.job(&id).await?;
        assert_eq!((job.progress, job.data), (settle.progress, None));
        Ok(())
    }

    async fn the_checkpoint_decides_what_an_expiry_means(self) -> Result<()> {
        let before = self.add(mail("before")).await?;
        let after = self.add(mail("after")).await?;
        let claimed = self.claim("dead", 2, usize::MAX).await?.remove(1).progress;
        let checkpoint = Progress { state: JobState::Sending, ..claimed };
        self.store
            .update(&[Update::new(after.clone(), JobGuard::Token("dead".into()), checkpoint)])
            .await?;
        let transport = MemoryTransport::new();
        assert_eq!(self.drain(&transport).await?, [""; 0]);
        self.clock.advance(MINUTE);
        assert_eq!(self.drain(&transport).await?, ["before"]);
        assert_eq!(self.job(&before).await?.progress.attempts, 1);
        assert_eq!(self.job(&after).await?.state(), JobState::DeliveryUnknown);

        self.clock.advance(999 * 24 * 60 * MINUTE);
        assert_eq!(self.outbox.purge().await?.jobs, 1);
        self.outbox.resolve(&after, Resolution::SendAgain).await?;
        assert_eq!(self.drain(&transport).await?, ["before", "after"]);
        Ok(())
    }

    async fn pauses_hold(self) -> Result<()> {
        let transport = MemoryTransport::new();
        let tenant = Scope::Tenant("a/b".into());
        self.add(mail("other")).await?;
        if !self.store.has_lanes() {
            assert!(self.outbox.pause(tenant).await.is_err());
            self.outbox.pause_for(Scope::Queue, MINUTE).await?;
            assert_eq!(self.drain(&transport).await?, [""; 0]);
            self.clock.advance(MINUTE);
            assert_eq!(self.drain(&transport).await?, ["other"]);
            return Ok(());
        }
        self.add(mail("tenant").tenant("a/b")).await?;
        self.outbox.pause(tenant.clone()).await?;
        self.outbox.pause_for(tenant.clone(), MINUTE).await?;
        self.outbox.pause_for(Scope::Queue, MINUTE).await?;
        let pauses = [(Scope::Queue, Some(self.clock.now() + MINUTE)), (tenant.clone(), None)];
        let stored = self.outbox.stats().await?.pauses.into_iter();
        assert_eq!(
            Vec::from_iter(stored.map(|MailPause { scope, until, .. }| (scope, until))),
            pauses
        );
        assert_eq!(self.store.gates("gate", self.clock.now()).await?.pauses, [], "another queue's");
        assert_eq!(self.drain(&transport).await?, [""; 0]);
        self.clock.advance(MINUTE);
        assert_eq!(self.drain(&transport).await?, ["other"]);
        self.outbox.resume(tenant).await?;
        assert_eq!(self.drain(&transport).await?, ["other", "tenant"]);
        Ok(())
    }

    async fn bookings_follow_each_other(self) -> Result<()> {
        let now = self.clock.now();
        let later = now + Duration::from_micros(1500);
        for (seen, last_start) in [(None, now), (Some(now), later)] {
            let book = || self.store.book(self.queue, seen, last_start);
            let (first, second) = tokio::try_join!(book(), book())?;
            assert!(first != second, "one of two bookings wins");
            assert_eq!(self.store.gates(self.queue, now).await?.last_start, Some(last_start));
        }
        Ok(())
    }

    async fn finished_jobs_are_listed_and_purged(self) -> Result<()> {
        let transport = MemoryTransport::new();
        let mut failed = Vec::new();
        for count in [3, 2] {
            for _ in 0..count {
                transport.fail_next(SendError::new(SendErrorKind::Rejected, "no"));
                failed.insert(0, self.add(mail("failed")).await?);
            }
            self.drain(&transport).await?;
        }
        let accepted = self.add(mail("accepted")).await?;
        self.drain(&transport).await?;
        let mut listed = Vec::new();
        let mut after = None;
        for _ in 0..3 {
            let page = self.outbox.list(JobState::Failed).limit(2).after(after).await?;
            listed.extend(page.items.into_iter().map(|job| job.id));
            after = page.next;
        }
        assert_eq!((listed, after), (failed.clone(), None));
        assert!(
            self.job(&accepted).await?.data.is_none() && self.job(&failed[0]).await?.data.is_some()
        );

        let mut purged = Vec::new();
        for hours in [23, 1, 6 * 24, 23 * 24] {
            self.clock.advance(hours * 60 * MINUTE);
            purged.push(self.outbox.purge().await?.jobs);
        }
        assert_eq!(purged, [0, 1, 5, 0]);
        Ok(())
    }

    async fn a_policy_is_replaced_by_revision(self) -> Result<()> {
        let mut policy = self.store.policy(None, self.queue).await?;
        policy.revision += 1;
        let replace = || self.store.replace_policy(self.queue, &policy);
        let (first, second) = tokio::try_join!(replace(), replace())?;
        assert!(first != second, "one of two writers wins");
        assert_eq!(self.store.policy(None, self.queue).await?, policy);
        Ok(())
    }
}
