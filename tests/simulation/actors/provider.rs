//! A mail provider that fails at each stage.

use std::future::pending;
use std::sync::Arc;

use relaybus::async_trait;
use relaybus::mail::transport::{Prepared, Receipt, SendError, SendErrorKind, Transport};
use relaybus::mail::{JobId, Message};
use tokio::time::sleep;

use crate::chance::{chance, millis, weighted};
use crate::history::{Fact, millis_of};
use crate::world::{Node, World};

pub struct Provider {
    pub world: Arc<World>,
    pub node: Arc<Node>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Refuses(SendErrorKind),
    IsSlow,
    Hangs,
    KillsProcess,
    /// Only in a hand-over.
    LosesAnswer,
}

const FAULTS: &[(u32, Fault)] = &[
    (6, Fault::Refuses(SendErrorKind::Temporary)),
    (2, Fault::Refuses(SendErrorKind::Rejected)),
    (2, Fault::Refuses(SendErrorKind::RateLimited)),
    (4, Fault::IsSlow),
    (2, Fault::Hangs),
    (1, Fault::KillsProcess),
    (3, Fault::LosesAnswer),
];

impl Provider {
    fn draw(&self) -> Option<Fault> {
        (!self.world.is_calm() && chance(self.world.mix.mail_fault_share)).then(|| weighted(FAULTS))
    }

    async fn suffer(&self, fault: Option<Fault>, job: &JobId) -> Result<(), SendError> {
        let world = &self.world;
        let Some(fault) = fault else { return Ok(()) };
        let is_for_good = fault == Fault::Refuses(SendErrorKind::Rejected);
        world.record(Fact::Refuses { job: job.clone(), is_for_good });
        match fault {
            Fault::Refuses(kind) => return Err(SendError::new(kind, "refused")),
            Fault::LosesAnswer => return Err(SendError::new(SendErrorKind::Unknown, "no answer")),
            Fault::IsSlow => sleep(millis(100..=3 * millis_of(world.mix.lease) as u64)).await,
            Fault::Hangs => pending().await,
            Fault::KillsProcess => {
                world.kill(&self.node);
                pending().await
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Transport for Provider {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        sleep(millis(1..=30)).await;
        if self.world.time_until(&self.world.provider_down_until).is_some() {
            self.world.record(Fact::Outage);
            return Err(SendError::new(SendErrorKind::Unreachable, "the provider is down"));
        }
        self.suffer(self.draw(), &message.job).await?;
        Ok(Box::new(Handover(self, &message.job)))
    }
}

struct Handover<'a>(&'a Provider, &'a JobId);

#[async_trait]
impl Prepared for Handover<'_> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        let Self(provider, job) = *self;
        if provider.node.process.is_dead() {
            return pending().await;
        }
        provider.world.record(Fact::HandOver { job: job.clone() });
        let fault = provider.draw();
        let goes_out = match fault {
            Some(Fault::Refuses(_)) => false,
            None | Some(Fault::IsSlow) => true,
            Some(_) => chance(0.5),
        };
        if goes_out {
            provider.world.record(Fact::WentOut { job: job.clone() });
        }
        sleep(millis(1..=50)).await;
        provider.suffer(fault, job).await?;
        Ok(Receipt::new("simulated"))
    }
}
