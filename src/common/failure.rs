//! What is stored about a failed attempt.

use std::error::Error as StdError;
use std::fmt::{self, Write};
use std::time::SystemTime;

use crate::common::clock::Timestamp;
use crate::common::error;
use crate::limits;

/// How many failures are kept for each piece of work.
pub(crate) const FAILURES_KEPT: usize = 5;

/// The text that replaces a failure's message after an erasure.
pub(crate) const ERASED: &str = "erased";

/// One failed attempt.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// A stable code to group by, such as `error`, `panic` or `timeout`.
    pub code: String,
    /// The error and its sources, cut to [`limits::ERROR_BYTES`].
    pub message: String,
    /// When it failed.
    pub at: SystemTime,
}

impl Failure {
    /// Erases the message of each failure in `history`. Returns whether any was not erased yet.
    pub(crate) fn erase(history: &mut [Self]) -> bool {
        let had_text = history.iter().any(|failure| failure.message != ERASED);
        history.iter_mut().for_each(|failure| failure.message = ERASED.into());
        had_text
    }

    pub(crate) fn new(code: &str, message: impl fmt::Display, at: Timestamp) -> Self {
        Self { code: code.into(), message: clip(message), at: at.into() }
    }

    /// Adds this to a history, and drops what is too old to keep.
    #[cfg(any(feature = "mail", feature = "testing"))]
    pub(crate) fn add_to(self, history: &mut Vec<Self>) {
        history.push(self);
        history.drain(..history.len().saturating_sub(FAILURES_KEPT));
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

/// An error followed by its sources.
pub(crate) fn describe(error: &(dyn StdError + 'static)) -> String {
    let mut text = String::new();
    for part in error::chain(error).map(clip) {
        if !text.contains(&part) {
            text.push_str(if text.is_empty() { "" } else { ": " });
            text.push_str(&part);
        }
    }
    clip(text)
}

/// Cuts text to `limits::ERROR_BYTES` at a character boundary, and replaces the characters that a
/// terminal would interpret.
pub(crate) fn clip(text: impl fmt::Display) -> String {
    struct Clipped(String);

    impl Write for Clipped {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            for c in text.chars().map(printable) {
                if self.0.len() + c.len_utf8() > limits::ERROR_BYTES {
                    return Err(fmt::Error);
                }
                self.0.push(c);
            }
            Ok(())
        }
    }

    let mut clipped = Clipped(String::new());
    // The error only says that the limit was reached.
    let _ = write!(clipped, "{text}");
    clipped.0
}

/// The character itself, or U+FFFD in place of a bidirectional control (which reorders the
/// displayed text) or of a control character other than a line feed or a tab.
pub(crate) fn printable(c: char) -> char {
    let turns_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if turns_text || c.is_control() && c != '\n' && c != '\t' {
        char::REPLACEMENT_CHARACTER
    } else {
        c
    }
}
