//! The dashboard in headless Chromium. It needs `chromedriver` on the `PATH`, or in `CHROMEDRIVER`.
//!
//! Chromium takes seconds to start, so one test runs all the cases in turn. `RELAYBUS_CASE` picks
//! those whose names hold its text.

mod browser;
mod confirming;
mod finding;
mod live;
mod mail;
mod network;
mod overview;
mod rows;
mod serving;
mod shop;
mod small_screen;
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
        mail::a_bulk_question_warns_of_the_state_in_the_form,
        mail::a_queued_mail_is_hurried_or_cancelled_as_it_was_seen,
        mail::a_transport_that_is_down_is_announced,
        mail::a_rejected_recipient_and_an_operators_word_are_plain_to_see,
        mail::failed_mail_is_dismissed_and_expired_mail_is_not_offered_again,
        mail::a_pause_is_named_with_its_time_and_ended_beside_that,
        live::a_frozen_server_is_announced_and_the_page_recovers,
        live::a_change_that_was_held_up_does_not_run_later,
        live::a_live_page_goes_on_under_the_focus_and_a_list_shows_its_age,
        live::a_refresh_keeps_what_was_entered,
        live::paging_and_going_back_keep_the_readers_place,
        finding::a_search_takes_a_key_or_any_id_and_says_when_there_is_none,
        finding::a_filter_survives_a_bad_value_and_shows_its_zone,
        finding::a_search_shows_old_mail_an_overdue_timer_and_a_removed_subscriber,
        finding::purged_mail_leaves_its_trail,
        finding::lists_say_what_their_rows_are_about,
        serving::the_policy_refuses_markup_from_a_script,
        serving::the_printed_link_opens_a_page_that_follows_what_appears,
        small_screen::every_page_fits_a_phone_and_has_its_title,
        small_screen::times_follow_the_servers_clock,
        overview::failing_handlers_and_a_removed_subscribers_dead_letters_show,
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
