//! What a seed picks: the application, its traffic, and the faults. Each seed has its own, so that features meet.

use std::time::Duration;

use crate::actors::chaos::Disaster;
use crate::actors::operator::Intervention;
use crate::actors::publisher::Business;
use crate::app::Quirk;
use crate::chance::{chance, one_of, some_of};
use crate::network::{CALLS, CUES};
use crate::race::Race;

#[derive(Clone, Debug)]
pub struct Mix {
    /// For how long there are traffic and faults.
    pub length: Duration,
    /// Whether processes, the network and the operator leave each other in peace. Work must then never stall.
    pub is_gentle: bool,

    pub services: Vec<Service>,
    pub workers: usize,
    pub lease: Duration,
    pub poll: Duration,
    pub grace: Duration,
    pub retention: Duration,
    /// Whether the workers declare a schedule.
    pub declares_schedule: bool,
    /// The interval of every schedule.
    pub tick_interval: Duration,
    pub has_mail: bool,
    pub mail_concurrency: usize,
    /// The longest that a handler takes, in milliseconds.
    pub handler_time: u64,
    /// Whether transactional handlers write one document that they all share.
    pub has_hot_document: bool,

    pub publishers: usize,
    /// Whether the workers publish too.
    pub is_monolith: bool,
    /// The longest pause of a publisher, in milliseconds.
    pub pause: u64,
    /// Whether most transactions have many events.
    pub is_bulk: bool,
    /// The most events in one transaction.
    pub burst: u64,
    /// After so many events the publishers stop.
    pub events: u64,
    pub keys: u64,
    pub unkeyed_share: f64,
    pub tenants: u64,
    /// Whether the events of one key can have several tenants.
    pub mixes_tenants: bool,
    pub business: Vec<(u32, Business)>,
    /// The share of transactions that stay open for long.
    pub slow_share: f64,
    /// The share of the intake's documents that are malformed.
    pub malformed_share: f64,
    pub quirk_share: f64,
    pub quirks: Vec<(u32, Quirk)>,

    pub disasters: Vec<(u32, Disaster)>,
    pub operators: usize,
    pub interventions: Vec<(u32, Intervention)>,
    /// The longest pause between two disasters, and between two interventions, in milliseconds.
    pub disaster_pause: u64,
    pub intervention_pause: u64,
    /// The share of calls that meet a fault.
    pub fault_share: f64,
    /// Calls that meet faults far more often.
    pub weak_calls: Vec<&'static str>,
    /// A frozen process waits for this call of another, and then wakes in the midst of that one's work.
    pub cue: Option<&'static str>,
    pub race: Option<Race>,
    /// The longest way to the server, or to a majority, in milliseconds.
    pub latency: u64,
    pub lost_hint_share: f64,
    pub may_kill_sessions: bool,
    /// The share of mails that meet a fault at the provider.
    pub mail_fault_share: f64,
}

/// A subscriber.
#[derive(Clone, Debug)]
pub struct Service {
    pub id: &'static str,
    pub kind: Kind,
    pub holds_key: bool,
    pub has_hook: bool,
    pub is_fair: bool,
    /// Starts a second, in all and for each tenant.
    pub rate: Option<u32>,
    pub tenant_rate: Option<u32>,
    pub concurrency: usize,
    pub batch_size: usize,
    pub attempts: u32,
    /// It comes with the later version of the program, and wants the history.
    pub is_latecomer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Batch,
    Tx,
    TxBatch,
    Mail,
}

impl Kind {
    pub fn is_transactional(self) -> bool {
        !matches!(self, Self::Plain | Self::Batch)
    }
}

/// The first seeds have few events each, so that a build without optimization gets through many.
const LIGHT_SEEDS: u64 = 200;

const SECOND: Duration = Duration::from_secs(1);

