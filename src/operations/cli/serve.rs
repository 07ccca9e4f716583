//! The dashboard as a server of its own.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use tokio::net::TcpListener;

use super::signal::termination;
use super::stores::Stores;
use super::terminal::print;
use crate::{CancellationToken, Dashboard, Error};

/// How long requests that have begun may go on at shutdown.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(super) struct Serve {
    /// The address and the port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    listen: SocketAddr,
    /// Ask for this token. Any address but loopback needs one. Other users can see a flag, so prefer
    /// the variable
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
    pub async fn run(self, stores: &Stores) -> anyhow::Result<()> {
        if self.token.is_none() && !self.listen.ip().is_loopback() {
            let problem = "any address but loopback needs one; set RELAYBUS_DASHBOARD_TOKEN, say to \
                           the output of `openssl rand -hex 16`";
            return Err(Error::invalid("token", problem).into());
        }
        let closed = Dashboard::of(stores.admin().await?);
        let mut dashboard = match &self.token {
            Some(token) => closed.token(token)?,
            // Only those who are logged in to this machine reach loopback.
            None => closed.behind_own_login(),
        };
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
        print(&format!("http://{}/", listener.local_addr()?))?;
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
