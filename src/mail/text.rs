//! Text files as editors save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads a text file of at most `max_bytes`.
pub(crate) fn read_file(path: &Path, max_bytes: usize) -> io::Result<String> {
    read(File::open(path)?, max_bytes)
}

/// Reads UTF-8 or UTF-16, with or without a byte order mark.
pub(crate) fn read(source: impl Read, max_bytes: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > max_bytes {
        return Err(io::Error::other(format!("it is larger than the limit of {max_bytes} bytes")));
    }
    let text = match bytes[..] {
        // Without a mark, UTF-16 shows in the zero half of an ASCII first character.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text =
        text.ok_or_else(|| io::Error::other("it is neither UTF-8 nor UTF-16; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
