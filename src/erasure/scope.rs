//! Whose data an erasure is for, and where it looks.

use super::outboxes::Outboxes;
use crate::common::lineage::Label;
use crate::{Operator, Result, limits};

pub(super) struct ErasureScope<'o, S> {
    pub target: ErasureTarget,
    /// Absent if it is only for mail.
    pub operator: Option<&'o Operator<S>>,
    pub outboxes: Outboxes,
}

pub(crate) enum ErasureTarget {
    Named(Label, String),
    #[cfg(feature = "mail")]
    Address(crate::mail::Mailbox),
}

impl ErasureTarget {
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Named(Label::Key, key) => limits::check_id("key", key, limits::ID_BYTES),
            Self::Named(Label::Tenant, id) => limits::check_id("tenant", id, limits::ID_BYTES),
            Self::Named(_, subject) => limits::check_id("subject", subject, limits::ID_BYTES),
            #[cfg(feature = "mail")]
            Self::Address(address) => address.clone().check("address", 0).map(drop),
        }
    }
}