impl Mix {
    pub fn draw(seed: u64) -> Self {
        let is_gentle = chance(0.15);
        let is_bulk = seed > LIGHT_SEEDS && chance(0.35);
        let events = one_of(if is_bulk { &[20_000, 40_000, 60_000] } else { &[100, 300, 1000] });
        let has_mail = !is_bulk && chance(0.5);
        let kinds = [Kind::Plain, Kind::Batch, Kind::Tx, Kind::TxBatch];
        let mut services = Vec::from_iter(
            (["alpha", "beta", "gamma"].into_iter())
                .take(one_of(if is_bulk { &[1, 1, 1, 2] } else { &[1, 2, 3] }))
                .map(|id| Service::draw(id, one_of(&kinds), events)),
        );
        if has_mail && chance(0.6) {
            services.push(Service::draw("mailer", Kind::Mail, events));
        }
        if !is_gentle && !is_bulk && chance(0.3) {
            services.push(Service {
                is_latecomer: true,
                ..Service::draw("late", one_of(&kinds), events)
            });
        }
        let length = one_of(if is_bulk { &[30] } else { &[8, 15, 30] }) * SECOND;
        let publishers = one_of(&[1, 2, 3]);
        let burst = one_of(if is_bulk { &[200, 400, 700] } else { &[1, 10, 150] });
        let mut business = some_of(Business::ALL);
        business.retain(|(_, it)| has_mail || *it != Business::Mail);
        let others = business.iter().map(|(weight, _)| weight).sum::<u32>().max(1);
        business.push((if is_bulk { 4 * others } else { others }, Business::Publish));
        let mut quirks = some_of(Quirk::ALL);
        quirks.retain(|(_, it)| !is_gentle || it.is_gentle());
        let unless_gentle = |share: f64| if is_gentle { 0.0 } else { share };
        let mut mix = Self {
            length,
            is_gentle,
            services,
            workers: one_of(&[1, 2, 3, 3]),
            lease: if is_gentle { 30 * SECOND } else { one_of(&[1, 2, 2, 5]) * SECOND },
            poll: one_of(&[SECOND / 4, SECOND, SECOND]),
            grace: one_of(&[SECOND / 5, 3 * SECOND]),
            retention: one_of(if is_bulk { &[1, 3600, 3600] } else { &[1, 5, 3600] }) * SECOND,
            declares_schedule: chance(0.3),
            tick_interval: one_of(&[1, 2]) * SECOND,
            has_mail,
            mail_concurrency: one_of(&[1, 2, 8]),
            handler_time: one_of(if is_bulk { &[0, 0, 0, 2] } else { &[0, 3, 30, 150] }),
            has_hot_document: !is_gentle && !is_bulk && chance(0.15),
            publishers,
            is_monolith: chance(0.4),
            operators: one_of(&[1, 2, 3]),
            pause: length.as_millis() as u64 * publishers as u64 * (2 + burst / 4) / events,
            is_bulk,
            burst,
            events,
            keys: one_of(if is_bulk {
                &[10, 100, 2000]
            } else if is_gentle {
                &[12, 200]
            } else {
                &[1, 3, 12, 200]
            }),
            unkeyed_share: one_of(&[0.0, 0.1, 0.6]),
            tenants: one_of(if is_gentle { &[0, 2, 6] } else { &[0, 0, 2, 6, 20] }),
            mixes_tenants: chance(0.3),
            business,
            slow_share: one_of(&[0.0, 0.0, 0.01, 0.05]),
            malformed_share: one_of(if is_bulk { &[0.0, 0.005] } else { &[0.0, 0.02, 0.1] }),
            quirk_share: one_of(if is_bulk { &[0.0, 10.0] } else { &[0.0, 5.0, 30.0] })
                / events as f64,
            quirks,
            disasters: if is_gentle { Vec::new() } else { some_of(Disaster::ALL) },
            interventions: if is_gentle { Vec::new() } else { some_of(Intervention::ALL) },
            disaster_pause: one_of(&[1000, 4000, 15_000]),
            intervention_pause: one_of(if is_bulk { &[5000, 15_000] } else { &[100, 1000, 5000] }),
            fault_share: unless_gentle(one_of(&[0.0, 0.001, 0.01, 0.04])),
            weak_calls: Vec::from_iter(
                (0..one_of(&[0, 1, 3])).filter(|_| !is_gentle).map(|_| one_of(CALLS)),
            ),
            cue: (!is_bulk && chance(0.5)).then(|| one_of(CUES)),
            race: None,
            latency: one_of(if is_bulk { &[1, 2] } else { &[1, 4, 15] }),
            lost_hint_share: one_of(&[0.0, 0.1, 1.0]),
            may_kill_sessions: chance(0.85),
            mail_fault_share: unless_gentle(one_of(&[0.0, 0.05, 0.3])),
        };
        if !is_gentle && !is_bulk && chance(0.3) {
            one_of(Race::ALL).prepare(&mut mix);
        }
        mix
    }

    /// The time limit of every handler.
    pub fn timeout(&self, kind: Kind) -> Duration {
        if kind.is_transactional() { self.lease * 2 / 3 } else { 3 * self.lease }
    }
}

impl Service {
    fn draw(id: &'static str, kind: Kind, events: u64) -> Self {
        let rate = |share| {
            (events <= 1000 && chance(share)).then(|| one_of(&[5, 20, 100]).max(events as u32 / 50))
        };
        Self {
            id,
            kind,
            holds_key: chance(0.5),
            has_hook: chance(0.3),
            is_fair: chance(0.3),
            rate: rate(if kind == Kind::Plain { 0.4 } else { 0.1 }),
            tenant_rate: rate(0.15),
            concurrency: one_of(if events > 1000 { &[4, 16] } else { &[1, 4, 16] }),
            batch_size: one_of(if events > 1000 { &[64, 256] } else { &[4, 64, 256] }),
            attempts: one_of(&[1, 2, 4]),
            is_latecomer: false,
        }
    }
}
