//! `/metrics` and `/ready` of the command's workers.

use relaybus::mail::Outbox;
use relaybus::testing::TestDatabase;
use relaybus::*;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use crate::mail::hello;
use crate::support::command::relaybus;
use crate::support::*;

const RULES: &str = include_str!("../../../prometheus/alerts.yml");

const RELAY: &str = "relay r --match memo --url http://127.0.0.1:9/ --allow-unsigned";

struct Process {
    child: Child,
    address: String,
}

impl Process {
    async fn start(db: &TestDatabase, line: &str) -> anyhow::Result<Self> {
        let mut command = relaybus(&uri_for(db.name()).await?);
        let mut child = command
            .args(line.split(' '))
            .args(["--listen", "127.0.0.1:0", "--lease", "3s"])
            .spawn()?;
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let first = lines.next_line().await?.unwrap();
        let address =
            first.split_once("address=").unwrap_or_else(|| panic!("{first}")).1.to_owned();
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        let process = Self { child, address };
        eventually("ready\n".to_owned(), async || process.get("ready").await).await;
        Ok(process)
    }

    async fn get(&self, path: &str) -> String {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        client
            .get(format!("http://{}/{path}", self.address))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    async fn shows(&self, line: &str) -> String {
        eventually(true, async || self.get("metrics").await.lines().any(|it| it == line)).await;
        self.get("metrics").await
    }
}

#[tokio::test]
async fn one_worker_exports_the_gauges_and_another_takes_over() -> Test {
    let db = test_database().await?;
    let bus = RelayBus::mongo(&db).await?;
    let broken = Subscriber::new("s", ()).on(async |(), _: Note, _| Err(HandlerError::fatal("no")));
    let worker = bus.worker().subscribe(broken).register().await?;
    publish(&bus, ["a1", "a2", "a3", "1"]).await?;
    worker.drain().await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    outbox.pause(mail::Scope::Queue).await?;
    outbox.send(hello("waits").build()?).await?;
    // Older than all others, but it has no recorder.
    let _running = Running::start(bus.worker().register().await?);

    let mut first = Process::start(&db, RELAY).await?;
    let second = Process::start(&db, RELAY).await?;
    let mailer = Process::start(&db, "mail work --transport smtp://127.0.0.1:9").await?;
    let mut all = first.shows(r#"relaybus_workers{kind="subscriber",name="r"} 2"#).await;
    all += &mailer.shows(r#"relaybus_backlog{kind="mail",name="mail"} 1"#).await;
    for line in [
        r#"relaybus_workers{kind="subscriber",name="s"} 0"#,
        r#"relaybus_backlog{kind="subscriber",name="s"} 2"#,
        r#"relaybus_dead_letters{kind="subscriber",name="s"} 2"#,
        r#"relaybus_held_keys{kind="subscriber",name="s"} 1"#,
        r#"relaybus_unknown_mail{kind="mail",name="mail"} 0"#,
        r#"relaybus_handled_total{kind="subscriber",name="r",outcome="dead"} 0"#,
        r#"relaybus_errors_total{step="dead_letter_hook"} 0"#,
        r#"relaybus_published_total{event_type="memo"} 0"#,
    ] {
        assert!(all.lines().any(|it| it == line), "{line} is not in:\n{all}");
    }
    let words = RULES.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for metric in words.filter(|word| word.starts_with("relaybus_")) {
        assert!(all.contains(&format!("{metric}{{")), "the alerts ask for {metric}");
    }
    assert!(!second.get("metrics").await.contains(r#"relaybus_backlog{kind="subscriber""#));
    for name in all.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(all.contains(&format!("# HELP {name} ")), "{name} has no help text");
    }

    first.child.kill().await?;
    second.shows(r#"relaybus_workers{kind="subscriber",name="r"} 1"#).await;
    Ok(())
}

#[tokio::test]
async fn a_relay_exports_the_gauges_of_a_mail_queue_that_has_no_worker() -> Test {
    let db = test_database().await?;
    let relay = Process::start(&db, RELAY).await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").queue("news").await?;
    outbox.send(hello("waits").build()?).await?;
    let all = relay.shows(r#"relaybus_backlog{kind="mail",name="news"} 1"#).await;
    assert!(all.contains(r#"relaybus_workers{kind="mail",name="news"} 0"#), "{all}");
    Ok(())
}
