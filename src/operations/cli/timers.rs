//! The commands for timers and schedules. The comments here are their help.

use std::time::SystemTime;

use clap::{Args, Subcommand};

use super::exit::WorkLeft;
use super::stores::Stores;
use super::summary::Summary;
use super::tables::layout::page;
use super::tables::timers::{schedules, timers};
use super::terminal::Terminal;
use crate::bus::{Calendar, check_terms, interval_of, recurrence_of};
use crate::common::instant::instant;
use crate::common::lineage;
use crate::common::payload::named;
use crate::operations::input::{OfKey, Paged, Paging};
use crate::operations::timers::{ScheduleAction, WhichTimer};
use crate::operations::views::{ScheduleView, TimerChange, UtcTime};
use crate::store::{EventTemplate, Recurrence, ScheduleTerms};
use crate::{Error, Result, Schedule, limits};

#[derive(Subcommand)]
pub(super) enum TimerCommand {
    /// List the timers that have not fired, soonest first
    List(Paged<OfKey>),
    /// Publish a timer's event now, whatever it waits for
    Fire(WhichTimer),
    /// Cancel a timer, or withdraw its event from the subscribers that have not started it
    Cancel(WhichTimer),
}

#[derive(Subcommand)]
pub(super) enum ScheduleCommand {
    /// Store a schedule, or replace its terms
    Set(Terms),
    /// List the schedules, with their last and next tick
    List {
        /// Only those whose ticks have this key
        #[arg(long)]
        key: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Stop a schedule's ticks
    Pause(ScheduleName),
    /// Go on with the next tick from now
    Resume(ScheduleName),
    /// Publish one further tick now
    RunNow(ScheduleName),
    /// Delete a schedule. One that code declares comes back when its worker next registers
    Remove(ScheduleName),
    /// Print the next instants of a cron expression, one a line. It needs no database
    Preview(SchedulePreview),
}

#[derive(Args)]
pub(super) struct ScheduleName {
    /// The schedule's name
    name: String,
}

#[derive(Args)]
pub(super) struct Terms {
    /// The schedule's name
    name: String,
    /// Minute, hour, day, month and weekday as in a crontab, perhaps with seconds before them
    #[arg(long, value_name = "EXPR", required_unless_present = "every")]
    cron: Option<String>,
    /// The time zone of the expression, such as Europe/Berlin. The default is UTC
    #[arg(long)]
    zone: Option<String>,
    /// An interval instead, such as 15m
    #[arg(long, value_name = "DURATION", conflicts_with_all = ["cron", "zone"])]
    every: Option<String>,
    /// The event type of its ticks
    #[arg(long = "type", value_name = "TYPE")]
    event_type: String,
    /// Their payload
    #[arg(long, value_name = "JSON", default_value = "null")]
    payload: String,
    /// Their key. The default is schedule:NAME
    #[arg(long)]
    key: Option<String>,
    /// Their tenant
    #[arg(long)]
    tenant: Option<String>,
    /// A person that they are about. It can be repeated
    #[arg(long = "subject", value_name = "ID")]
    subjects: Vec<String>,
    /// Which missed ticks to publish after downtime: latest, none or all
    #[arg(long, value_name = "WHICH", default_value = "latest")]
    missed: String,
}

#[derive(Args)]
pub(super) struct SchedulePreview {
    /// Minute, hour, day, month and weekday as in a crontab, perhaps with seconds before them
    #[arg(long, value_name = "EXPR")]
    cron: String,
    /// Its time zone, such as Europe/Berlin. The default is UTC
    #[arg(long)]
    zone: Option<String>,
    /// Begin after this time, such as 2030-01-31T09:00:00Z. The default is now
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// How many to print
    #[arg(long, value_name = "N", default_value_t = 5)]
    count: usize,
}

impl TimerCommand {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        let admin = stores.admin().await?;
        match self {
            Self::List(Paged { filter, paging }) => {
                let listed = admin.timers(filter, paging).await?;
                terminal.show(&listed, |it| page(it, |rows| timers(rows)))
            }
            Self::Fire(which) => terminal.say(&admin.fire_timer(which).await?, "Fired."),
            Self::Cancel(which) => match admin.cancel_timer(which).await? {
                change @ TimerChange::Cancelled => terminal.say(&change, "Cancelled."),
                change => {
                    let text = "It had fired, and a subscriber has started its event. It is \
                                withdrawn from the others.";
                    terminal.say(&change, text)?;
                    let left =
                        "the timer was not cancelled in time; `relaybus why KEY` shows its event";
                    Err(WorkLeft(left.into()).into())
                }
            },
        }
    }
}

impl ScheduleCommand {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        let show = |it: ScheduleView| terminal.show(&it, |it| schedules([it]));
        let change = async |ScheduleName { name }, action| {
            show(stores.admin().await?.change_schedule(&name, action).await?)
        };
        match self {
            Self::Set(terms) => {
                let terms = terms.checked()?;
                show(stores.bus().await?.operator().set_schedule_terms(terms).await?.into())
            }
            Self::List { key, paging } => {
                let listed = stores.admin().await?.schedules(key, paging).await?;
                terminal.show(&listed, |it| page(it, |rows| schedules(rows)))
            }
            Self::Pause(named) => change(named, ScheduleAction::Pause).await,
            Self::Resume(named) => change(named, ScheduleAction::Resume).await,
            Self::RunNow(named) => change(named, ScheduleAction::RunNow).await,
            Self::Remove(ScheduleName { name }) => {
                stores.admin().await?.operator()?.remove_schedule(&name).await?;
                terminal.say(&Summary::ScheduleRemove { removed: &name }, "Removed.")
            }
            Self::Preview(preview) => {
                let instants = preview.instants()?;
                terminal.say(&Summary::SchedulePreview { instants: &instants }, instants.join("\n"))
            }
        }
    }
}

impl Terms {
    fn checked(self) -> Result<ScheduleTerms> {
        let payload = self.payload.trim().to_owned();
        serde_json::from_str::<serde_json::Value>(&payload).map_err(|error| {
            Error::invalid("payload", format!("it is no JSON ({error}); check the shell's quotes"))
        })?;
        let name = self.name.trim().to_owned();
        let event = EventTemplate {
            event_type: self.event_type.trim().into(),
            key: self.key.unwrap_or_else(|| Schedule::default_key(&name)),
            tenant: self.tenant,
            lineage: lineage::of_subjects(&Vec::from_iter(
                self.subjects.iter().map(|id| id.trim().into()),
            ))?,
            payload,
            ..EventTemplate::default()
        };
        let recurrence = match self.every {
            Some(interval) => Recurrence::Every(interval_of(&interval)?),
            None => recurrence_of(&self.cron.unwrap_or_default(), self.zone.as_deref())?,
        };
        let missed = named("choice of missed ticks", &self.missed)?;
        let terms = ScheduleTerms { name, recurrence, missed, event };
        check_terms(&terms).map(|()| terms)
    }
}

impl SchedulePreview {
    fn instants(self) -> Result<Vec<String>> {
        limits::check_range("count", self.count, 1..=limits::PAGE_ITEMS)?;
        let calendar = Calendar::new(&recurrence_of(&self.cron, self.zone.as_deref())?)?;
        let from = self.from.map_or(Ok(SystemTime::now()), |text| instant("start", &text))?;
        let first = calendar.next_after(from.into());
        let ticks = std::iter::successors(first, |tick| calendar.next_after(*tick));
        Ok(ticks.take(self.count).map(|tick| UtcTime(tick.into()).to_string()).collect())
    }
}
