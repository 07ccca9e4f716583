//! The dashboard: one page, and the JSON routes behind it.

mod access;
mod assets;
mod json;
#[cfg(feature = "mail")]
mod mail;
mod routes;
mod state;
#[cfg(all(test, feature = "mail"))]
mod tests;

use std::sync::Arc;

use axum::Router;
use mongodb::ClientSession;

use self::access::Access;
use self::state::DashboardState;
use super::Admin;
use crate::{RelayBus, Result};

/// A dashboard for a bus and its mail, as an [`axum`] router.
///
/// It shows payloads and makes repairs, so it answers every request with 403 until it is given a
/// [`token`](Self::token), or told that it is [`behind_own_login`](Self::behind_own_login).
///
/// ```no_run
/// # fn mount(bus: relaybus::RelayBus) -> anyhow::Result<()> {
/// let token = std::env::var("DASHBOARD_TOKEN")?;
/// let dashboard = relaybus::Dashboard::new(&bus).token(&token)?;
/// let app: axum::Router = axum::Router::new().nest("/admin/bus", dashboard.router());
/// # Ok(()) }
/// ```
#[must_use]
pub struct Dashboard<S = ClientSession>(DashboardState<S>);

impl<S: Send + 'static> Dashboard<S> {
    /// A dashboard that refuses every request until you call [`token`](Self::token) or
    /// [`behind_own_login`](Self::behind_own_login). It then answers at `localhost` and at IP
    /// addresses.
    pub fn new(bus: &RelayBus<S>) -> Self {
        let admin = Admin::new(Some(bus.operator().opening_sealed(false)));
        Self(DashboardState { admin, opener: None, access: Access::default() })
    }

    #[cfg(feature = "cli")]
    pub(crate) fn following(opener: state::Opener<S>) -> Self {
        Self(DashboardState {
            admin: Admin::new(None),
            opener: Some(opener),
            access: Access::default(),
        })
    }

    /// Shows this outbox's mail too, and that of the other queues in its store.
    #[cfg(feature = "mail")]
    pub fn outbox(mut self, outbox: &crate::mail::Outbox<S>) -> Self {
        self.0.admin.outbox = Some(outbox.clone());
        self
    }

    /// Opens the dashboard to whoever has this token. The page asks for it, and a script sends it
    /// as `Authorization: Bearer`.
    ///
    /// # Errors
    /// Unless it has 16 to 512 printable ASCII characters. White space around it is ignored.
    pub fn token(mut self, token: &str) -> Result<Self> {
        self.0.access.set_token(token)?;
        Ok(self)
    }

    /// Opens the dashboard to every request that reaches it, because your own login is in front of
    /// the router. If it has a [`token`](Self::token) too, that is still asked for.
    pub fn behind_own_login(mut self) -> Self {
        self.0.access.is_behind_login = true;
        self
    }

    /// Shows sealed payloads, headers and failure texts, which it decrypts with the bus's key. By
    /// default it shows none of them.
    pub fn open_sealed(mut self) -> Self {
        self.0.admin.operator = self.0.admin.operator.map(|operator| operator.opening_sealed(true));
        self
    }

    /// Refuses every change, and shows no buttons for any.
    pub fn read_only(mut self) -> Self {
        self.0.access.is_read_only = true;
        self
    }

    /// Answers under this host name too, as it appears in the browser's address bar:
    /// `ops.example.com`, with the port if the bar shows one. Other names are refused, since any
    /// site can make its own name resolve to your server (DNS rebinding).
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.0.access.hosts.push(host.into());
        self
    }

    /// The router, to nest under any path.
    pub fn router<T: Clone + Send + Sync + 'static>(self) -> Router<T> {
        routes::router(Arc::new(self.0))
    }
}

opaque_debug!(Dashboard<S>);
