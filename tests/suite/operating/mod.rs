//! The command, the dashboard's routes, and telemetry.

#[cfg(all(feature = "cli", feature = "mail"))]
mod command;
#[cfg(feature = "dashboard")]
mod dashboard;
#[cfg(feature = "cli")]
mod doctor;
#[cfg(all(feature = "cli", feature = "mail"))]
mod erase;
#[cfg(all(feature = "cli", feature = "mail"))]
mod mail;
#[cfg(all(feature = "cli", feature = "mail"))]
mod monitoring;
mod stats;
#[cfg(all(feature = "mail", feature = "metrics", feature = "opentelemetry"))]
mod telemetry;
