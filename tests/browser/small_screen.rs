//! A phone, and a browser whose clock is wrong.

use std::time::Duration;

use anyhow::Result;
use relaybus::mail::transport::SendErrorKind;

use crate::browser::Browser;
use crate::shop::Shop;

const ALL_IN_VIEW: &str = "document.documentElement.scrollWidth <= 390 && [...document.querySelectorAll('main button, main td')]
    .every((it) => it.getBoundingClientRect().right <= 390)";

pub async fn every_page_fits_a_phone_and_has_its_title(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.confirm_orders().await?;
    let order = "order-0199a7c2-5e1f-7b42-9c3d-7f4e2a1b8c6d-of-a-very-long-name";
    shop.dead_letters(&[order], "rejected").await?;
    let job = shop.troubled_mail("Your order is on its way to you", SendErrorKind::Unknown).await?;
    browser.be_a_phone(true).await?;
    let checks = async {
        for (page, title, text) in [
            (String::new(), "Overview", "Subscribers"),
            ("dead".into(), "Dead letters", "by error"),
            ("deliveries".into(), "Deliveries", "Bury"),
            ("events".into(), "Events", "latest first"),
            (format!("event?id={order}"), "Event order", "Timeline"),
            (format!("why?key={order}"), "Why order", "Its latest events"),
            ("mail".into(), "Mail", "Send again"),
            (format!("job?id={job}"), "Mail job", "Audit trail"),
        ] {
            shop.open(browser, &page).await?;
            browser.sees("body:not(.loading) main", text).await?;
            browser.screenshot(&format!("phone-{}", title.replace(' ', "-"))).await?;
            assert!(browser.client.title().await?.starts_with(title));
            assert_eq!(browser.evaluate(ALL_IN_VIEW).await?, true, "{title}");
        }
        anyhow::Ok(())
    };
    let outcome = checks.await;
    browser.be_a_phone(false).await.and(outcome)
}

pub async fn times_follow_the_servers_clock(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.kit.clock().advance(Duration::from_secs(300));
    shop.publish(&["a"], "rejected").await?;
    shop.open(browser, "events").await?;
    assert_eq!(browser.sees("td time", "").await?, "now");
    Ok(())
}
