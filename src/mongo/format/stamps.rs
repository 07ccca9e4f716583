//! Reading and writing the stamps, the documents that hold the version of the stored format.

use std::collections::BTreeMap;

use mongodb::bson::{Bson, Document, doc};
use mongodb::{Collection, Database};

use crate::mongo::{READ_TIME, UNAUTHORIZED, code_of, integer};
use crate::{Error, Result};

/// The format that this release reads and writes.
pub(super) const VERSION: i64 = 3;

/// The collections that hold a stamp.
pub(super) const BUS: &str = "subscriptions";
pub(super) const OUTBOX: &str = "mail_gates";

/// Versions, by the collection that holds the stamp.
pub(super) type Stamps = BTreeMap<&'static str, i64>;

/// The stored format under one prefix, as the bus or the outbox sees it.
#[derive(Clone)]
pub(crate) struct Format {
    pub(super) db: Database,
    pub(super) prefix: String,
    /// The collection with this store's own stamp.
    home: &'static str,
}

impl Format {
    pub fn of_bus(db: &Database, prefix: &str) -> Self {
        Self { db: db.clone(), prefix: prefix.into(), home: BUS }
    }

    #[cfg(feature = "mail")]
    pub fn of_outbox(db: &Database, prefix: &str) -> Self {
        Self { db: db.clone(), prefix: prefix.into(), home: OUTBOX }
    }

    /// Refuses a store in any other format, and writes nothing.
    pub(in crate::mongo) async fn require_current(&self) -> Result<()> {
        match self.version_in(self.home).await? {
            Some(version) if version < VERSION => Err(Error::Format {
                problem: format!(
                    "the store is in format {version}, and this release needs format {VERSION}; \
                     stop the workers of the earlier release, then run `relaybus setup` or call `setup`"
                ),
            }),
            _ => Ok(()),
        }
    }

    /// Stamps a store that has no stamp yet.
    pub async fn stamp(&self) -> Result<()> {
        if self.version_in(self.home).await?.is_some() {
            return Ok(());
        }
        let stamp = doc! { "$setOnInsert": { "version": VERSION } };
        match self.collection(self.home).update_one(stamp_id(), stamp).upsert(true).await {
            // A read-only user cannot write the stamp, and may still connect.
            Err(error) if code_of(&error) == Some(UNAUTHORIZED) => Ok(()),
            stamped => Ok(stamped.map(drop)?),
        }
    }

    /// Raises the stamp in `home` to `version`, and never lowers it.
    pub(super) async fn raise_stamp(&self, home: &str, version: i64) -> Result<()> {
        let raise = doc! { "$max": { "version": version } };
        Ok(self.collection(home).update_one(stamp_id(), raise).await.map(drop)?)
    }

    /// The stamps below this release's format, as far as this user may see them.
    pub(super) async fn outdated_stamps(&self) -> Result<Stamps> {
        let mut stamps = Stamps::new();
        for home in [BUS, OUTBOX] {
            match self.version_in(home).await {
                // A user whose role covers only its own store.
                Err(Error::Database(error))
                    if home != self.home && code_of(&error) == Some(UNAUTHORIZED) => {}
                version => stamps.extend(version?.filter(|it| *it < VERSION).map(|it| (home, it))),
            }
        }
        Ok(stamps)
    }

    /// The version in one stamp. A later one than this release's is an error.
    async fn version_in(&self, home: &str) -> Result<Option<i64>> {
        let home = self.collection(home);
        let Some(stamp) = home.find_one(stamp_id()).max_time(READ_TIME).await? else {
            return Ok(None);
        };
        let stored = stamp.get("version").unwrap_or(&Bson::Null);
        // A restore through JSON may have made a double of it.
        let number = stored.as_f64().or(integer(stored).map(|number| number as f64));
        if let Some(version) = (1..=VERSION).find(|version| number == Some(*version as f64)) {
            return Ok(Some(version));
        }
        let problem = format!(
            "`{}` is in format {:.20}, and this release reads format {VERSION}; upgrade relaybus",
            home.name(),
            stored.to_string(),
        );
        Err(Error::Format { problem })
    }

    pub(super) fn collection(&self, name: &str) -> Collection<Document> {
        self.db.collection(&format!("{}{name}", self.prefix))
    }
}

fn stamp_id() -> Document {
    doc! { "_id": "format" }
}
