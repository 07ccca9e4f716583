//! All that happens in a run, in one order: what the actors do and see, and what the database commits.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use relaybus::CancelOutcome;
use relaybus::mail::JobId;
use relaybus::testing::simulation::Write;

/// The time since the run began.
pub type Millis = i64;

/// What the server's clock shows when a run begins.
pub fn epoch() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_900_000_800)
}

pub fn millis_at(time: SystemTime) -> Millis {
    time.duration_since(epoch()).map_or_else(|early| -millis_of(early.duration()), millis_of)
}

pub fn millis_of(span: Duration) -> Millis {
    span.as_millis() as Millis
}

/// Which process did something, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Who(pub Role, pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Worker,
    Publisher,
    Operator,
    /// The simulation itself.
    Fate,
}

pub struct Entry {
    pub at: Millis,
    pub who: Who,
    pub fact: Fact,
}

#[derive(Debug)]
pub enum Fact {
    /// The rows of one commit, and its number.
    Commit(u64, Vec<Write>),
    /// The process is about to write the document with this number, which stands for a deed.
    Intends(u64, Deed),
    /// The transaction of that deed has been reported as committed, or as rolled back.
    Told {
        deed: u64,
        is_committed: bool,
    },
    /// A registration has returned. Services are named by their position.
    Registered {
        service: usize,
        types: &'static [&'static str],
    },
    /// A handler begins, with the id and the label of each event.
    Call {
        call: u64,
        service: usize,
        events: Vec<(String, u64)>,
        generation: u32,
    },
    /// A handler's cancellation has fired.
    AskedToStop {
        call: u64,
    },
    Return {
        call: u64,
        end: CallEnd,
    },
    /// A handler has said that its downstream is away, or the provider that it is down.
    Outage,
    /// A replay has written a page, in this generation.
    Replaying {
        service: usize,
        generation: u32,
    },
    /// A replay has returned, which was first asked for at this time.
    Replayed {
        service: usize,
        began: Millis,
    },
    Erasing {
        key: String,
    },
    /// An erasure has succeeded, or has said that it could not.
    Erased {
        key: String,
        began: Millis,
        is_whole: bool,
    },
    /// The provider fails a mail in a way that may cost an attempt.
    Refuses {
        job: JobId,
        is_for_good: bool,
    },
    HandOver {
        job: JobId,
    },
    WentOut {
        job: JobId,
    },
    /// A fault may keep a write of mail from being stored: one of this process, or after a failover one of any.
    MailWriteMayFail {
        until: Millis,
    },
    ShutdownBegins,
    ShutdownEnds,
    Froze,
    Thawed,
    Died,
    /// Only for a reader of the trace.
    Note(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallEnd {
    Success,
    /// The handler has asked for a wait that costs no attempt.
    PutOff,
    /// It has returned an error, or panicked.
    Failure,
    Dropped,
}

/// What a transaction has done, if it commits.
#[derive(Debug)]
pub enum Deed {
    /// Nothing but be a transaction, which must commit once however often it is tried.
    Business,
    /// A publish that began at this time. One that was cut off may have done nothing.
    Published {
        labels: Vec<u64>,
        began: Millis,
        is_certain: bool,
    },
    Cancelled {
        event: String,
    },
    SetTimer {
        timer: TimerName,
        label: u64,
        due: Millis,
        service: Option<usize>,
    },
    /// In a transaction that began at this time or later.
    CancelledTimer {
        began: Millis,
        timer: TimerName,
        outcome: CancelOutcome,
    },
    /// Inserts into the intake, in a transaction that began at this time.
    Arrived {
        began: Millis,
    },
    /// A schedule has been set with this label, or removed.
    Scheduled {
        name: String,
        label: Option<u64>,
    },
    Mailed {
        job: JobId,
    },
    /// A transactional handler has had these events.
    Handled {
        service: usize,
        events: Vec<String>,
    },
    Hooked {
        service: usize,
        event: String,
    },
}

/// A key, and the name of one of its timers.
pub type TimerName = (String, &'static str);

/// The entries that the judges have yet to see.
#[derive(Default)]
pub struct History {
    entries: VecDeque<Entry>,
}

impl History {
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    /// Adds a row to its commit. Log lines cannot come between the rows of one.
    pub fn push_write(&mut self, at: Millis, who: Who, commit: u64, write: Write) {
        match self.entries.back_mut() {
            Some(Entry { fact: Fact::Commit(last, writes), .. }) if *last == commit => {
                writes.push(write)
            }
            _ => self.push(Entry { at, who, fact: Fact::Commit(commit, vec![write]) }),
        }
    }

    /// Strikes out the commits after this one, which a failover has taken back.
    pub fn roll_back_to(&mut self, kept: u64) {
        for entry in &mut self.entries {
            if matches!(entry.fact, Fact::Commit(commit, _) if commit > kept) {
                entry.fact = Fact::Note(format!("is rolled back later: {}", entry.fact));
            }
        }
    }

    pub fn has_no_commit(&self) -> bool {
        !self.entries.iter().any(|it| matches!(it.fact, Fact::Commit(..)))
    }

    /// Takes the entries before the first commit that could still be taken back.
    pub fn take_settled(&mut self, replicated: u64) -> Vec<Entry> {
        let is_open =
            |it: &Entry| matches!(it.fact, Fact::Commit(commit, _) if commit > replicated);
        let settled = self.entries.iter().position(is_open).unwrap_or(self.entries.len());
        self.entries.drain(..settled).collect()
    }
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?} {}", self.0, self.1).to_lowercase())
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>7} {:<12} {}", self.at, self.who, self.fact)
    }
}

/// It leaves out whatever is random in earnest, such as tokens.
impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Commit(_, writes) => {
                write!(f, "commits {}", Vec::from_iter(writes.iter().map(describe)).join("; "))
            }
            Self::Note(text) => f.write_str(text),
            other => write!(f, "{other:?}"),
        }
    }
}

fn describe(write: &Write) -> String {
    match write {
        Write::Event(id, None)
        | Write::Delivery(id, None)
        | Write::Job(id, None)
        | Write::Schedule(id, None)
        | Write::Intake(id, None) => {
            format!("{id} deleted")
        }
        Write::Event(id, Some(it)) => {
            let marks = marks([(it.is_cancelled, " cancelled"), (it.is_erased, " erased")]);
            format!("{id} {} of {:?} #{} {}{marks}", it.event_type, it.key, it.sequence, it.payload)
        }
        Write::Delivery(id, Some(it)) => {
            let time = match it.lease {
                Some((_, until)) => format!("until {}", millis_at(until)),
                None => format!("due {}", millis_at(it.due_at)),
            };
            let marks = marks([(it.is_suspect, " suspect"), (it.awaits_hook, " awaits its hook")]);
            let failure = it.failure.as_deref().unwrap_or("no failure");
            format!("{id} {} {time}, {} attempts, {failure}{marks}", it.state, it.attempts)
        }
        Write::Job(id, Some(job)) => {
            let it = &job.progress;
            let (due, until) = (millis_at(it.due_at), it.lease_until.map(millis_at));
            let failure = job.failure().map_or("no failure", |it| &it.code);
            format!(
                "{id} {} due {due} until {until:?}, {} attempts, {failure}",
                it.state, it.attempts
            )
        }
        Write::Schedule(name, Some(payload)) => format!("schedule {name} {payload}"),
        Write::Intake(id, Some(it)) => format!("intake {id} {it}"),
        Write::Document(id, _) => format!("document {id}"),
    }
}

fn marks<const N: usize>(marks: [(bool, &str); N]) -> String {
    marks.into_iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark).collect()
}
