//! Checks the global flags, which every command accepts but not every command uses.

use clap::ArgMatches;
use clap::parser::ValueSource;

use super::terminal::tell;
use crate::{Error, Result};

const BULLMQ_URL: &str = "RELAYBUS_BULLMQ_URL";

/// The commands that change the bus, and that have a subcommand of the same name under `mail`. A
/// user who gives them `--queue` probably meant that subcommand.
const ALSO_MAIL_COMMANDS: [&str; 5] = ["cancel", "run-now", "pause", "resume", "purge"];

/// Warns of flags that have no effect. Refuses a flag if ignoring it would mislead, such as one
/// that seems to narrow a change and does not.
pub(super) fn check(matches: &ArgMatches) -> Result<()> {
    let Some((name, inner)) = matches.subcommand() else { return Ok(()) };
    let command = (name, inner.subcommand_name().unwrap_or_default());
    let is_given = |flag| {
        matches.ids().any(|id| id == flag)
            && matches.value_source(flag) == Some(ValueSource::CommandLine)
    };
    let unused = |flag: &str, why: &str| tell(format_args!("--{flag} has no effect here: {why}."));

    let is_offline = matches!(command, ("completions", _) | (_, "preview"));
    if is_given("prefix") && is_offline {
        unused("prefix", "this command uses no database");
    }
    if is_given("json") && matches!(command, ("completions" | "relay", _) | ("mail", "work")) {
        unused("json", "this command prints no result");
    }
    let may_seal =
        matches!(command, ("publish" | "relay" | "setup" | "reseal", _) | ("schedule", "set"));
    if is_given("seal_events") && !may_seal {
        let problem = "this command stores no event; run `relaybus setup --seal-events` instead";
        return Err(Error::invalid("--seal-events", problem));
    }
    if is_given("queue") {
        match name {
            _ if is_offline => unused("queue", "this command uses no database"),
            "mail" | "stats" | "retention" | "dashboard" => {}
            "erase" | "export" if inner.value_source("bullmq").is_some() => {}
            "erase" | "export" | "why" | "event" | "doctor" | "setup" => {
                unused("queue", "this command covers every queue")
            }
            "requeue" | "bury" => return Err(changes_the_bus("resolve")),
            _ if ALSO_MAIL_COMMANDS.contains(&name) => return Err(changes_the_bus(name)),
            _ => unused("queue", "this command is not about mail"),
        }
    }
    let shows_mail = ["stats", "why", "event", "doctor", "retention", "dashboard"].contains(&name);
    if shows_mail && std::env::var_os(BULLMQ_URL).is_some_and(|url| !url.is_empty()) {
        tell(format_args!(
            "This leaves out the mail in {BULLMQ_URL}. The `relaybus mail` commands show that."
        ));
    }
    Ok(())
}

fn changes_the_bus(instead: &str) -> Error {
    let problem = format!(
        "this command changes deliveries and events, and no mail; leave the flag out, or use \
         `relaybus mail {instead}`"
    );
    Error::invalid("--queue", problem)
}
