//! What the dashboard's routes share.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::access::Access;
use crate::Result;
use crate::operations::Admin;

/// Keeps the overview quick, however large the store is.
const COUNT_LIMIT: u64 = 100_000;

pub(super) type SharedDashboard<S> = Arc<DashboardState<S>>;

/// Gives the stores as they are now.
pub(super) type Opener<S> = Box<dyn Fn() -> BoxFuture<'static, Result<Admin<S>>> + Send + Sync>;

pub(super) struct DashboardState<S> {
    pub admin: Admin<S>,
    /// If set, each request gets its stores from this instead of `admin`, since they may be created
    /// after the dashboard has started.
    pub opener: Option<Opener<S>>,
    pub access: Access,
}

impl<S: Send + 'static> DashboardState<S> {
    pub async fn admin(&self) -> Result<Admin<S>> {
        let admin = match &self.opener {
            Some(open) => open().await?,
            None => self.admin.clone(),
        };
        Ok(Admin { count_limit: COUNT_LIMIT, ..admin })
    }
}
