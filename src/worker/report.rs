//! What a worker did.

/// What a worker did from its start to its end, over all its parts. Each number counts
/// deliveries, mails and records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Finished well.
    pub completed: u64,
    /// Failed, and will be tried again.
    pub retried: u64,
    /// Put off without spending an attempt.
    pub deferred: u64,
    /// Failed for good, or may have been sent.
    pub dead: u64,
    /// Ran, but the outcome could not be stored, mostly because the lease was lost.
    pub lost: u64,
    /// Cut off or still leased when the grace period ended. Another worker will take them.
    pub abandoned: u64,
}

impl Report {
    pub(super) fn add(&mut self, more: Self) {
        self.completed += more.completed;
        self.retried += more.retried;
        self.deferred += more.deferred;
        self.dead += more.dead;
        self.lost += more.lost;
        self.abandoned += more.abandoned;
    }

    pub(super) fn outcomes(self) -> [(&'static str, u64); 6] {
        [
            ("completed", self.completed),
            ("retried", self.retried),
            ("deferred", self.deferred),
            ("dead", self.dead),
            ("lost", self.lost),
            ("abandoned", self.abandoned),
        ]
    }
}
