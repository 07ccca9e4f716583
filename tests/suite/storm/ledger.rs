//! The judge must see each kind of damage, or a clean verdict would mean nothing.

use mongodb::bson::{Document, doc};
use relaybus::RelayBus;

use super::{books, judge};
use crate::support::*;

#[tokio::test]
async fn the_judge_finds_what_was_lost_doubled_reordered_or_never_committed() -> Test {
    let db = test_database().await?;
    let log = tempfile::NamedTempFile::new()?;
    let bus = RelayBus::mongo(&db).await?;
    books::setup(&db, &bus).await?;
    for n in 5..10 {
        books::post(&db, &bus, n, 0, 1).await?;
    }
    books::worker(&db, &bus, log.path())?.register().await?.drain().await?;
    let verdict = judge::check(&db, log.path()).await?;
    assert!(verdict.is_clean() && verdict.committed["account-0"] == 4, "{verdict}");

    let damage =
        |found: judge::Findings| [found.lost, found.doubled, found.out_of_order, found.phantom];
    for (versions, found) in
        [("124", [1, 0, 1, 0]), ("1324", [0, 0, 1, 0]), ("12345", [0, 0, 0, 1])]
    {
        let lines = versions.chars().map(|version| format!("account-0 {version}\n"));
        std::fs::write(log.path(), String::from_iter(lines))?;
        let verdict = judge::check(&db, log.path()).await?;
        assert!(!verdict.is_clean());
        assert_eq!(damage(verdict.observe).map(i64::signum), found, "{versions}");
    }
    let applied = db.collection::<Document>("applied");
    applied.update_one(doc! { "version": 3 }, doc! { "$set": { "version": 2 } }).await?;
    assert_eq!(damage(judge::check(&db, log.path()).await?.project), [1, 1, 1, 0]);
    Ok(())
}
