//! The dashboard as a server of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use futures::FutureExt;
use tokio::net::TcpListener;

use super::follow::ReopeningStores;
use super::signal::termination;
use super::stores::Stores;
use super::summary::Summary;
use super::terminal::Terminal;
use crate::{CancellationToken, Dashboard, Error};

/// How long requests that have begun may go on at shutdown.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(super) struct Serve {
    /// The address and the port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    listen: SocketAddr,
    /// Ask for this token. Without one it listens only on loopback, and prints a link with a new token.
    /// Other users can see a flag, so prefer the variable
    #[arg(long, env = "RELAYBUS_DASHBOARD_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Answer under this name too, beside localhost and IP addresses
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
}

impl Serve {
    pub async fn run(self, stores: Stores, terminal: Terminal) -> anyhow::Result<()> {
        if self.token.is_none() && !self.listen.ip().is_loopback() {
            let problem = "any address but loopback needs one; set RELAYBUS_DASHBOARD_TOKEN, say to \
                           the output of `openssl rand -hex 16`";
            return Err(Error::invalid("token", problem).into());
        }
        // A token is needed even on loopback, which every process and user of this machine can
        // reach.
        let token = self.token.clone().unwrap_or_else(|| uuid::Uuid::new_v4().simple().to_string());
        let stores = Arc::new(ReopeningStores::open(stores).await?);
        let open = move || {
            let stores = stores.clone();
            async move { stores.admin().await }.boxed()
        };
        let mut dashboard = Dashboard::following(Box::new(open)).token(&token)?;
        for host in self.allow_host {
            dashboard = dashboard.allow_host(host);
        }
        if self.read_only {
            dashboard = dashboard.read_only();
        }

        let signal = termination()?;
        let stop = CancellationToken::new();
        let listener = TcpListener::bind(self.listen).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {}; choose another with --listen", self.listen)
        })?;
        let mut link = format!("http://{}/", listener.local_addr()?);
        if self.token.is_none() {
            // A browser never sends the fragment of a URL to a server.
            link += &format!("#token={token}");
        }
        terminal.say(&Summary::Dashboard { url: &link }, &link)?;
        let server = axum::serve(listener, dashboard.router::<()>());
        let patience = async {
            signal.await;
            stop.cancel();
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            served = server.with_graceful_shutdown(stop.clone().cancelled_owned()) => Ok(served?),
            () = patience => Ok(()),
        }
    }
}
