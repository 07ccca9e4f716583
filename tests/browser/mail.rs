//! Repairing mail, and hearing that it cannot go out.

use std::time::Duration;

use anyhow::Result;
use relaybus::mail::transport::{Prepared, Receipt, SendError, SendErrorKind, Transport};
use relaybus::mail::{JobId, JobState, Mail, Message, Resolution, Scope};
use relaybus::{Clock, Worker};

use crate::browser::Browser;
use crate::shop::{Shop, assert_mentions};

async fn reminder(shop: &Shop, tenant: &str) -> Result<JobId> {
    let tomorrow = shop.kit.clock().now() + Duration::from_secs(24 * 3600);
    let mail = Mail::with_subject("Reminder").text("Please pay.").to("ada@example.com");
    Ok(shop.outbox.send(mail.tenant(tenant).scheduled_at(tomorrow).build()?).await?.id)
}

pub async fn mail_is_repaired_in_bulk_by_the_filter_on_the_screen(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    reminder(&shop, "acme").await?;
    let other = reminder(&shop, "globex").await?;
    shop.open(browser, "mail?state=queued").await?;
    browser.type_into("main input[name=tenant]", "acme").await?;
    browser.click("main button", "Cancel…").await?;
    assert_mentions(&browser.sees("dialog", "Cancel 1 mail?").await?, &["queued", "acme", "final"]);
    browser.screenshot("dialog-mail-bulk").await?;

    reminder(&shop, "acme").await?;
    browser.click("dialog button", "Cancel 1 mail").await?;
    browser.sees("#toast", "was refused").await?;
    assert_eq!(shop.outbox.stats().await?.cancelled, 0);

    browser.is_at_rest().await?;
    browser.click("main button", "Cancel…").await?;
    browser.click("dialog button", "Cancel 2 mails").await?;
    browser.sees("#toast", "Changed 2 mails").await?;
    assert_eq!(shop.outbox.stats().await?.cancelled, 2);
    assert_eq!(shop.job(&other).await?.state(), JobState::Queued);
    Ok(())
}

pub async fn a_mail_that_comes_into_doubt_later_is_not_sent_again_unseen(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    let counted = shop.troubled_mail("First", SendErrorKind::Unknown).await?;
    shop.open(browser, "mail").await?;
    browser.click("main button", "Send again…").await?;
    browser.sees("dialog", "would then arrive twice").await?;

    // One leaves and one comes, so the count alone would still be right.
    shop.outbox.resolve(&counted, Resolution::Accepted).await?;
    let later = shop.troubled_mail("Second", SendErrorKind::Unknown).await?;
    browser.click("dialog button", "Send 1 mail again").await?;
    browser.sees("#toast", "Changed 0 mails").await?;
    assert_eq!(shop.job(&later).await?.state(), JobState::DeliveryUnknown);
    Ok(())
}

pub async fn a_bulk_question_warns_of_the_state_in_the_form(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    shop.troubled_mail("Failed", SendErrorKind::Rejected).await?;
    shop.troubled_mail("In doubt", SendErrorKind::Unknown).await?;
    shop.open(browser, "mail?state=failed").await?;
    browser.click("select[name=state] option", "delivery_unknown").await?;
    browser.click("main button", "Send again…").await?;
    browser.sees("dialog", "would then arrive twice").await?;
    browser.sees("tbody", "In doubt").await?;
    browser.click("dialog button.danger", "Send 1 mail again").await?;
    browser.sees("#toast", "Changed 1 mail").await.map(drop)
}

pub async fn a_queued_mail_is_hurried_or_cancelled_as_it_was_seen(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    let id = reminder(&shop, "acme").await?;
    shop.open(browser, "mail?state=queued").await?;
    browser.click("td button", "Run now").await?;
    browser.click("dialog button", "Send this mail now").await?;
    browser.sees("#toast", "The mail is now queued").await?;
    browser.is_at_rest().await?;

    shop.transport.fail_next(SendError::new(SendErrorKind::Rejected, "no such mailbox"));
    shop.drain().await?;
    browser.click("td button", "Cancel").await?;
    browser.click("dialog button", "Cancel this mail").await?;
    browser.sees("#toast", "is now failed").await?;
    assert_eq!(shop.job(&id).await?.state(), JobState::Failed);
    Ok(())
}

