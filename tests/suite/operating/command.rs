//! Each repair, through the command.

use mongodb::bson::{Document, doc};
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{AesGcm, Outbox, audit::MongoAudit};
use relaybus::testing::TestDatabase;
use relaybus::*;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::mail::hello;
use crate::support::command::{fail, outputs, relaybus};
use crate::support::*;

struct Shop {
    db: TestDatabase,
    uri: String,
    bus: RelayBus,
    log: Log,
    worker: Worker,
}

impl Shop {
    /// Its subscriber `s` fails for good until the log says "fixed".
    async fn new() -> anyhow::Result<Self> {
        let db = test_database().await?;
        let log = Log::default();
        let uri = uri_for(db.name()).await?;
        let bus = RelayBus::mongo(&db).await?;
        let broken = Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
            if log.count("fixed") == 0 {
                return Err(HandlerError::fatal("out of \x1b[31m\norder").code("broken"));
            }
            log.push(e.label);
            Ok(())
        });
        let worker =
            bus.worker().subscribe(broken.on(async |_, _: Memo, _| Ok(()))).register().await?;
        Ok(Self { db, uri, bus, log, worker })
    }

    /// Publishes notes under their labels as ids.
    async fn publish(&self, labels: &str, delay: std::time::Duration) -> Test {
        let drafts = || labels.split(' ').map(|it| Draft::from(note(it)).id(it).delay(delay));
        Ok(self.bus.transaction(async |tx| tx.publish_all(drafts()).await.map(drop)).await?)
    }

    fn command(&self, line: &str) -> tokio::process::Command {
        let mut command = relaybus(&self.uri);
        command.args(line.split(' '));
        command
    }

    async fn text(&self, line: &str) -> String {
        outputs(&mut self.command(line), 0).await.0
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json")).await).unwrap()
    }

    async fn count(&self, state: &str) -> Value {
        self.json("stats").await["subscribers"][0][state].clone()
    }
}

const NOW: std::time::Duration = std::time::Duration::ZERO;

#[tokio::test]
async fn dead_letters_are_found_and_requeued_singly_and_in_bulk() -> Test {
    let shop = Shop::new().await?;
    shop.publish("a1 b1 c1", NOW).await?;
    shop.worker.drain().await?;
    let stats = shop.json("stats").await;
    assert_eq!(
        json!([stats["subscribers"][0]["id"], stats["subscribers"][0]["held"], stats["mail"]]),
        json!(["s", 3, null])
    );
    assert_eq!(shop.json("dead").await["groups"][0]["count"], 3);
    let first = shop.json("deliveries s --state dead,held --since 1h --limit 2").await;
    let rest = shop.json(&format!("deliveries --after {}", first["next"].as_str().unwrap())).await;
    assert_eq!(json!([rest["items"][0]["eventId"], rest["next"]]), json!(["c1", null]));
    assert_eq!(shop.json("why s a").await["subscribers"][0]["head"]["eventId"], "a1");

    shop.log.push("fixed");
    assert_eq!(shop.text("requeue s --event a1").await, "Requeued 1 delivery.");
    assert!(fail(&mut shop.command("requeue s --event a1"), 2).await.contains("is queued already"));
    assert!(fail(&mut shop.command("requeue s --event z1"), 2).await.contains("no such delivery"));
    assert_eq!(shop.json("requeue --code broken --dry-run").await["changed"], 2);
    let unconfirmed = fail(&mut shop.command("requeue s"), 2).await;
    assert!(unconfirmed.contains("2 deliveries") && unconfirmed.contains("--yes"), "{unconfirmed}");
    assert_eq!(shop.count("held").await, 2);
    assert_eq!(
        shop.json("requeue --all --yes").await,
        json!({ "changed": 2, "busy": 0, "skipped": 0 })
    );
    assert_eq!(shop.worker.drain().await?.completed, 3);
    Ok(())
}

