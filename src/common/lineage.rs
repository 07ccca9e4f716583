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
    /// All the labels of a [`SharedLineage`].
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

/// The labels of an event's own key and tenant. It does not store those, since both have indexes of their own.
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
    /// It follows from the rest, so storing the same again adds nothing.
    pub label: String,
    pub lineage: Lineage,
    /// Whether it comes of a batch. What refers to it then descends from some of these labels, and nobody knows which.
    pub is_mixed: bool,
}

impl SharedLineage {
    pub fn new(lineage: Lineage, is_mixed: bool) -> Self {
        let hash = Sha256::digest(serde_json::json!([is_mixed, lineage]).to_string());
        Self { label: Label::Shared.of(&hex::encode(&hash[..16])), lineage, is_mixed }
    }

    /// Moves labels out of a lineage that has too many, and leaves its subjects if it can.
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

/// What a bus must be told before its handlers store anything, so that its erasures can find that.
#[async_trait]
pub(crate) trait LineageRegistry: Send + Sync {
    async fn share(&self, shared: SharedLineage) -> Result<()>;

    /// Notes that a handler puts mail into the outbox at this location, and gives the bus's label for that mail.
    #[cfg(feature = "mail")]
    async fn note_outbox(&self, location: &str) -> Result<String>;
}
