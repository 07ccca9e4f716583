//! An operator, who interferes while all else goes on, and clears up afterwards.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use relaybus::mail::{JobState, Resolution, Scope};
use relaybus::{Deliveries, DeliveryState, Error, Result, Retention, SetAsideFilter};
use tokio::time::sleep;

use super::Program;
use crate::chance::{chance, one_of, weighted};
use crate::history::{Fact, Millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intervention {
    Requeue,
    Bury,
    Cancel,
    RunNow,
    Pause,
    PauseTenant,
    Resume,
    Replay,
    Rerun,
    Purge,
    Erase,
    RepairIntake,
    RepairMail,
}

impl Intervention {
    pub const ALL: &[(u32, Self)] = &[
        (8, Self::Requeue),
        (4, Self::Bury),
        (2, Self::Cancel),
        (1, Self::RunNow),
        (1, Self::Pause),
        (1, Self::PauseTenant),
        (4, Self::Resume),
        (2, Self::Replay),
        (3, Self::Rerun),
        (1, Self::Purge),
        (2, Self::Erase),
        (2, Self::RepairIntake),
        (2, Self::RepairMail),
    ];
}

/// For each service, when the replay was first asked for that has not returned since. It outlives a process.
pub type Replays = Arc<Mutex<BTreeMap<usize, Millis>>>;

/// Goes on until the faults stop.
pub async fn interfere(program: Program, replays: Replays) -> Result<bool> {
    let world = &program.world;
    while !world.mix.interventions.is_empty() && !world.is_calm() {
        let intervention = weighted(&world.mix.interventions);
        let service = fastrand::usize(..world.mix.services.len());
        world.note(|| format!("begins {intervention:?} on {}", world.mix.services[service].id));
        let outcome = program.intervene(intervention, service, &replays).await;
        world.note(|| format!("ends {intervention:?}: {:?}", outcome.map_err(|it| it.to_string())));
        sleep(Duration::from_millis(fastrand::u64(..world.mix.intervention_pause))).await;
    }
    Ok(true)
}

/// Ends every pause and every replay. A latecomer gets its history.
pub async fn reopen(program: Program, replays: Replays) -> Result<bool> {
    let operator = program.bus.operator();
    for (position, service) in program.world.mix.services.iter().enumerate() {
        operator.resume(service.id).await?;
        if operator.stats(service.id).await?.awaits_replay || service.is_latecomer {
            program.replay(position, false, &replays).await?;
        }
    }
    if let Some(outbox) = &program.outbox {
        outbox.resume(Scope::Queue).await?;
    }
    Ok(true)
}

/// Brings back every dead letter, and decides about every mail in doubt.
pub async fn mend(program: Program) -> Result<bool> {
    program.bus.operator().requeue(&Deliveries::all()).await?;
    if let Some(outbox) = &program.outbox {
        outbox.resolve_all(JobState::DeliveryUnknown, Resolution::SendAgain).await?;
        // Those are left whose data has been erased.
        outbox.resolve_all(JobState::DeliveryUnknown, Resolution::Failed).await?;
    }
    Ok(true)
}

impl Program {
    async fn intervene(
        &self,
        intervention: Intervention,
        service: usize,
        replays: &Replays,
    ) -> Result<()> {
        let (operator, mix) = (self.bus.operator(), &self.world.mix);
        let id = mix.services[service].id;
        let key = format!("k{}", fastrand::u64(..mix.keys));
        let some = match fastrand::u8(..4) {
            0 => Deliveries::of(id).dead(),
            1 => Deliveries::of(id).key(&key).state(DeliveryState::Pending),
            _ => Deliveries::of(id).key(&key),
        };
        match intervention {
            Intervention::Requeue if chance(0.3) => operator
                .requeue(&Deliveries::of(id).state(DeliveryState::Cancelled))
                .await
                .map(drop),
            Intervention::Requeue => operator.requeue(&Deliveries::of(id)).await.map(drop),
            Intervention::Bury => operator.bury(&some).await.map(drop),
            Intervention::Cancel => operator.cancel(&some).await.map(drop),
            Intervention::RunNow => operator.run_now(&some).await.map(drop),
            Intervention::Pause if chance(0.5) => operator.pause_event_type(id, "note").await,
            Intervention::Pause => operator.pause(id).await,
            Intervention::PauseTenant => operator.pause_tenant(id, one_of(&["t0", "t1"])).await,
            Intervention::Resume => operator.resume(id).await,
            Intervention::Replay => self.replay(service, false, replays).await,
            Intervention::Rerun => self.replay(service, mix.events <= 1000, replays).await,
            // The stored retention is longer, and counts.
            Intervention::Purge => {
                operator.purge(Retention::of(Duration::ZERO).batch_size(50)).await.map(drop)
            }
            Intervention::Erase => self.erase(key).await,
            Intervention::RepairIntake if chance(0.5) => {
                operator.retry_set_aside(SetAsideFilter::All).await.map(drop)
            }
            Intervention::RepairIntake => {
                operator.discard_set_aside(SetAsideFilter::Key(key)).await.map(drop)
            }
            Intervention::RepairMail => self.repair_mail().await,
        }
    }

    async fn replay(&self, service: usize, reruns: bool, replays: &Replays) -> Result<()> {
        let (operator, world) = (self.bus.operator(), &self.world);
        let id = world.mix.services[service].id;
        let began = *replays.lock().unwrap().entry(service).or_insert(world.now());
        // The first report comes before the replay has begun.
        let mut has_begun = false;
        let replay = operator.replay(id).since(UNIX_EPOCH).on_progress(move |progress| {
            if std::mem::replace(&mut has_begun, true) {
                world.record(Fact::Replaying { service, generation: progress.generation });
            }
        });
        let replay = if chance(0.5) { replay.with_effects() } else { replay };
        match if reruns { replay.rerun() } else { replay }.await {
            Err(error @ Error::Replay { .. }) => operator.resume_replay(id).await.and(Err(error)),
            Err(error) => Err(error),
            Ok(_) => {
                replays.lock().unwrap().remove(&service);
                world.record(Fact::Replayed { service, began });
                Ok(())
            }
        }
    }

    async fn erase(&self, key: String) -> Result<()> {
        let (operator, began) = (self.bus.operator(), self.world.now());
        self.world.record(Fact::Erasing { key: key.clone() });
        let erasure =
            self.outbox.iter().fold(operator.erase_key(&key), |it, outbox| it.with_mail(outbox));
        let outcome = if chance(0.7) { erasure.cancel_unfinished() } else { erasure }.await;
        // After any other error, some of its writes may still be on their way.
        if matches!(outcome, Ok(_) | Err(Error::NotErased { .. })) {
            self.world.record(Fact::Erased { key, began, is_whole: outcome.is_ok() });
        }
        outcome.map(drop)
    }

    async fn repair_mail(&self) -> Result<()> {
        let Some(outbox) = &self.outbox else { return Ok(()) };
        match fastrand::u8(..8) {
            0 => outbox.cancel_all(JobState::Queued).await.map(drop),
            1 => outbox.pause_for(Scope::Queue, Duration::from_secs(2)).await,
            2 => outbox.resolve_all(JobState::Failed, Resolution::SendAgain).await.map(drop),
            _ => {
                outbox.resolve_all(JobState::DeliveryUnknown, Resolution::SendAgain).await.map(drop)
            }
        }
    }
}
