//! What a server offers in its reply to EHLO.

use super::reply::Reply;

#[derive(Default)]
pub(super) struct Extensions {
    pub starttls: bool,
    pub smtputf8: bool,
    pub eight_bit_mime: bool,
    /// The largest mail in bytes, if the server knows SIZE. 0 stands for no limit.
    pub size: Option<usize>,
    /// The ways to log in, in upper case.
    mechanisms: Vec<String>,
}

impl Extensions {
    pub fn read(reply: &Reply) -> Self {
        let mut extensions = Self::default();
        // The first line is the server's name.
        for line in reply.lines.iter().skip(1).map(|line| line.to_ascii_uppercase()) {
            // Servers from before RFC 2554 write `AUTH=PLAIN LOGIN`.
            let mut words = line.split([' ', '=']).filter(|word| !word.is_empty());
            match words.next() {
                Some("STARTTLS") => extensions.starttls = true,
                Some("SMTPUTF8") => extensions.smtputf8 = true,
                Some("8BITMIME") => extensions.eight_bit_mime = true,
                Some("SIZE") => {
                    extensions.size = Some(words.next().and_then(|n| n.parse().ok()).unwrap_or(0));
                }
                Some("AUTH") => extensions.mechanisms.extend(words.map(str::to_owned)),
                _ => {}
            }
        }
        extensions
    }

    pub fn has_mechanism(&self, name: &str) -> bool {
        self.mechanisms.iter().any(|mechanism| mechanism == name)
    }
}
