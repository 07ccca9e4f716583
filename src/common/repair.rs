//! An operator's repair of all the deliveries, or all the mail, that a filter selects.

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::{Error, Result};

/// What a repair did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Changed {
    /// The deliveries or mails that were changed.
    pub changed: u64,
    /// The deliveries that were left alone, because a worker is running them or their key. Try
    /// again, or pause the subscriber first.
    pub busy: u64,
    /// What was selected and cannot be repaired. A requeue skips a delivery if its subscriber has
    /// been removed, its publisher has cancelled it, or its event has been erased. A mail is skipped
    /// if repairing it alone would be refused, or if it changed meanwhile.
    pub skipped: u64,
}

/// A repair that runs when it is awaited. It works page by page. One that is cut off keeps the pages
/// that it has done, and can be run again.
#[must_use = "a repair runs only when it is awaited"]
pub struct Repair<'o> {
    pages: Box<dyn RepairPages + 'o>,
    pass: RepairPass<'o>,
}

/// Reads what a filter selects, and repairs it.
#[async_trait]
pub(crate) trait RepairPages: Send + Sync {
    async fn repair(&self, pass: &mut RepairPass<'_>) -> Result<()>;
}

/// One pass over all the pages.
pub(crate) struct RepairPass<'o> {
    pub is_dry_run: bool,
    confirmed: Option<u64>,
    /// How many items the pass has changed, or has tried to.
    attempted: u64,
    total: Changed,
    on_progress: Box<dyn FnMut(&Changed) + Send + 'o>,
}

impl RepairPass<'_> {
    fn new(is_dry_run: bool) -> Self {
        let (total, on_progress) = (Changed::default(), Box::new(|_: &_| ()));
        Self { is_dry_run, confirmed: None, attempted: 0, total, on_progress }
    }

    /// How many more items may be changed. More may have come to match since they were counted.
    pub fn room(&self) -> u64 {
        self.confirmed.map_or(u64::MAX, |most| most.saturating_sub(self.attempted))
    }

    /// Counts a page. Of its skipped items, `lost` were to be changed, and another writer came
    /// first. They use up room too, or an item that nobody has confirmed could take their place.
    pub fn count(&mut self, page: Changed, lost: u64) {
        self.attempted += page.changed + lost;
        self.total.changed += page.changed;
        self.total.busy += page.busy;
        self.total.skipped += page.skipped;
        (self.on_progress)(&self.total);
    }
}

impl<'o> Repair<'o> {
    pub(crate) fn new(pages: impl RepairPages + 'o) -> Self {
        Self { pages: Box::new(pages), pass: RepairPass::new(false) }
    }

    /// Counts what would change, and changes nothing.
    pub fn dry_run(mut self) -> Self {
        self.pass.is_dry_run = true;
        self
    }

    /// Changes no more than an operator has confirmed after a dry run. If more match by now, busy
    /// ones included, it changes none and fails with [`Error::Changed`].
    pub fn at_most(mut self, confirmed: u64) -> Self {
        self.pass.confirmed = Some(confirmed);
        self
    }

    /// Calls `hook` with the totals so far, after each page.
    pub fn on_progress(mut self, hook: impl FnMut(&Changed) + Send + 'o) -> Self {
        self.pass.on_progress = Box::new(hook);
        self
    }

    async fn run(mut self) -> Result<Changed> {
        if let Some(confirmed) = self.pass.confirmed {
            let mut count = RepairPass::new(true);
            self.pages.repair(&mut count).await?;
            let found = count.total.changed + count.total.busy;
            if found > confirmed {
                return Err(Error::Changed { confirmed, found });
            }
        }
        self.pages.repair(&mut self.pass).await?;
        Ok(self.pass.total)
    }
}

impl<'o> IntoFuture for Repair<'o> {
    type Output = Result<Changed>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

opaque_debug!(Repair<'o>);
