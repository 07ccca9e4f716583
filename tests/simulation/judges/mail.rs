//! Judges "Mail is never sent twice blindly" and "Mail outlives an outage".

use std::collections::{BTreeMap, HashMap, HashSet};

use relaybus::mail::{Job, JobState};
use relaybus::testing::simulation::Write;

use super::picture::Picture;
use super::{Commit, Verdict, ensure};
use crate::history::{Deed, Fact, Millis, Role, Who};

#[derive(Default)]
pub(super) struct Mails {
    mails: BTreeMap<String, Mail>,
    /// A process that freezes while it prepares a mail finds that timed out.
    ever_frozen: HashSet<Who>,
    /// The mails that are `sending`, each with the process that stored its checkpoint, and when.
    checkpoints: BTreeMap<String, (Who, Millis)>,
    /// Until when a process may have failed to store outcomes. `Fate` stands for every process.
    hindered_until: HashMap<Who, Millis>,
    /// When a mail last got anywhere, and when the provider last failed one.
    pub progress: Millis,
    pub last_fault: Option<Millis>,
}

struct Mail {
    job: Job,
    went_out: u32,
    /// How often it had gone out when an operator last decided about its doubt.
    excused: u32,
    was_refused: bool,
    was_rejected: bool,
}

impl Mails {
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.mails.values().map(|it| &it.job)
    }

    pub fn has_doubt(&self) -> bool {
        self.jobs().any(|job| job.state() == JobState::DeliveryUnknown)
    }

    pub fn see(&mut self, at: Millis, who: Who, fact: &Fact) -> Verdict {
        let (Fact::Refuses { job, .. } | Fact::HandOver { job } | Fact::WentOut { job }) = fact
        else {
            self.ever_frozen.extend(matches!(fact, Fact::Froze).then_some(who));
            let until = match fact {
                Fact::MailWriteMayFail { until } => *until,
                Fact::Thawed => at,
                _ => return Ok(()),
            };
            let latest = self.hindered_until.entry(who).or_default();
            *latest = until.max(*latest);
            return Ok(());
        };
        let mail = self.mails.get_mut(job.as_str());
        ensure!(mail.is_some(), "Atomic", "`{job}` has reached the provider, and is not committed");
        let mail = mail.unwrap();
        match fact {
            Fact::Refuses { is_for_good, .. } => {
                mail.was_refused = true;
                mail.was_rejected |= is_for_good;
                self.last_fault = Some(at);
            }
            Fact::HandOver { .. } => {
                let state = mail.job.state();
                ensure!(
                    state == JobState::Sending,
                    "Mail is never sent twice blindly",
                    "`{job}` was handed over while {state}"
                );
            }
            _ => {
                mail.went_out += 1;
                ensure!(
                    mail.went_out <= 1 + mail.excused,
                    "Mail is never sent twice blindly",
                    "`{job}` went out again"
                );
            }
        }
        Ok(())
    }

    pub fn see_commit(&mut self, picture: &Picture, commit: &Commit<'_>) -> Verdict {
        for write in commit.writes {
            let Write::Job(id, Some(after)) = write else { continue };
            let Some(mail) = self.mails.get_mut(id) else {
                let is_cause = |deed: &Deed| match deed {
                    Deed::Mailed { job } => *job == after.id,
                    Deed::Handled { events, .. } => {
                        after.event_id.as_ref().is_some_and(|id| events.contains(id))
                    }
                    _ => false,
                };
                ensure!(
                    commit.deeds().any(is_cause),
                    "Atomic",
                    "`{id}` has committed without its transaction"
                );
                let job = (**after).clone();
                self.mails.insert(
                    id.clone(),
                    Mail { job, went_out: 0, excused: 0, was_refused: false, was_rejected: false },
                );
                continue;
            };
            mail.see_change(after, commit.who, self.ever_frozen.contains(&commit.who))?;
            let moves = |job: &Job| (job.progress.attempts, job.progress.finished_at.is_some());
            if moves(&mail.job) != moves(after) {
                self.progress = commit.at;
            }
            mail.job.clone_from(after);
            if after.state() != JobState::Sending {
                self.checkpoints.remove(id);
            } else if !self.checkpoints.contains_key(id) {
                self.checkpoints.insert(id.clone(), (commit.who, commit.at));
                self.see_doubt(picture, id, commit.who)?;
            }
        }
        for deed in commit.deeds() {
            match deed {
                Deed::Mailed { job } => {
                    ensure!(
                        self.mails.contains_key(job.as_str()),
                        "Atomic",
                        "`{job}` has not committed with its transaction"
                    );
                }
                Deed::Handled { service, events }
                    if picture.mix.services[*service].id == "mailer" =>
                {
                    let id = &events[0];
                    let is_first =
                        picture.delivery(id, *service).is_some_and(|it| it.reopened.is_none());
                    let is_its = |it: &Write| matches!(it, Write::Job(_, Some(job)) if job.event_id.as_ref() == Some(id));
                    let is_due = is_first && picture.events[id].label.is_multiple_of(3);
                    ensure!(
                        !is_due || commit.writes.iter().any(is_its),
                        "Effectively once",
                        "`{id}` was completed without its mail"
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A crash can come at any moment, and would leave in doubt all that its process has `sending`.
    fn see_doubt(&self, picture: &Picture, id: &str, who: Who) -> Verdict {
        let hindered = [who, Who(Role::Fate, 0)]
            .map(|it| self.hindered_until.get(&it))
            .into_iter()
            .max()
            .flatten();
        let counts = |(by, at): &&(Who, Millis)| *by == who && Some(at) > hindered;
        let count = self.checkpoints.values().filter(counts).count();
        ensure!(
            count <= picture.mix.mail_concurrency,
            "Mail is never sent twice blindly",
            "with `{id}`, a crash of {who} would leave {count} mails in doubt"
        );
        Ok(())
    }
}

impl Mail {
    fn see_change(&mut self, after: &Job, who: Who, has_frozen: bool) -> Verdict {
        let (id, from, to) = (&after.id, self.job.state(), after.state());
        if who.0 == Role::Operator && from == JobState::DeliveryUnknown && to != from {
            self.excused = self.went_out;
        }
        let may_have_gone = self.went_out > self.excused;
        match to {
            JobState::Accepted => {
                ensure!(
                    self.went_out > 0,
                    "Nothing is lost or stranded",
                    "`{id}` is accepted, and never went out"
                );
            }
            JobState::Queued | JobState::Failed | JobState::Cancelled => {
                ensure!(
                    !may_have_gone,
                    "Mail is never sent twice blindly",
                    "`{id}` is {to}, and has gone out"
                );
            }
            _ => {}
        }
        if to == JobState::Failed && from != to && who.0 == Role::Worker {
            let has_crashed = after.progress.crashes > 0;
            ensure!(
                self.was_rejected || has_crashed,
                "Mail outlives an outage",
                "`{id}` has failed, and was never rejected"
            );
        }
        if from == JobState::Queued && after.progress.attempts > self.job.progress.attempts {
            ensure!(
                self.was_refused || has_frozen,
                "Mail outlives an outage",
                "`{id}` has spent an attempt on an outage"
            );
        }
        if after.progress.attempts > self.job.progress.attempts {
            self.was_refused = false;
        }
        Ok(())
    }
}