pub async fn a_transport_that_is_down_is_announced(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    for _ in 0..100 {
        shop.transport.fail_next(SendError::new(SendErrorKind::Auth, "535 wrong password"));
    }
    let mail = Mail::with_subject("Hi").text("Hi").to("ada@example.com").build()?;
    let id = shop.outbox.send(mail).await?.id;
    let worker = Worker::from(shop.outbox.worker(shop.transport.clone()));
    let running = tokio::spawn(worker.run_until(std::future::pending::<()>()));

    shop.open(browser, "").await?;
    let alarm = browser.sees(".alarm", "The mail transport went down").await?;
    assert_mentions(&alarm, &["transport.auth", "535 wrong password", "no attempt spent"]);
    browser.sees("tr", "1 workertransport down").await?;
    browser.screenshot("transport-down").await?;
    shop.open(browser, &format!("job?id={id}")).await?;
    assert_mentions(
        &browser.sees(".alarm", "The transport is down").await?,
        &["535 wrong password"],
    );
    browser.screenshot("transport-down-job").await?;
    running.abort();
    Ok(())
}

/// It refuses one address.
struct Choosy;

#[relaybus::async_trait]
impl Transport for Choosy {
    async fn prepare<'a>(&'a self, _: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        Ok(Box::new(Self))
    }
}

#[relaybus::async_trait]
impl Prepared for Choosy {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        let refusal = SendError::new(SendErrorKind::Rejected, "no such mailbox");
        Ok(Receipt::new("choosy").except("a@example.com", refusal))
    }
}

pub async fn a_rejected_recipient_and_an_operators_word_are_plain_to_see(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    let decided = shop.troubled_mail("Decided", SendErrorKind::Unknown).await?;
    shop.outbox.resolve(&decided, Resolution::Accepted).await?;
    let mail = Mail::with_subject("Three").text("Hi").to("a@example.com").to("b@example.com");
    let partly = shop.outbox.send(mail.to("c@example.com").build()?).await?.id;
    Worker::from(shop.outbox.worker(Choosy)).drain().await?;
    for page in ["mail?state=accepted".into(), format!("job?id={partly}")] {
        shop.open(browser, &page).await?;
        browser.sees(".chip.warn", "accepted, but 1 of 3 rejected").await?;
    }
    shop.open(browser, &format!("job?id={decided}")).await?;
    browser.sees(".body .chip", "decided by an operator").await.map(drop)
}

pub async fn failed_mail_is_dismissed_and_expired_mail_is_not_offered_again(
    browser: &Browser,
) -> Result<()> {
    let shop = Shop::new().await?;
    let mail = Mail::with_subject("Code").text("123").to("ada@example.com");
    let soon = shop.kit.clock().now() + Duration::from_millis(500);
    let id = shop.outbox.send(mail.expires_at(soon).build()?).await?.id;
    shop.drain().await?;
    shop.open(browser, &format!("job?id={id}")).await?;
    assert_eq!(browser.sees("main .actions", "Dismiss").await?, "Dismiss");
    browser.click("main button", "Dismiss").await?;
    browser.click("dialog button", "Dismiss this mail").await?;
    browser.sees("#toast", "now cancelled").await.map(drop)
}

pub async fn a_pause_is_named_with_its_time_and_ended_beside_that(browser: &Browser) -> Result<()> {
    let shop = Shop::new().await?;
    let id = reminder(&shop, "acme").await?;
    for scope in [Scope::Queue, Scope::Tenant("acme".into())] {
        shop.kit.clock().advance(Duration::from_secs(3 * 3600));
        shop.outbox.pause(scope).await?;
    }
    shop.outbox.pause(Scope::Queue).await?;
    shop.kit.clock().advance(Duration::from_secs(600));
    shop.open(browser, &format!("job?id={id}")).await?;
    assert_mentions(&browser.sees(".obstacle", "the tenant `acme`").await?, &["Began 10 min ago"]);
    assert_mentions(&browser.sees(".obstacle", "the whole queue").await?, &["Began 3.2 h ago"]);
    browser.click(".obstacle button", "Resume acme").await?;
    browser.sees("#toast", "Ended the pause of acme").await?;
    assert_eq!(shop.outbox.stats().await?.pauses[0].scope, Scope::Queue);
    Ok(())
}
