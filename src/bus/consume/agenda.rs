//! Decides where a claim looks: at the deliveries that it was told of, at the whole lane, or nowhere.
//!
//! Hints can be lost, and nobody hints at what merely comes due. So a scan is made at the time that the
//! last claim asked for, and otherwise at each poll, unless the worker's lookout has made that.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::consumer::Consumer;
use crate::common::task::lock;
use crate::store::Hint;

pub(super) enum Look {
    Nowhere,
    At(Vec<Hint>),
    Scan,
}

pub(super) struct Agenda(Mutex<Times>);

struct Times {
    poll_at: Instant,
    /// When work is known to be due.
    scan_at: Option<Instant>,
    /// Whether the last claim failed, or found the subscriber paused. Its hints are then lost.
    is_unfinished: bool,
}

impl Agenda {
    pub fn new() -> Self {
        Self(Mutex::new(Times { poll_at: Instant::now(), scan_at: None, is_unfinished: true }))
    }

    /// Begins a claim.
    pub async fn begin<S: Send + 'static>(&self, consumer: &Consumer<S>, wants_scan: bool) -> Look {
        let now = Instant::now();
        let (must_scan, is_poll_due) = {
            let mut times = lock(&self.0);
            let was_unfinished = std::mem::replace(&mut times.is_unfinished, true);
            (was_unfinished || times.scan_at.is_some_and(|at| at <= now), times.poll_at <= now)
        };
        let Some(hints) = consumer.signals.take_hints().filter(|_| !must_scan && !wants_scan)
        else {
            return Look::Scan;
        };
        if is_poll_due {
            match consumer.lookouts.ready.idle_until(consumer.id()).await {
                Some(until) => lock(&self.0).poll_at = until,
                None => return Look::Scan,
            }
        }
        if hints.is_empty() { Look::Nowhere } else { Look::At(hints) }
    }

    /// Ends a claim that wants a scan after `scan_in`, and says when the next claim is due.
    pub fn end(&self, look: &Look, scan_in: Option<Duration>, poll: Duration) -> Duration {
        let now = Instant::now();
        let mut times = lock(&self.0);
        if matches!(look, Look::Scan) {
            times.poll_at = now + poll;
            times.scan_at = None;
        }
        times.is_unfinished = false;
        times.scan_at = times.scan_at.into_iter().chain(scan_in.map(|wait| now + wait)).min();
        times.scan_at.map_or(times.poll_at, |at| at.min(times.poll_at)).duration_since(now)
    }
}
