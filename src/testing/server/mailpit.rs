//! A throwaway Mailpit.

use std::io;
use std::net::Ipv4Addr;

use tokio::net::TcpStream;

use super::{Recipe, RunningServer, ServerLocation};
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

    /// Starts one with further flags. Each of `files` is a flag and the content of the file that it
    /// takes, such as `("smtp-auth-file", "user:password")`.
    #[doc(hidden)]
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
            probe: |ports| {
                Box::pin(async move { is_ready(ports[0], ports[1]).await.unwrap_or(false) })
            },
            first_way: "",
        };
        recipe.start().await.map(Self)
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
async fn is_ready(smtp_port: u16, http_port: u16) -> io::Result<bool> {
    TcpStream::connect((Ipv4Addr::LOCALHOST, smtp_port)).await?;
    let http = TcpStream::connect((Ipv4Addr::LOCALHOST, http_port)).await?;
    http.writable().await?;
    http.try_write(b"GET /readyz HTTP/1.0\r\n\r\n")?;
    http.readable().await?;
    Ok(http.try_read(&mut [0; 64])? > 0)
}

opaque_debug!(Mailpit);