#[tokio::test]
async fn delayed_deliveries_are_hurried_buried_and_cancelled() -> Test {
    let shop = Shop::new().await?;
    shop.log.push("fixed");
    shop.publish("a1 b1 c1", DAY).await?;
    let why = shop.text("why s a").await;
    assert!(
        why.contains("delayed: ") && why.contains("no_worker: ") && why.contains("run it now"),
        "{why}"
    );

    for line in ["run-now --key a -y", "bury s --event b1", "cancel s --key c --type note -y"] {
        assert_eq!(shop.json(line).await["changed"], 1, "{line}");
    }
    shop.worker.drain().await?;
    assert_eq!(
        states(&shop.bus).await,
        [(DeliveryState::Completed, 1), (DeliveryState::Dead, 0), (DeliveryState::Cancelled, 0)]
    );

    let purged = shop.json("purge --finished 0s --idle-keys 0s --yes").await;
    assert_eq!(
        purged,
        json!({ "events": 0, "deliveries": 0, "keys": 0 }),
        "their delays have not ended"
    );
    shop.publish("d1", NOW).await?;
    shop.worker.drain().await?;
    let purged = shop.json("purge --finished 0s --idle-keys 0s --yes").await;
    assert_eq!(purged, json!({ "events": 1, "deliveries": 1, "keys": 1 }));
    Ok(())
}

#[tokio::test]
async fn a_busy_delivery_is_left_with_its_own_exit_status() -> Test {
    let shop = Shop::new().await?;
    let stuck = Subscriber::new("s", shop.log.clone()).on(async |log: Log, _: Note, _| {
        log.push("started");
        std::future::pending().await
    });
    let _running = Running::start(shop.bus.worker().subscribe(stuck).register().await?);
    shop.publish("a1", NOW).await?;
    shop.log.has("started").await;
    let (out, err) = outputs(&mut shop.command("bury s -y"), 3).await;
    assert!(out == "Buried 0 deliveries." && err.contains("pause the subscriber"), "{out}{err}");
    Ok(())
}

#[tokio::test]
async fn a_subscriber_is_paused_replayed_and_removed() -> Test {
    let shop = Shop::new().await?;
    shop.log.push("fixed");
    shop.publish("a1", NOW).await?;
    for (pause, resume) in
        [("pause s", "resume s"), ("pause s --type note", "resume s --type note")]
    {
        shop.text(pause).await;
        assert_eq!(shop.json("why a").await["subscribers"][0]["obstacles"][0]["kind"], "paused");
        assert!(shop.text("stats").await.contains("paused"));
        assert_eq!(shop.worker.drain().await?.completed, 0);
        shop.text(resume).await;
    }
    assert_eq!(shop.worker.drain().await?.completed, 1);

    assert!(shop.text("replay s --dry-run").await.contains("None has been purged"));
    assert!(fail(&mut shop.command("replay s --rerun"), 2).await.contains("oldest retained event"));
    let replayed = shop.json("replay s --rerun --since 2020-01-01 -y").await;
    assert_eq!(json!([replayed["reset"], replayed["generation"]]), json!([1, 1]));
    assert_eq!(shop.worker.drain().await?.completed, 1);
    assert_eq!(shop.json("replay s --resume").await["generation"], 1);

    shop.publish("a2", NOW).await?;
    assert_eq!(shop.json("remove s --type memo -y").await["changed"], 0);
    assert!(fail(&mut shop.command("remove s"), 2).await.contains("cancel 1 delivery"));
    assert_eq!(shop.json("remove s -y").await["changed"], 1);
    assert_eq!(shop.json("stats").await["subscribers"], json!([]));
    Ok(())
}

