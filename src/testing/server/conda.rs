//! Programs from conda-forge, cached for each user.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use etcetera::base_strategy::{BaseStrategy, Xdg};

use crate::common::failure;

/// The path of `program` in `package`, which is installed first if it is not in the cache.
pub(super) async fn install(package: &str, program: &'static str) -> Result<PathBuf, String> {
    let package = package.to_owned();
    let installing = tokio::task::spawn_blocking(move || install_blocking(&package, program));
    installing.await.map_err(io::Error::other).flatten().map_err(failure::clip)
}

fn install_blocking(package: &str, program: &str) -> io::Result<PathBuf> {
    let cache = Xdg::new().map_err(io::Error::other)?.cache_dir().join("relaybus");
    let name = package.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let prefix = cache.join(&name);
    // Written last, so an install that was interrupted is done again.
    let marker = prefix.join("installed");
    if !marker.exists() {
        let micromamba = which::which("micromamba").map_err(io::Error::other)?;
        fs::create_dir_all(&cache)?;
        let lock = File::create(cache.join(format!("{name}.lock")))?;
        lock.lock()?;
        if !marker.exists() {
            eprintln!("Installing {package} from conda-forge into {}, once.", prefix.display());
            if prefix.exists() {
                fs::remove_dir_all(&prefix)?;
            }
            let output = Command::new(micromamba)
                .args([
                    "create",
                    "--yes",
                    "--quiet",
                    "--override-channels",
                    "--channel",
                    "conda-forge",
                ])
                .arg("--prefix")
                .args([prefix.as_os_str(), package.as_ref()])
                .stdin(Stdio::null())
                .output()?;
            if !output.status.success() {
                return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
            }
            File::create(marker)?;
        }
    }
    let bin = if cfg!(windows) { "Library/bin" } else { "bin" };
    Ok(prefix.join(bin).join(program))
}
