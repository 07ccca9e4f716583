//! Throwaway servers, from wherever this machine can get one.
//!
//! A program is taken from the `PATH`, from Docker, or from conda-forge through `micromamba`, in
//! that order. It listens on loopback only, and dies with the process that started it.

mod conda;
mod docker;
mod host;
mod launch;
mod mailpit;
mod mongo;
mod recipe;
mod valkey;
mod watchdog;

pub use self::host::MongoHost;
pub use self::mailpit::Mailpit;
pub use self::mongo::MongoServer;
pub use self::valkey::Valkey;
