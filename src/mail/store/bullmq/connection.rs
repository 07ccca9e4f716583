//! The connection to one queue.

use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use bullmq::options::RedisConnectionOptions;
use bullmq::{Queue, QueueOptions};
use redis::{Cmd, ErrorKind, FromRedisValue, InfoDict, RedisError, Script};
use serde_json::Value;
use tokio::time::Instant;

use super::server::Durability;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::{Error, Result};

const SOURCE: &str = include_str!("queue.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

const CONNECT_WAIT: Duration = Duration::from_secs(5);
const DURABILITY_MAX_AGE: Duration = Duration::from_secs(1);
const WHAT: &str = "call to Redis";

pub(super) struct Connection {
    pub queue: Queue,
    durability: Mutex<Option<(Instant, Durability)>>,
}

impl Connection {
    pub async fn open(url: &str, prefix: &str, queue: &str) -> Result<Self> {
        // The parser's own text may quote the password.
        let client = redis::Client::open(url).map_err(|_| {
            Error::invalid("Redis URL", "write it like redis://user:password@localhost:6379/0")
        })?;
        // BullMQ would try again for half a minute before it told the cause.
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_WAIT))
            .set_response_timeout(Some(CONNECT_WAIT));
        let first = client.get_multiplexed_async_connection_with_config(&config).await;
        first.map_err(|error| {
            Error::temporary(WHAT, format!("{error}; check that it is up, and its URL"))
        })?;
        let connection = RedisConnectionOptions { url: url.into(), ..Default::default() };
        let options = QueueOptions { connection, prefix: prefix.into(), ..Default::default() };
        let queue = Queue::with_options(queue, options).await.map_err(bullmq_error)?;
        Ok(Self { queue, durability: Mutex::default() })
    }

    pub fn key(&self, name: &str) -> String {
        self.queue.keys().get(name)
    }

    pub async fn command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        command.query_async(&mut self.queue.connection().connection()).await.map_err(redis_error)
    }

    /// Runs an operation of `queue.lua`.
    pub async fn run<T: FromRedisValue>(&self, operation: &str, arguments: Value) -> Result<T> {
        let mut call = SCRIPT.key(self.queue.keys().key_prefix());
        call.arg(operation).arg(arguments.to_string());
        call.invoke_async(&mut self.queue.connection().connection()).await.map_err(redis_error)
    }

    /// The same, and waits until the writes are on the server's disk and replica, if it has those.
    pub async fn run_durably<T: FromRedisValue>(
        &self,
        operation: &str,
        arguments: Value,
    ) -> Result<T> {
        let confirmations = self.durability().await?.confirmations();
        if confirmations.is_empty() {
            return self.run(operation, arguments).await;
        }
        // The server confirms only the writes of the same connection, so all go out together.
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVAL").arg(SOURCE).arg(1).arg(self.queue.keys().key_prefix());
        pipeline.arg(operation).arg(arguments.to_string());
        for command in confirmations {
            pipeline.add_command(command);
        }
        let answers: Vec<redis::Value> =
            self.queue.connection().pipe(&pipeline).await.map_err(bullmq_error)?;
        let mut answers = answers.into_iter();
        let result = answers.next().unwrap_or(redis::Value::Nil);
        let is_confirmed = |answer| {
            Vec::<u32>::from_redis_value(match answer {
                redis::Value::Array(_) => answer,
                count => redis::Value::Array(vec![count]),
            })
            .is_ok_and(|counts| counts.first() > Some(&0))
        };
        if !answers.all(is_confirmed) {
            let problem = "a write did not reach its disk or its replica in time";
            return Err(Error::temporary(WHAT, problem));
        }
        T::from_redis_value(result).map_err(|error| redis_error(error.into()))
    }

    pub async fn time(&self) -> Result<Timestamp> {
        let (seconds, micros): (i64, i64) = self.command(&redis::cmd("TIME")).await?;
        Ok(Timestamp(seconds.saturating_mul(1000).saturating_add(micros / 1000)))
    }

    pub async fn durability(&self) -> Result<Durability> {
        let known = lock(&self.durability).clone();
        if let Some((_, known)) = known.filter(|(at, _)| at.elapsed() < DURABILITY_MAX_AGE) {
            return Ok(known);
        }
        let durability = match self.command::<InfoDict>(&redis::cmd("INFO")).await {
            Ok(info) => Durability::of(&info),
            Err(error) if error.is_retryable() => return Err(error),
            // The server does not let this user ask.
            Err(_) => Durability::default(),
        };
        *lock(&self.durability) = Some((Instant::now(), durability.clone()));
        Ok(durability)
    }
}

pub(super) fn bullmq_error(error: bullmq::Error) -> Error {
    match error {
        bullmq::Error::Redis(error) => redis_error(error),
        bullmq::Error::InvalidConfig(problem) => Error::invalid("BullMQ setting", problem),
        other => Error::extension(WHAT, other),
    }
}

pub(super) fn redis_error(error: RedisError) -> Error {
    let will_pass = error.kind() == ErrorKind::Io
        || matches!(error.code(), Some("LOADING" | "BUSY" | "READONLY" | "MASTERDOWN"));
    if will_pass { Error::temporary(WHAT, error) } else { Error::extension(WHAT, error) }
}
