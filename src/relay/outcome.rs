//! What a destination's answer means for a delivery. It knows no protocol.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::common::task::lock;
use crate::{Context, HandlerError, HandlerResult};

/// The most events that are remembered as having met an outage.
const MAX_REMEMBERED: usize = 10_000;

/// Why a destination has not taken an event.
pub(super) struct Setback {
    pub kind: SetbackKind,
    /// When it has asked for the next try.
    pub wait: Option<Duration>,
    pub text: String,
}

#[derive(Clone, Copy)]
pub(super) enum SetbackKind {
    /// Nothing has reached it.
    Unreachable,
    /// It seems to be away, but this event may be the cause.
    Silent,
    Throttled,
    Failed,
    /// It will never take this event.
    Refused,
}

/// Tells a destination that is away from one that chokes on a single event.
#[derive(Default)]
pub(super) struct Judge(Mutex<Evidence>);

#[derive(Default)]
struct Evidence {
    successes: u64,
    /// For each event that met silence, how many successes there had been by then.
    silences: HashMap<String, u64>,
}

impl Judge {
    pub fn verdict(&self, cx: &Context, answer: Result<(), Setback>) -> HandlerResult {
        let Err(Setback { kind, wait, text }) = answer else {
            let mut evidence = lock(&self.0);
            evidence.successes += 1;
            evidence.silences.remove(cx.event_id());
            return Ok(());
        };
        // Limiters that round down ask for no wait at all.
        let wait = wait.filter(|wait| *wait >= Duration::from_secs(1));
        let away = |text| HandlerError::unavailable_for(wait.unwrap_or_default(), text);
        let failed = |text| match wait {
            Some(wait) => HandlerError::retry_after(wait, text),
            None => HandlerError::retry(text),
        };
        Err(match (kind, wait) {
            (SetbackKind::Unreachable, _) => away(text).code("relay.unreachable"),
            (SetbackKind::Silent, _) if self.have_others_got_through(cx.event_id()) => {
                failed(text).code("relay.failed")
            }
            (SetbackKind::Silent, _) => away(text).code("relay.unavailable"),
            (SetbackKind::Throttled, Some(wait)) if cx.tenant().is_some() => {
                HandlerError::pause_tenant(wait)
            }
            (SetbackKind::Throttled, _) => away(text).code("relay.throttled"),
            (SetbackKind::Failed, _) => failed(text).code("relay.failed"),
            (SetbackKind::Refused, _) => HandlerError::fatal(text).code("relay.refused"),
        })
    }

    /// Since this event last met silence.
    fn have_others_got_through(&self, event_id: &str) -> bool {
        let Evidence { successes, silences } = &mut *lock(&self.0);
        if silences.len() >= MAX_REMEMBERED {
            silences.clear();
        }
        silences.insert(event_id.into(), *successes).is_some_and(|before| before < *successes)
    }
}
