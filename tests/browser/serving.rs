//! The page's content security policy, and the command's own dashboard on MongoDB.

use std::process::Stdio;

use anyhow::{Context, Result};
use relaybus::mail::{Mail, Outbox};
use relaybus::testing::{MongoServer, TestDatabase};
use relaybus::{Draft, HandlerError, RelayBus, Subscriber};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::browser::Browser;
use crate::shop::{Shop, assert_mentions};

pub async fn the_policy_refuses_markup_from_a_script(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.open(browser, "").await?;
    browser.sees("svg.chart", "now").await?;
    let outcome = browser.evaluate("document.createElement('p').innerHTML = '<b></b>'").await;
    assert_mentions(&outcome.err().context("markup was accepted")?.to_string(), &["TrustedHTML"]);
    Ok(())
}

pub async fn the_printed_link_opens_a_page_that_follows_what_appears(
    browser: &Browser,
) -> Result<()> {
    let db = TestDatabase::new().await?;
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_relaybus"));
    command.args(["dashboard", "--listen", "127.0.0.1:0"]);
    command.env("MONGODB_URI", MongoServer::shared().await?.uri_for(db.name()));
    let mut server = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let output = server.stdout.take().context("no output")?;
    let link = BufReader::new(output).lines().next_line().await?.context("no link")?;
    browser.client.goto(link.split('#').next().context("no address")?).await?;
    browser.sees("main", "open the link that it has printed").await?;
    browser.client.goto(&link).await?;
    let page = browser.sees("main", "no bus and no mail yet").await?;
    assert!(!page.contains("Dead letters"), "{page}");
    assert_eq!(browser.evaluate("location.hash").await?, "#/");

    let news = Outbox::mongo(&db).sender("shop@example.com").queue("news").await?;
    news.send(Mail::with_subject("Spring").text("Hello.").to("ada@example.com").build()?).await?;
    browser.sees(".alarm", "Mail queue news: no worker runs, with 1 mail due").await?;

    let bus = RelayBus::mongo(&db).await?;
    let away =
        async |(), _: Value, _| Err(HandlerError::unavailable("the certificate is not trusted"));
    let partner = Subscriber::new("partner", ()).on_matching("*", away);
    let worker = bus.worker().subscribe(partner).register().await?;
    let running = tokio::spawn(worker.run_until(std::future::pending::<()>()));
    let orders = || (0..10).map(|_| Draft::json("order.placed", json!({})));
    bus.transaction(async |tx| tx.publish_all(orders()).await).await?;
    let alarm = browser.sees(".alarm", "the certificate is not trusted").await?;
    assert_mentions(&alarm, &["partner: ", "Began", "Bring the downstream back"]);
    browser.screenshot("waits").await?;
    running.abort();

    browser.click("td[data-label=Due] a", "1").await?;
    browser.sees("tbody tr", "Spring to ada@example.com").await?;
    browser.click("main button", "Cancel…").await?;
    assert_mentions(&browser.sees("dialog", "Cancel 1 mail").await?, &["news"]);
    browser.click("dialog button", "Cancel 1 mail").await?;
    browser.sees("#toast", "Changed 1 mail").await?;
    assert_eq!(news.stats().await?.cancelled, 1);

    // The form offers a new queue after a refresh, and keeps the one that was chosen.
    browser.is_at_rest().await?;
    browser.click("select[name=queue] option", "mail").await?;
    let alerts = Outbox::mongo(&db).sender("shop@example.com").queue("alerts").await?;
    alerts.send(Mail::with_subject("Disk").text("Full.").to("ada@example.com").build()?).await?;
    browser.click("#age button", "Refresh").await?;
    browser.sees("select[name=queue] option", "alerts").await?;
    assert_eq!(
        browser.evaluate("document.querySelector('select[name=queue]').value").await?,
        "mail"
    );
    Ok(())
}
