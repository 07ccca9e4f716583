//! SMTP. Preparing is everything up to the final dot, and handing over is the dot and its reply.
//!
//! `lettre` provides the commands, the extensions and the login mechanisms. The connection is our
//! own, because `lettre`'s writes the body and the dot in one call, and takes a reply that is not
//! UTF-8 for a broken connection.

mod connect;
mod send;
mod settings;
mod wire;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use self::connect::Connection;
use self::settings::Settings;
use super::{Deferred, Prepared, SendError, Transport};
use crate::Result;
use crate::mail::Message;
use crate::task::lock;

/// Servers close idle connections after a while, and some firewalls do so without a word.
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);

/// Sends through an SMTP server. Clones share their connections.
///
/// | URL | Meaning |
/// |---|---|
/// | `smtp://user:password@host` | Port 587, and STARTTLS is required |
/// | `smtps://user:password@host` | Port 465, and TLS from the first byte |
/// | `smtp://127.0.0.1:1025` | On loopback, TLS is used if it works |
///
/// Percent-encode the user and the password. The query may hold:
///
/// | Option | Meaning |
/// |---|---|
/// | `tls` | `required`, `opportunistic` or `none` |
/// | `ca` | The path of a PEM file with further certificates to trust |
/// | `hello` | The name to greet with, in place of the host's |
/// | `timeout` | The seconds that each stage may take, in place of 15 to connect, 30 for a command, and 60 each for the body and the final reply |
#[derive(Clone)]
pub struct Smtp {
    settings: Arc<Settings>,
    /// As many as have been in use at once, which the worker's concurrency bounds.
    idle: Arc<Mutex<Vec<(Instant, Connection)>>>,
}

impl Smtp {
    /// Reads the URL. Nothing connects before the first mail.
    pub fn from_url(url: &str) -> Result<Self> {
        Ok(Self { settings: Arc::new(Settings::parse(url)?), idle: Arc::default() })
    }

    fn reuse(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        idle.retain(|(since, _)| since.elapsed() < MAX_IDLE_TIME);
        idle.pop().map(|(_, connection)| connection)
    }

    /// A connection that has accepted `MAIL FROM`.
    async fn begin(&self, message: &Message, mime: &[u8]) -> Result<Connection, SendError> {
        // Whatever goes wrong on an old connection, a new one has the last word.
        if let Some(mut old) = self.reuse()
            && !old.wire.has_spoken()
            && old.mail_from(message, mime, &self.settings).await.is_ok()
        {
            return Ok(old);
        }
        let mut new = Connection::open(&self.settings).await?;
        new.mail_from(message, mime, &self.settings).await?;
        Ok(new)
    }
}

#[async_trait]
impl Transport for Smtp {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        let mime = message.to_mime();
        let mut connection = self.begin(message, &mime).await?;
        let refused = connection.recipients(message, &self.settings).await?;
        connection.body(&mime, &self.settings).await?;
        // Dropping this closes the connection, and the server discards a mail without its dot.
        Ok(Box::new(Deferred(async move {
            let receipt = connection.final_dot(refused, &self.settings).await?;
            lock(&self.idle).push((Instant::now(), connection));
            Ok(receipt)
        })))
    }
}

opaque_debug!(Smtp);
