//! The rows, and the measure that each takes.

use std::collections::HashMap;

use anyhow::Result;
use relaybus::testing::MongoServer;

use crate::handlers::{Kind, Work};
use crate::interfaces::Interface;
use crate::live::Traffic;
use crate::sample::Sample;
use crate::stage::Stage;
use crate::{backlogs, baseline, clutter, intake, publishing, setbacks, timers, waits};

pub struct Row {
    pub name: &'static str,
    pub ours: Measure,
    pub baseline: Option<Measure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    Baseline {
        is_transactional: bool,
    },
    Drain {
        kind: Kind,
        count: u32,
        keys: Option<u32>,
        processes: usize,
    },
    Cluttered,
    Adopt,
    FanOut {
        is_adopted: bool,
    },
    AdoptLarge,
    QuietIntake {
        has_locked_keys: bool,
    },
    #[cfg(feature = "bullmq")]
    MailOnBullMq,
    Fair {
        tenants: u32,
    },
    QuietTenant,
    BareTransactions,
    Publish {
        keys: Option<u32>,
    },
    HotKey {
        tasks: usize,
        is_far: bool,
    },
    Live(Traffic),
    ManySubscribers {
        subscribers: u32,
        is_keyed: bool,
    },
    ThinLink,
    SlowKeys {
        is_key_by_key: bool,
    },
    ManyTenants {
        busy: u32,
    },
    Failing {
        percent: u32,
    },
    SlowMember,
    SharedDocument {
        is_alone: bool,
    },
    BatchOutage,
    DeepKey {
        depth: u32,
        is_running: bool,
    },
    TimersWaiting,
    TimersDue,
    SchedulesDue,
    OneKey {
        is_ticks: bool,
    },
    PublishAll,
    Latency,
    FarLatency,
    Idle,
}

const fn drain(kind: Kind, count: u32, keys: Option<u32>, processes: usize) -> Measure {
    Measure::Drain { kind, count, keys, processes }
}

const fn row(name: &'static str, ours: Measure, baseline: Measure) -> Row {
    Row { name, ours, baseline: Some(baseline) }
}

const fn alone(name: &'static str, ours: Measure) -> Row {
    Row { name, ours, baseline: None }
}

const fn hot_key(name: &'static str, is_far: bool) -> Row {
    row(name, Measure::HotKey { tasks: 64, is_far }, Measure::HotKey { tasks: 1, is_far })
}

const USUAL: Measure = Measure::Baseline { is_transactional: false };
const USUAL_TRANSACTIONAL: Measure = Measure::Baseline { is_transactional: true };
const BACKLOG: u32 = 50_000;
const UNKEYED: Measure = drain(Kind::Plain, BACKLOG, None, 1);
const KEYS_1000: Measure = drain(Kind::Plain, BACKLOG, Some(1000), 1);
const KEYS_ONCE: Measure = drain(Kind::Plain, BACKLOG, Some(BACKLOG), 1);
const LIVE_3: Traffic = Traffic::full(3, 1);
const LIVE_1: Traffic = Traffic::full(1, 1);
const SLOW_ON_100_KEYS: Traffic = Traffic { work: Work::Wait, keys: Some(100), ..LIVE_1 };

