//! No other program can reach this store, so its intake is always empty.

use async_trait::async_trait;
use mongodb::bson::Bson;

use super::{MemorySession, Tables};
use crate::store::{Arrival, IntakeCounts, IntakeQueries, Wake, Whose};
use crate::{CancellationToken, Result};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

#[async_trait]
impl IntakeQueries<MemorySession> for Tables {
    async fn arrivals(
        &self,
        _: &mut Conn<'_>,
        _: &[Bson],
        _: usize,
        _: usize,
    ) -> Result<Vec<Arrival>> {
        Ok(Vec::new())
    }

    async fn delete_arrivals(&self, _: &mut Conn<'_>, _: &[&Bson]) -> Result<usize> {
        Ok(0)
    }

    async fn set_aside(&self, _: &mut Conn<'_>, _: &[(&Bson, &str)]) -> Result<usize> {
        Ok(0)
    }

    async fn count_intake(
        &self,
        _: &mut Conn<'_>,
        _: Option<&str>,
        _: u64,
    ) -> Result<IntakeCounts> {
        Ok(IntakeCounts::default())
    }

    async fn count_arrivals_of(&self, _: &mut Conn<'_>, _: &Whose) -> Result<u64> {
        Ok(0)
    }

    async fn delete_arrivals_of(&self, _: &mut Conn<'_>, _: &Whose) -> Result<u64> {
        Ok(0)
    }

    async fn watch_intake(&self, _: Wake<'_>, stop: CancellationToken) -> Result<()> {
        stop.cancelled().await;
        Ok(())
    }
}
