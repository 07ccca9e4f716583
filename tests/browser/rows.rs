//! A row's button acts on that row, as the user saw it, and tells the truth about the outcome.

use std::time::Duration;

use anyhow::Result;
use relaybus::Deliveries;
use relaybus::DeliveryState::{Dead, Held, Pending};
use relaybus::mail::transport::{SendError, SendErrorKind};
use relaybus::mail::{JobState, Resolution};

use crate::browser::Browser;
use crate::network::Condition;
use crate::shop::Shop;

pub async fn a_double_click_acts_on_one_row(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.publish(&["a", "b", "c"], "rejected").await?;
    shop.open(browser, "deliveries?state=pending").await?;

    browser.click_twice("td button", "Bury", Duration::from_millis(450)).await?;
    browser.sees("#toast", "Buried 1 delivery").await?;
    browser.is_at_rest().await?;
    // The next row has slid under the pointer.
    browser.sees("tr:has(a[href$='id=b']) button:hover", "Bury").await?;
    assert_eq!(shop.orders(Dead).await?, ["a"]);

    browser.click("td button:hover", "Bury").await?;
    browser.sees("tbody:not(:has(a[href$='id=b']))", "").await?;
    assert_eq!(shop.orders(Dead).await?, ["a", "b"]);
    Ok(())
}

pub async fn a_delivery_that_has_changed_is_not_repaired(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a"], "rejected").await?;
    shop.open(browser, "deliveries").await?;
    browser.sees("td .chip", "held").await?;

    // Somebody else requeues it, and it fails anew, so it is in the same state again.
    shop.operator.requeue(&Deliveries::all()).await?;
    shop.drain().await?;
    browser.click("td button", "Bury").await?;
    browser.sees("#toast", "has changed since it was shown").await?;
    assert_eq!(shop.orders(Held).await?, ["a"]);

    browser.is_at_rest().await?;
    browser.click("td button", "Bury").await?;
    browser.sees("#toast", "Buried 1 delivery").await?;
    Ok(())
}

pub async fn a_mail_that_has_changed_is_not_resolved(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    let id = shop.troubled_mail("Your invoice", SendErrorKind::Unknown).await?;
    shop.open(browser, "mail").await?;
    browser.click("td button", "It went out").await?;
    browser.sees("dialog", "Record this mail as sent?").await?;

    shop.outbox.resolve(&id, Resolution::Failed).await?;
    browser.click("dialog button", "Record this mail as sent").await?;
    browser.sees("#toast", "“It went out” was refused").await?;
    assert_eq!(shop.job(&id).await?.state(), JobState::Failed);

    // The page shows it as failed, for which Send again asks nothing. Then it comes into doubt.
    browser.is_at_rest().await?;
    browser.sees("tbody", "an operator").await?;
    shop.outbox.resolve(&id, Resolution::SendAgain).await?;
    shop.transport.fail_next(SendError::new(SendErrorKind::Unknown, "the server hung up"));
    shop.drain().await?;
    browser.click("td button", "Send again").await?;
    browser.sees("#toast", "“Send again” was refused").await?;
    assert_eq!(shop.job(&id).await?.state(), JobState::DeliveryUnknown);
    Ok(())
}

pub async fn a_lost_answer_is_an_unknown_outcome(browser: &Browser) -> Result<()> {
    for loss in [Condition::GatewayTimeout, Condition::HangUp] {
        let shop = Shop::new().await?;
        shop.dead_letters(&["a"], "rejected").await?;
        shop.open(browser, "deliveries").await?;
        shop.network.set(loss);

        browser.click("main button", "Requeue…").await?;
        browser.sees("#toast", "could not begin, and nothing was changed").await?;
        browser.is_at_rest().await?;
        browser.click("td button", "Requeue").await?;
        browser.sees("#toast", "The outcome of “Requeue” is unknown").await?;
        browser.sees("td .chip", "pending").await?;
        browser.screenshot("unknown-outcome").await?;
        assert_eq!(shop.orders(Pending).await?, ["a"]);
    }
    Ok(())
}
