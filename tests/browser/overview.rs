//! What the first page announces and offers.

use anyhow::Result;

use crate::browser::Browser;
use crate::shop::{Shop, assert_mentions};

pub async fn each_pause_is_ended_by_itself(browser: &Browser) -> Result<()> {
    for page in ["", "why?key=a"] {
        let shop = Shop::new().await?;
        shop.publish(&["a"], "rejected").await?;
        shop.operator.pause_event_type("partner", "order.placed").await?;
        shop.operator.pause("partner").await?;
        shop.open(browser, page).await?;

        browser.click("main button", "Resume subscriber").await?;
        browser.sees("#toast", "Still paused: order.placed").await?;
        let stats = shop.operator.stats("partner").await?;
        assert!(!stats.paused && stats.paused_types == ["order.placed"], "{stats:?}");

        browser.is_at_rest().await?;
        browser.click("main button", "Resume order.placed").await?;
        browser.sees("#toast", "Ended the pause of order.placed").await?;
        assert!(shop.operator.stats("partner").await?.paused_types.is_empty());
    }
    Ok(())
}

pub async fn a_held_key_is_announced_with_its_remedy(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a", "b"], "rejected").await?;
    shop.open(browser, "").await?;
    let alarm = browser.sees("main > .alarm:first-child", "partner").await?;
    assert_mentions(&alarm, &["2 dead letters hold their keys", "requeue", "bury"]);
    browser.screenshot("held").await?;

    browser.click(".alarm a", "Show what is held").await?;
    browser.click("tbody a[href*=why]", "a").await?;
    browser.sees(".alarm", "holds the key").await?;
    Ok(())
}

pub async fn failing_handlers_and_a_removed_subscribers_dead_letters_show(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a", "b"], "flaky").await?;
    shop.open(browser, "").await?;
    browser.sees("td .chip", "2 retrying").await?;
    shop.operator.bury(&relaybus::Deliveries::of("partner")).await?;
    shop.operator.remove("partner").await?;
    browser.sees("td .chip", "removed, with dead letters").await?;
    browser.click(".tile", "Dead letters2").await?;
    browser.sees("tbody tr", "buried").await.map(drop)
}
