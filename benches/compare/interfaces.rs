//! The ways, other than an event for a subscriber, in which an order can lead to work.

use std::time::Duration;

use anyhow::Result;
use axum::routing::post;
use axum::{Json, Router};
use mongodb::Database;
use mongodb::bson::doc;
use relaybus::mail::{Mail, Outbox};
use relaybus::records::RecordQueue;
use relaybus::relay::{Relay, Webhook};
use relaybus::{RelayBus, Tx, Worker};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::handlers::{Handler, Work, numbered_subscriber};
use crate::intake;
use crate::tick::{Seen, Tick};

/// A worker in another process learns of a timer at its next poll, so timers are set this far ahead.
const TIMER_DELAY: Duration = Duration::from_millis(1200);
/// Slow record handlers get as many slots as a subscriber has by default.
const RECORD_CONCURRENCY: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Interface {
    /// An event, of which a subscriber makes a mail.
    Mail,
    Record,
    /// A document of the intake, whose event the relay posts.
    Intake,
    Timer,
}

impl Interface {
    /// Writes what leads to the work, in the order's transaction.
    pub async fn write(self, tick: Tick, db: &Database, tx: &mut Tx) -> Result<()> {
        let (collection, document) = match self {
            Self::Mail => return Ok(tx.publish(tick).await.map(drop)?),
            Self::Timer => {
                return Ok(tx.set_timer(tick.n.to_string(), TIMER_DELAY, tick).await.map(drop)?);
            }
            Self::Intake => ("relaybus_intake", intake::document(tick)),
            Self::Record => (
                "records",
                doc! { "n": tick.n, "padding": tick.padding, "queue": { "state": "queued" } },
            ),
        };
        db.collection(collection).insert_one(document).session(tx.session()).await?;
        Ok(())
    }

    /// How long after its order the work is due.
    pub fn delay(self) -> Duration {
        if self == Self::Timer { TIMER_DELAY } else { Duration::ZERO }
    }

    pub async fn worker(self, work: Work, db: &Database, seen: &Seen) -> Result<Worker> {
        let (builder, handler) = (RelayBus::mongo(db).await?.worker(), Handler(seen.clone(), work));
        Ok(match self {
            Self::Timer => {
                builder.subscribe(numbered_subscriber(0, 0, work, db, seen)).register().await?
            }
            Self::Mail => {
                let outbox = Outbox::mongo(db).sender("bench@example.com").await?;
                let subscriber = outbox.subscriber("bench", ()).on(async |(), e: Tick, _| {
                    let mail = Mail::with_subject(e.n.to_string()).text(e.padding);
                    Ok(vec![mail.to("to@example.com").build()?])
                });
                builder.subscribe(subscriber).register().await?.and(outbox.worker(handler))
            }
            Self::Record => {
                let queue = RecordQueue::new(db.collection("records"));
                let worker = queue.worker(handler, async |handler: Handler, e: Tick, _| {
                    handler.handle(e.n).await;
                    Ok(())
                });
                worker.create_indexes().await?;
                worker.concurrency(if work == Work::Wait { RECORD_CONCURRENCY } else { 1 }).into()
            }
            Self::Intake => {
                let webhook = Webhook::new(&listen(handler).await?)?.allow_unsigned();
                builder.subscribe(Relay::new("bench", webhook).matching("tick")).register().await?
            }
        })
    }
}

#[derive(Deserialize)]
struct CloudEvent {
    data: Tick,
}

/// Serves an endpoint on loopback, and gives its URL.
async fn listen(handler: Handler) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    let receive = async move |Json(event): Json<CloudEvent>| handler.handle(event.data.n).await;
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(receive))).into_future());
    Ok(url)
}
