//! `/metrics` and `/ready`, for the commands that run a worker.

use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use clap::Args;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::{Report, Worker};

/// In seconds, for lag and durations.
const BUCKETS: [f64; 12] =
    [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 3600.0];

/// How often the exporter's upkeep runs. The exporter keeps every sample in memory until a scrape
/// or an upkeep.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(super) struct MonitoringArgs {
    /// Serve /metrics for Prometheus, and /ready, at this address and port. They ask for no login
    #[arg(long, value_name = "ADDRESS", conflicts_with = "drain")]
    listen: Option<String>,
}

pub(super) struct Monitoring(Option<(TcpListener, PrometheusHandle)>);

impl MonitoringArgs {
    pub async fn open(&self) -> anyhow::Result<Monitoring> {
        let Some(address) = self.listen.as_deref().map(str::trim) else {
            return Ok(Monitoring(None));
        };
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!(
                "cannot listen on {address:?}; give --listen a free address, such as 127.0.0.1:9464"
            )
        })?;
        tracing::info!(address = %listener.local_addr()?, "serving /metrics and /ready");
        let metrics = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
        Ok(Monitoring(Some((listener, metrics))))
    }
}

impl Monitoring {
    /// Runs the worker until `stop` resolves, and serves until it has shut down.
    pub async fn run(self, worker: Worker, stop: impl Future) -> anyhow::Result<Report> {
        let Some((listener, metrics)) = self.0 else { return Ok(worker.run_until(stop).await?) };
        let (health, scraped) = (worker.health(), metrics.clone());
        let ready = move || async move {
            health
                .check()
                .map(|()| "ready\n")
                .map_err(|it| (StatusCode::SERVICE_UNAVAILABLE, it.to_string()))
        };
        let scrape = move || async move {
            ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], scraped.render())
        };
        let routes = Router::new().route("/ready", get(ready)).route("/metrics", get(scrape));
        let upkeep = async {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                metrics.run_upkeep();
            }
        };
        tokio::select! {
            report = worker.run_until(stop) => Ok(report?),
            Err(error) = axum::serve(listener, routes) => Err(error.into()),
            never = upkeep => never,
        }
    }
}

/// Waits until the database has an outbox, then opens it and keeps it alive. An open outbox exports
/// the gauges of each mail queue that has no worker to export them. This function returns only if
/// the database settings are invalid.
#[cfg(feature = "mail")]
pub(super) async fn watch_mail(stores: &super::stores::Stores) -> anyhow::Result<()> {
    use crate::common::telemetry::{has_recorder, report_error};

    let db = super::environment::database().await?;
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        if !has_recorder() {
            continue;
        }
        match async { stores.outbox_in_use(&db, &stores.collections(&db).await?).await }.await {
            Ok(Some(_outbox)) => std::future::pending().await,
            Ok(None) => {}
            Err(error) => report_error("mail queue", "gauges", &error),
        }
    }
}
