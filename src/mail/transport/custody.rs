//! What the worker that holds a mail tells the crate's own transports about it.

use std::sync::Arc;

/// The default is that of a mail which no worker holds, as in a preview.
#[derive(Clone)]
pub(in crate::mail) struct Custody {
    /// Whether the worker still holds the job.
    pub is_leased: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Default for Custody {
    fn default() -> Self {
        Self { is_leased: Arc::new(|| true) }
    }
}
