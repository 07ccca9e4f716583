//! The clock of a store on MongoDB.

use std::sync::Arc;

use futures::FutureExt;
use mongodb::Database;

use crate::common::clock::{TimeSource, Timestamp};
use crate::common::server_clock::ServerClock;
use crate::{Clock, Error, Result};

/// The user's clock if there is one, and the server's otherwise.
pub(crate) fn clock(given: Option<Arc<dyn Clock>>, db: &Database) -> Arc<dyn TimeSource> {
    let db = db.clone();
    match given {
        Some(clock) => Arc::new(clock),
        None => Arc::new(ServerClock::new(move || server_time(db.clone()).boxed())),
    }
}

async fn server_time(db: Database) -> Result<Timestamp> {
    let hello = super::hello(db).await?;
    let told = hello.get_datetime("localTime").map_err(|_| Error::Schema {
        problem: "the server does not tell its time; use MongoDB 6.0 or later".into(),
    })?;
    Ok(Timestamp(told.timestamp_millis()))
}
