//! A password reset whose link is never stored in clear by the bus.
//!
//! Events are not sealed, so the event carries only an id. The mail subscriber reads the secret
//! inside its transaction, and the outbox seals and signs the job.
//!
//! `MONGODB_URI` and `SMTP_URL` work as in the `shop` example.

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use mongodb::Collection;
use mongodb::bson::{Document, doc, oid::ObjectId};
use relaybus::mail::audit::{About, MongoAudit, Stage};
use relaybus::mail::transport::Transport;
use relaybus::mail::{AesGcm, Console, Mail, Outbox, Priority, SigningKey, Smtp, Templates};
use relaybus::testing::MongoServer;
use relaybus::{Context, Event, HandlerResult, RelayBus, Tx};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
struct Reset {
    #[serde(rename = "_id")]
    id: ObjectId,
    name: String,
    email: String,
    locale: String,
    token: String,
}

#[derive(Serialize, Deserialize)]
struct ResetRequested {
    reset: ObjectId,
}

impl Event for ResetRequested {
    const NAME: &str = "password.reset_requested";
}

async fn write_mail(
    resets: Collection<Reset>,
    e: ResetRequested,
    _: Context,
    tx: &mut Tx,
) -> HandlerResult<Vec<Mail>> {
    let found = resets.find_one(doc! { "_id": e.reset }).session(tx.session()).await?;
    let Reset { name, email, locale, token, .. } = found.context("the reset is gone")?;
    let values = serde_json::json!({ "name": name, "token": token });
    let mail = Mail::template("reset", &values)
        .to((name, email))
        .locale(locale)
        .priority(Priority::High)
        .expires_at(SystemTime::now() + Duration::from_secs(15 * 60));
    Ok(vec![mail.build()?])
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = MongoServer::shared().await?.client().await?;
    let db = client.default_database().unwrap_or_else(|| client.database("accounts"));
    let transport: Box<dyn Transport> = match std::env::var("SMTP_URL") {
        Ok(url) if !url.is_empty() => Box::new(Smtp::from_url(&url)?),
        _ => Box::new(Console::new()),
    };
    // A service takes these from its secret store.
    let random_key =
        || [uuid::Uuid::new_v4(), uuid::Uuid::new_v4()].map(|id| id.into_bytes()).concat();
    let bus = RelayBus::mongo(&db).await?;
    let outbox = Outbox::mongo(&db)
        .queue("security")
        .sender("Accounts <accounts@example.com>")
        .codec(AesGcm::new(&random_key())?)
        .signing_key(SigningKey::new("first", &random_key())?)
        .audit(MongoAudit::new(&db))
        .await?;
    let templates = Templates::embedded([
        ("reset.subject", include_str!("mail/reset.subject")),
        ("reset.txt", include_str!("mail/reset.txt")),
        ("reset.html", include_str!("mail/reset.html")),
        ("de/reset.subject", include_str!("mail/de/reset.subject")),
        ("de/reset.txt", include_str!("mail/de/reset.txt")),
    ])?;
    let resets = db.collection::<Reset>("resets");
    let subscriber = outbox.subscriber("reset-mail", resets.clone()).on_tx(write_mail);
    let events = bus.worker().subscribe(subscriber).register().await?;

    let reset = Reset {
        id: ObjectId::new(),
        name: "Zoë".into(),
        email: "zoe@example.com".into(),
        locale: "de-CH".into(),
        token: uuid::Uuid::new_v4().simple().to_string(),
    };
    let request = bus.transaction(async |tx| {
        resets.insert_one(&reset).session(tx.session()).await?;
        tx.publish(ResetRequested { reset: reset.id }).await
    });
    let event = request.await?.id;

    events.drain().await?;
    for name in ["relaybus_events", "relaybus_mail"] {
        let latest = db.collection::<Document>(name);
        let latest =
            latest.find_one(doc! { "correlationId": &event }).await?.context("not stored")?;
        ensure!(!latest.to_string().contains(&reset.token), "the token is in `{name}`");
    }
    println!("The token is neither in the event nor in the job.");

    events.and(outbox.worker(transport).templates(templates).build()?).drain().await?;
    let stages = Vec::from_iter(
        outbox.trail(About::Correlation(event)).await?.iter().map(|entry| entry.stage),
    );
    println!("Audit trail: {stages:?}");
    ensure!(stages == [Stage::Queued, Stage::Rendered, Stage::Submitted, Stage::Accepted]);
    Ok(())
}
