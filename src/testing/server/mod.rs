//! Throwaway servers, from wherever this machine can get one.
//!
//! A program is taken from the `PATH`, from Docker, or from conda-forge through `micromamba`, in
//! that order. It listens on loopback only, and dies with the process that started it.

mod conda;
mod docker;
mod host;
mod mailpit;
mod mongo;
mod valkey;
mod watchdog;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use futures::future::BoxFuture;
use tokio::time::Instant;

pub use self::host::MongoHost;
pub use self::mailpit::Mailpit;
pub use self::mongo::MongoServer;
pub use self::valkey::Valkey;
use self::watchdog::Watchdog;
use crate::Error;

const START_WAIT: Duration = Duration::from_secs(90);
const PROBE_WAIT: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_millis(25);
/// How much of its log the error shows when a program does not start.
const LOG_BYTES: usize = 4000;
/// Where Linux has a file system in memory, on which a flush waits for no disk.
const MEMORY: &str = "/dev/shm";
/// The free space that `MEMORY` must have to be used. In a container it often has only 64 MiB.
const ROOM_KIBIBYTES: u64 = 3 << 20;

/// How to get and run one program.
struct Recipe<'a> {
    program: &'static str,
    conda_package: String,
    docker_image: (&'static str, String),
    ports: usize,
    /// Files to put in its directory, by name.
    files: &'a [(&'a str, &'a str)],
    /// Whether its directory should be in memory, if there is room.
    in_memory: bool,
    arguments: &'a (dyn Fn(&ServerLocation) -> Vec<String> + Sync),
    environment: &'a [(&'a str, &'a str)],
    /// Asks the program on these ports for an answer in its own protocol. An open port shows
    /// nothing, since Docker accepts connections for a program that is not listening yet.
    probe: fn(Vec<u16>) -> BoxFuture<'static, bool>,
    /// A further remedy, which the error lists first if no way to run the program is found.
    first_way: &'static str,
}

/// The directory, address and ports of a program, as the program itself sees them.
struct ServerLocation {
    directory: PathBuf,
    host: Ipv4Addr,
    ports: Vec<u16>,
}

/// A running program. Dropping it ends the program and deletes its files.
struct RunningServer {
    /// On the loopback address.
    ports: Vec<u16>,
    /// The id of the container that it runs in, if any.
    container: Option<String>,
    _watchdog: Watchdog,
}

enum ServerSource {
    /// On this machine, and not started yet.
    Program(PathBuf),
    Running(RunningServer),
}

impl Recipe<'_> {
    async fn find(&self) -> Result<ServerSource, Error> {
        if let Ok(program) = which::which(self.program) {
            return Ok(ServerSource::Program(program));
        }
        let no_docker = match docker::start(self).await {
            Ok(container) => return container.ready(self).await.map(ServerSource::Running),
            Err(problem) => problem,
        };
        let installed = conda::install(&self.conda_package, self.program).await;
        installed.map(ServerSource::Program).map_err(|no_conda| self.no_way(&no_docker, &no_conda))
    }

    async fn start(&self) -> Result<RunningServer, Error> {
        let program = match self.find().await? {
            ServerSource::Program(program) => program,
            ServerSource::Running(server) => return Ok(server),
        };
        // Somebody else may take a free port before the program does.
        let mut started = self.run(&program).await;
        for _ in 0..2 {
            if started.is_err() {
                started = self.run(&program).await;
            }
        }
        started.map_err(|error| failed(format!("{} did not start: {error}", program.display())))
    }

    async fn run(&self, program: &Path) -> io::Result<RunningServer> {
        let directory = new_directory(self.in_memory)?;
        for (name, contents) in self.files {
            fs::write(directory.path().join(name), contents)?;
        }
        let ports = free_ports(self.ports)?;
        let location =
            ServerLocation { directory: directory.path().into(), host: Ipv4Addr::LOCALHOST, ports };
        let mut watchdog =
            Watchdog::run(program, &(self.arguments)(&location), self.environment, directory)?;
        if !self.answers(&location.ports, || std::future::ready(watchdog.has_ended())).await {
            return Err(io::Error::other(watchdog.log_tail()));
        }
        Ok(RunningServer { ports: location.ports, container: None, _watchdog: watchdog })
    }

    /// Waits for the program's first answer, and says whether it came.
    async fn answers<Fut: Future<Output = bool>>(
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

    fn no_way(&self, no_docker: &str, no_conda: &str) -> Error {
        let Self { program, first_way, .. } = self;
        failed(format!(
            "found no way to run `{program}`. Any one of these will do:{first_way}\n  \
             - put `{program}` on the PATH\n  \
             - start Docker ({no_docker})\n  \
             - put `micromamba` on the PATH, to install conda-forge's build ({no_conda})"
        ))
    }
}

fn failed(problem: String) -> Error {
    Error::TestServer { problem }
}

fn new_directory(in_memory: bool) -> io::Result<tempfile::TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("relaybus-");
    if in_memory && free_kibibytes(MEMORY).is_some_and(|free| free >= ROOM_KIBIBYTES) {
        return builder.tempdir_in(MEMORY).or_else(|_| builder.tempdir());
    }
    builder.tempdir()
}

fn free_kibibytes(directory: &str) -> Option<u64> {
    let table = Command::new("df").args(["-Pk", directory]).output().ok()?.stdout;
    String::from_utf8(table).ok()?.lines().nth(1)?.split_whitespace().nth(3)?.parse().ok()
}

/// The end of a program's output.
fn tail(log: &[u8]) -> String {
    String::from_utf8_lossy(&log[log.len().saturating_sub(LOG_BYTES)..]).into_owned()
}

fn free_ports(count: usize) -> io::Result<Vec<u16>> {
    let listeners: Vec<_> = (0..count)
        .map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
        .collect::<Result<_, _>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
}
