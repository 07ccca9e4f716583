//! Judges both subscribers by the application's own collections and the plain one's log.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context as _, Result};
use futures::TryStreamExt;
use mongodb::Database;
use mongodb::bson::{Document, doc};
use mongodb::options::ReadConcern;

pub struct Verdict {
    /// Each account's number of committed events.
    pub committed: HashMap<String, i64>,
    pub project: Findings,
    pub observe: Findings,
}

impl Verdict {
    /// Whether every promise held. The plain subscriber may repeat itself.
    pub fn is_clean(&self) -> bool {
        let wrong = |found: &Findings| found.lost + found.out_of_order + found.phantom;
        wrong(&self.project) + self.project.doubled + wrong(&self.observe) == 0
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} events committed", self.committed.values().sum::<i64>())?;
        for (name, again, found) in
            [("project", "doubled", &self.project), ("observe", "repeated", &self.observe)]
        {
            let Findings { lost, doubled, out_of_order, phantom } = found;
            write!(f, "\n{name}: {lost} lost, {doubled} {again}, {out_of_order} out of order, ")?;
            write!(f, "{phantom} never committed")?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Findings {
    pub lost: i64,
    pub doubled: i64,
    pub out_of_order: i64,
    /// Events of transactions that never committed.
    pub phantom: i64,
}

impl Findings {
    /// Judges the versions that one subscriber saw of one account, in the order that it saw them.
    fn judge(&mut self, seen: &[i64], committed: i64) {
        let mut distinct = seen.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let real =
            distinct.iter().filter(|version| (1..=committed).contains(*version)).count() as i64;
        self.lost += committed - real;
        self.doubled += (seen.len() - distinct.len()) as i64;
        self.phantom += distinct.len() as i64 - real;
    }
}

/// Counts the steps that promise 3 does not allow a plain subscriber. It may go back and repeat
/// from there without a gap, and a frozen worker may add one stale line anywhere.
fn gaps(seen: &[i64]) -> i64 {
    // Where the live run may be: at the last line, or before a stale one.
    let mut highest = 0;
    let mut places = vec![0];
    let mut gaps = 0;
    for (at, &version) in seen.iter().enumerate() {
        let follows = |version: &i64| places.contains(&(version - 1));
        let goes_on = follows(&version);
        // A stale line is new only if its worker froze between starting the event and writing.
        let is_stale =
            version <= highest || (version == highest + 1 && seen.get(at + 1).is_some_and(follows));
        gaps += i64::from(!goes_on && !is_stale);
        places.retain(|_| !goes_on && is_stale);
        places.push(version);
        highest = highest.max(version);
    }
    gaps
}

pub async fn check(db: &Database, log: &Path) -> Result<Verdict> {
    let read = async |name: &str| -> Result<Vec<Document>> {
        let collection = db.collection::<Document>(name);
        let find = collection.find(doc! {}).read_concern(ReadConcern::majority());
        Ok(find.await?.try_collect().await?)
    };
    // For each account: its version, and what each subscriber saw.
    let mut accounts = HashMap::<String, (i64, Vec<i64>, Vec<i64>)>::new();
    let mut project = Findings::default();
    let mut observe = Findings::default();
    for account in read("accounts").await? {
        accounts.entry(account.get_str("_id")?.into()).or_default().0 =
            number(&account, "version")?;
    }
    for row in read("applied").await? {
        let version = number(&row, "version")?;
        project.out_of_order += i64::from(version != number(&row, "position")?);
        accounts.entry(row.get_str("account")?.into()).or_default().1.push(version);
    }
    for view in read("views").await? {
        let rows = accounts.entry(view.get_str("_id")?.into()).or_default().1.len() as i64;
        project.doubled += (number(&view, "applied")? - rows).abs();
    }
    for line in BufReader::new(File::open(log).with_context(|| log.display().to_string())?).lines()
    {
        let line = line?;
        let parsed = line
            .split_once(' ')
            .and_then(|(account, version)| Some((account, version.parse().ok()?)));
        let (account, version) =
            parsed.with_context(|| format!("{line:?} is not `account version`"))?;
        accounts.entry(account.into()).or_default().2.push(version);
    }
    for (committed, applied, observed) in accounts.values() {
        project.judge(applied, *committed);
        observe.judge(observed, *committed);
        observe.out_of_order += gaps(observed);
    }

    let committed = accounts.into_iter().map(|(id, account)| (id, account.0)).collect();
    Ok(Verdict { committed, project, observe })
}

fn number(document: &Document, field: &str) -> Result<i64> {
    Ok(document.get_i64(field).or(document.get_i32(field).map(i64::from))?)
}

#[test]
fn a_plain_subscriber_may_repeat_and_may_not_skip() {
    for allowed in [&[1, 2, 3][..], &[1, 2, 3, 2, 3, 4], &[1, 2, 3, 4, 1, 2, 2, 3, 4, 5]] {
        assert_eq!(gaps(allowed), 0, "{allowed:?}");
    }
    for forbidden in [&[2, 1][..], &[1, 3, 2], &[1, 2, 3, 4, 1, 2, 5]] {
        assert!(gaps(forbidden) > 0, "{forbidden:?}");
    }
}
