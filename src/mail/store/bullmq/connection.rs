//! The connection to one queue.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bullmq::redis_connection::RedisConnection;
use redis::{Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, Script};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::location::Location;
use super::server::{self, Durability};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::worker::{Batcher, Flush};
use crate::{Error, Result};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("queue.lua")));

const CONNECT_WAIT: Duration = Duration::from_secs(5);
const DURABILITY_MAX_AGE: Duration = Duration::from_secs(1);
/// A connection that has been unused for this long may have been closed.
const IDLE: Duration = Duration::from_secs(1);
const WHAT: &str = "call to Redis";

pub(super) const FULL: &str = "Redis has reached its `maxmemory`, so no mail is enqueued or claimed, and \
     what is queued waits; raise the limit, or free memory, as `relaybus mail purge` does";

/// A cache of the ids of all unfinished jobs. BullMQ has no index by id, and reading all ids for
/// each page would make a listing of the whole queue take quadratic time.
type UnfinishedIds = tokio::sync::Mutex<Weak<BTreeSet<String>>>;

pub(super) struct Connection {
    pub queue: String,
    /// What every key of the queue begins with.
    key_prefix: String,
    pub redis: RedisConnection,
    confirmed: Batcher<ConfirmedWrites>,
    accepts_data_loss: bool,
    durability: Mutex<Option<(Instant, Durability)>>,
    /// Since when this process has found the server at its `maxmemory`.
    pub full_since: Mutex<Option<SystemTime>>,
    pub unfinished: UnfinishedIds,
    /// Like `unfinished`, but for erasures, so it also has the jobs that are in none of BullMQ's
    /// lists.
    pub erasable: UnfinishedIds,
    /// Set once a server that hides its `appendfsync` has confirmed a write.
    has_confirmed: OnceCell<()>,
}

impl Connection {
    /// Connects without writing anything, so that a mistyped queue name leaves no keys behind, and
    /// an operator can connect to a server that is out of memory.
    pub async fn open(location: Location, queue: &str) -> Result<Self> {
        if queue.contains(':') {
            return Err(Error::invalid("queue name", "BullMQ allows no `:` in it"));
        }
        let key_prefix = format!("{}:{queue}:", location.prefix);
        // First try a plain connection, which fails fast. BullMQ would retry for half a minute
        // before it reported the cause.
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_WAIT))
            .set_response_timeout(Some(CONNECT_WAIT));
        let first = location.client.get_multiplexed_async_connection_with_config(&config).await;
        first.map_err(|error| {
            let remedy = match error.to_string().contains("UnknownIssuer") {
                true => "if a private CA issued its certificate, add ?ca= with that CA's PEM file",
                false => "check that it is up, and its URL",
            };
            Error::temporary(WHAT, format!("{error}; {remedy}"))
        })?;
        let connect = || RedisConnection::new_managed_only(&location.options);
        let (redis, second) = tokio::try_join!(connect(), connect()).map_err(bullmq_error)?;
        let used_at = Mutex::new(Instant::now());
        Ok(Self {
            queue: queue.into(),
            key_prefix: key_prefix.clone(),
            redis,
            confirmed: Batcher::new(ConfirmedWrites { redis: second, key_prefix, used_at }),
            accepts_data_loss: location.accepts_data_loss,
            durability: Mutex::default(),
            full_since: Mutex::default(),
            unfinished: UnfinishedIds::default(),
            erasable: UnfinishedIds::default(),
            has_confirmed: OnceCell::new(),
        })
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.key_prefix)
    }

    pub async fn command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        command.query_async(&mut self.redis.connection()).await.map_err(redis_error)
    }

    /// Runs an operation of `queue.lua`.
    pub async fn run<T: FromRedisValue>(&self, operation: &str, arguments: Value) -> Result<T> {
        let mut call = SCRIPT.key(&self.key_prefix);
        call.arg(operation).arg(arguments.to_string());
        call.invoke_async(&mut self.redis.connection()).await.map_err(redis_error)
    }

    /// Like `run`, but also waits until the writes are on the server's disk and replica, if it has
    /// those.
    pub async fn run_durably<T: FromRedisValue>(
        &self,
        operation: &'static str,
        arguments: Value,
    ) -> Result<T> {
        let confirmations = self.durability().await?.confirmations(self.accepts_data_loss);
        if confirmations.is_empty() {
            return self.run(operation, arguments).await;
        }
        let write = QueuedWrite { operation, arguments: arguments.to_string(), confirmations };
        let answer = self.confirmed.submit(write).await;
        let answer = answer.ok_or_else(|| Error::temporary(WHAT, "it gave no answer"))?;
        answer.and_then(|it| Ok(T::from_redis_value(it)?)).map_err(redis_error)
    }

    pub async fn time(&self) -> Result<Timestamp> {
        let (seconds, micros): (i64, i64) = self.command(&redis::cmd("TIME")).await?;
        Ok(Timestamp(seconds.saturating_mul(1000).saturating_add(micros / 1000)))
    }

    /// Refuses a server that may lose mail, or send it twice.
    pub async fn check_keeps_mail(&self) -> Result<()> {
        let durability = self.durability().await?;
        durability.check(self.accepts_data_loss)?;
        if durability.hides_appendfsync() {
            // The hidden setting may be `appendfsync no`. Each enqueue would then be stored, and
            // yet fail at its confirmation. Find that out once, with a harmless write.
            self.has_confirmed.get_or_try_init(|| self.run_durably("touch", json!({}))).await?;
        }
        Ok(())
    }

    async fn durability(&self) -> Result<Durability> {
        let known = lock(&self.durability).clone();
        if let Some((_, known)) = known.filter(|(at, _)| at.elapsed() < DURABILITY_MAX_AGE) {
            return Ok(known);
        }
        let (info, mut config) = (redis::cmd("INFO"), redis::cmd("CONFIG"));
        config.arg("GET").arg("appendfsync");
        let (info, config) = tokio::try_join!(self.ask(&info), self.ask(&config))?;
        let durability = Durability::of(info, config);
        *lock(&self.durability) = Some((Instant::now(), durability.clone()));
        Ok(durability)
    }

    /// The answer, unless the server does not let this user ask.
    async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<Option<T>> {
        // A producer's first call after a quiet time may find the connection closed.
        let answer = match self.command(command).await {
            Err(error) if error.is_retryable() => self.command(command).await,
            answer => answer,
        };
        match answer {
            Err(error) if error.is_retryable() => Err(error),
            answer => Ok(answer.ok()),
        }
    }
}

