//! The faults that come at any time, and not in a call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use crate::chance::{millis, one_of, weighted};
use crate::history::millis_of;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disaster {
    Crash,
    Freeze,
    Shutdown,
    Partition,
    ClockJump,
    Failover,
    /// The primary loses its majority for a while, and then steps down.
    Rollback,
    DownstreamOutage,
    ProviderOutage,
}

impl Disaster {
    pub const ALL: &[(u32, Self)] = &[
        (4, Self::Crash),
        (4, Self::Freeze),
        (3, Self::Shutdown),
        (2, Self::Partition),
        (1, Self::ClockJump),
        (1, Self::Failover),
        (2, Self::Rollback),
        (1, Self::DownstreamOutage),
        (1, Self::ProviderOutage),
    ];
}

pub async fn wreak(world: Arc<World>) {
    while !world.mix.disasters.is_empty() {
        sleep(Duration::from_millis(fastrand::u64(..world.mix.disaster_pause))).await;
        let nodes = world.live_nodes();
        if world.is_calm() {
            return;
        } else if nodes.is_empty() {
            continue;
        }
        let (disaster, node) = (weighted(&world.mix.disasters), one_of(&nodes));
        let span = Duration::from_millis(fastrand::u64(..4 * millis_of(world.mix.lease) as u64));
        world.note(|| {
            format!("brings {disaster:?}, to {} and for {span:?} where that counts", node.who)
        });
        match disaster {
            Disaster::Crash => world.kill(&node),
            Disaster::Freeze => world.freeze(&node, span),
            Disaster::Shutdown => node.stop.cancel(),
            Disaster::Partition => world.set_until(&node.cut_off_until, span),
            Disaster::ClockJump => _ = node.skew.fetch_add(fastrand::i64(-60_000..60_000), Relaxed),
            Disaster::Failover => world.fail_over(span / 2),
            Disaster::Rollback => {
                let lag = millis(20..=2000);
                world.set_until(&world.lag_until, lag + Duration::from_millis(5));
                sleep(lag).await;
                world.fail_over(millis(0..=1000));
            }
            Disaster::DownstreamOutage => world.set_until(&world.outage_until, span),
            Disaster::ProviderOutage => world.set_until(&world.provider_down_until, span),
        }
    }
}
