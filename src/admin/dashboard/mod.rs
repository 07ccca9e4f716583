//! The dashboard: one page, and the JSON routes behind it.

mod guard;
mod routes;

use std::sync::Arc;

use axum::Router;
use mongodb::ClientSession;

use self::guard::Guard;
use super::Admin;
use crate::RelayBus;
use crate::mail::Outbox;

/// Keeps the overview quick, however large the store is.
const COUNT_LIMIT: u64 = 100_000;

/// A dashboard for a bus and its mail, as an [`axum`] router.
///
/// **It asks for no login.** Whoever reaches it can read payloads and make repairs, so mount it
/// behind your own authentication.
///
/// ```no_run
/// # fn mount(bus: relaybus::RelayBus, outbox: relaybus::mail::Outbox) {
/// let dashboard = relaybus::Dashboard::new(&bus).outbox(&outbox).allow_host("ops.example.com");
/// let app: axum::Router = axum::Router::new().nest("/admin/bus", dashboard.router());
/// # }
/// ```
#[must_use]
pub struct Dashboard<S = ClientSession> {
    admin: Admin<S>,
    guard: Guard,
}

impl<S: Send + 'static> Dashboard<S> {
    /// A dashboard that answers at `localhost` and at IP addresses.
    pub fn new(bus: &RelayBus<S>) -> Self {
        Self::of(Admin { operator: Some(bus.operator()), outbox: None, count_limit: COUNT_LIMIT })
    }

    pub(crate) fn of(admin: Admin<S>) -> Self {
        Self { admin: Admin { count_limit: COUNT_LIMIT, ..admin }, guard: Guard::default() }
    }

    /// Shows this outbox's mail too.
    pub fn outbox(mut self, outbox: &Outbox<S>) -> Self {
        self.admin.outbox = Some(outbox.clone());
        self
    }

    /// Refuses every change, and shows no buttons for any.
    pub fn read_only(mut self) -> Self {
        self.guard.is_read_only = true;
        self
    }

    /// Answers under this name too, as it stands in the browser's address bar: `ops.example.com`,
    /// with its port if it shows one. Other names are refused, since any site can point its own at
    /// your server.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.guard.hosts.push(host.into());
        self
    }

    /// Asks for this bearer token.
    #[cfg(feature = "cli")]
    pub(crate) fn token(mut self, token: &str) -> Self {
        self.guard.token = Some(guard::digest(token));
        self
    }

    /// The router, to nest under any path.
    pub fn router<T: Clone + Send + Sync + 'static>(self) -> Router<T> {
        routes::router(Arc::new(self))
    }
}

opaque_debug!(Dashboard<S>);
