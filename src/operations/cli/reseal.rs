//! `relaybus reseal`.

use clap::Args;

use super::stores::Stores;
use super::terminal::{Consent, Terminal, tell};
use crate::{Error, RelayBus, Resealed};

#[derive(Args)]
pub(super) struct ResealArgs {
    /// End the sealing instead, and write everything in clear
    #[arg(long, conflicts_with = "seal_events")]
    unseal: bool,
    #[command(flatten)]
    consent: Consent,
}

impl ResealArgs {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        let refuse = |problem: &str| Err(Error::invalid("request", problem).into());
        if super::keys::codec()?.is_none() {
            return refuse(
                "there is no key; set RELAYBUS_SEALING_KEYS to the new key, a comma and the old one",
            );
        }
        let is_sealed = stores.admin().await?.operator()?.sealer().is_store_sealed();
        if !is_sealed && !stores.seal_events && !self.unseal {
            return refuse("the events are not sealed; add --seal-events to seal them");
        }
        let mut store = stores.sealing_as_asked().await?;
        if self.unseal {
            self.consent.ask("This stores every payload in clear.")?;
            store = store.stop_sealing();
        }
        let resealed = RelayBus::new(store).await?.operator().reseal().await?;
        let Resealed { events, timers, schedules } = resealed;
        tell("Mail keeps the key that sealed it, until it is purged.");
        let text =
            format!("Wrote {events} events, {timers} timers and {schedules} schedules anew.");
        terminal.say(&resealed, text)
    }
}
