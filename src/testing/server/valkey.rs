//! A throwaway Valkey.

use std::io;
use std::net::Ipv4Addr;

use tokio::net::TcpStream;

use super::{Recipe, RunningServer, ServerLocation};
use crate::Result;

const VERSION: &str = "9.1";

/// A [Valkey](https://valkey.io) for an outbox on BullMQ. It is found the way a
/// [`MongoServer`](super::MongoServer) is, and ends when it is dropped or this process ends.
pub struct Valkey(RunningServer);

impl Valkey {
    /// Starts one that syncs each write to its disk, as an outbox asks.
    pub async fn start() -> Result<Self> {
        Self::start_with(&[]).await
    }

    /// Starts one with further settings, such as `("appendfsync", "everysec")`.
    pub async fn start_with(settings: &[(&str, &str)]) -> Result<Self> {
        let arguments = |ServerLocation { directory, host, ports }: &ServerLocation| {
            let (directory, host, port) =
                (directory.display().to_string(), host.to_string(), ports[0].to_string());
            let own = [("dir", &*directory), ("bind", &host), ("port", &port), ("save", "")];
            let usual =
                [("protected-mode", "no"), ("appendonly", "yes"), ("appendfsync", "always")];
            let all = own.iter().chain(&usual).chain(settings);
            all.flat_map(|(name, value)| [format!("--{name}"), value.to_string()]).collect()
        };
        let recipe = Recipe {
            program: "valkey-server",
            conda_package: format!("valkey-server={VERSION}"),
            docker_image: ("valkey/valkey", VERSION.into()),
            ports: 1,
            files: &[],
            arguments: &arguments,
            in_memory: false,
            environment: &[],
            probe: |ports| Box::pin(async move { answers(ports[0]).await.unwrap_or(false) }),
            first_way: "",
        };
        recipe.start().await.map(Self)
    }

    /// Its URL, on loopback.
    pub fn url(&self) -> String {
        format!("redis://{}:{}", Ipv4Addr::LOCALHOST, self.0.ports[0])
    }
}

async fn answers(port: u16) -> io::Result<bool> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stream.writable().await?;
    stream.try_write(b"PING\r\n")?;
    stream.readable().await?;
    Ok(stream.try_read(&mut [0; 64])? > 0)
}

opaque_debug!(Valkey);
