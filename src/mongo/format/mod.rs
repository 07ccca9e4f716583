//! The version of the stored format. `docs/storage.md` describes it.
//!
//! All collections with one prefix share one version. The bus and the outbox each keep a *stamp*, a
//! document with that number, since either may exist without the other. A migration raises both
//! stamps.

mod lineage;
mod migrations;
mod old_workers;
mod stamps;
mod watch;

pub(super) use self::migrations::migrate;
pub(crate) use self::stamps::Format;
pub(crate) use self::watch::FormatWatch;
