//! Why a key, a mail or a record waits, in words for whoever is on call.

use std::time::SystemTime;

use crate::common::clock::Timestamp;

/// One reason why a key, a mail or a record waits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// Which reason it is.
    pub kind: ObstacleKind,
    /// The id of the event, the mail job or the record that is in the way, or that waits. In the waits of a
    /// queue or a subscriber, it is empty if no single event or job is the cause, as with a pause
    /// or a limit.
    pub id: String,
    /// When the obstacle began. That is not stored for `NoWorker`, `UnknownType`, `Removed` and
    /// `MailPaused`, so for these kinds it is when the work began to wait.
    pub since: SystemTime,
    /// When it ends by itself.
    pub until: Option<SystemTime>,
    /// What the kind alone does not tell, such as a provider's reply or the template that is missing.
    pub detail: Option<String>,
}

impl Obstacle {
    pub(crate) fn new(
        kind: ObstacleKind,
        id: &str,
        since: Timestamp,
        until: Option<Timestamp>,
    ) -> Self {
        Self {
            kind,
            id: id.into(),
            since: since.into(),
            until: until.map(Into::into),
            detail: None,
        }
    }
}

macro_rules! obstacle_kinds {
    ($($kind:ident = $name:literal: $reason:literal, $remedy:literal;)*) => {
        /// The reasons why a key, a mail or a record waits.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ObstacleKind {
            $(#[doc = $reason] $kind,)*
        }

        impl ObstacleKind {
            /// A stable name, such as `no_worker`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }

            /// The reason, in a sentence.
            pub fn reason(self) -> &'static str {
                match self { $(Self::$kind => $reason,)* }
            }

            /// What would end the wait, in a sentence.
            pub fn remedy(self) -> &'static str {
                match self { $(Self::$kind => $remedy,)* }
            }
        }
    };
}

