//! Holds the history against the promises of `docs/guarantees.md`.
//!
//! The judges see only commits that no failover takes back. They keep their own [picture](picture) of the store, and
//! each looks at an entry before that has changed the picture.

mod calls;
mod deliveries;
mod erasure;
mod firing;
mod intake;
mod mail;
mod picture;
mod progress;
mod publishing;
mod rates;
mod ticks;
mod waiting;

use std::collections::HashMap;
use std::fmt;

use relaybus::testing::simulation::Write;

use self::calls::Calls;
use self::erasure::Erasures;
use self::firing::Firing;
use self::mail::Mails;
use self::picture::Picture;
pub use self::progress::Progress;
use self::publishing::Publishing;
use self::waiting::Waits;
use crate::history::{Deed, Entry, Fact, Millis, Who};
use crate::mix::Mix;

/// How far a process's measure of the server's time may be off.
const CLOCK_ERROR: Millis = 60;

/// A promise that has been broken.
#[derive(Debug)]
pub struct Violation {
    /// Its heading in `docs/guarantees.md`.
    pub promise: &'static str,
    pub text: String,
}

pub type Verdict = Result<(), Violation>;

/// Ends the judgement unless a condition holds. Name what is concerned in backquotes, and the trace shows its story.
macro_rules! ensure {
    ($condition:expr, $promise:literal, $($text:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::judges::Violation { promise: $promise, text: format!($($text)*) });
        }
    };
}
pub(crate) use ensure;

/// One commit, with the deeds that its documents stand for.
struct Commit<'c> {
    at: Millis,
    who: Who,
    writes: &'c [Write],
    deeds: Vec<(u64, Deed)>,
}

impl Commit<'_> {
    fn deeds(&self) -> impl Iterator<Item = &Deed> {
        self.deeds.iter().map(|(_, deed)| deed)
    }
}

pub struct Judges {
    pub picture: Picture,
    intended: HashMap<u64, Deed>,
    publishing: Publishing,
    firing: Firing,
    calls: Calls,
    erasures: Erasures,
    mails: Mails,
    waits: Waits,
}

impl Judges {
    pub fn new(mix: &Mix) -> Self {
        Self {
            picture: Picture::new(mix),
            intended: HashMap::new(),
            publishing: Publishing::default(),
            firing: Firing::default(),
            calls: Calls::default(),
            erasures: Erasures::default(),
            mails: Mails::default(),
            waits: Waits::default(),
        }
    }

    pub fn see(&mut self, Entry { at, who, fact }: Entry) -> Verdict {
        self.publishing.see(&self.picture, at, &fact)?;
        self.calls.see(&mut self.picture, at, who, &fact)?;
        self.erasures.see(&self.picture, &self.mails, at, &fact)?;
        self.mails.see(at, who, &fact)?;
        match fact {
            Fact::Intends(number, deed) => _ = self.intended.insert(number, deed),
            Fact::Outage => self.picture.last_outage = Some(at),
            Fact::Commit(_, writes) => self.see_commit(at, who, &writes)?,
            _ => {}
        }
        Ok(())
    }

    fn see_commit(&mut self, at: Millis, who: Who, writes: &[Write]) -> Verdict {
        let mut commit = Commit { at, who, writes, deeds: Vec::new() };
        for write in writes {
            if let Write::Document(id, _) = write
                && let Ok(number) = id.parse()
            {
                let deed = self.intended.remove(&number);
                ensure!(
                    deed.is_some(),
                    "Atomic",
                    "the transaction of `document {id}` has committed twice"
                );
                commit.deeds.extend(deed.map(|deed| (number, deed)));
            }
        }
        let picture = &self.picture;
        self.firing.see_deeds(&self.erasures, &commit)?;
        self.publishing.see_commit(picture, &mut self.firing, &commit)?;
        self.firing.see_writes(&self.erasures, &commit)?;
        deliveries::see_commit(picture, &commit)?;
        self.calls.see_commit(picture, &commit)?;
        self.erasures.see_commit(picture, &commit)?;
        self.mails.see_commit(picture, &commit)?;
        self.waits.see_commit(picture, &commit);
        self.picture.apply(&commit);
        Ok(())
    }

    /// The names of the schedules that owe no tick from before this time.
    pub fn schedules_up_to(&self, time: Millis) -> Vec<String> {
        let schedules = self.firing.ticks.schedules.iter();
        schedules.filter(|(_, it)| it.done_until >= time).map(|(name, _)| name.clone()).collect()
    }

    /// Whether anything still waits for an operator.
    pub fn needs_mending(&self) -> bool {
        self.picture.has_dead_letters() || self.mails.has_doubt()
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\" is broken: {}", self.promise, self.text)
    }
}