#[tokio::test]
async fn an_orders_mail_is_explained_and_resolved_and_stays_sealed() -> Test {
    let shop = Shop::new().await?;
    let sent = MemoryTransport::new();
    let outbox =
        Outbox::mongo(&shop.db).sender("shop@example.com").audit(MongoAudit::new(&shop.db));
    let outbox = outbox.codec(AesGcm::new(&[7; 32])?).await?;
    let confirm = outbox
        .subscriber("confirm", ())
        .on(async |(), _: Note, _| Ok(vec![hello("secret").tenant("t").build()?]));
    let events = shop.bus.worker().subscribe(confirm).register().await?;
    let mail = Worker::from(outbox.worker(sent.clone()));
    let obstacle =
        async || shop.json("why confirm a").await["mail"][0]["obstacles"][0]["kind"].clone();
    shop.publish("a1", NOW).await?;
    events.drain().await?;
    assert_eq!(obstacle().await, "mail_due");

    shop.text("mail pause --tenant t").await;
    assert_eq!((obstacle().await, mail.drain().await?.completed), (json!("mail_paused"), 0));
    shop.text("mail resume --tenant t").await;
    sent.fail_next(SendError::new(SendErrorKind::Unknown, "hung up"));
    mail.drain().await?;
    assert_eq!(
        (obstacle().await, shop.json("stats").await["mail"]["deliveryUnknown"].clone()),
        (json!("mail_delivery_unknown"), json!(1))
    );
    let listed = shop.json("mail list --state delivery_unknown").await;
    let id = listed["items"][0]["id"].as_str().unwrap();
    for line in ["why a", "event a1", "event a1 --json", &format!("mail show {id}")] {
        let shown = shop.text(line).await;
        assert!(
            shown.contains("mail_delivery_unknown")
                && !shown.contains("secret")
                && !shown.contains("ada@"),
            "{shown}"
        );
    }

    assert_eq!(shop.json(&format!("mail resolve {id} failed")).await["state"], "failed");
    assert_eq!(obstacle().await, "mail_failed");
    shop.text(&format!("mail resolve {id} send_again")).await;
    assert_eq!((mail.drain().await?.completed, obstacle().await), (1, Value::Null));
    assert!(
        fail(&mut shop.command(&format!("mail resolve {id} accepted")), 1)
            .await
            .contains("is accepted")
    );
    assert!(shop.text("mail trail a1 --correlation").await.contains("delivery_unknown"));
    assert!(fail(&mut shop.command("mail purge --accepted 0s -y"), 2).await.contains("--accepted"));
    let none = std::time::Duration::ZERO;
    outbox.set_retention(relaybus::mail::MailRetention::new(none, none)).await?;
    assert_eq!(shop.json("mail purge -y").await["jobs"], 1);
    Ok(())
}

#[tokio::test]
async fn stored_text_cannot_command_the_terminal() -> Test {
    let shop = Shop::new().await?;
    let hostile = "\x1b[2J\u{9b}2J\u{202e}\nforged\trow";
    shop.bus
        .transaction(async |tx| tx.publish(note(hostile)).id("e").header(hostile, hostile).await)
        .await?;
    shop.worker.drain().await?;
    for line in ["deliveries", "events", "event e", "dead", "event e --json"] {
        let shown = shop.text(line).await;
        assert!(
            !shown.contains(['\x1b', '\u{9b}', '\u{202e}'])
                && !shown.contains("\nforged")
                && !shown.contains("\norder"),
            "{shown:?}"
        );
    }
    assert_eq!(shop.json("event e").await["key"], hostile);
    Ok(())
}

#[tokio::test]
async fn bad_input_names_its_remedy() -> Test {
    let shop = Shop::new().await?;
    for (line, status, remedy) in [
        ("pause typo", 2, "check the id"),
        ("pause s --type typo", 2, "\"note\""),
        ("deliveries --state gone", 2, "`pending`"),
        ("events --since soon", 2, "2h for two hours ago"),
        ("events --since 18446744073709551615s1000ms", 2, "2h for two hours ago"),
        ("purge --finished 18446744073709551615s1000ms", 2, "at most 19998 years"),
        ("purge --finished 19000y", 2, "retention"),
        ("events --limit 5000", 2, "use 1 to 1000"),
        ("events --after 00", 2, "`next`"),
        ("purge --finished 40d --dead 1d", 2, "dead letters"),
        ("cancel -y", 2, "`all`"),
        ("event none", 2, "purged"),
        ("mail list", 2, "no outbox"),
        ("why s a --prefix other_", 2, "prefix"),
        ("dashboard --listen 0.0.0.0:0", 2, "RELAYBUS_DASHBOARD_TOKEN"),
        ("dashboard --token short", 2, "16 to 512"),
    ] {
        let said = fail(&mut shop.command(line), status).await;
        assert!(said.contains(remedy), "{line}: {said}");
    }
    assert_eq!(shop.db.list_collection_names().await?.len(), 10, "looking creates nothing");
    assert!(shop.text("completions bash").await.contains("run-now"));
    Ok(())
}

