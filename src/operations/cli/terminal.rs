//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;

use crate::Error;
use crate::common::failure::printable;

#[derive(Clone, Copy)]
pub(super) struct Terminal {
    pub json: bool,
}

#[derive(Args)]
pub(super) struct Consent {
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

/// Shows progress. On a terminal it keeps overwriting one line, and elsewhere it prints a new line
/// every two seconds at most.
pub(super) struct ProgressLine {
    last: Instant,
    is_shown: bool,
}

impl Terminal {
    /// Prints `result` as JSON, or else as the text that `as_text` makes of it.
    pub fn show<T: Serialize>(
        self,
        result: &T,
        as_text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        if self.json {
            return print_json(&serde_json::to_string_pretty(result)?);
        }
        print(&String::from_iter(as_text(result).trim_end().chars().map(printable)))
    }

    /// Prints `result` as JSON, or else `text`.
    pub fn say(self, result: &impl Serialize, text: impl Display) -> anyhow::Result<()> {
        self.show(result, |_| text.to_string())
    }
}

pub(super) fn print_json(json: &str) -> anyhow::Result<()> {
    // JSON allows some characters in its strings that a terminal would act on, so those are
    // escaped. A raw carriage return can occur only as white space, so it becomes a space.
    let escape = |c: char| match c {
        '\r' => " ".into(),
        _ if printable(c) == c => c.into(),
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    print(&String::from_iter(json.chars().map(escape)))
}

impl Consent {
    /// Fails unless the operator agrees to what has been described.
    pub fn ask(&self, plan: impl Display) -> anyhow::Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(
                Error::invalid("request", format!("{plan} To confirm that, add --yes")).into()
            );
        }
        tell(plan);
        let _ = write!(io::stderr(), "Go on? [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => {
                Err(Error::invalid("request", "it was not confirmed, and nothing was changed")
                    .into())
            }
        }
    }
}

impl ProgressLine {
    pub fn new() -> Self {
        Self { last: Instant::now(), is_shown: false }
    }

    pub fn update(&mut self, state: impl Display) {
        let is_terminal = io::stderr().is_terminal();
        if self.last.elapsed() < Duration::from_millis(if is_terminal { 200 } else { 2000 }) {
            return;
        }
        self.last = Instant::now();
        self.is_shown = is_terminal;
        let _ = if is_terminal {
            write!(io::stderr(), "\r\x1b[K{state}")
        } else {
            writeln!(io::stderr(), "{state}")
        };
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

pub(super) fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub(super) fn tell(text: impl Display) {
    let _ =
        writeln!(io::stderr(), "{}", String::from_iter(text.to_string().chars().map(printable)));
}
