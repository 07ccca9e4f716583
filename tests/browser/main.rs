//! The dashboard in headless Chromium. It needs `chromedriver` on the `PATH`, or in `CHROMEDRIVER`.
//!
//! Chromium takes seconds to start, so one test runs all the cases in turn. `RELAYBUS_CASE` picks
//! those whose names hold its text.

mod browser;
mod confirming;
mod mail;
mod network;
mod overview;
mod rows;
mod shop;
mod tour;

use std::panic::AssertUnwindSafe;

use futures::FutureExt;

use self::browser::Browser;

macro_rules! cases {
    ($browser:expr, $($module:ident::$case:ident,)*) => {
        [$((stringify!($case), $module::$case($browser).boxed_local())),*]
    };
}

#[tokio::test]
async fn the_dashboard_in_a_browser() -> anyhow::Result<()> {
    let browser = Browser::start().await?;
    let cases = cases![
        &browser,
        tour::a_dead_letter_is_requeued_and_its_mail_resolved,
        confirming::one_confirmation_runs_only_what_its_dialog_names,
        confirming::no_more_change_than_were_confirmed,
        confirming::a_dialog_says_what_it_does_and_to_what,
        confirming::going_back_withdraws_the_question,
        confirming::a_bulk_action_takes_the_filter_on_the_screen,
        rows::a_double_click_acts_on_one_row,
        rows::a_delivery_that_has_changed_is_not_repaired,
        rows::a_mail_that_has_changed_is_not_resolved,
        rows::a_lost_answer_is_an_unknown_outcome,
        mail::mail_is_repaired_in_bulk_by_the_filter_on_the_screen,
        mail::a_mail_that_comes_into_doubt_later_is_not_sent_again_unseen,
        mail::a_queued_mail_is_hurried_or_cancelled_as_it_was_seen,
        mail::a_transport_that_is_down_is_announced,
        overview::each_pause_is_ended_by_itself,
        overview::a_held_key_is_announced_with_its_remedy,
    ];
    let wanted = std::env::var("RELAYBUS_CASE").unwrap_or_default();
    let mut failed = Vec::new();
    for (name, case) in cases.into_iter().filter(|(name, _)| name.contains(&wanted)) {
        match AssertUnwindSafe(case).catch_unwind().await {
            Ok(Ok(())) => println!("{name} ... ok"),
            Ok(Err(error)) => failed.push(format!("{name}: {error:#}")),
            Err(_) => failed.push(format!("{name} panicked")),
        }
    }
    browser.client.clone().close().await?;
    anyhow::ensure!(failed.is_empty(), "{}", failed.join("\n\n"));
    Ok(())
}
