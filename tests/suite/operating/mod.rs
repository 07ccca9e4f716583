//! The command, the dashboard's routes, and telemetry.

#[cfg(feature = "cli")]
mod command;
#[cfg(feature = "dashboard")]
mod dashboard;
#[cfg(feature = "cli")]
mod doctor;
#[cfg(all(feature = "mail", feature = "metrics", feature = "opentelemetry"))]
mod telemetry;
