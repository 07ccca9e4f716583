//! The description of a server program, and the handle of one that runs.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::watchdog::Watchdog;
use crate::Error;

pub(super) const START_WAIT: Duration = Duration::from_secs(90);
const PROBE_WAIT: Duration = Duration::from_secs(2);
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(25);

/// How to get and run one program.
pub(super) struct Recipe<'a> {
    pub program: &'static str,
    pub conda_package: String,
    pub docker_image: (&'static str, String),
    pub ports: usize,
    /// Files to put in its directory, by name.
    pub files: &'a [(&'a str, &'a str)],
    /// Whether its directory should be in memory, if there is room.
    pub in_memory: bool,
    pub arguments: &'a (dyn Fn(&ServerLocation) -> Vec<String> + Sync),
    pub environment: &'a [(&'a str, &'a str)],
    /// Asks the program on these ports for an answer in its own protocol. An open port shows
    /// nothing, since Docker accepts connections for a program that is not listening yet.
    pub probe: fn(Vec<u16>) -> BoxFuture<'static, bool>,
    /// A further remedy, which the error lists first if no way to run the program is found.
    pub first_way: &'static str,
}

/// The directory, address and ports of a program, as the program itself sees them.
pub(super) struct ServerLocation {
    pub directory: PathBuf,
    pub host: Ipv4Addr,
    pub ports: Vec<u16>,
}

/// A running program. Dropping it ends the program and deletes its files.
pub(super) struct RunningServer {
    /// On the loopback address.
    pub ports: Vec<u16>,
    /// The id of the container that it runs in, if any.
    pub container: Option<String>,
    pub _watchdog: Watchdog,
}

impl Recipe<'_> {
    /// Waits for the program's first answer, and says whether it came.
    pub async fn answers<Fut: Future<Output = bool>>(
        &self,
        ports: &[u16],
        mut has_ended: impl FnMut() -> Fut,
    ) -> bool {
        let deadline = Instant::now() + START_WAIT;
        while Instant::now() < deadline && !has_ended().await {
            if tokio::time::timeout(PROBE_WAIT, (self.probe)(ports.to_vec())).await == Ok(true) {
                return true;
            }
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
        false
    }
}

/// Whether the program on this loopback port says anything in answer to `request`.
pub(super) async fn replies_to(port: u16, request: &[u8]) -> bool {
    let exchange = async {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        stream.writable().await?;
        stream.try_write(request)?;
        stream.readable().await?;
        stream.try_read(&mut [0; 64])
    };
    exchange.await.is_ok_and(|bytes| bytes > 0)
}

pub(super) fn failed(problem: String) -> Error {
    Error::TestServer { problem }
}

pub(super) fn free_ports(count: usize) -> io::Result<Vec<u16>> {
    let listeners: Vec<_> = (0..count)
        .map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
        .collect::<Result<_, _>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
}
