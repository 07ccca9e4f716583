//! Estimates the server's time, without a query for each reading.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::Result;
use crate::common::clock::{Stopwatch, TimeSource, Timestamp, wall_time};
use crate::common::task::{DATABASE_WAIT, detached, lock, retry_idempotent, take_turn};

/// The offset to the server's clock is measured again once it is this old.
const MAX_AGE: Duration = Duration::from_secs(10);
/// A larger gap between the wall clock and the monotonic one means that the host slept, or that
/// its clock was set.
const MAX_JUMP: Duration = Duration::from_millis(50);
/// A measurement is off by up to half its round trip, so a slower one is repeated.
const GOOD_ROUND_TRIP: Duration = Duration::from_millis(50);
/// A longer round trip is more likely to have waited for an election than to have crossed a link.
const SLOW_LINK: Duration = Duration::from_secs(1);
const MOST_SAMPLES: usize = 6;

/// How long a caller waits for a new measurement if the last one is old but still trusted. The wait
/// is short, because the caller may be holding the connection that the measurement needs.
const ROUTINE_WAIT: Duration = Duration::from_millis(250);

type AskTime = Arc<dyn Fn() -> BoxFuture<'static, Result<Timestamp>> + Send + Sync>;

/// The server's time at a known local moment, plus the local time since.
#[derive(Clone)]
pub(crate) struct ServerClock {
    ask: AskTime,
    anchor: Arc<Mutex<Anchor>>,
    measuring: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy)]
struct Anchor {
    server: Timestamp,
    since: Stopwatch,
    doubted: bool,
}

impl Anchor {
    fn now(&self) -> Timestamp {
        self.server + self.since.elapsed()
    }

    fn is_trusted(&self) -> bool {
        !self.doubted && self.since.jump() < MAX_JUMP
    }

    fn is_fresh(&self) -> bool {
        self.is_trusted() && self.since.elapsed() < MAX_AGE
    }
}

impl ServerClock {
    pub fn new(
        ask: impl Fn() -> BoxFuture<'static, Result<Timestamp>> + Send + Sync + 'static,
    ) -> Self {
        let guess = wall_time().into();
        let anchor = Anchor { server: guess, since: Stopwatch::start(), doubted: true };
        Self { ask: Arc::new(ask), anchor: Arc::new(Mutex::new(anchor)), measuring: Arc::default() }
    }

    async fn refresh(self) -> Result<()> {
        let _alone = take_turn(&self.measuring).await?;
        if !lock(&self.anchor).is_fresh() {
            let anchor = retry_idempotent(DATABASE_WAIT, || measure(self.ask.clone())).await?;
            *lock(&self.anchor) = anchor;
        }
        Ok(())
    }
}

#[async_trait]
impl TimeSource for ServerClock {
    fn now(&self) -> Timestamp {
        lock(&self.anchor).now()
    }

    fn steady(&self) -> Timestamp {
        let anchor = *lock(&self.anchor);
        anchor.server + anchor.since.steadily_elapsed()
    }

    async fn synced(&self) -> Result<Timestamp> {
        let anchor = *lock(&self.anchor);
        if !anchor.is_trusted() {
            self.clone().refresh().await?;
        } else if !anchor.is_fresh() && self.measuring.try_lock().is_ok() {
            // If the database is away, the caller's own query will say so.
            let _ = detached(ROUTINE_WAIT, self.clone().refresh()).await;
        }
        Ok(self.now())
    }

    fn invalidate(&self) {
        lock(&self.anchor).doubted = true;
    }
}

/// Takes samples until one is fast enough, and returns the fastest. A slow sample may have been
/// delayed in one direction only, as during an election, and is then far off. If two samples in a
/// row agree, the link is merely slow, and sampling stops too. Two elections can take equally long,
/// so samples that are slower than a link need a third to agree.
async fn measure(ask: AskTime) -> Result<Anchor> {
    let mut best = sample(&ask).await?;
    let (mut last, mut agreeing) = (best.1, 1);
    for _ in 1..MOST_SAMPLES {
        if best.0 <= GOOD_ROUND_TRIP {
            break;
        }
        let next = sample(&ask).await?;
        let (before, after) = (last.now(), next.1.now());
        best = std::cmp::min_by_key(best, next, |(round_trip, _)| *round_trip);
        let agrees = before.since(after).max(after.since(before)) <= GOOD_ROUND_TRIP / 2;
        agreeing = if agrees { agreeing + 1 } else { 1 };
        if agreeing >= if best.0 <= SLOW_LINK { 2 } else { 3 } {
            break;
        }
        last = next.1;
    }
    Ok(best.1)
}

async fn sample(ask: &AskTime) -> Result<(Duration, Anchor)> {
    let asked = Stopwatch::start();
    let told = ask().await?;
    // The stopwatch starts before the round trip is read. If the process freezes between these two
    // lines, the sample counts as slow and the estimate errs on the late side, which is the safe
    // one.
    let since = Stopwatch::start();
    let round_trip = asked.elapsed();
    let server = told + round_trip / 2;
    Ok((round_trip, Anchor { server, since, doubted: false }))
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn error_of(time: Timestamp) -> Duration {
        Duration::from_millis(time.0.abs_diff(Timestamp::from(SystemTime::now()).0))
    }

    #[tokio::test]
    async fn a_jump_of_the_wall_clock_shortens_old_leases_and_leaves_new_ones_right() {
        let clock = ServerClock::new(|| Box::pin(async { Ok(SystemTime::now().into()) }));
        clock.synced().await.unwrap();
        let jump_with_server_behind_by = |behind: Duration| {
            let mut anchor = lock(&clock.anchor);
            anchor.server = anchor.server - behind;
            anchor.since = anchor.since.after_wall_jump(HOUR);
        };

        // The host slept for an hour: its monotonic clock stood still, and the server's did not.
        jump_with_server_behind_by(HOUR);
        assert!(error_of(clock.now()) < HOUR / 60);
        assert!(error_of(clock.synced().await.unwrap()) < HOUR / 60);

        // Somebody set the wall clock an hour ahead.
        jump_with_server_behind_by(Duration::ZERO);
        assert!(error_of(clock.now()) > HOUR / 2);
        assert!(error_of(clock.synced().await.unwrap()) < HOUR / 60);
    }
}
