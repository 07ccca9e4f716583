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
mod intake;
#[cfg(all(feature = "cli", feature = "mail"))]
mod json;
#[cfg(all(feature = "cli", feature = "mail"))]
mod left_out;
#[cfg(all(feature = "cli", feature = "mail"))]
mod mail;
#[cfg(all(feature = "cli", feature = "mail"))]
mod monitoring;
mod patterns;
#[cfg(all(feature = "cli", feature = "mail"))]
mod serving;
#[cfg(all(feature = "cli", feature = "mail"))]
mod site;
#[cfg(feature = "cli")]
mod stats;
#[cfg(all(feature = "mail", feature = "metrics", feature = "opentelemetry"))]
mod telemetry;
#[cfg(all(feature = "cli", feature = "mail"))]
mod waits;
#[cfg(all(feature = "cli", feature = "mail"))]
mod why;
