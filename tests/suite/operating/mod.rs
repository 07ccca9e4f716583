//! The command, the dashboard's routes, and telemetry.

#[cfg(feature = "cli")]
mod command;
#[cfg(feature = "dashboard")]
mod dashboard;
#[cfg(feature = "cli")]
mod doctor;
#[cfg(feature = "cli")]
mod mail;
#[cfg(feature = "cli")]
mod stats;
#[cfg(all(feature = "mail", feature = "metrics", feature = "opentelemetry"))]
mod telemetry;
