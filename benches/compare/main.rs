//! relaybus against the usual MongoDB queue, on one server: `cargo bench --bench compare --features relay`.
//!
//! After `--`, names select rows, `--json` prints a line of JSON for each, and `--runs=N` changes
//! the number of runs. `docs/performance.md` describes the method.

mod backlogs;
mod baseline;
mod clutter;
mod crew;
mod handlers;
mod intake;
mod interfaces;
mod link;
mod live;
mod publishing;
mod rows;
mod sample;
mod server;
mod setbacks;
mod stage;
mod tick;
mod timers;
mod waits;
mod worker;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use relaybus::testing::MongoServer;
use serde_json::json;

use self::rows::{Measure, Row};
use self::sample::Sample;

#[tokio::main]
async fn main() -> Result<()> {
    if let Ok(job) = std::env::var(worker::JOB_VARIABLE) {
        return worker::serve(serde_json::from_str(&job)?).await;
    }
    let (flags, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|it| it.starts_with('-'));
    let known = Vec::from_iter(rows::ALL.iter().map(|row| row.name));
    for name in &names {
        ensure!(known.contains(&name.as_str()), "there is no row {name:?}; use any of {known:?}");
    }
    let runs = flags.iter().find_map(|flag| flag.strip_prefix("--runs=")).unwrap_or("3");
    let runs: std::num::NonZeroUsize = runs.parse().context("--runs takes a positive number")?;
    let is_chosen = |row: &&Row| names.is_empty() || names.iter().any(|name| name == row.name);
    let chosen = Vec::from_iter(rows::ALL.iter().filter(is_chosen));

    eprintln!("{}", server::prepare(MongoServer::shared().await?).await?);
    let mut bench = rows::Bench::default();
    let mut samples = HashMap::<Measure, Vec<Sample>>::new();
    for run in 0..runs.get() {
        for measure in chosen.iter().flat_map(|row| row.baseline.into_iter().chain([row.ours])) {
            let taken = samples.entry(measure).or_default();
            if taken.len() == run {
                taken.push(bench.take(measure).await.with_context(|| format!("{measure:?}"))?);
                eprintln!(
                    "run {}: {measure:?}: {:.2} {:.2?}",
                    run + 1,
                    taken[run].value,
                    taken[run].notes
                );
            }
        }
    }

    let is_json = flags.iter().any(|flag| flag == "--json");
    if !is_json {
        println!("{:20} {:>8} {:>8} {:>7}", "row", "ours", "baseline", "ratio");
    }
    for row in chosen {
        let ours = median(&samples[&row.ours]);
        let baseline = row.baseline.map(|baseline| median(&samples[&baseline]).value);
        let ratio = baseline.map(|baseline| ours.value / baseline);
        if is_json {
            let mut line = json!({ "row": row.name, "ours": ours.value, "baseline": baseline, "ratio": ratio });
            ours.notes.iter().for_each(|(name, value)| line[*name] = json!(value));
            println!("{line}");
        } else {
            let notes = String::from_iter(
                ours.notes.iter().map(|(name, value)| format!("  {name} {value:.3}")),
            );
            println!(
                "{:20} {:>8} {:>8} {:>7}{notes}",
                row.name,
                cell(Some(ours.value)),
                cell(baseline),
                cell(ratio)
            );
        }
    }
    Ok(())
}

fn cell(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value @ ..100.0) => format!("{value:.2}"),
        Some(value) => format!("{value:.0}"),
    }
}

fn median(samples: &[Sample]) -> &Sample {
    let mut sorted = Vec::from_iter(samples);
    sorted.sort_by(|a, b| a.value.total_cmp(&b.value));
    sorted[sorted.len() / 2]
}
