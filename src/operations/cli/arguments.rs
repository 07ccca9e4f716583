//! The command's grammar. The comments here are its help.

use clap::{Parser, Subcommand};

use super::bulk::{RebuildArgs, RemoveArgs, ReplayArgs};
use super::environment;
use super::erase::{EraseArgs, PersonArgs};
use super::intake::IntakeCommand;
use super::limit::LimitArgs;
use super::publish::PublishArgs;
use super::relay::RelayArgs;
use super::repair::RepairArgs;
use super::retention::{PurgeArgs, RetentionArgs};
use super::serve::Serve;
use super::stores::Stores;
use super::timers::{ScheduleCommand, TimerCommand};
use crate::operations::input::{EventSelection, Paged, PauseTarget, Selection};

#[derive(Parser)]
#[command(name = "relaybus", version, about, after_help = environment::HELP)]
pub(super) struct Cli {
    #[command(flatten)]
    pub stores: Stores,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Counts, lag and workers of each subscriber, and of the mail queue
    Stats {
        /// Only this subscriber
        #[arg(value_name = "ID")]
        subscriber: Option<String>,
    },
    /// Tell what holds up a key and its mail, since when, and what would free it
    #[command(allow_missing_positional = true)]
    Why {
        /// The subscriber. Without one, each is asked
        #[arg(value_name = "ID")]
        subscriber: Option<String>,
        /// The key, such as an order's id. The id of an event, a correlation or a mail works too
        key: String,
    },
    /// List deliveries
    Deliveries(Paged<Selection>),
    /// Group the dead letters by their error
    Dead(Selection),
    /// List events, latest first
    Events(Paged<EventSelection>),
    /// Show an event with its deliveries, the events that it caused, and its mail
    Event {
        /// The event's id
        id: String,
    },
    /// Give dead letters fresh attempts, or cancelled deliveries with --state cancelled
    Requeue(RepairArgs),
    /// Make unfinished deliveries dead letters, which lets their keys go on
    Bury(RepairArgs),
    /// End deliveries' delays, and their waits for a retry
    RunNow(RepairArgs),
    /// Cancel pending and held deliveries, or dead ones with --state dead
    Cancel(RepairArgs),
    /// Stop every worker from claiming for a subscriber
    Pause(PauseTarget),
    /// End a subscriber's pauses
    Resume(PauseTarget),
    /// Change a subscriber's rate limits for every process
    Limit(LimitArgs),
    /// Remove a subscriber or one of its event types, and cancel what is unfinished
    Remove(RemoveArgs),
    /// Give a subscriber the retained events that it never got, or run them all again
    Replay(ReplayArgs),
    /// Delete finished events and their deliveries
    Purge(PurgeArgs),
    /// Erase one person's data from events, timers, schedules, the intake and mail
    Erase(EraseArgs),
    /// Print all that is stored about one person, as JSON
    Export(PersonArgs),
    /// Seal all events, timers and schedules with the first of RELAYBUS_SEALING_KEYS, so that the others can go
    #[cfg(feature = "mail")]
    Reseal(super::reseal::ResealArgs),
    /// Show how long events and mail are kept, or set that for every process
    Retention(RetentionArgs),
    /// Build missing deliveries and key counters again from the events, after a drop or a partial restore
    Rebuild(RebuildArgs),
    /// Publish one event, and print its id
    Publish(PublishArgs),
    /// Post events to a URL, adopt the intake, and fire timers and schedules, until SIGINT or SIGTERM
    Relay(RelayArgs),
    /// List, retry and discard the documents of the intake that have been set aside
    #[command(subcommand)]
    Intake(IntakeCommand),
    /// List, fire and cancel timers
    #[command(subcommand)]
    Timer(TimerCommand),
    /// Set, list, pause and preview schedules
    #[command(subcommand)]
    Schedule(ScheduleCommand),
    /// Enqueue, send, inspect and repair mail
    #[cfg(feature = "mail")]
    #[command(after_help = super::keys::HELP)]
    Mail(super::mail::MailArguments),
    /// Serve the dashboard, until SIGINT or SIGTERM
    Dashboard(Serve),
    /// Check the server, the indexes, the user's privileges, the subscribers and the stored data
    Doctor,
    /// Migrate a store of an earlier release, and create what is missing of the collections and indexes
    Setup {
        /// Also spread them over the shards of a cluster
        #[arg(long)]
        shard: bool,
    },
    /// Print a script that makes a shell complete this command
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}
