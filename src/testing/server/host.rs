//! A place for several MongoDB servers that can reach each other, and be killed and started again.

use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::launch::{self, ServerSource, new_directory};
use super::mongo::{self, Data};
use super::recipe::{Recipe, RunningServer, ServerLocation, failed, free_ports};
use super::watchdog::{Watchdog, shell_in_new_session};
use crate::Result;

/// How much snapshot history the servers keep. A cluster needs some, since it reads at times that
/// lie a little in the past.
const HISTORY_SECONDS: u32 = 10;

/// Takes a directory, a name and a command.
const LAUNCH: &str = r#"
cd "$1"; name=$2; shift 2
mkdir -p "$name"
[ -e key ] || (umask 077; echo testsonly > key)
"$@" >> "$name.log" 2>&1 &
echo $! > "$name.pid"
"#;

/// Takes a directory and a name.
const KILL: &str = r#"cd "$1"; kill -KILL "$(cat "$2.pid")" && rm "$2.pid""#;

/// A host for several MongoDB servers, for a test that builds a replica set or a sharded cluster
/// and kills its members. The host is this machine or one container, and needs a Unix shell.
///
/// The programs are found the way a [`MongoServer`](super::MongoServer)'s is. The servers listen on
/// loopback, and end when the host is dropped or this process ends.
///
/// # Panics
///
/// [`address`](Self::address) and [`launch`](Self::launch) panic if `server` is not below the
/// number of servers that the host was made for.
pub struct MongoHost {
    server: RunningServer,
    programs: PathBuf,
    directory: PathBuf,
}

impl MongoHost {
    /// A host with ports for this many servers. Each server is identified by its index, from 0.
    pub async fn new(servers: usize) -> Result<Self> {
        let idle = |_: &ServerLocation| vec!["sleep".into(), "infinity".into()];
        // Nothing listens until a server is launched, so the readiness probe always succeeds.
        let recipe =
            Recipe { probe: |_| Box::pin(async { true }), ..mongo::recipe(servers, &idle) };
        match launch::find(&recipe).await? {
            ServerSource::Running(server) => {
                Ok(Self { server, programs: PathBuf::new(), directory: "/tmp".into() })
            }
            ServerSource::Program(mongod) => Self::here(servers, mongod)
                .map_err(|error| failed(format!("cannot prepare for servers: {error}"))),
        }
    }

    fn here(servers: usize, mut programs: PathBuf) -> io::Result<Self> {
        programs.pop();
        let directory = new_directory(true)?;
        let ports = free_ports(servers)?;
        let path = directory.path().into();
        let server =
            RunningServer { ports, container: None, _watchdog: Watchdog::of_directory(directory)? };
        Ok(Self { server, programs, directory: path })
    }

    /// Where a server listens.
    pub fn address(&self, server: usize) -> String {
        format!("{}:{}", Ipv4Addr::LOCALHOST, self.server.ports[server])
    }

    /// Starts `mongod` or `mongos`, with any data that this server has from an earlier launch. A
    /// key file named `key` is provided, so `flags` may include `--keyFile=key`. It does not
    /// wait until the server answers.
    pub fn launch(&self, server: usize, program: &str, flags: &[String]) -> io::Result<()> {
        let is_contained = self.server.container.is_some();
        let location = ServerLocation {
            directory: server.to_string().into(),
            host: if is_contained { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST },
            ports: vec![self.server.ports[server]],
        };
        let mut command = vec![self.programs.join(program).display().to_string()];
        command.extend(mongo::arguments(program, &location, HISTORY_SECONDS, Data::InMemory));
        self.shell(LAUNCH, server, &[&command, flags].concat())
    }

    /// Sends a server SIGKILL.
    pub fn kill(&self, server: usize) -> io::Result<()> {
        self.shell(KILL, server, &[])
    }

    fn shell(&self, script: &str, server: usize, arguments: &[String]) -> io::Result<()> {
        let mut command = shell_in_new_session();
        command.envs(mongo::ENVIRONMENT);
        if let Some(container) = &self.server.container {
            command = Command::new("docker");
            command.args(["exec", container, "/bin/sh"]);
        }
        command.args(["-c", script, "host"]).arg(&self.directory).arg(server.to_string());
        let output = command.args(arguments).stdin(Stdio::null()).output()?;
        match output.status.success() {
            true => Ok(()),
            false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
        }
    }
}

opaque_debug!(MongoHost);
