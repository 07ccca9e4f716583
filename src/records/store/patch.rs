//! Changes to a record's fields.
//!
//! Writes are pipelines, because an ordinary `$set` fails where a parent such as `queue.lease` is
//! null. A pipeline would run text that starts with `$`, so every value goes in as a `$literal`.

use mongodb::bson::{Bson, Document, doc};

use super::among;
use crate::mongo::Statement;
use crate::records::schema::get;

/// Values for paths, with `None` to remove one.
#[derive(Clone, Default, PartialEq)]
pub(in crate::records) struct Patch(pub Vec<(String, Option<Bson>)>);

impl Patch {
    pub fn set(mut self, path: &str, value: impl Into<Bson>) -> Self {
        self.0.push((path.into(), Some(value.into())));
        self
    }

    pub fn remove<'p>(mut self, paths: impl IntoIterator<Item = &'p str>) -> Self {
        self.0.extend(paths.into_iter().map(|path| (path.into(), None)));
        self
    }

    /// Whether `record` already has every value of this patch, and lacks the fields that it
    /// removes.
    pub(super) fn is_in(&self, record: &Document) -> bool {
        self.0.iter().all(|(path, value)| get(record, path) == value.as_ref())
    }

    /// An update that applies the patch to the records in `ids` that match `guard`.
    pub(super) fn on<'i>(
        &self,
        ids: impl IntoIterator<Item = &'i Bson>,
        guard: Document,
    ) -> Statement {
        let set = self.0.iter().filter_map(|(path, value)| {
            Some((path.clone(), doc! { "$literal": value.as_ref()? }.into()))
        });
        let removed: Vec<_> =
            self.0.iter().filter(|(_, value)| value.is_none()).map(|(path, _)| path).collect();
        let mut pipeline = vec![doc! { "$set": Document::from_iter(set) }];
        if !removed.is_empty() {
            pipeline.push(doc! { "$unset": removed });
        }
        Statement::all(doc! { "$and": [among(ids), guard] }, pipeline)
    }
}
