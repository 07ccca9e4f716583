//! The dashboard as a server of its own.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use tokio::net::TcpListener;

use super::place::Place;
use super::signal::termination;
use super::terminal::print;
use crate::{CancellationToken, Dashboard, Error, Result};

const TOKEN_BYTES: std::ops::RangeInclusive<usize> = 16..=512;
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
    pub async fn run(self, place: &Place) -> anyhow::Result<()> {
        self.check_token()?;
        let mut dashboard = Dashboard::of(place.admin().await?);
        dashboard = self.allow_host.into_iter().fold(dashboard, Dashboard::allow_host);
        dashboard = self.token.as_deref().into_iter().fold(dashboard, Dashboard::token);
        dashboard = if self.read_only { dashboard.read_only() } else { dashboard };

        let (signal, stop) = (termination()?, CancellationToken::new());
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

    fn check_token(&self) -> Result<()> {
        let problem = match &self.token {
            None if self.listen.ip().is_loopback() => return Ok(()),
            None => "any address but loopback needs one",
            Some(it)
                if TOKEN_BYTES.contains(&it.len()) && it.bytes().all(|b| b.is_ascii_graphic()) =>
            {
                return Ok(());
            }
            Some(_) => "it must have 16 to 512 printable ASCII characters",
        };
        let remedy = "set RELAYBUS_DASHBOARD_TOKEN, say to the output of `openssl rand -hex 16`";
        Err(Error::invalid("token", format!("{problem}; {remedy}")))
    }
}
