//! The command as a relay.

use std::path::PathBuf;

use clap::Args;
use futures::FutureExt;

use super::environment::variable;
use super::exit::WorkLeft;
use super::limit::parse_rate;
use super::monitoring::MonitoringArgs;
use super::signal::termination;
use super::stores::Stores;
use crate::common::{pattern, text};
use crate::operations::duration::HumanDuration;
use crate::relay::{Relay, Webhook};
use crate::{Error, ObstacleKind, Rate, Report, Result, Stats};

const MAX_CA_BYTES: usize = 1024 * 1024;

#[derive(Args)]
pub(super) struct RelayArgs {
    /// The subscriber that its deliveries are stored under
    #[arg(value_name = "ID")]
    subscriber: String,
    /// An event type, a prefix such as 'order.*', or '*'. Repeat it, or use commas, for several
    #[arg(long = "match", value_name = "PATTERN", required = true, value_delimiter = ',')]
    patterns: Vec<String>,
    #[command(flatten)]
    endpoint: EndpointArgs,
    /// If the relay is new and earlier events are retained, post nothing until `relaybus replay ID` has added them
    #[arg(long)]
    with_history: bool,
    /// Exit once nothing is due. The status is 3 if dead letters are left, or events that had to be put off
    #[arg(long)]
    drain: bool,
    /// How many requests are on their way at once [default: 16]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// How long the events of a relay that died stay untouched [default: 30s]
    #[arg(long, value_name = "DURATION")]
    lease: Option<HumanDuration>,
    /// Serve tenants in turn
    #[arg(long)]
    fair: bool,
    /// The most requests over all of its processes, such as 100/s
    #[arg(long, value_parser = parse_rate)]
    rate: Option<Rate>,
    /// The same for each tenant
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    tenant_rate: Option<Rate>,
    /// The `source` of its CloudEvents [default: /relaybus]
    #[arg(long, value_name = "URI")]
    source: Option<String>,
    #[command(flatten)]
    monitoring: MonitoringArgs,
}

#[derive(Args)]
struct EndpointArgs {
    /// Where to post each event, signed with RELAYBUS_WEBHOOK_SECRET [default: RELAYBUS_WEBHOOK_URL]
    #[arg(long)]
    url: Option<String>,
    /// A header for each request. It can be repeated. Put secret ones into RELAYBUS_WEBHOOK_HEADERS, one a line
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// A PEM file with further certificates to trust, such as that of a private CA
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Post as application/cloudevents+json, which the CloudEvents SDKs ask for, and not as application/json
    #[arg(long)]
    cloudevents_content_type: bool,
    /// Post without a signature if there is no secret
    #[arg(long)]
    allow_unsigned: bool,
    /// Permit plain http to another machine
    #[arg(long)]
    allow_http: bool,
}

impl EndpointArgs {
    fn webhook(&self) -> Result<Webhook> {
        let url = self.url.clone().or(variable("RELAYBUS_WEBHOOK_URL")?).ok_or_else(|| {
            Error::invalid("webhook URL", "there is none; add --url, or set RELAYBUS_WEBHOOK_URL")
        })?;
        let secrets = variable("RELAYBUS_WEBHOOK_SECRET")?.unwrap_or_default();
        let mut secrets = secrets.split(',').flat_map(str::split_whitespace);
        let mut webhook = secrets.try_fold(Webhook::new(&url)?, Webhook::secret)?;
        let lines = variable("RELAYBUS_WEBHOOK_HEADERS")?.unwrap_or_default();
        let lines = lines.lines().filter(|line| !line.trim().is_empty());
        for line in lines.chain(self.headers.iter().map(String::as_str)) {
            let (name, value) = line.split_once(':').ok_or_else(|| {
                Error::invalid("webhook header", "write it like `Authorization: Bearer TOKEN`")
            })?;
            webhook = webhook.header(name, value)?;
        }
        if let Some(path) = &self.ca {
            let pem = text::read_file(path, MAX_CA_BYTES)
                .map_err(|error| Error::invalid("--ca", format!("{}: {error}", path.display())))?;
            webhook = webhook.ca(&pem)?;
        }
        if self.cloudevents_content_type {
            webhook = webhook.cloudevents_content_type();
        }
        if self.allow_unsigned {
            webhook = webhook.allow_unsigned();
        }
        Ok(if self.allow_http { webhook.allow_http() } else { webhook })
    }
}

