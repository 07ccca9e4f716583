//! Operations as text in and `views` out. The command and the dashboard both stand on this, so they
//! take the same filters and show the same fields.

mod admin;
#[cfg(feature = "cli")]
pub mod cli;
mod dashboard;
mod duration;
mod input;
#[cfg_attr(not(feature = "mail"), path = "without_mail.rs")]
mod mail;
mod pause;
mod queries;
mod repair;
mod search;
mod time;
mod timers;
mod views;
mod why;

use self::admin::{Admin, Answer, Refusal};
pub use self::dashboard::Dashboard;
