//! The command's grammar. The comments here are its help.

use clap::{Args, Parser, Subcommand};

use super::bulk::{Rebuild, Remove, Repair, Replay};
use super::environment;
use super::mail::MailCommand;
use super::retention::{Purge, Settings};
use super::serve::Serve;
use crate::admin::input::{Paging, Search, Selection, Subject};

#[derive(Parser)]
#[command(name = "relaybus", version, about, after_help = environment::HELP)]
pub(super) struct Cli {
    /// What the names of the collections begin with
    #[arg(long, global = true, default_value = crate::mongo::DEFAULT_PREFIX)]
    pub prefix: String,
    /// The mail queue
    #[arg(long, global = true, default_value = "mail")]
    pub queue: String,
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
        /// The key, such as an order's id
        key: String,
    },
    /// List deliveries
    Deliveries(Paged<Selection>),
    /// Group the dead letters by their error
    Dead(Selection),
    /// List events, latest first
    Events(Paged<Search>),
    /// Show an event with its deliveries, the events that it caused, and its mail
    Event {
        /// The event's id
        id: String,
    },
    /// Give dead letters fresh attempts, or cancelled deliveries with --state cancelled
    Requeue(Repair),
    /// Make unfinished deliveries dead letters, which lets their keys go on
    Bury(Repair),
    /// End deliveries' delays, and their waits for a retry
    RunNow(Repair),
    /// Cancel pending and held deliveries, or dead ones with --state dead
    Cancel(Repair),
    /// Stop every worker from claiming for a subscriber
    Pause(Subject),
    /// End a subscriber's pauses
    Resume(Subject),
    /// Remove a subscriber or one of its event types, and cancel what is unfinished
    Remove(Remove),
    /// Give a subscriber the retained events that it never got, or run them all again
    Replay(Replay),
    /// Delete finished events and their deliveries
    Purge(Purge),
    /// Show how long events and mail are kept, or set that for every process
    Retention(Settings),
    /// Build missing deliveries and key counters again from the events, after a drop or a partial restore
    Rebuild(Rebuild),
    /// Enqueue, send, inspect and repair mail
    #[command(subcommand)]
    Mail(MailCommand),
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

#[derive(Args)]
pub(super) struct Paged<F: Args> {
    #[command(flatten)]
    pub filter: F,
    #[command(flatten)]
    pub paging: Paging,
}
