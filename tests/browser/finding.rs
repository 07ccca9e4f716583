//! Searching, filtering, and knowing what a row is about.

use std::time::Duration;

use anyhow::Result;
use fantoccini::key::Key;
use relaybus::mail::JobState;
use relaybus::{Draft, serde_json::json};

use crate::browser::Browser;
use crate::shop::{Shop, assert_mentions};

async fn enter(browser: &Browser, selector: &str, text: &str) -> Result<()> {
    browser.click(selector, "").await?.clear().await?;
    browser.type_into(selector, &(text.to_owned() + &Key::Enter)).await
}

pub async fn a_search_takes_a_key_or_any_id_and_says_when_there_is_none(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    shop.confirm_orders().await?;
    let placed = Draft::json("order.placed", json!({ "order": "o1", "failure_code": "rejected" }));
    let placed = placed.key("o1").id("e1").correlation_id("request-9");
    shop.kit.bus().transaction(async |tx| tx.publish(placed).await).await?;
    shop.drain().await?;
    let job = shop.outbox.list(JobState::Accepted).await?.items[0].id.to_string();
    shop.open(browser, "").await?;
    for (kind, text) in
        [("Key", "o1 "), ("Event", "e1"), ("Correlation", "request-9"), ("Mail", &job)]
    {
        enter(browser, "#why input", text).await?;
        browser.sees("h1", &format!("{kind} {}", text.trim())).await?;
        assert_mentions(&browser.sees("main", "").await?, &["holds the key", job.as_str()]);
    }
    enter(browser, "#why input", "o2").await?;
    browser.sees("h1", "Nothing is known as o2").await?;
    shop.open(browser, "events?correlation=request-9").await?;
    browser.sees("tbody tr", "e1").await.map(drop)
}

pub async fn a_filter_survives_a_bad_value_and_shows_its_zone(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.publish(&["a"], "rejected").await?;
    shop.kit.clock().advance(Duration::from_secs(300));
    shop.open(browser, "deliveries?type=order.placed").await?;
    browser.sees("tbody tr", "5 min ago").await?;
    enter(browser, "main input[name=since]", "last week").await?;
    browser.sees("#problem", "cannot be read as a time").await?;
    enter(browser, "main input[name=since]", "2999-01-31 14:00").await?;
    browser.sees(".empty", "No delivery matches").await?;
    let values = "[...new FormData(document.querySelector('main form')).values()].join('')";
    assert_eq!(browser.evaluate(values).await?, "order.placed2999-01-31 14:00 UTC");
    Ok(())
}

pub async fn purged_mail_leaves_its_trail(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.confirm_orders().await?;
    shop.dead_letters(&["a"], "rejected").await?;
    shop.kit.clock().advance(Duration::from_hours(48));
    assert_eq!(shop.outbox.purge().await?.jobs, 1);
    for page in ["why?key=a", "event?id=a"] {
        shop.open(browser, page).await?;
        assert_mentions(&browser.sees(".card", "Purged mail").await?, &["submitted", "accepted"]);
    }
    Ok(())
}

pub async fn lists_say_what_their_rows_are_about(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.confirm_orders().await?;
    shop.outbox.pause(relaybus::mail::Scope::Queue).await?;
    shop.dead_letters(&["o-17"], "rejected").await?;
    shop.open(browser, "mail?state=queued").await?;
    browser.sees("td", "Order o-17 to ada@example.com").await?;
    browser.sees("td a[href*=why]", "o-17").await?;
    shop.open(browser, "dead").await?;
    browser.click("td[data-label='Latest key'] a", "o-17").await?;
    browser.sees(".card", "Order o-17 to ada@example.com").await.map(drop)
}

pub async fn a_search_shows_old_mail_an_overdue_timer_and_a_removed_subscriber(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    shop.confirm_orders().await?;
    shop.dead_letters(&["a"], "rejected").await?;
    shop.operator.bury(&relaybus::Deliveries::of("partner")).await?;
    shop.operator.remove("partner").await?;
    let seen = || Draft::json("order.seen", json!({})).key("a");
    let bus = shop.kit.bus();
    bus.transaction(async |tx| tx.publish_all((0..25).map(|_| seen())).await).await?;
    bus.transaction(async |tx| tx.set_timer("payment", Duration::from_secs(1), seen()).await)
        .await?;
    shop.kit.clock().advance(Duration::from_secs(600));
    shop.open(browser, "why?key=a").await?;
    browser.sees(".alarm", "payment: A timer or a schedule is due").await?;
    browser.sees(".card .head", "partnerremoved").await?;
    browser.sees(".card", "Its mailaccepted").await?;
    browser.screenshot("why").await
}
