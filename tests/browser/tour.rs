//! Every page on a real MongoDB, with markup in all that is stored, and then the command's server.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{AesGcm, Mail, Outbox};
use relaybus::testing::{MongoServer, TestDatabase};
use relaybus::{Dashboard, Event, HandlerError, RelayBus, Schedule, Subscriber};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::browser::Browser;

const MARKUP: &str = "<script>window.hacked=1</script><img src=x onerror='window.hacked=1'>&amp;#?";

#[derive(serde::Serialize, serde::Deserialize)]
struct Placed(String);

impl Event for Placed {
    const NAME: &str = "order.placed";
    fn key(&self) -> Option<String> {
        Some(self.0.clone())
    }
}

pub async fn a_dead_letter_is_requeued_and_its_mail_resolved(
    browser: &Browser,
) -> anyhow::Result<()> {
    let db = TestDatabase::new().await?;
    let is_fixed = Arc::<AtomicBool>::default();
    let sent = MemoryTransport::new();
    let bus = RelayBus::mongo(&db).await?;
    let outbox =
        Outbox::mongo(&db).sender("shop@example.com").codec(AesGcm::new(&[7; 32])?).await?;
    let partner = Subscriber::new("partner", is_fixed.clone()).on(
        async |is_fixed: Arc<AtomicBool>, e: Placed, _| {
            if is_fixed.load(Ordering::Acquire) { Ok(()) } else { Err(HandlerError::fatal(e.0)) }
        },
    );
    let mail = || Mail::with_subject("secret").text("Thanks.").to("ada@example.com").build();
    let confirm =
        outbox.subscriber("confirm", ()).on(async move |(), _: Placed, _| Ok(vec![mail()?]));
    let worker = bus
        .worker()
        .subscribe(partner)
        .subscribe(confirm)
        .register()
        .await?
        .and(outbox.worker(sent.clone()));
    sent.fail_next(SendError::new(SendErrorKind::Unknown, "hung up"));
    bus.transaction(async |tx| {
        tx.publish(Placed(MARKUP.into())).id(MARKUP).header(MARKUP, MARKUP).await
    })
    .await?;
    worker.drain().await?;
    let running = tokio::spawn(worker.run_until(std::future::pending::<()>()));

    let dashboard = Dashboard::new(&bus).outbox(&outbox).behind_own_login();
    let app = axum::Router::new().nest("/admin/bus", dashboard.router());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/admin/bus", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    browser.client.goto(&url).await?;
    browser.sees("main tbody", "1 worker").await?;
    browser.sees(".legend", "partner").await?;
    for tab in ["Events", "Deliveries", "Dead letters"] {
        browser.click("nav a", tab).await?;
        browser.sees("main h2", tab).await?;
        browser.sees("main tbody", MARKUP).await?;
    }
    browser.click("main a[href*=event]", MARKUP).await?;
    browser.sees("main pre", MARKUP).await?;
    browser.sees(".timeline", MARKUP).await?;

    is_fixed.store(true, Ordering::Release);
    browser.click(".timeline button", "Requeue").await?;
    browser.sees("[data-delivery=partner]", "completed").await?;

    browser.is_at_rest().await?;
    browser.click("main dd a", MARKUP).await?;
    let page = browser.sees("main", "The mail may have gone out").await?;
    anyhow::ensure!(
        page.contains("sealed") && !page.contains("secret") && !page.contains("ada@"),
        "{page}"
    );
    browser.click("main button", "Send again").await?;
    browser.click("dialog button", "Send this mail again").await?;
    browser.sees("main .chip", "accepted").await?;
    assert_eq!(sent.sent().len(), 1);

    let later = Duration::from_secs(3600);
    let ops = bus.operator();
    bus.transaction(async |tx| tx.set_timer("payment", later, Placed(MARKUP.into())).await).await?;
    ops.set_schedule(Schedule::cron("digest", "0 2 29 2 *", Placed(MARKUP.into()))).await?;
    browser.is_at_rest().await?;
    browser.click("nav a", "Timers").await?;
    browser.sees("main tbody", "payment").await?;
    browser.click("main a", MARKUP).await?;
    browser.sees("main h2", "Its timers").await?;
    browser.click("main button", "Cancel").await?;
    browser.click("dialog button", "Cancel this timer").await?;
    browser.sees("#toast", "Cancelled payment").await?;
    anyhow::ensure!(ops.timers(None).await?.items.is_empty());
    browser.is_at_rest().await?;
    browser.click("nav a", "Schedules").await?;
    browser.sees("main tbody", "0 2 29 2 *").await?;
    browser.click("main button", "Pause").await?;
    browser.sees("main .chip", "paused").await?;
    let is_clean = "return !window.hacked && !document.querySelector('main img, main script')";
    anyhow::ensure!(browser.client.execute(is_clean, Vec::new()).await? == true);

    let token = "0123456789abcdef";
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_relaybus"));
    command.args(["dashboard", "--listen", "127.0.0.1:0", "--read-only", "--token", token]);
    command.env("MONGODB_URI", MongoServer::shared().await?.uri_for(db.name()));
    let mut server = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let url = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await?.unwrap();
    browser.client.goto(&url).await?;
    browser.type_into("main input", &format!("{token} \n")).await?;
    let page = browser.sees("main", "partner").await?;
    anyhow::ensure!(!page.contains("Pause"), "{page}");
    running.abort();
    Ok(())
}
