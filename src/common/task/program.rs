//! The program's name, which tells operators who stored a setting or runs a worker.

use crate::common::failure;
use crate::limits;

/// The name of the executable, which stays the same from one deploy to the next.
pub(crate) fn name() -> String {
    let path = std::env::current_exe().unwrap_or_default();
    let name = path.file_stem().map_or("unknown".into(), |name| name.to_string_lossy());
    // Linux adds this once a deploy has replaced the file.
    let name = name.trim_end_matches(" (deleted)");
    failure::clip(&name[..name.floor_char_boundary(limits::NAME_BYTES)])
}