type Answer = RedisResult<redis::Value>;

struct QueuedWrite {
    operation: &'static str,
    arguments: String,
    confirmations: Vec<Cmd>,
}

/// Batches the writes that need `WAITAOF` or `WAIT`. Those commands confirm only the writes of
/// their own connection, and block it meanwhile, which can last a second. So these writes have a
/// separate connection, and each batch shares one confirmation.
struct ConfirmedWrites {
    redis: RedisConnection,
    key_prefix: String,
    used_at: Mutex<Instant>,
}

#[async_trait]
impl Flush for ConfirmedWrites {
    type Item = QueuedWrite;
    type Answer = Answer;

    /// No write waits for others to come.
    fn complete_weight(&self) -> usize {
        1
    }

    async fn flush(self: Arc<Self>, writes: Vec<QueuedWrite>) -> Vec<Self::Answer> {
        self.write(&writes).await.unwrap_or_else(|error| vec![Err(error); writes.len()])
    }
}

impl ConfirmedWrites {
    async fn write(&self, writes: &[QueuedWrite]) -> RedisResult<Vec<Answer>> {
        let connection = &mut self.redis.connection();
        if std::mem::replace(&mut *lock(&self.used_at), Instant::now()).elapsed() > IDLE {
            // The idle connection may have been closed, and the client reconnects only after a
            // command has failed. Let a `PING` take that failure, and not the writes.
            let _ = redis::cmd("PING").exec_async(connection).await;
        }
        let mut pipeline = redis::pipe();
        pipeline.ignore_errors().load_script(&SCRIPT).ignore();
        for QueuedWrite { operation, arguments, .. } in writes {
            pipeline.invoke_script(SCRIPT.key(&self.key_prefix).arg(*operation).arg(arguments));
        }
        for command in writes.last().iter().flat_map(|write| &write.confirmations) {
            pipeline.add_command(command.clone());
        }
        let mut answers: Vec<Answer> = pipeline.query_async(connection).await?;
        for confirmation in answers.split_off(writes.len().min(answers.len())) {
            server::check_confirmed(confirmation?)?;
        }
        Ok(answers)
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
    // Before version 7, an error in a script has lost its code.
    if error.detail().is_some_and(|text| text.contains("used memory > 'maxmemory'")) {
        return Error::temporary(WHAT, FULL);
    }
    let will_pass = error.kind() == ErrorKind::Io
        || matches!(
            error.code(),
            Some("LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "MISCONF" | "NOREPLICAS")
        );
    if will_pass { Error::temporary(WHAT, error) } else { Error::extension(WHAT, error) }
}
