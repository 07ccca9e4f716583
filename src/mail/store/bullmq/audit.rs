//! An audit trail in each job's BullMQ log, one line of JSON for each entry.

use async_trait::async_trait;
use redis::Cmd;
use serde_json::json;

use super::BullMqOutbox;
use crate::common::failure::ERASED;
use crate::mail::audit::{About, AuditSink, Entry};
use crate::{Error, Result, limits};

#[async_trait]
impl AuditSink<()> for BullMqOutbox {
    async fn record(&self, _: Option<&mut ()>, entries: &[Entry]) -> Result<()> {
        let line = |entry: &Entry| json!({ "id": entry.job, "text": json!(entry).to_string(), "isFirst": entry.is_first() });
        let lines = Vec::from_iter(entries.iter().map(line));
        self.connection()?.run("log", json!({ "lines": lines, "kept": limits::PAGE_ITEMS })).await
    }

    async fn erase(&self, trails: &[About]) -> Result<()> {
        let ids = Vec::from_iter(trails.iter().filter_map(|about| match about {
            About::Job(id) => Some(id),
            About::Correlation(_) | About::Event(_) | About::Lineage(_) => None,
        }));
        self.connection()?.run_durably("erase_logs", json!({ "ids": ids, "erased": ERASED })).await
    }

    async fn trail(&self, about: &About, limit: usize) -> Result<Vec<Entry>> {
        let About::Job(id) = about else {
            let problem =
                "BullMQ keeps it with each job, and not by correlation id or event; name a job";
            return Err(Error::invalid("audit trail", problem));
        };
        let connection = self.connection()?;
        let read = Cmd::lrange(connection.key(&format!("{id}:logs")), 0, -1);
        let lines: Vec<String> = connection.command(&read).await?;
        let mut entries: Vec<Entry> =
            lines.iter().filter_map(|line| serde_json::from_str(line).ok()).collect();
        entries.sort_by(|a, b| (a.at, &a.id).cmp(&(b.at, &b.id)));
        entries.dedup_by(|a, b| a.id == b.id);
        Ok(entries.split_off(entries.len().saturating_sub(limit)))
    }
}
