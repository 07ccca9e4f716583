//! Says whose data an event, a timer, a schedule or a mail may hold.
//!
//! Each carries *labels*: the subjects that it names, and the subjects, keys and tenants of all the events that it
//! descends from. An erasure looks those up in an index, so it needs none of the ancestors, which may be purged.

use std::collections::BTreeSet;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use crate::{Result, limits};

/// A set of labels.
pub(crate) type Lineage = BTreeSet<String>;

/// What a label stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    Subject,
    Key,
    Tenant,
    /// A reference to a [`SharedLineage`], which stands for all of its labels.
    Shared,
    /// The bus whose handler has enqueued a mail. Buses may share an outbox, and mean different things by one key.
    Bus,
}

/// An event or a timer has at most this many labels. Beyond that, it refers to a [`SharedLineage`].
const MOST_LABELS: usize = 256;

impl Label {
    pub const fn prefix(self) -> &'static str {
        match self {
            Self::Subject => "s:",
            Self::Key => "k:",
            Self::Tenant => "t:",
            Self::Shared => "l:",
            Self::Bus => "b:",
        }
    }

    pub fn of(self, name: &str) -> String {
        [self.prefix(), name].concat()
    }

    /// The names in the labels of this kind.
    pub fn among<'l>(
        self,
        labels: impl IntoIterator<Item = &'l String>,
    ) -> impl Iterator<Item = &'l str> {
        labels.into_iter().filter_map(move |label| label.strip_prefix(self.prefix()))
    }
}

pub(crate) fn of_subjects(subjects: &[String]) -> Result<Lineage> {
    limits::check_range("number of subjects", subjects.len(), 0..=limits::SUBJECTS)?;
    let label = |id: &String| {
        limits::check_id("subject", id, limits::ID_BYTES).map(|()| Label::Subject.of(id))
    };
    subjects.iter().map(label).collect()
}

/// The labels for an event's own key and tenant. They are not stored in the event's lineage, since
/// the key and the tenant have indexes of their own.
pub(crate) fn own_labels(
    key: Option<&str>,
    tenant: Option<&str>,
) -> impl Iterator<Item = String> + use<> {
    key.map(|it| Label::Key.of(it)).into_iter().chain(tenant.map(|it| Label::Tenant.of(it)))
}

/// An event that others descend from.
pub(crate) trait Ancestor: Send + Sync {
    fn id(&self) -> &str;

    /// What its descendants inherit.
    fn passed_on(&self) -> Lineage;
}

/// Labels that are stored once, and that any number of documents refer to by one label.
#[derive(Clone, Debug)]
pub(crate) struct SharedLineage {
    /// A hash of the other fields, so storing an equal lineage again adds no document.
    pub label: String,
    pub lineage: Lineage,
    /// Whether the labels come from a batch of events. A document that refers to it then descends
    /// from only some of these labels, and it is not known from which.
    pub is_mixed: bool,
}

impl SharedLineage {
    pub fn new(lineage: Lineage, is_mixed: bool) -> Self {
        let hash = Sha256::digest(serde_json::json!([is_mixed, lineage]).to_string());
        Self { label: Label::Shared.of(&hex::encode(&hash[..16])), lineage, is_mixed }
    }

    /// If `lineage` has too many labels, moves them into a shared lineage and puts a reference in
    /// their place. The subject labels stay in `lineage` unless there are too many of them as well.
    pub fn overflow_of(lineage: &mut Lineage) -> Option<Self> {
        if lineage.len() <= MOST_LABELS {
            return None;
        }
        let keeps_subjects = Label::Subject.among(&*lineage).count() <= MOST_LABELS / 2;
        let moves =
            |label: &String| !(keeps_subjects && label.starts_with(Label::Subject.prefix()));
        let shared = Self::new(lineage.extract_if(.., moves).collect(), false);
        lineage.insert(shared.label.clone());
        Some(shared)
    }
}

/// Records with the bus what its erasures will need to find a handler's output. It must be called
/// before that output is stored.
#[async_trait]
pub(crate) trait LineageRegistry: Send + Sync {
    async fn share(&self, shared: SharedLineage) -> Result<()>;

    /// Notes that a handler puts mail into the outbox at this location, and gives the bus's label for that mail.
    #[cfg(feature = "mail")]
    async fn note_outbox(&self, location: &str) -> Result<String>;
}
