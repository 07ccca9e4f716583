//! Finding a program and starting it.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use super::recipe::{Recipe, RunningServer, ServerLocation, failed, free_ports};
use super::watchdog::Watchdog;
use super::{conda, docker};
use crate::Error;

/// Where Linux has a file system in memory, on which a flush waits for no disk.
const MEMORY: &str = "/dev/shm";
/// The free space that `MEMORY` must have to be used. In a container it often has only 64 MiB.
const ROOM_KIBIBYTES: u64 = 3 << 20;

pub(super) enum ServerSource {
    /// On this machine, and not started yet.
    Program(PathBuf),
    Running(RunningServer),
}

pub(super) async fn find(recipe: &Recipe<'_>) -> Result<ServerSource, Error> {
    if let Ok(program) = which::which(recipe.program) {
        return Ok(ServerSource::Program(program));
    }
    let no_docker = match docker::start(recipe).await {
        Ok(container) => return container.ready(recipe).await.map(ServerSource::Running),
        Err(problem) => problem,
    };
    let installed = conda::install(&recipe.conda_package, recipe.program).await;
    installed.map(ServerSource::Program).map_err(|no_conda| no_way(recipe, &no_docker, &no_conda))
}

pub(super) async fn start(recipe: &Recipe<'_>) -> Result<RunningServer, Error> {
    let program = match find(recipe).await? {
        ServerSource::Program(program) => program,
        ServerSource::Running(server) => return Ok(server),
    };
    // Somebody else may take a free port before the program does.
    let mut started = run(recipe, &program).await;
    for _ in 0..2 {
        if started.is_err() {
            started = run(recipe, &program).await;
        }
    }
    started.map_err(|error| failed(format!("{} did not start: {error}", program.display())))
}

async fn run(recipe: &Recipe<'_>, program: &Path) -> io::Result<RunningServer> {
    let directory = new_directory(recipe.in_memory)?;
    for (name, contents) in recipe.files {
        fs::write(directory.path().join(name), contents)?;
    }
    let ports = free_ports(recipe.ports)?;
    let location =
        ServerLocation { directory: directory.path().into(), host: Ipv4Addr::LOCALHOST, ports };
    let mut watchdog =
        Watchdog::run(program, &(recipe.arguments)(&location), recipe.environment, directory)?;
    if !recipe.answers(&location.ports, || std::future::ready(watchdog.has_ended())).await {
        return Err(io::Error::other(watchdog.log_tail()));
    }
    Ok(RunningServer { ports: location.ports, container: None, _watchdog: watchdog })
}

fn no_way(recipe: &Recipe<'_>, no_docker: &str, no_conda: &str) -> Error {
    let Recipe { program, first_way, .. } = recipe;
    failed(format!(
        "found no way to run `{program}`. Any one of these will do:{first_way}\n  \
         - put `{program}` on the PATH\n  \
         - start Docker ({no_docker})\n  \
         - put `micromamba` on the PATH, to install conda-forge's build ({no_conda})"
    ))
}

pub(super) fn new_directory(in_memory: bool) -> io::Result<tempfile::TempDir> {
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
