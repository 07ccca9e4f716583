//! Generates the scripts' types from the views, and checks that the stored file has them.

use ts_rs::{Config, TS};

use super::routes::StatsView;
use crate::Changed;
use crate::operations::input::PauseTarget;
use crate::operations::mail::MailPauseTarget;
use crate::operations::views::*;

const PATH: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/src/operations/dashboard/assets/types.d.ts");
const REGENERATE: &str =
    "UPDATE_SNAPSHOTS=1 cargo test --features dashboard --lib dashboard::tests";

/// The types that are not simply one view. ts-rs cannot describe a flattened `Option`, so the
/// optional contents of an event are added here.
const COMPOSED: &str = "\
/** The fields of a link, a form or a filter. */
export type Fields = Record<string, string>;

export type FullEvent = EventDetails & Partial<EventContents>;
";

/// One of the methods that write a type, `TS::decl` or `TS::name`.
type Writer = fn(&Config) -> String;

const DECLARATIONS: &[Writer] = &[
    AuditEntry::decl,
    Changed::decl,
    DeadLetterGroups::decl,
    DeadLettersView::decl,
    DeliveryView::decl,
    EventContents::decl,
    EventDetails::decl,
    ExplainedJob::decl,
    ExplanationView::decl,
    FailureView::decl,
    FoundKind::decl,
    IntakeView::decl,
    JobView::decl,
    KeyStanding::decl,
    ListedEvent::decl,
    MailChangedView::decl,
    MailPauseTarget::decl,
    MailPauseView::decl,
    MailQueueView::decl,
    ObstacleView::decl,
    OutageView::decl,
    PageView::<()>::decl,
    PausedMail::decl,
    PauseTarget::decl,
    PauseView::<()>::decl,
    PurgedJob::decl,
    RecipientView::decl,
    ScheduleView::decl,
    SetAsideView::decl,
    StatsView::decl,
    SubscriberView::decl,
    TenantView::decl,
    TimerChange::decl,
    TimerView::decl,
    UtcTime::decl,
    WaitView::decl,
    WithObstacles::<()>::decl,
];

/// What each route answers.
const ANSWERS: &[(&str, Writer)] = &[
    ("stats", StatsView::name),
    ("deliveries", PageView::<DeliveryView>::name),
    ("dead", DeadLetterGroups::name),
    ("events", PageView::<ListedEvent>::name),
    ("event", |_| "FullEvent".into()),
    ("why", ExplanationView::name),
    ("timers", PageView::<TimerView>::name),
    ("schedules", PageView::<ScheduleView>::name),
    ("repair", Changed::name),
    ("pause", PauseView::<PauseTarget>::name),
    ("resume", PauseView::<PauseTarget>::name),
    ("timer/fire", TimerChange::name),
    ("timer/cancel", TimerChange::name),
    ("schedule", ScheduleView::name),
    ("mail/jobs", PageView::<JobView>::name),
    ("mail/job", ExplainedJob::name),
    ("mail/pause", PauseView::<MailPauseTarget>::name),
    ("mail/resume", PauseView::<MailPauseTarget>::name),
    ("mail/resolve", ExplainedJob::name),
    ("mail/cancel", ExplainedJob::name),
    ("mail/run_now", ExplainedJob::name),
    ("mail/repair", MailChangedView::name),
];

fn typescript() -> String {
    let config = Config::new().with_large_int("number");
    let mut text = format!(
        "// Generated from the structs in `operations/views`. To generate it again, run:\n// {REGENERATE}\n\n{COMPOSED}"
    );
    for declaration in DECLARATIONS {
        text += &format!("\nexport {}\n", declaration(&config));
    }
    text += "\nexport type Answers = {\n";
    for (route, name) in ANSWERS {
        text += &format!("  {route:?}: {},\n", name(&config));
    }
    text += "};\n";
    // The suffix only tells a view from the library's type of the same name, which no script sees.
    String::from_iter(
        text.replace("View", "").lines().map(|line| line.trim_end().to_owned() + "\n"),
    )
}

#[test]
fn the_scripts_types_are_those_of_the_views() {
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(PATH, typescript()).unwrap();
    }
    let stored = std::fs::read_to_string(PATH).unwrap();
    assert!(stored == typescript(), "`types.d.ts` is stale; run `{REGENERATE}`");
}
