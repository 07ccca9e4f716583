//! A throwaway Valkey.

use std::net::Ipv4Addr;

use super::launch;
use super::recipe::{Recipe, RunningServer, ServerLocation, replies_to};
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
            probe: |ports| Box::pin(replies_to(ports[0], b"PING\r\n")),
            first_way: "",
        };
        launch::start(&recipe).await.map(Self)
    }

    /// Its URL, on loopback.
    pub fn url(&self) -> String {
        format!("redis://{}:{}", Ipv4Addr::LOCALHOST, self.0.ports[0])
    }
}

opaque_debug!(Valkey);
