//! A throwaway Mailpit.

use std::net::Ipv4Addr;

use tokio::net::TcpStream;

use super::launch;
use super::recipe::{Recipe, RunningServer, ServerLocation, replies_to};
use crate::Result;

const VERSION: &str = "1.30";

/// A [Mailpit](https://mailpit.axllent.org) that catches mail. It is found the way a
/// [`MongoServer`](super::MongoServer) is, and ends when it is dropped or this process ends.
pub struct Mailpit(RunningServer);

impl Mailpit {
    /// Starts one that takes any mail in clear.
    pub async fn start() -> Result<Self> {
        Self::start_with(&[], &[]).await
    }

    /// Starts one with further flags, which lack their leading dashes, as in `smtp-require-tls`.
    /// Each of `files` is a flag and the content of the file that it takes, such as
    /// `("smtp-auth-file", "user:password")`.
    pub async fn start_with(flags: &[&str], files: &[(&str, &str)]) -> Result<Self> {
        let arguments = |ServerLocation { directory, host, ports }: &ServerLocation| {
            let mut arguments = vec![
                format!("--smtp={host}:{}", ports[0]),
                format!("--listen={host}:{}", ports[1]),
                format!("--database={}", directory.join("mail.db").display()),
                "--disable-version-check".into(),
                "--smtp-disable-rdns".into(),
            ];
            arguments.extend(flags.iter().map(|flag| format!("--{flag}")));
            arguments.extend(
                files
                    .iter()
                    .map(|(flag, _)| format!("--{flag}={}", directory.join(flag).display())),
            );
            arguments
        };
        let recipe = Recipe {
            program: "mailpit",
            conda_package: format!("mailpit={VERSION}"),
            docker_image: ("axllent/mailpit", format!("v{VERSION}")),
            ports: 2,
            files,
            arguments: &arguments,
            in_memory: false,
            environment: &[],
            probe: |ports| Box::pin(is_ready(ports[0], ports[1])),
            first_way: "",
        };
        launch::start(&recipe).await.map(Self)
    }

    /// The loopback port of its SMTP server.
    pub fn smtp_port(&self) -> u16 {
        self.0.ports[0]
    }

    /// The loopback port of its pages and its API.
    pub fn http_port(&self) -> u16 {
        self.0.ports[1]
    }
}

/// The SMTP port may expect TLS from the first byte, so it is only connected to, and the readiness
/// request goes to the HTTP port.
async fn is_ready(smtp_port: u16, http_port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, smtp_port)).await.is_ok()
        && replies_to(http_port, b"GET /readyz HTTP/1.0\r\n\r\n").await
}

opaque_debug!(Mailpit);
