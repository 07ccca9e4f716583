//! Text files as editors save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads a text file of at most `max_bytes`.
pub(crate) fn read_file(path: &Path, max_bytes: usize) -> io::Result<String> {
    read(File::open(path)?, max_bytes)
}

/// Like [`read_file`], for a command-line argument, where `-` means the standard input.
#[cfg(feature = "cli")]
pub(crate) fn read_argument(path: &Path, max_bytes: usize) -> io::Result<String> {
    if path == "-" { read(io::stdin(), max_bytes) } else { read_file(path, max_bytes) }
}

/// Reads UTF-8, or UTF-16 with a byte order mark.
fn read(source: impl Read, max_bytes: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > max_bytes {
        return Err(io::Error::other(format!("it is larger than the limit of {max_bytes} bytes")));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        let problem = "it is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8";
        return Err(io::Error::other(problem));
    }
    Ok(text.into_owned())
}