pub const ALL: &[Row] = &[
    alone("live_3", Measure::Live(LIVE_3)),
    alone("live_10", Measure::Live(Traffic::full(10, 1))),
    row("live_replicas", Measure::Live(Traffic::full(3, 3)), Measure::Live(LIVE_3)),
    alone("live_transactional", Measure::Live(Traffic { work: Work::Insert, ..LIVE_3 })),
    row(
        "live_keys_100",
        Measure::Live(Traffic { keys: Some(100), ..LIVE_3 }),
        Measure::Live(LIVE_3),
    ),
    row("live_5ms", Measure::Live(Traffic { work: Work::Wait, ..LIVE_3 }), Measure::Live(LIVE_3)),
    alone("steady_1", Measure::Live(Traffic::steady(1, 1))),
    alone("steady_3", Measure::Live(Traffic::steady(3, 1))),
    alone("steady_10", Measure::Live(Traffic::steady(10, 1))),
    alone("steady_replicas", Measure::Live(Traffic::steady(3, 3))),
    alone("steady_keys_100", Measure::Live(Traffic { keys: Some(100), ..Traffic::steady(3, 1) })),
    alone(
        "steady_transactional",
        Measure::Live(Traffic { work: Work::Insert, ..Traffic::steady(3, 1) }),
    ),
    alone("live_mail", Measure::Live(LIVE_1.through(Interface::Mail))),
    alone("live_mail_replicas", Measure::Live(Traffic::full(1, 3).through(Interface::Mail))),
    alone("live_mail_5ms", Measure::Live(SLOW_ON_100_KEYS.through(Interface::Mail))),
    alone("steady_mail", Measure::Live(Traffic::steady(1, 1).through(Interface::Mail))),
    alone("steady_mail_replicas", Measure::Live(Traffic::steady(1, 3).through(Interface::Mail))),
    alone("live_records", Measure::Live(LIVE_1.through(Interface::Record))),
    alone("live_records_replicas", Measure::Live(Traffic::full(1, 3).through(Interface::Record))),
    alone("live_records_5ms", Measure::Live(SLOW_ON_100_KEYS.through(Interface::Record))),
    alone("steady_records", Measure::Live(Traffic::steady(1, 1).through(Interface::Record))),
    alone(
        "steady_records_replicas",
        Measure::Live(Traffic::steady(1, 3).through(Interface::Record)),
    ),
    alone("live_intake", Measure::Live(LIVE_1.through(Interface::Intake))),
    alone("live_intake_replicas", Measure::Live(Traffic::full(1, 3).through(Interface::Intake))),
    alone("live_intake_5ms", Measure::Live(SLOW_ON_100_KEYS.through(Interface::Intake))),
    alone("steady_intake", Measure::Live(Traffic::steady(1, 1).through(Interface::Intake))),
    alone(
        "steady_intake_replicas",
        Measure::Live(Traffic::steady(1, 3).through(Interface::Intake)),
    ),
    alone("live_timers", Measure::Live(LIVE_1.through(Interface::Timer))),
    alone("live_timers_replicas", Measure::Live(Traffic::full(1, 3).through(Interface::Timer))),
    alone("live_timers_5ms", Measure::Live(SLOW_ON_100_KEYS.through(Interface::Timer))),
    alone("steady_timers", Measure::Live(Traffic::steady(1, 1).through(Interface::Timer))),
    alone("steady_timers_replicas", Measure::Live(Traffic::steady(1, 3).through(Interface::Timer))),
    row("keys_once", KEYS_ONCE, KEYS_1000),
    row(
        "many_subscribers_keyed",
        Measure::ManySubscribers { subscribers: 200, is_keyed: true },
        KEYS_ONCE,
    ),
    row("unkeyed", UNKEYED, USUAL),
    row("keys_1000", KEYS_1000, USUAL),
    row("sealed", drain(Kind::Sealed, BACKLOG, Some(1000), 1), KEYS_1000),
    row("keys_10", drain(Kind::Plain, BACKLOG, Some(10), 1), USUAL),
    row("transactional", drain(Kind::Transactional, 20_000, None, 1), USUAL_TRANSACTIONAL),
    row("mail", drain(Kind::Mail, 10_000, None, 1), USUAL),
    #[cfg(feature = "bullmq")]
    row("mail_bullmq", Measure::MailOnBullMq, drain(Kind::Mail, 10_000, None, 1)),
    row("records", drain(Kind::Records, 30_000, None, 1), USUAL),
    row("publish_unkeyed", Measure::Publish { keys: None }, Measure::BareTransactions),
    row("publish_keyed", Measure::Publish { keys: Some(1000) }, Measure::BareTransactions),
    row("clutter", Measure::Cluttered, KEYS_1000),
    row("backlog_10x", drain(Kind::Plain, 10 * BACKLOG, None, 1), UNKEYED),
    row("batch", drain(Kind::Batch, BACKLOG, None, 1), USUAL),
    row(
        "batch_transactional",
        drain(Kind::TransactionalBatch, BACKLOG, None, 1),
        USUAL_TRANSACTIONAL,
    ),
    row("workers_2", drain(Kind::Plain, BACKLOG, None, 2), UNKEYED),
    row("workers_4", drain(Kind::Plain, BACKLOG, None, 4), UNKEYED),
    row(
        "many_subscribers",
        Measure::ManySubscribers { subscribers: 200, is_keyed: false },
        Measure::ManySubscribers { subscribers: 1, is_keyed: false },
    ),
    alone("thin_link", Measure::ThinLink),
    alone("deep_key", Measure::DeepKey { depth: 100_000, is_running: false }),
    alone("deep_key_running", Measure::DeepKey { depth: 100_000, is_running: true }),
    alone("deep_key_3x", Measure::DeepKey { depth: 300_000, is_running: false }),
    alone("deep_key_3x_running", Measure::DeepKey { depth: 300_000, is_running: true }),
    alone("slow_keys", Measure::SlowKeys { is_key_by_key: false }),
    alone("slow_keys_by_key", Measure::SlowKeys { is_key_by_key: true }),
    row("failing_1", Measure::Failing { percent: 1 }, Measure::Failing { percent: 0 }),
    row("failing_10", Measure::Failing { percent: 10 }, Measure::Failing { percent: 0 }),
    alone("slow_member", Measure::SlowMember),
    alone("batch_outage", Measure::BatchOutage),
    row(
        "shared_document",
        Measure::SharedDocument { is_alone: false },
        Measure::SharedDocument { is_alone: true },
    ),
    hot_key("hot_publishers", false),
    hot_key("hot_publishers_far", true),
    alone("many_tenants", Measure::ManyTenants { busy: 5000 }),
    alone("many_tenants_waiting", Measure::ManyTenants { busy: 1 }),
    row("timers_waiting", Measure::TimersWaiting, KEYS_1000),
    row("timers_due", Measure::TimersDue, Measure::PublishAll),
    row("schedules_due", Measure::SchedulesDue, Measure::TimersDue),
    row("tick_backlog", Measure::OneKey { is_ticks: true }, Measure::OneKey { is_ticks: false }),
    row("fair_10", Measure::Fair { tenants: 10 }, KEYS_1000),
    row("fair_10000", Measure::Fair { tenants: 10_000 }, KEYS_1000),
    alone("quiet_tenant", Measure::QuietTenant),
    row("adopt", Measure::Adopt, USUAL),
    row(
        "adopt_fan_out",
        Measure::FanOut { is_adopted: true },
        Measure::FanOut { is_adopted: false },
    ),
    alone("adopt_large", Measure::AdoptLarge),
    alone("quiet_intake", Measure::QuietIntake { has_locked_keys: false }),
    alone("quiet_intake_locked", Measure::QuietIntake { has_locked_keys: true }),
    alone("latency", Measure::Latency),
    alone("far_latency", Measure::FarLatency),
    alone("idle", Measure::Idle),
];

