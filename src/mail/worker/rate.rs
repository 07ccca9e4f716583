//! The send rate. Workers book evenly spaced starts in their store, so it holds across processes.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::source::MailSource;
use crate::Result;
use crate::mail::store::Gates;

/// How far ahead the send rate is booked.
const BOOKING_HORIZON: Duration = Duration::from_millis(250);

impl<S: Send + 'static> MailSource<S> {
    fn spacing(&self) -> Option<Duration> {
        // Rounded up to what a booking can hold.
        let spacing = |(mails, period): (u32, Duration)| period.as_micros().div_ceil(mails.into());
        self.worker
            .rate
            .map(|rate| Duration::from_micros(spacing(rate).try_into().unwrap_or(u64::MAX)))
    }

    /// How many mails the send rate lets start within the horizon, or else how long to wait.
    pub(super) fn allowance(&self, gates: &Gates, now: SystemTime) -> Result<usize, Duration> {
        let Some(spacing) = self.spacing() else { return Ok(usize::MAX) };
        let booked =
            gates.booked_until.and_then(|end| end.duration_since(now).ok()).unwrap_or_default();
        let free =
            BOOKING_HORIZON.checked_sub(booked).ok_or_else(|| booked - BOOKING_HORIZON / 2)?;
        Ok(1 + free.div_duration_f64(spacing) as usize)
    }

    /// Gives each job its time in the send rate.
    pub(super) async fn book(&self, count: usize) -> Result<Vec<Option<Instant>>> {
        let Some(spacing) = self.spacing().filter(|_| count > 0) else {
            return Ok(vec![None; count]);
        };
        let (outbox, count) = (&self.worker.outbox.0, u32::try_from(count).unwrap_or(u32::MAX));
        let (now, instant) = (outbox.store.now(), Instant::now());
        let start = outbox.store.book(&outbox.queue, now, spacing * count).await?;
        let first =
            instant + start.duration_since(now).unwrap_or_default().min(crate::limits::WAIT);
        Ok((0..count).map(|position| Some(first + spacing * position)).collect())
    }
}
