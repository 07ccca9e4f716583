//! The command as a relay.

use clap::Args;

use super::environment::variable;
use super::limit::parse_rate;
use super::monitoring::MonitoringArgs;
use super::signal::termination;
use super::stores::Stores;
use crate::common::pattern;
use crate::operations::duration::HumanDuration;
use crate::relay::{Relay, Webhook};
use crate::{Rate, RelayBus, Report, Result};

#[derive(Args)]
pub(super) struct RelayArgs {
    /// The subscriber that its deliveries are stored under
    #[arg(value_name = "ID")]
    subscriber: String,
    /// An event type, a prefix such as 'order.*', or '*'. Repeat it, or use commas, for several
    #[arg(long = "match", value_name = "PATTERN", required = true, value_delimiter = ',')]
    patterns: Vec<String>,
    /// Where to post each event. Requests are signed if RELAYBUS_WEBHOOK_SECRET is set
    #[arg(long)]
    url: String,
    /// Exit once nothing is due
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
    #[arg(long, value_name = "URI", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    source: Option<String>,
    #[command(flatten)]
    monitoring: MonitoringArgs,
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
        self.warn_of_dropped_patterns(&bus).await?;
        tracing::info!(part = self.subscriber, "registered");
        let Report { completed, retried, deferred, dead, lost, abandoned, .. } = if self.drain {
            worker.drain_until(signal).await?
        } else {
            monitoring.run(worker, signal).await?
        };
        tracing::info!(completed, retried, deferred, dead, lost, abandoned, "stopped");
        Ok(())
    }

    fn relay(&self) -> Result<Relay> {
        let secrets = variable("RELAYBUS_WEBHOOK_SECRET")?.unwrap_or_default();
        let mut secrets = secrets.split([',', ' ', '\n']).filter(|it| !it.is_empty());
        let webhook = secrets.try_fold(Webhook::new(&self.url)?, Webhook::secret)?;
        let mut relay = Relay::new(&self.subscriber, webhook);
        relay = self.patterns.iter().fold(relay, Relay::matching);
        relay = self.source.iter().fold(relay, Relay::source);
        relay = self.concurrency.into_iter().fold(relay, Relay::concurrency);
        relay =
            self.rate.iter().fold(relay, |it, rate| it.rate_limit(rate.starts(), rate.period()));
        relay = self
            .tenant_rate
            .iter()
            .fold(relay, |it, rate| it.tenant_rate_limit(rate.starts(), rate.period()));
        Ok(if self.fair { relay.fair() } else { relay })
    }

    /// Registering only adds, so what an earlier `--match` asked for keeps collecting.
    async fn warn_of_dropped_patterns(&self, bus: &RelayBus) -> Result<()> {
        let own = Vec::from_iter(self.patterns.iter().map(|it| it.trim().to_owned()));
        let stored = bus.operator().count_up_to(1).stats(&self.subscriber).await?.event_types;
        for event_type in stored.iter().filter(|it| !pattern::any_covers(&own, it)) {
            tracing::warn!(
                part = self.subscriber,
                event_type,
                "it is still subscribed to this, whose events wait and hold their keys; add it to \
                 --match, or run `relaybus remove ID --type NAME`"
            );
        }
        Ok(())
    }
}