impl RelayArgs {
    pub async fn run(self, stores: &Stores) -> anyhow::Result<()> {
        let relay = self.relay()?;
        let signal = termination()?;
        let monitoring = self.monitoring.open().await?;
        let bus = stores.bus().await?;
        let mut worker = bus.worker().subscribe(relay);
        if let Some(HumanDuration(lease)) = self.lease {
            worker = worker.lease(lease);
        }
        let worker = worker.register().await?;
        let stored = bus.operator().count_up_to(1).stats(&self.subscriber).await?;
        self.warn_of_dropped_patterns(&stored);
        self.warn_of_overruled_rates(&stored);
        tracing::info!(part = self.subscriber, "registered");
        let mut was_stopped = false;
        let Report { completed, retried, deferred, dead, lost, abandoned, .. } = if self.drain {
            worker.drain_until(signal.map(|_| was_stopped = true)).await?
        } else {
            monitoring.run(worker, signal).await?
        };
        tracing::info!(completed, retried, deferred, dead, lost, abandoned, "stopped");
        if self.drain {
            self.check_drained(&bus.operator().stats(&self.subscriber).await?, was_stopped)?;
        }
        Ok(())
    }

    fn relay(&self) -> Result<Relay> {
        let mut relay = Relay::new(&self.subscriber, self.endpoint.webhook()?);
        relay = self.patterns.iter().fold(relay, Relay::matching);
        relay = self.source.iter().fold(relay, Relay::source);
        relay = self.concurrency.into_iter().fold(relay, Relay::concurrency);
        relay =
            self.rate.iter().fold(relay, |it, rate| it.rate_limit(rate.starts(), rate.period()));
        relay = self
            .tenant_rate
            .iter()
            .fold(relay, |it, rate| it.tenant_rate_limit(rate.starts(), rate.period()));
        if self.with_history {
            relay = relay.with_history();
        }
        Ok(if self.fair { relay.fair() } else { relay })
    }

    /// Registering never removes a pattern, so deliveries keep piling up for a pattern that only an
    /// earlier run gave to `--match`.
    fn warn_of_dropped_patterns(&self, stats: &Stats) {
        for event_type in stats.event_types.iter().filter(|it| !self.matches(it)) {
            tracing::warn!(
                part = self.subscriber,
                event_type,
                "it is still subscribed to this, whose events wait and hold their keys; add it to \
                 --match, or run `relaybus remove ID --type NAME`"
            );
        }
    }

    fn warn_of_overruled_rates(&self, stats: &Stats) {
        for (flag, given, in_force) in [
            ("--rate", self.rate, stats.rate_limit),
            ("--tenant-rate", self.tenant_rate, stats.tenant_rate_limit),
        ] {
            if given.is_some_and(|it| it != in_force.unwrap_or(Rate::UNLIMITED)) {
                tracing::warn!(
                    part = self.subscriber,
                    "an operator's limit is in force instead of {flag}; end it with `relaybus limit ID \
                     {flag} default`"
                );
            }
        }
    }

    fn matches(&self, event_type: &str) -> bool {
        let own = Vec::from_iter(self.patterns.iter().map(|it| it.trim().to_owned()));
        pattern::any_covers(&own, event_type)
    }

    /// Fails if the drain has left any delivery behind, other than delayed ones and ones that have
    /// only just been published.
    fn check_drained(&self, stats: &Stats, was_stopped: bool) -> Result<(), WorkLeft> {
        let id = &self.subscriber;
        let mut left = Vec::new();
        let dead = stats.held + stats.dead;
        if dead > 0 {
            left.push(format!("dead letters: {dead}, which `relaybus dead` explains"));
        }
        if stats.awaits_replay {
            left.push(format!("it waits for `relaybus replay {id}`"));
        }
        if stats.running > 0 {
            left.push(format!("leased by a relay that runs or has just died: {}", stats.running));
        }
        let is_put_off = |kind: &ObstacleKind| {
            use ObstacleKind::*;
            !matches!(kind, Delayed | NoWorker | UnknownType | Replay)
        };
        let mut causes = Vec::from_iter(stats.waits.iter().map(|it| it.kind).filter(is_put_off));
        if stats.unknown_types.iter().any(|it| !self.matches(it)) {
            causes.push(ObstacleKind::UnknownType);
        }
        if was_stopped && stats.oldest_due.is_some() {
            causes.push(ObstacleKind::Backlog);
        }
        if stats.pending > 0 && !causes.is_empty() {
            let causes = Vec::from_iter(causes.iter().map(|it| it.as_str())).join(", ");
            let pending = stats.pending;
            left.push(format!(
                "waiting: {pending} ({causes}), which `relaybus stats {id}` explains"
            ));
        }
        if left.is_empty() {
            return Ok(());
        }
        Err(WorkLeft(format!("`{id}` has not posted everything; {}", left.join("; "))))
    }
}
