//! Ends a server when this process ends, however it ends.
//!
//! A shell waits on a pipe whose other end only this process holds. The kernel closes that end even
//! after a SIGKILL, and the shell then cleans up. Without a Unix shell, a server ends only when its
//! handle is dropped.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// How much of its log the error shows when a program does not start.
const LOG_BYTES: usize = 4000;

/// A script that takes a directory and a command. The standard input of a background job is
/// `/dev/null`, so the script passes the pipe on as descriptor 3.
const RUN: &str = r#"
    dir=$1; shift
    trap '' INT HUP TERM
    exec 3<&0
    "$@" 3<&- & server=$!
    { read -r _ <&3; kill -KILL $server; } & reader=$!
    wait $server
    kill -KILL $reader
    : > "$dir/ended"
    read -r _ <&3
    rm -rf "$dir"
"#;

/// Takes a directory, in which each `.pid` file names a server.
const KILL_LISTED: &str =
    r#"trap '' INT HUP TERM; read -r _; kill -KILL $(cat "$1"/*.pid); sleep 1; rm -rf "$1""#;

const REMOVE_CONTAINER: &str =
    r#"trap '' INT HUP TERM; read -r _; docker rm --force --volumes "$1""#;

pub(super) struct Watchdog {
    child: Option<Child>,
    directory: Option<TempDir>,
}

impl Watchdog {
    /// Runs a program with its output in `directory`, which is deleted afterwards.
    pub fn run(
        program: &Path,
        arguments: &[String],
        environment: &[(&str, &str)],
        directory: TempDir,
    ) -> io::Result<Self> {
        let mut command = Command::new(program);
        if cfg!(unix) {
            command = shell(RUN);
            command.arg(directory.path()).arg(program);
        }
        command.envs(environment.iter().copied());
        let log = File::create(directory.path().join("log"))?;
        let child = command.args(arguments).stdout(log.try_clone()?).stderr(log).spawn()?;
        Ok(Self { child: Some(child), directory: Some(directory) })
    }

    pub fn of_directory(directory: TempDir) -> io::Result<Self> {
        let mut command = shell(KILL_LISTED);
        command.arg(directory.path()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { child: Some(command.spawn()?), directory: Some(directory) })
    }

    pub fn of_container(id: &str) -> io::Result<Self> {
        let mut command = shell(REMOVE_CONTAINER);
        command.arg(id).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { child: cfg!(unix).then(|| command.spawn()).transpose()?, directory: None })
    }

    pub fn has_ended(&mut self) -> bool {
        self.directory.as_ref().is_some_and(|directory| directory.path().join("ended").exists())
            || self.child.as_mut().is_some_and(|child| !matches!(child.try_wait(), Ok(None)))
    }

    /// The end of the program's output.
    pub fn log_tail(&self) -> String {
        let log = self.directory.as_ref().and_then(|dir| fs::read(dir.path().join("log")).ok());
        tail(&log.unwrap_or_default())
    }
}

/// The end of a program's output.
pub(super) fn tail(log: &[u8]) -> String {
    String::from_utf8_lossy(&log[log.len().saturating_sub(LOG_BYTES)..]).into_owned()
}

/// A shell in a process session of its own, if `setsid` is available. Linux shares out the
/// processors by session. MongoDB yields the processor very often, and in the tests' session each
/// yield would put it behind every busy test thread, so that its writes would miss their time
/// limits.
pub(super) fn shell_in_new_session() -> Command {
    let Ok(setsid) = which::which("setsid") else { return Command::new("/bin/sh") };
    let mut command = Command::new(setsid);
    command.arg("/bin/sh");
    command
}

fn shell(script: &str) -> Command {
    let mut command = shell_in_new_session();
    command.args(["-c", script, "watchdog"]).stdin(Stdio::piped());
    command
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            if !cfg!(unix) {
                let _ = child.kill();
            }
            // `wait` first closes the pipe, which tells the shell to clean up.
            let _ = child.wait();
        }
    }
}
