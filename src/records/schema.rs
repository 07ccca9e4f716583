//! How the queue maps onto a collection's own fields and states.

use std::collections::BTreeSet;

use mongodb::bson::{Bson, Document};
use serde::de::DeserializeOwned;

use crate::{Error, Result, limits};

/// A type that the documents of a collection decode to.
pub trait Record: DeserializeOwned + Send + Sync + 'static {}

impl<R: DeserializeOwned + Send + Sync + 'static> Record for R {}

macro_rules! mapping {
    ($(#[$doc:meta])* $name:ident { $($field:ident = $default:literal: $meaning:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[must_use]
        pub struct $name {
            $(pub(super) $field: String,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default.into(),)* }
            }
        }

        impl $name {
            $(
                #[doc = concat!($meaning, " The default is `", $default, "`.")]
                pub fn $field(self, $field: impl Into<String>) -> Self {
                    Self { $field: $field.into(), ..self }
                }
            )*

            pub(super) fn all(&self) -> Vec<&str> {
                vec![$(&self.$field),*]
            }
        }
    };
}

mapping! {
    /// The paths of the fields that the queue writes. It changes no others.
    Fields {
        state = "queue.state": "The state, a string.",
        available_at = "queue.availableAt": "When the record is due, in the queue's [`TimeFormat`](super::TimeFormat). Missing or null means now.",
        attempt = "queue.attempt": "How many attempts have failed, any number. Missing or null means 0.",
        last_error = "queue.lastError": "The text of the latest failure, until the record is completed.",
        completed_at = "queue.completedAt": "When it was completed.",
        failed_at = "queue.failedAt": "When it failed for good.",
        updated_at = "queue.updatedAt": "When the queue last changed its state.",
        crashes = "queue.crashes": "Present once a worker has died holding it: how many more did since.",
        lease_token = "queue.lease.token": "The lease's token.",
        lease_owner = "queue.lease.owner": "The id of the worker that holds the lease.",
        lease_expires_at = "queue.lease.expiresAt": "The lease's end.",
        lease_session = "queue.lease.session": "The session of a transactional handler.",
    }
}

mapping! {
    /// The values of the state field. A record with any other value is left alone.
    States {
        queued = "queued": "Waiting for its time or a worker.",
        active = "active": "Leased by a worker.",
        completed = "completed": "Handled.",
        failed = "failed": "Failed for good.",
        cancelled = "cancelled": "Cancelled by the application.",
    }
}

impl Fields {
    pub(super) fn check(&self) -> Result<()> {
        let paths = self.all();
        for (position, path) in paths.iter().enumerate() {
            limits::check_id("field path", path, limits::ID_BYTES)?;
            let is_bad = |name: &str| {
                name.starts_with('$')
                    || name.contains('\0')
                    || name.bytes().all(|b| b.is_ascii_digit())
            };
            if path.split('.').any(is_bad) || path.split('.').next() == Some("_id") {
                let problem = format!(
                    "{path:?} must be field names joined by dots, outside `_id` and arrays"
                );
                return Err(Error::invalid("field path", problem));
            }
            let overlaps = |other: &&&str| {
                *other == path
                    || parents(other).chain(parents(path)).any(|p| p == *path || p == **other)
            };
            if let Some(other) = paths[..position].iter().find(overlaps) {
                return Err(Error::invalid(
                    "field path",
                    format!("{path:?} and {other:?} overlap; give each its own"),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn lease(&self) -> [&str; 4] {
        [&self.lease_token, &self.lease_owner, &self.lease_expires_at, &self.lease_session]
    }

    /// The top-level fields under which the queue's fields lie.
    pub(super) fn roots(&self) -> BTreeSet<&str> {
        self.all().into_iter().filter_map(|path| path.split('.').next()).collect()
    }
}

impl States {
    pub(super) fn check(&self) -> Result<()> {
        let names = self.all();
        for (position, name) in names.iter().enumerate() {
            limits::check_id("state name", name, limits::NAME_BYTES)?;
            // The three final states may share a name. The queued and active states each need a
            // name of their own, or a record in another state would look queued or active.
            let is_unfinished = position < 2;
            if is_unfinished && names[position + 1..].contains(name) {
                return Err(Error::invalid(
                    "state name",
                    format!("{name:?} stands for two states"),
                ));
            }
        }
        Ok(())
    }
}

/// `a` and `a.b`, for `a.b.c`.
pub(super) fn parents(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(at, _)| &path[..at])
}

/// The value at a path, unless it is missing or null.
pub(super) fn get<'d>(record: &'d Document, path: &str) -> Option<&'d Bson> {
    match path.split_once('.') {
        Some((first, rest)) => get(record.get(first)?.as_document()?, rest),
        None => record.get(path).filter(|value| **value != Bson::Null),
    }
}

/// The parent of `path` that holds something other than a document, if there is one. Writing to
/// `path` would destroy that value.
pub(super) fn obstacle<'p>(record: &Document, path: &'p str) -> Option<&'p str> {
    parents(path)
        .find(|parent| get(record, parent).is_some_and(|value| value.as_document().is_none()))
}

/// A count in a record. Incrementing it keeps the BSON number type that it is stored as.
pub(super) struct Counter<'d> {
    pub value: u32,
    stored: Option<&'d Bson>,
}

impl<'d> Counter<'d> {
    pub fn at(record: &'d Document, path: &str) -> Option<Self> {
        let stored = get(record, path);
        let value = match stored {
            None => 0.0,
            Some(Bson::Int32(number)) => f64::from(*number),
            Some(Bson::Int64(number)) => *number as f64,
            Some(Bson::Double(number)) => *number,
            Some(_) => return None,
        };
        // The cast saturates, so anything negative counts as 0.
        Some(Self { value: value as u32, stored })
    }

    pub fn plus_one(&self) -> Bson {
        let next = self.value.saturating_add(1);
        match self.stored {
            Some(Bson::Double(_)) => f64::from(next).into(),
            Some(Bson::Int64(_)) => i64::from(next).into(),
            _ => i32::try_from(next).unwrap_or(i32::MAX).into(),
        }
    }
}
