//! Results as text for people. The text is made from the same views as the JSON, so it shows nothing
//! that `--json` lacks.

pub(super) mod events;
pub(super) mod intake;
pub(super) mod layout;
#[cfg(feature = "mail")]
pub(super) mod mail;
pub(super) mod stats;
pub(super) mod timers;
