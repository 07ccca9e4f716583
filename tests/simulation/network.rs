//! A process's way to the database. It also picks the moment of most crashes and freezes, which is in a call.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use relaybus::testing::simulation::{Cut, Fate, MemoryDatabase, Network};

use crate::chance::{chance, millis, one_of, weighted};
use crate::history::{Fact, millis_of};
use crate::race::Trap;
use crate::world::{Node, World};

/// The calls of the protocol's steps, of which a seed makes some fail often. The most important are here twice.
pub const CALLS: &[&str] = &[
    "apply",
    "apply",
    "commit",
    "commit",
    "abort",
    "kill",
    "scan",
    "heads",
    "heads",
    "open_rows",
    "prefixes",
    "leased",
    "rows",
    "events",
    "expired",
    "subscriptions",
    "insert_rows",
    "limits",
    "book_starts",
    "amend",
    "delete_timers",
    "take_firing_lease",
    "due",
    "park",
    "arrivals",
    "advance_schedules",
    "search",
    "store_contents",
    "update_mail",
    "lease_mail",
];

/// Calls at which a frozen process would do the most harm by waking.
pub const CUES: &[&str] =
    &["set_replay_mark", "replay_mark", "kill", "store_contents", "delete_timers", "update_mail"];

const MILLI: Duration = Duration::from_millis(1);
/// The caller of a slower call may give it up.
const SLOW_CALL: Duration = Duration::from_secs(1);
const NEVER: Duration = Duration::from_secs(1 << 24);

struct Wire {
    world: Arc<World>,
    node: Arc<Node>,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Drop(Cut),
    SlowRequest,
    SlowWrite,
    SlowAnswer,
    Freeze,
    Crash,
    Failover,
}

const FAULTS: &[(u32, Fault)] = &[
    (10, Fault::Drop(Cut::Request)),
    (10, Fault::Drop(Cut::Halfway)),
    (10, Fault::Drop(Cut::Answer)),
    (20, Fault::SlowRequest),
    (10, Fault::SlowWrite),
    (20, Fault::SlowAnswer),
    (6, Fault::Freeze),
    (3, Fault::Crash),
    (2, Fault::Failover),
];

pub fn connect(world: &Arc<World>, node: &Arc<Node>) -> MemoryDatabase {
    world.database.through(Wire { world: world.clone(), node: node.clone() })
}

impl Network for Wire {
    fn fate(&self, call: &'static str) -> Fate {
        let Self { world, node } = self;
        if node.process.is_dead() {
            return Fate { there: NEVER, ..Fate::default() };
        }
        if world.mix.cue == Some(call) {
            world.cue.notify_waiters();
        }
        let latency = || Duration::from_millis(fastrand::u64(..=world.mix.latency));
        let mut fate = Fate { there: latency(), back: latency().max(MILLI), ..Fate::default() };
        fate.lag = world.time_until(&world.lag_until).unwrap_or_else(latency);
        // The driver waits for a primary, and a call on a dead link fails or gets through late.
        fate.there += world.time_until(&world.election_until).unwrap_or_default();
        if let Some(left) = world.time_until(&node.cut_off_until) {
            fate.cut = chance(0.8).then_some(Cut::Request);
            fate.there += if fate.cut.is_some() { left.min(millis(1..=5000)) } else { left };
        }
        let share = if world.mix.weak_calls.contains(&call) { 0.15 } else { world.mix.fault_share };
        let fault = (!world.is_calm() && chance(share)).then(|| weighted(FAULTS));
        fault.inspect(|fault| self.inflict(*fault, &mut fate));
        world.note(|| {
            format!(
                "calls {call}{}",
                fault.map_or(String::new(), |it| format!(" and meets {it:?}: {fate:?}"))
            )
        });
        let time = fate.there + fate.halfway + fate.lag + fate.back;
        if call == "update_mail" && (fate.cut.is_some() || time > SLOW_CALL) {
            world.record(Fact::MailWriteMayFail { until: world.now() + millis_of(time) });
        }
        fate
    }

    fn hold(&self, call: &'static str) -> Option<BoxFuture<'static, ()>> {
        Trap::see(&self.world, self.node.who, call)
    }

    fn hint_delay(&self) -> Option<Duration> {
        (!chance(self.world.mix.lost_hint_share)).then(|| millis(0..=200))
    }

    fn may_kill_sessions(&self) -> bool {
        self.world.mix.may_kill_sessions
    }
}

impl Wire {
    fn inflict(&self, fault: Fault, fate: &mut Fate) {
        let Self { world, node } = self;
        let long = millis(20..=3 * millis_of(world.mix.lease) as u64);
        match fault {
            Fault::Drop(cut) => fate.cut = Some(cut),
            Fault::SlowRequest => fate.there += long,
            Fault::SlowWrite => fate.halfway = long.min(Duration::from_secs(2)),
            Fault::SlowAnswer => fate.back += long,
            // Before the server has the request, or just after.
            Fault::Freeze | Fault::Crash => {
                fate.there = one_of(&[Duration::ZERO, MILLI]);
                if matches!(fault, Fault::Crash) {
                    world.kill(node)
                } else {
                    world.freeze(node, long)
                }
            }
            Fault::Failover => {
                fate.lag += 5 * MILLI;
                let (world, wait) = (world.clone(), fate.there + millis(1..=8));
                tokio::spawn(async move {
                    tokio::time::sleep(wait).await;
                    world.fail_over(millis(0..=500));
                });
            }
        }
    }
}
