//! Catches a write that the code of a transaction makes without its session.
//!
//! Such a write commits by itself, so a rollback leaves it and a retry repeats it. That shows only under
//! conflicts, which a test seldom has. The driver reports each command on the task that sends it, and that
//! task knows whether it is doing the work of a transaction.

use mongodb::bson::Document;
use mongodb::event::EventHandler;
use mongodb::event::command::{CommandEvent, CommandStartedEvent};

use crate::common::task::nesting;

/// A command monitor that panics in any task that is about to send such a write.
pub(super) fn monitor() -> EventHandler<CommandEvent> {
    EventHandler::callback(|event| {
        let CommandEvent::Started(CommandStartedEvent { command, command_name, .. }) = event else {
            return;
        };
        // Every command of a transaction has this field.
        let is_stray = nesting::is_in_transaction() && !command.contains_key("autocommit");
        if is_stray && let Some(collection) = written_by(&command_name, &command) {
            panic!(
                "`{command_name}` on `{collection}` is no part of the transaction that it was made in, so \
                 a rollback would keep it and a retry would repeat it; add `.session(tx.session())`"
            );
        }
    })
}

/// The collection that a command names, if it writes documents.
fn written_by<'c>(name: &str, command: &'c Document) -> Option<&'c str> {
    match name {
        "insert" | "update" | "delete" | "findAndModify" => command.get_str(name).ok(),
        "bulkWrite" => command.get_array("nsInfo").ok()?.first()?.as_document()?.get_str("ns").ok(),
        _ => None,
    }
}