/// What is kept from one run to the next.
#[derive(Default)]
pub struct Bench {
    best_concurrency: HashMap<bool, usize>,
    cluttered: Option<Stage>,
}

impl Bench {
    pub async fn take(&mut self, measure: Measure) -> Result<Sample> {
        match measure {
            Measure::Baseline { is_transactional } => {
                let concurrency = match self.best_concurrency.get(&is_transactional) {
                    Some(best) => *best,
                    None => baseline::best_concurrency(is_transactional).await?,
                };
                self.best_concurrency.insert(is_transactional, concurrency);
                let value = baseline::rate(concurrency, is_transactional).await?;
                Ok(Sample::new(value).note("concurrency", concurrency as f64))
            }
            Measure::Drain { kind, count, keys, processes } => {
                let registered = if kind == Kind::Sealed { kind } else { Kind::Plain };
                let stage = Stage::on(MongoServer::shared().await?, registered).await?;
                backlogs::even(&stage, kind, count, keys, processes).await
            }
            Measure::Cluttered => {
                let stage = match self.cluttered.take() {
                    Some(stage) => stage,
                    None => clutter::cluttered().await?,
                };
                backlogs::even(self.cluttered.insert(stage), Kind::Plain, BACKLOG, Some(1000), 1)
                    .await
            }
            Measure::Fair { tenants } => backlogs::fair(BACKLOG, tenants).await,
            Measure::QuietTenant => waits::quiet_tenant().await,
            #[cfg(feature = "bullmq")]
            Measure::MailOnBullMq => backlogs::mail_bullmq(10_000).await,
            Measure::Adopt => intake::adopt(BACKLOG).await,
            Measure::FanOut { is_adopted } => intake::fan_out(is_adopted).await,
            Measure::AdoptLarge => intake::large().await,
            Measure::QuietIntake { has_locked_keys } => intake::quiet(has_locked_keys).await,
            Measure::SchedulesDue => timers::schedules_due().await,
            Measure::OneKey { is_ticks } => timers::one_key(is_ticks).await,
            Measure::BareTransactions => publishing::bare_transactions().await,
            Measure::Publish { keys } => publishing::with_event(keys).await,
            Measure::HotKey { tasks, is_far } => publishing::hot_key(tasks, is_far).await,
            Measure::Live(traffic) => traffic.measure().await,
            Measure::ManySubscribers { subscribers, is_keyed } => {
                backlogs::many_subscribers(subscribers, is_keyed).await
            }
            Measure::ThinLink => backlogs::thin_link().await,
            Measure::SlowKeys { is_key_by_key } => backlogs::slow_keys(is_key_by_key).await,
            Measure::ManyTenants { busy } => backlogs::many_tenants(busy).await,
            Measure::Failing { percent } => setbacks::failing(percent).await,
            Measure::SlowMember => setbacks::slow_member().await,
            Measure::SharedDocument { is_alone } => setbacks::shared_document(is_alone).await,
            Measure::BatchOutage => setbacks::batch_outage().await,
            Measure::DeepKey { depth, is_running } => waits::deep_key(depth, is_running).await,
            Measure::TimersWaiting => timers::waiting(BACKLOG, Some(1000)).await,
            Measure::TimersDue => timers::due().await,
            Measure::PublishAll => timers::published_at_once().await,
            Measure::Latency => waits::latency().await,
            Measure::FarLatency => waits::far_latency().await,
            Measure::Idle => waits::idle().await,
        }
    }
}
