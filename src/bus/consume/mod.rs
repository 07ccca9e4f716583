//! One subscriber's deliveries, as a source for the lease loop. See `docs/architecture.md` for an
//! overview.
//!
//! Only the *head* of a key, its unfinished delivery with the lowest sequence, is ever leased. That
//! lease covers the due *followers* read under it, and together they are a *run*. An unkeyed
//! delivery is a run of one.
//!
//! | Part | Does | Keeps |
//! |---|---|---|
//! | [`claim::Claimer`] | Leases runs | Nothing |
//! | [`scan::Scanner`] | Finds what is due | How deep to claim, whose turn it is, and the walk's place |
//! | [`skip::SkipList`] | Keeps claims and parking off contested keys and locked rows | Those keys and rows |
//! | [`admit`] | Applies turns, pauses and rate limits | Which tenants are [blocked](blocked_tenants) |
//! | [`plain`], [`group`] | Call the handlers | The session of a transactional subscriber's next slice |
//! | [`grouping::Grouping`] | Sizes groups, and makes them take turns | How often they fail and conflict |
//! | [`settle::Settler`] | Stores their outcomes | The session that leases name |
//! | [`park::Parker`] | Moves blocked followers out of the claim's way | How long they have clogged it |
//! | [`SharedCalls`] | Claims for all of a worker's subscribers that keep up | Nothing |
//! | [`complete::Completer`] | Completes their deliveries in one write | The session that their leases name |
//! | [`poll::Poller`] | Asks in one query which subscribers have work | Nothing |
//! | [`Takeover`] | Wakes a subscriber whose deliveries another replica has left waiting | Nothing |
//! | [`dead_letter::HookRunner`] | Calls the hook for each dead letter, until that commits | Nothing |
//! | [`recover::Recovery`] | Takes back expired leases, and sweeps the parked lane | The sweep's place |

mod admit;
mod bisection;
mod blocked_tenants;
mod claim;
mod commit;
mod complete;
mod consumer;
mod dead_letter;
mod group;
mod grouping;
mod handler_tx;
mod leases;
mod named_session;
mod park;
mod plain;
mod poll;
mod recover;
mod run;
mod scan;
mod settle;
mod settlement;
mod shared;
mod size;
mod skip;
mod source;
mod survey;
mod take;
mod takeover;
mod turns;
mod verify;

pub(super) use self::shared::SharedCalls;
pub(super) use self::source::DeliverySource;
pub(super) use self::takeover::Takeover;
