//! Telling live numbers from old ones, and keeping the reader's place.

use std::time::Duration;

use anyhow::Result;
use fantoccini::key::Key;
use relaybus::DeliveryState;
use relaybus::mail::transport::SendErrorKind;

use crate::browser::Browser;
use crate::network::Condition;
use crate::shop::Shop;

pub async fn a_frozen_server_is_announced_and_the_page_recovers(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.open(browser, "").await?;
    browser.sees("td button", "Pause").await?;
    shop.network.set(Condition::Frozen);
    browser
        .evaluate("document.body.style.setProperty('height', '5000px') ?? scrollTo(0, 400)")
        .await?;
    browser.sees("#problem", "What you see is not live").await?;
    browser.finds("document.querySelector('#problem').getBoundingClientRect().top == 0").await?;
    browser.screenshot("frozen").await?;
    browser.click("td button", "Pause").await?;
    browser.sees("#toast", "nothing was changed").await?;
    browser.finds("document.body.classList.contains('loading')").await?;

    shop.publish(&["a"], "rejected").await?;
    shop.network.set(Condition::Good);
    browser.sees(".tile", "Pending1").await?;
    browser.finds("document.querySelector('#problem').textContent == ''").await?;
    let stretches = "document.querySelector('.chart').querySelectorAll('polyline').length";
    assert_eq!(browser.evaluate(stretches).await?, 2, "the chart has a gap");
    assert!(!shop.operator.stats("partner").await?.paused);
    Ok(())
}

pub async fn a_change_that_was_held_up_does_not_run_later(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a"], "rejected").await?;
    shop.open(browser, "deliveries").await?;
    shop.network.set(Condition::Stalled);
    browser.click("td button", "Bury").await?;
    shop.network.has_posts(1).await;
    shop.kit.clock().advance(Duration::from_secs(120));
    shop.network.set(Condition::Good);
    browser.sees("#toast", "took 120 s to arrive").await?;
    assert_eq!(shop.orders(DeliveryState::Held).await?, ["a"]);
    Ok(())
}

pub async fn a_live_page_goes_on_under_the_focus_and_a_list_shows_its_age(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a"], "rejected").await?;
    shop.open(browser, "dead").await?;
    browser.sees("td button", "Requeue all").await?;
    browser.evaluate("(window.kept = document.querySelector('td button')).focus()").await?;
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('h2'))").await?;
    shop.dead_letters(&["b", "c"], "unavailable").await?;
    browser.sees("tbody tr:first-child", "unavailable").await?;
    assert_eq!(
        browser.evaluate("document.activeElement == kept && !getSelection().isCollapsed").await?,
        true
    );

    shop.open(browser, "deliveries").await?;
    browser.sees("#age:not([hidden])", "Read 2 s ago").await?;
    shop.publish(&["fresh"], "rejected").await?;
    browser.click("#age button", "Refresh").await?;
    browser.sees("tbody tr", "fresh").await.map(drop)
}

pub async fn a_refresh_keeps_what_was_entered(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.open(browser, "mail").await?;
    browser.click("select[name=state] option", "queued").await?;
    browser.type_into("main input[name=tenant]", "acme").await?;
    shop.troubled_mail("Your invoice", SendErrorKind::Rejected).await?;
    // A click by a script leaves the focus where it is.
    browser.evaluate("document.querySelector('#age button').click()").await?;
    browser.sees("tbody", "Your invoice").await?;
    let entered = "[...new FormData(document.activeElement.form).values()].join('')";
    assert_eq!(browser.evaluate(entered).await?, "queuedacme");
    Ok(())
}

pub async fn paging_and_going_back_keep_the_readers_place(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    let orders = Vec::from_iter((100..220).map(|n| n.to_string()));
    shop.publish(&Vec::from_iter(orders.iter().map(String::as_str)), "rejected").await?;
    shop.open(browser, "deliveries").await?;
    browser.sees("tbody tr", "100").await?;
    browser.evaluate("document.querySelector('main form button').focus()").await?;
    browser.client.active_element().await?.send_keys(&Key::Tab).await?;
    for first in ["150", "200"] {
        browser.client.active_element().await?.send_keys(&Key::Enter).await?;
        browser.sees("tbody tr:first-child", first).await?;
    }
    browser.client.back().await?;
    browser.click("td a[href*=event]", "190").await?;
    browser.sees("h1", "order.placed").await?;
    browser.client.back().await?;
    browser.finds("document.activeElement.textContent == '190' && scrollY > 500").await
}
