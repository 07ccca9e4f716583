//! The bus beside programs in other languages. Run `.ci/languages` first, which installs them.

#![cfg(unix)]

mod bullmq;
mod mail;
mod orders;

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

type Test = anyhow::Result<()>;

const PATIENCE: Duration = Duration::from_secs(90);

fn installed() -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/languages");
    assert!(path.exists(), "run .ci/languages first");
    path
}

/// One of the programs in `examples/languages` or beside these tests.
fn program(name: &str) -> Command {
    let interpreter =
        if name.ends_with(".py") { installed().join("venv/bin/python") } else { "node".into() };
    let mut command = Command::new(interpreter);
    command.arg(installed().join(name)).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

fn relaybus() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_relaybus"));
    command.env("RUST_LOG", "relaybus=error").stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// What a command prints that must succeed.
async fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = tokio::time::timeout(PATIENCE, command.output()).await??;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().into())
}
