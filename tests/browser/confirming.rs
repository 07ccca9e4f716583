//! A confirmed action changes what its dialog names, and nothing else.

use anyhow::Result;
use relaybus::DeliveryState::{Cancelled, Held, Pending};
use relaybus::mail::transport::SendErrorKind;

use crate::browser::Browser;
use crate::network::Condition;
use crate::shop::{Shop, assert_mentions};

pub async fn one_confirmation_runs_only_what_its_dialog_names(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a", "b"], "rejected").await?;
    shop.dead_letters(&["c"], "unavailable").await?;
    shop.open(browser, "dead").await?;

    shop.network.set(Condition::Stalled);
    browser.click("tr:nth-child(1) button", "Cancel all").await?;
    shop.network.has_posts(1).await;
    browser.click("tr:nth-child(2) button", "Requeue all").await?;
    browser.click("tr:nth-child(1) button", "Cancel all").await?;
    shop.network.set(Condition::Good);

    browser.sees("dialog", "rejected").await?;
    assert_eq!(shop.network.posts(), 1, "the later clicks began nothing");
    browser.click("dialog button", "Cancel 2 deliveries").await?;
    browser.sees("#toast", "Cancelled 2 deliveries").await?;
    browser.is_at_rest().await?;
    assert_eq!(shop.orders(Cancelled).await?, ["a", "b"]);
    assert_eq!(shop.orders(Held).await?, ["c"]);
    Ok(())
}

pub async fn no_more_change_than_were_confirmed(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a", "b"], "rejected").await?;
    shop.open(browser, "dead").await?;
    browser.click("main button", "Cancel all").await?;
    browser.sees("dialog", "Cancel 2 deliveries?").await?;

    shop.dead_letters(&["c"], "rejected").await?;
    browser.click("dialog button", "Cancel 2 deliveries").await?;
    browser.sees("#toast", "was refused").await?;
    assert_eq!(shop.orders(Held).await?, ["a", "b", "c"]);

    browser.is_at_rest().await?;
    browser.click("main button", "Cancel all").await?;
    browser.click("dialog button", "Cancel 3 deliveries").await?;
    browser.sees("#toast", "Cancelled 3 deliveries").await?;
    Ok(())
}

pub async fn a_dialog_says_what_it_does_and_to_what(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["order-7"], "rejected").await?;
    let job = shop.troubled_mail("Your invoice", SendErrorKind::Unknown).await?;

    for (page, button, deed, subject) in [
        ("dead", "Cancel all", "Cancel 1 delivery", ["partner", "order.placed", "rejected"]),
        ("deliveries", "Cancel…", "Cancel 1 delivery", ["every subscriber", "requeued", "purged"]),
        ("mail", "Send again", "Send this mail again", ["Your invoice", "ada@", job.as_str()]),
    ] {
        shop.open(browser, page).await?;
        browser.click(if page == "mail" { "td button" } else { "main button" }, button).await?;
        let dialog = browser.sees("dialog", deed).await?;
        assert_mentions(&dialog, &subject);
        assert_mentions(&dialog, &["is final"]);
        let labels = "[...document.querySelectorAll('dialog button')].map((it) => it.textContent)";
        assert_eq!(browser.evaluate(labels).await?, serde_json::json!(["Change nothing", deed]));
        assert_eq!(browser.evaluate("document.activeElement.textContent").await?, "Change nothing");
        browser.screenshot(&format!("dialog-{page}")).await?;
        browser.click("dialog button", "Change nothing").await?;
        browser.is_at_rest().await?;
    }
    assert_eq!(shop.network.posts(), 2, "only the two dry runs were sent");

    shop.open(browser, "deliveries").await?;
    browser.click("td button", "Cancel").await?;
    assert_mentions(&browser.sees("dialog", "order-7").await?, &["partner", "final"]);
    browser.click("dialog button", "Cancel 1 delivery").await?;
    browser.sees("td .chip", "cancelled").await?;
    browser.is_at_rest().await?;
    browser.click("td button", "Requeue").await?;
    browser.sees("#toast", "Requeued 1 delivery").await?;
    assert_eq!(shop.orders(Pending).await?, ["order-7"]);
    Ok(())
}

pub async fn going_back_withdraws_the_question(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a"], "rejected").await?;
    shop.open(browser, "events").await?;

    browser.click("nav a", "Dead letters").await?;
    browser.click("main button", "Cancel all").await?;
    browser.sees("dialog", "Cancel 1 delivery?").await?;
    browser.client.back().await?;
    browser.sees("main h2", "Events").await?;
    assert_eq!(browser.evaluate("document.querySelector('dialog') == null").await?, true);

    // The same while the question is still being prepared.
    shop.network.set(Condition::Stalled);
    browser.click("nav a", "Dead letters").await?;
    browser.click("main button", "Cancel all").await?;
    shop.network.has_posts(2).await;
    browser.client.back().await?;
    browser.sees("main h2", "Events").await?;
    shop.network.set(Condition::Good);
    browser.click("nav a", "Dead letters").await?;
    browser.click("main button", "Requeue all").await?;
    browser.sees("dialog", "Requeue 1 delivery?").await?;
    assert_eq!(browser.evaluate("document.querySelectorAll('dialog').length").await?, 1);
    assert_eq!(shop.orders(Held).await?, ["a"]);
    Ok(())
}

pub async fn a_bulk_action_takes_the_filter_on_the_screen(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.dead_letters(&["a", "b", "c", "two\nlines", "twolines"], "rejected").await?;

    let filter = "subscriber=partner&state=held&key=two%0Alines&event=two%0Alines\
                  &type=order.placed&code=rejected&since=2001-01-01&until=2999-01-01";
    shop.open(browser, &format!("deliveries?{filter}")).await?;
    browser.sees("tbody", "two\nlines").await?;
    browser.click("main button", "Filter").await?;
    assert_eq!(browser.evaluate("location.hash").await?, format!("#/deliveries?{filter}"));

    browser.click("nav a", "Deliveries").await?;
    browser.sees("tbody", "twolines").await?;
    browser.type_into("main input[name=key]", "b").await?;
    browser.click("main button", "Cancel…").await?;
    browser.sees("dialog", "Cancel 1 delivery?").await?;
    assert_eq!(browser.evaluate("document.querySelectorAll('tbody tr').length").await?, 1);
    browser.click("dialog button", "Cancel 1 delivery").await?;
    browser.sees("#toast", "Cancelled").await?;
    assert_eq!(shop.orders(Cancelled).await?, ["b"]);
    Ok(())
}