#[tokio::test]
async fn the_dashboard_asks_for_its_token() -> Test {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let shop = Shop::new().await?;
    let token = "0123456789abcdef";
    let mut command = shop.command("dashboard --listen 127.0.0.1:0");
    let mut server = command
        .env("RELAYBUS_DASHBOARD_TOKEN", token)
        .stdout(std::process::Stdio::piped())
        .spawn()?;
    let url = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await?.unwrap();
    let address = url.trim_start_matches("http://").trim_end_matches('/');
    for (path, given, status) in
        [("/", "", 401), ("/api/stats", "0123456789abcdeg", 401), ("/api/stats", token, 200)]
    {
        let mut stream = tokio::net::TcpStream::connect(address).await?;
        let mut answer = String::new();
        let request = format!(
            "GET {path} HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {given}\r\n\r\n"
        );
        stream.write_all(request.as_bytes()).await?;
        stream.read_to_string(&mut answer).await?;
        assert!(answer.starts_with(&format!("HTTP/1.0 {status}")), "{answer:.300}");
        assert_eq!(answer.contains(r#""id":"s""#), status == 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_types_retention_outlasts_other_changes_until_it_is_taken_away() -> Test {
    let shop = Shop::new().await?;
    shop.log.push("fixed");
    shop.publish("a1", NOW).await?;
    shop.worker.drain().await?;
    let set = shop.text("retention --type note=Forever --type order.*=90days -y").await;
    assert!(set.contains("`note` for ever, `order.*` for 90"), "{set}");
    let shortened = shop.json("retention --finished 0s -y").await;
    assert_eq!(
        shortened["events"]["typeSeconds"],
        json!({ "note": null, "order.*": 90.0 * 86400.0 })
    );
    assert_eq!(shop.json("purge --finished 0s -y").await["events"], 0);
    assert!(
        fail(&mut shop.command("retention --type note -y"), 2).await.contains("order.*=forever")
    );
    shop.text("retention --type note=0s -y").await;
    assert_eq!(shop.json("purge --finished 1year -y").await["events"], 0);
    shop.text("retention --type note=default -y").await;
    assert_eq!(shop.json("purge -y").await["events"], 1);
    Ok(())
}

#[tokio::test]
async fn the_retention_is_shown_set_and_obeyed() -> Test {
    let shop = Shop::new().await?;
    Outbox::mongo(&shop.db).await?;
    assert_eq!(shop.text("retention").await.matches("That is the default").count(), 2);
    drop(shop.bus.worker().retention(Retention::of(90 * DAY)).program("books").register().await?);
    shop.log.push("fixed");
    shop.publish("a1", NOW).await?;
    shop.worker.drain().await?;
    let (purged, note) = outputs(&mut shop.command("purge --finished 0s -y"), 0).await;
    assert!(
        purged.starts_with("Deleted 0") && note.contains("stored retention is longer"),
        "{note}"
    );
    assert!(shop.text("retention").await.contains("It was set by books."));

    let change = "retention --finished 0s --keep-data ALL --failed 30d";
    assert!(fail(&mut shop.command(change), 2).await.contains("the data of every job"));
    assert_eq!(shop.json("retention").await["events"]["finishedSeconds"], 90.0 * 86400.0);
    let set = shop.json(&format!("{change} -y")).await;
    assert_eq!(
        json!([
            set["events"]["deadSeconds"],
            set["mail"]["acceptedSeconds"],
            set["mail"]["keepData"]
        ]),
        json!([null, 86400.0, "all"])
    );
    assert_eq!(shop.json("purge -y").await["events"], 1);
    let refused = fail(&mut shop.command("replay s --rerun --dry-run"), 2).await;
    assert!(refused.contains("have been purged"), "{refused}");
    Ok(())
}

#[tokio::test]
async fn only_set_up_migrates() -> Test {
    let shop = Shop::new().await?;
    let notes = shop.db.collection::<Document>("relaybus_subscriptions");
    notes.update_one(doc! { "_id": "format" }, doc! { "$set": { "version": 1 } }).await?;
    notes.delete_one(doc! { "_id": "retention" }).await?;
    for line in ["stats", "retention", "why a", "purge -y"] {
        assert!(fail(&mut shop.command(line), 1).await.contains("relaybus setup"), "{line}");
    }
    assert!(outputs(&mut shop.command("doctor"), 3).await.0.contains("is in format 1"));
    shop.text("setup").await;
    assert!(fail(&mut shop.command("purge -y"), 3).await.contains("no retention yet"));
    assert!(shop.text("doctor").await.contains("nothing is purged"));
    Ok(())
}

#[tokio::test]
async fn timers_are_shown_fired_and_cancelled() -> Test {
    let shop = Shop::new().await?;
    shop.log.push("fixed");
    for label in ["a1", "b1"] {
        shop.bus.transaction(async |tx| tx.set_timer("payment", DAY, note(label)).await).await?;
    }
    assert!(shop.text("why a").await.contains("payment  a"));
    assert_eq!(shop.json("timer list --key b").await["items"][0]["type"], "note");
    assert_eq!(shop.text("timer fire payment a").await, "Fired.");
    assert_eq!(shop.text("timer cancel payment b").await, "Cancelled.");
    assert!(fail(&mut shop.command("timer fire payment b"), 2).await.contains("has no timer"));
    shop.worker.drain().await?;
    assert_eq!(shop.log.all(), ["fixed", "a1"]);
    Ok(())
}

#[tokio::test]
async fn a_schedule_is_set_paused_run_and_removed() -> Test {
    let shop = Shop::new().await?;
    shop.log.push("fixed");
    let set = r#"schedule set digest --zone Europe/Berlin --type note --payload {"label":"7"} --missed ALL"#;
    outputs(shop.command(set).args(["--cron", " 0 2 29  2 *"]), 0).await;
    assert!(shop.text("schedule list").await.contains("0 2 29 2 * (Europe/Berlin)"));
    assert_eq!(shop.json("schedule pause digest").await["paused"], true);
    assert!(shop.json("schedule run-now digest").await["lastTick"].is_string());
    assert!(shop.text("schedule resume digest").await.ends_with("-02-29T01:00:00Z"));
    assert!(
        shop.text("schedule set digest --every 36h --type note").await.contains("every 1day 12h")
    );
    shop.text("schedule remove digest").await;
    for (line, cause) in [
        ("schedule run-now digest", "there is no schedule"),
        ("schedule set digest --every 1h --type note --payload {label:7}", "it is no JSON"),
        ("schedule set digest --cron @daily --zone Berlin --type note", "IANA"),
    ] {
        assert!(fail(&mut shop.command(line), 2).await.contains(cause), "{line}");
    }
    shop.worker.drain().await?;
    assert_eq!(shop.log.all(), ["fixed", "7"]);
    Ok(())
}

#[tokio::test]
async fn a_preview_needs_no_database() {
    let mut preview = relaybus("");
    preview.args(
        "schedule preview --zone Europe/Berlin --count 2 --from 2031-03-29T12:00:00+01:00"
            .split(' '),
    );
    let (instants, _) = outputs(preview.args(["--cron", "30 2 * * *"]), 0).await;
    assert_eq!(instants, "2031-03-30T01:00:00Z\n2031-03-31T00:30:00Z");
}

#[tokio::test]
async fn tenants_are_limited_paused_and_repaired() -> Test {
    let shop = Shop::new().await?;
    shop.log.push("fixed");
    publish_for(&shop.bus, "acme", series("a", 3)).await?;
    publish_for(&shop.bus, "b\x1b[31m", ["b1"]).await?;
    shop.text("pause s --tenant acme").await;
    assert_eq!(shop.worker.drain().await?.completed, 1);
    assert!(shop.text("why a").await.contains("the tenant \"acme\""));
    assert_eq!(shop.json("events --tenant acme").await["items"].as_array().unwrap().len(), 3);

    shop.text("limit s --rate 100/S --tenant-rate 5/min").await;
    let table = shop.text("limit s --tenant acme --rate 1/h").await;
    assert!(table.contains("limit 100/s, 5/m for each tenant"), "{table}");
    let expected = json!([
        { "tenant": "acme", "pending": 3, "partial": false, "paused": true, "pausedUntil": null, "rateLimit": "1/h" }
    ]);
    assert_eq!(shop.count("tenants").await, expected);
    shop.text("limit s --rate default").await;
    assert_eq!(shop.count("rateLimit").await, Value::Null);
    assert!(fail(&mut shop.command("limit s --rate 5"), 2).await.contains("such as 100/s"));
    assert!(
        fail(&mut shop.command("pause s --tenant a --type note"), 2).await.contains("only one")
    );

    assert_eq!(shop.json("cancel s --tenant acme --yes").await["changed"], 3);
    shop.text("resume s --tenant acme").await;
    assert_eq!(shop.count("tenants").await[0]["paused"], false);
    Ok(())
}
