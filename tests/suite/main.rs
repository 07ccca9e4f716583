//! The one integration test binary.

#[cfg(all(feature = "cli", feature = "mail"))]
mod alerts;
mod batch_failures;
mod faults;
mod kit;
#[cfg(feature = "mail")]
mod mail;
mod mongo;
#[cfg(all(unix, feature = "mail"))]
mod mongos;
mod operating;
mod records;
mod reference;
#[cfg(feature = "relay")]
mod relay;
#[cfg(feature = "mail")]
mod sources;
mod support;

// Tests start in the order of their names. The storms are long and take turns, so they must not come last.
#[cfg(all(unix, feature = "mail"))]
#[path = "."]
mod across_processes {
    pub mod storm;
}

// One contract, compiled once for each store.

#[path = "."]
mod on_memory {
    use crate::support::memory_rig as rig;
    mod contract;
}

#[path = "."]
#[allow(clippy::duplicate_mod)]
mod on_mongo {
    use crate::support::mongo_rig as rig;
    mod contract;
}
