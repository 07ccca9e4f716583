//! The `relaybus` command, as a real process.

use std::process::Stdio;

use tokio::process::Command;

use super::PATIENCE;

pub fn relaybus(uri: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_relaybus"));
    command.env("MONGODB_URI", uri).env("RUST_LOG", "relaybus=trace");
    command.stdin(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Standard output and standard error of a command that must end with `status`.
pub async fn outputs(command: &mut Command, status: i32) -> (String, String) {
    let output = tokio::time::timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(
        output.status.code(),
        Some(status),
        "{:?}\n{out}\n{err}",
        command.as_std().get_args()
    );
    (out.trim_end().into(), err)
}

/// What a command says that must fail, and print no result.
pub async fn fail(command: &mut Command, status: i32) -> String {
    let (out, err) = outputs(command, status).await;
    assert_eq!(out, "", "{err}");
    err
}
