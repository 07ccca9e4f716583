//! Races whose window is too narrow for chance. The network holds a call until another process has made a certain one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use relaybus::testing::simulation::{DeliverySeen, Write};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::actors::operator::Intervention;
use crate::chance::{chance, millis, one_of};
use crate::history::{Role, Who, millis_at};
use crate::mix::{Kind, Mix};
use crate::world::World;

/// No call is held for longer, since its caller would soon give it up.
const LONGEST_HOLD: Duration = Duration::from_secs(4);
/// For so long after a change of a subscription, a claim can still begin from the copy before it.
const STALENESS: Duration = Duration::from_millis(500);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Race {
    /// A claim's lease lands after a replay has looked for leases.
    ClaimAndReplay,
    /// An erasure has read its deliveries as finished, and a requeue or a rerun opens one before it writes.
    ErasureAndReopening,
    /// A lease expires while its extension is on the way, and an operator ends a follower before that lands.
    ExtensionAndCancellation,
}

impl Race {
    pub const ALL: &[Self] =
        &[Self::ClaimAndReplay, Self::ErasureAndReopening, Self::ExtensionAndCancellation];

    /// Gives a mix what the race needs. All else stays as it was drawn.
    pub fn prepare(self, mix: &mut Mix) {
        use Intervention::{Bury, Cancel, Erase, Requeue, Rerun, Resume};
        let interventions: &[_] = match self {
            Self::ClaimAndReplay => {
                mix.lease = mix.lease.max(2 * SECOND);
                &[(20, Rerun), (10, Resume)]
            }
            Self::ErasureAndReopening => {
                mix.operators = mix.operators.max(2);
                mix.keys = mix.keys.min(12);
                &[(20, Erase), (10, Cancel), (20, Requeue), (5, Rerun)]
            }
            Self::ExtensionAndCancellation => {
                mix.services.truncate(1);
                let service = &mut mix.services[0];
                (service.kind, service.concurrency) = (Kind::Tx, 1);
                (service.rate, service.tenant_rate) = (None, None);
                (mix.workers, mix.lease, mix.handler_time) = (1, SECOND, 400);
                (mix.keys, mix.unkeyed_share) = (1, 0.0);
                &[(40, Cancel), (20, Bury), (10, Resume)]
            }
        };
        mix.interventions.extend(interventions);
        mix.intervention_pause = one_of(&[100, 1000]);
        mix.race = Some(self);
    }

    /// The operator's call that lets the held one go on.
    fn release(self) -> &'static str {
        match self {
            Self::ClaimAndReplay => "set_replay_mark",
            Self::ErasureAndReopening => "apply",
            Self::ExtensionAndCancellation => "commit",
        }
    }
}

/// Holds one call at a time, so that all else goes on.
#[derive(Default)]
pub struct Trap {
    is_holding: AtomicBool,
    amended_until: AtomicI64,
    /// The end of the lease that was written last.
    lease_end: AtomicI64,
    released: Notify,
}

impl Trap {
    pub fn see_write(&self, write: &Write) {
        if let Write::Delivery(_, Some(DeliverySeen { lease: Some((_, until)), .. })) = write {
            self.lease_end.store(millis_at(*until), Relaxed);
        }
    }

    /// Sees each call. If that is to be held, it gives what to wait for.
    pub fn see(world: &Arc<World>, who: Who, call: &'static str) -> Option<BoxFuture<'static, ()>> {
        let (race, trap) = (world.mix.race?, &world.trap);
        if who.0 == Role::Operator && call == race.release() {
            trap.released.notify_waiters();
        } else if who.0 == Role::Operator && call == "amend" {
            world.set_until(&trap.amended_until, STALENESS);
        }
        let is_workers_write = who.0 == Role::Worker && call == "apply";
        let lease_left = world.time_until(&trap.lease_end);
        let is_wanted = match race {
            Race::ClaimAndReplay => {
                is_workers_write && world.time_until(&trap.amended_until).is_some() && chance(0.5)
            }
            Race::ErasureAndReopening => call == "store_contents",
            // A transaction is preceded by an extension if little more than three quarters of its lease are left.
            Race::ExtensionAndCancellation => {
                is_workers_write
                    && lease_left.is_some_and(|left| left < world.mix.lease.mul_f64(0.77))
            }
        };
        if !is_wanted || world.is_calm() || trap.is_holding.swap(true, Relaxed) {
            return None;
        }
        world.note(|| format!("has its next {call} held until an operator's {}", race.release()));
        let world = world.clone();
        // It is a task of no process, so that the trap opens again if the caller dies.
        let holding = tokio::spawn(async move {
            let (mix, trap) = (&world.mix, &world.trap);
            let longest = match race {
                Race::ExtensionAndCancellation => {
                    let left = lease_left.unwrap_or_default();
                    sleep(left).await;
                    mix.lease - left
                }
                _ => LONGEST_HOLD,
            };
            let _ = timeout(longest, trap.released.notified()).await;
            sleep(millis(0..=4 * mix.latency)).await;
            trap.is_holding.store(false, Relaxed);
        });
        Some(holding.map(drop).boxed())
    }
}
