//! A server's reply, and the stage of the conversation that it answers.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SmtpStage {
    Connect,
    Tls,
    Greeting,
    Hello,
    StartTls,
    Login,
    Sender,
    Recipient,
    Data,
    Body,
    FinalDot,
}

pub(super) struct Reply {
    /// What it answers.
    pub stage: SmtpStage,
    pub code: u16,
    /// Whatever is not printable ASCII has become `?`.
    pub lines: Vec<String>,
}

/// An enhanced status code of RFC 3463, such as `5.1.1`: its class, subject and detail.
#[derive(Clone, Copy)]
pub(super) struct EnhancedCode(pub u16, pub u16, pub u16);

impl SmtpStage {
    /// Whether the server knows nothing of any mail yet.
    pub fn is_opening(self) -> bool {
        !matches!(self, Self::Sender | Self::Recipient | Self::Data | Self::Body | Self::FinalDot)
    }
}

impl Reply {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.code)
    }

    pub fn text(&self) -> String {
        self.lines.join(" ")
    }

    pub fn status(&self) -> Option<EnhancedCode> {
        // Some servers write it as `#5.1.0` or `5.7.1:`.
        let word = self.lines.first()?.split_whitespace().next()?.trim_matches(['#', ':', ',']);
        let numbers: Option<Vec<u16>> = word.split('.').map(|part| part.parse().ok()).collect();
        match numbers?[..] {
            [class @ (2 | 4 | 5), subject @ ..1000, detail @ ..1000] => {
                Some(EnhancedCode(class, subject, detail))
            }
            _ => None,
        }
    }

    /// The text in lower case, for looking up phrases. A phrase may run across lines, each of which
    /// repeats the status. Addresses and links are left out, so that `quota@` means nothing.
    pub fn prose(&self) -> String {
        let status = self.status().map(|status| status.to_string());
        let words = self.lines.iter().flat_map(|line| line.split_whitespace());
        let words = words.filter(|word| Some(*word) != status.as_deref());
        let words: Vec<_> =
            words.filter(|word| !word.contains('@') && !word.contains("://")).collect();
        words.join(" ").to_ascii_lowercase()
    }
}

impl fmt::Display for SmtpStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connect => "connect",
            Self::Tls => "TLS",
            Self::Greeting => "greeting",
            Self::Hello => "EHLO",
            Self::StartTls => "STARTTLS",
            Self::Login => "AUTH",
            Self::Sender => "MAIL FROM",
            Self::Recipient => "RCPT TO",
            Self::Data => "DATA",
            Self::Body => "body",
            Self::FinalDot => "final dot",
        })
    }
}

impl fmt::Display for EnhancedCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}