obstacle_kinds! {
    Running = "running": "A worker is running a delivery of the key.",
        "Wait for the handler, or for its timeout.";
    LeaseExpired = "lease_expired": "A worker died or froze while it was running a delivery of the key.",
        "Any live worker of the subscriber takes it back within seconds.";
    Delayed = "delayed": "The next delivery was published with a delay.",
        "Wait, run it now, or cancel it.";
    Deferred = "deferred": "The handler has put the next delivery off, with no attempt spent.",
        "Fix what the handler waits for, then wait or run it now. Or cancel it.";
    Retrying = "retrying": "The next delivery has failed, and waits for its retry.",
        "Fix the cause, then wait or run it now. Or bury it.";
    Held = "held": "A dead letter holds the key.",
        "Fix the cause and requeue it, or bury it.";
    HookFailing = "hook_failing": "The hook of a dead letter keeps failing, and the key is held until it has committed.",
        "Fix the hook, which is tried again by itself. Or requeue, cancel or bury the dead letter, and the hook is not called.";
    Paused = "paused": "The subscriber, or the next delivery's event type, is paused, by an operator or at its downstream's request.",
        "Wait for the end of the pause, if it has one, or resume the subscriber.";
    TenantPaused = "tenant_paused": "An operator or a handler has paused the next delivery's tenant.",
        "Wait for the end of the pause, or resume the tenant.";
    RateLimited = "rate_limited": "The subscriber, or the next delivery's tenant, is at its rate limit.",
        "Wait, or raise the limit.";
    Replay = "replay": "The subscriber waits for a replay to begin or to end.",
        "Begin the replay, or resume one that was cut off.";
    Removed = "removed": "The subscriber, or the next delivery's event type, has been removed.",
        "Cancel the delivery. Or leave a removed type to the subscriber's workers, and a removed subscriber to the next purge.";
    NoWorker = "no_worker": "No live worker runs the subscriber.",
        "Start a worker, or remove the subscriber.";
    UnknownType = "unknown_type": "No live worker has a handler for the next delivery's event type.",
        "Deploy a handler, or remove the type from the subscriber.";
    Unavailable = "unavailable": "The subscriber's handler has said that its downstream is away, and its deliveries wait with no attempt spent.",
        "Bring the downstream back. The deliveries go on within a minute of that.";
    Backlog = "backlog": "The next delivery is due, and waits for a free slot in a worker.",
        "Wait, raise the subscriber's concurrency, or add workers.";
    TimerNoWorker = "timer_no_worker": "A timer or a schedule is due, and the bus has no live worker to fire it.",
        "Start any worker of the bus.";
    TimerBlocked = "timer_blocked": "A timer is due, and waits until the subscriber that set its key's first timer has finished the key's events.",
        "Free the key for that subscriber, or fire the timer by hand.";
    TimerBehindIntake = "timer_behind_intake": "A timer is due, and waits for documents of its key in the intake, which might cancel it.",
        "Wait for those. If one is set aside, repair and retry it, or discard it. Or fire the timer by hand.";
    KeyLocked = "key_locked": "An open transaction has written the key's counter, or one of its timers or schedules. Nothing fires and nothing is adopted for the key until that ends.",
        "Wait. The server ends a transaction after a minute by default.";
    SetAside = "set_aside": "A document of the key has been set aside in the intake, and holds back the key's later documents.",
        "Repair it and run `relaybus intake retry`, or run `relaybus intake discard`.";
    TimerDue = "timer_due": "A timer or a schedule is due, and no worker has fired it yet.",
        "Wait for the earlier ones. If that lasts, look for the step `fire` in the workers' logs.";
    MailSending = "mail_sending": "A mail worker holds the mail.",
        "Wait. If that worker has died, another takes the mail back when its lease ends.";
    MailScheduled = "mail_scheduled": "The mail is scheduled for later.",
        "Wait, run it now, or cancel it.";
    MailTransportDown = "mail_transport_down": "The transport is down, or has taken no mail since it refused this one, and the mail waits with no attempt spent.",
        "Fix the cause, or wait for the provider. The mail goes out within a minute of its recovery.";
    MailSenderRefused = "mail_sender_refused": "The provider refuses the mail's sender.",
        "Verify the sender at the provider, or cancel the mail.";
    MailThrottled = "mail_throttled": "The provider asks for fewer mails, and the mail waits with no attempt spent.",
        "Wait, raise the quota at the provider, or give the workers a rate limit.";
    MailNeedsWorker = "mail_needs_worker": "The mail's last worker lacked a key, a template or a hook.",
        "Start a mail worker that has what is missing, or cancel the mail.";
    MailRepeating = "mail_repeating": "The mail may have gone out, and the provider is asked again under the same idempotency key.",
        "Wait. If no clear answer comes while the key holds, the mail is left to an operator.";
    MailRetrying = "mail_retrying": "The mail has not got through, and waits for its next try.",
        "Fix the cause that its latest failure names.";
    MailPaused = "mail_paused": "The mail queue, or the mail's tenant, is paused.",
        "Resume the queue or the tenant.";
    MailDue = "mail_due": "The mail is due, and no mail worker has taken it.",
        "Start a mail worker for its queue, or raise the concurrency or the rate limit.";
    MailFailed = "mail_failed": "The mail has failed for good.",
        "Fix the cause and resolve it to be sent again, or cancel it.";
    MailDeliveryUnknown = "mail_delivery_unknown": "The mail may have gone out, and no clear answer came.",
        "Look for it at the provider. Then resolve it as accepted or failed, or to be sent again.";
    RecordDue = "record_due": "The record is due, and no worker has taken it.",
        "Start a worker whose filter matches it, or raise the concurrency.";
    RecordDelayed = "record_delayed": "The record's due time has not come.",
        "Wait, or change its due time.";
    RecordRetrying = "record_retrying": "The record has failed, and waits for its retry.",
        "Fix the cause that its latest error names, then wait or change its due time.";
    RecordRunning = "record_running": "A worker holds the record.",
        "Wait for the handler, or for its timeout.";
    RecordAbandoned = "record_abandoned": "The record is active, and no worker holds it.",
        "A live worker takes back an expired lease within seconds, unless it does not reclaim. Otherwise queue the record again yourself.";
    RecordFailed = "record_failed": "The record has failed for good.",
        "Fix the cause that its latest error names, then queue it again with its attempts at 0.";
    RecordNotQueued = "record_not_queued": "The record has no state that the queue knows, so it is left alone.",
        "Give it the queued state, or check how `Fields` and `States` are mapped.";
}

impl Obstacle {
    /// Keeps the oldest obstacle of each kind, and sorts the result oldest first.
    pub(crate) fn first_of_each_kind(mut all: Vec<Self>) -> Vec<Self> {
        all.sort_by_key(|it| (it.kind.as_str(), it.since));
        all.dedup_by_key(|it| it.kind);
        all.sort_by_key(|it| it.since);
        all
    }

    /// Whether something is broken or missing, as opposed to a wait that is wanted or that passes.
    pub(crate) fn is_fault(&self) -> bool {
        use ObstacleKind as Kind;
        match self.kind {
            // A pause that the downstream requested has a reason in `detail`. An operator's pause
            // has none, and is not a fault.
            Kind::Paused => self.detail.is_some(),
            Kind::Held
            | Kind::HookFailing
            | Kind::NoWorker
            | Kind::UnknownType
            | Kind::Unavailable
            | Kind::TimerNoWorker
            | Kind::SetAside
            | Kind::MailTransportDown
            | Kind::MailSenderRefused
            | Kind::MailNeedsWorker => true,
            _ => false,
        }
    }
}
