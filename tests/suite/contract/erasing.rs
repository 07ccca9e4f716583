//! Erasing one person's events and timers.

use serde_json::{Value, json};

use super::*;

async fn send(kit: &Kit, drafts: impl IntoIterator<Item = Draft>) -> Result<Vec<Published>> {
    let drafts = Vec::from_iter(drafts);
    kit.bus().transaction(async |tx| tx.publish_all(drafts).await).await
}

fn joined(id: &str, key: &str) -> Draft {
    let payload = json!({ "who": { "email": "ada@example.com" }, "cents": 5 });
    Draft::json("joined", payload).id(id).key(key).header("ip", "192.0.2.7")
}

/// All that is stored about events, as text.
async fn everything(kit: &Kit) -> Result<String> {
    let ops = kit.bus().operator();
    let mut text = String::new();
    for event in ops.events(&Events::all()).limit(1000).await?.items {
        text += &format!("{:?}\n", ops.event(&event.id).await?);
    }
    Ok(text)
}

#[tokio::test]
async fn it_follows_causes_to_any_key_and_leaves_other_people_alone() -> Test {
    let (_place, kit) = setup().await;
    let chain =
        TxSubscriber::new("s", ()).on(async |(), e: Note, cx: Context, tx: &mut Tx<Session>| {
            match (e.label.as_str(), cx.attempt()) {
                ("ada1", 1) => return Err("ada-secret is over her limit".into()),
                ("ada1", _) => drop(tx.publish_all(series("", 70).into_iter().map(note)).await?),
                ("70", _) => drop(tx.publish_all([note("ada2"), note("deep1")]).await?),
                ("deep1", _) => tx.set_timer("later", DAY, note("far1")).await?,
                _ => {}
            }
            Ok(())
        });
    kit.subscribe(chain).await?;
    publish(kit.bus(), ["ada1", "bob1"]).await?;
    kit.drain().await?;
    let ops = kit.bus().operator();
    let before = everything(&kit).await?;
    assert!(matches!(ops.erase_key("ada").await, Err(Error::NotErased { .. })));
    assert_eq!(everything(&kit).await?, before);

    kit.clock().advance(HOUR);
    kit.drain().await?;
    let plan = ops.erase_key("ada").dry_run().await?;
    assert_eq!((plan.events, plan.timers, plan.unfinished), (73, 1, 1));
    assert!(ops.erase_key("ada").await.is_err(), "a timer is unfinished work");
    let erased = ops.erase_key("ada").cancel_unfinished().await?;
    assert_eq!((erased.events, erased.timers), (73, 1));
    let left = everything(&kit).await?;
    assert_eq!((left.matches("label").count(), left.contains("ada-secret")), (1, false), "{left}");
    assert_eq!(kit.published::<Note>().await, [note("bob1")]);
    assert_eq!(ops.timers(None).await?.items.len(), 0);
    assert_eq!(ops.erase_key("ada").await?, Erased::default());
    Ok(())
}

#[tokio::test]
async fn nothing_brings_an_erased_event_back() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let subscriber = |id| {
        Subscriber::new(id, log.clone()).on_matching(
            "joined",
            async |log: Log, _: Value, cx: Context| {
                log.push(cx.event_id());
                if cx.event_id() == "2" {
                    Err(HandlerError::fatal("ada@example.com"))
                } else {
                    Ok(())
                }
            },
        )
    };
    kit.subscribe(subscriber("s")).await?;
    let of_ada = ["1", "2", "3"].map(|id| joined(id, "a").tenant("ada"));
    send(&kit, of_ada.into_iter().chain([joined("4", "a")])).await?;
    kit.drain().await?;
    let ops = kit.bus().operator();
    assert_eq!(ops.erase_tenant("ada").cancel_unfinished().await?.events, 3);
    assert_eq!(ops.requeue(&Deliveries::of("s").state(DeliveryState::Cancelled)).await?.changed, 0);
    assert!(send(&kit, [joined("1", "a")]).await?[0].duplicate);
    kit.drain().await?;
    assert_eq!(log.all(), ["1", "2", "4"]);

    kit.subscribe(subscriber("late").with_history()).await?;
    let (first, again) = (ops.replay("late").await?, ops.replay("s").rerun().await?);
    assert_eq!([first.added, first.erased, again.reset, again.erased], [1, 3, 1, 3]);
    kit.drain().await?;
    assert_eq!(log.all()[3..], ["4", "4"]);
    let left = everything(&kit).await?;
    assert_eq!((left.matches("ada@").count(), left.matches("192.0.2.7").count()), (1, 1));
    Ok(())
}

#[tokio::test]
async fn blanked_fields_leave_a_ledger_that_replays() -> Test {
    let (_place, kit) = setup().await;
    send(&kit, [joined("1", "a"), joined("2", "a")]).await?;
    let ops = kit.bus().operator();
    let slip = ops.erase_key("a").field("email").await.unwrap_err().to_string();
    assert!(slip.contains("whole path"), "{slip}");
    for changed in [2, 0] {
        assert_eq!(ops.erase_key("a").field(" who.email").field("ip").await?.events, changed);
    }
    let log = Log::default();
    let ledger = Subscriber::new("s", log.clone()).on_matching(
        "*",
        async |log: Log, e: Value, cx: Context| {
            log.push(format!("{e} {:?}", cx.headers()["ip"]));
            Ok(())
        },
    );
    kit.subscribe(ledger.with_history()).await?;
    assert_eq!(ops.replay("s").await?.erased, 0);
    kit.drain().await?;
    assert_eq!(log.all(), [r#"{"who":{"email":""},"cents":5} """#; 2]);
    assert_eq!(ops.erase_key("a").await?.events, 2);
    Ok(())
}

#[tokio::test]
async fn blanking_a_field_cancels_only_work_that_has_it_and_says_which() -> Test {
    let (_place, kit) = setup().await;
    let failing =
        Subscriber::new("s", ()).on_matching("*", async |(), _: Value, _| Err("later".into()));
    kit.subscribe(failing).await?;
    let twice = r#"{"email": "ada@example.com", "email": "lovelace@example.com"}"#;
    let refund = || Draft::json("refund", json!({ "cents": 5 })).key("a");
    send(&kit, [Draft::json("joined", twice).id("1").key("a"), refund().id("2")]).await?;
    kit.bus().transaction(async |tx| tx.set_timer("t", DAY, refund()).await).await?;
    kit.drain().await?;
    let ops = kit.bus().operator();
    let erased = ops.erase_key("a").field("email").cancel_unfinished().await?;
    let cancelled = Vec::from_iter(erased.cancelled.iter().map(DataItem::to_string));
    assert_eq!(cancelled, ["the delivery of \"1\" (joined) to `s`"]);
    assert_eq!(ops.event("2").await?.unwrap().deliveries[0].state, DeliveryState::Pending);
    assert_eq!(ops.timers(None).await?.items.len(), 1);
    assert!(!everything(&kit).await?.contains('@'));
    Ok(())
}

#[tokio::test]
async fn a_key_of_digits_takes_only_its_own_documents_from_the_intake() -> Test {
    let (place, kit) = setup().await;
    for key in [mongodb::bson::Bson::from(7), "7".into(), "007".into()] {
        let document = with(arrival("1"), mongodb::bson::doc! { "key": key });
        place.insert_arrival(&mut place.session().await, document).await?;
    }
    let ops = kit.bus().operator();
    for (key, count) in [("007", 1), ("+7", 0), ("7", 2)] {
        assert_eq!(ops.erase_key(key).cancel_unfinished().await?.intake, count, "{key}");
    }
    Ok(())
}

#[tokio::test]
async fn what_a_running_handler_adds_is_found_by_the_next_run() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let slow = Subscriber::new("s", (log.clone(), kit.bus().clone()));
    let slow = slow.on(async |(log, bus): (Log, RelayBus<Session>), _: Note, _| {
        log.push("started");
        log.has("go").await;
        bus.transaction(async |tx| tx.publish(memo("z1")).await).await?;
        Ok(())
    });
    let running = Running::start(worker(&kit, slow).await);
    publish(kit.bus(), ["a1"]).await?;
    log.has("started").await;
    let ops = kit.bus().operator();
    let busy = ops.erase_key("a").cancel_unfinished().await.unwrap_err().to_string();
    assert!(busy.contains("again in a moment"), "{busy}");
    log.push("go");
    assert_eq!(running.stop().await.completed, 1);
    assert_eq!(ops.erase_key("a").await?.events, 2);
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn any_handlers_mail_is_found_and_a_neighbours_trail_is_left_alone() -> Test {
    use relaybus::mail::audit::About;
    use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
    use relaybus::mail::{MailRetention, Outbox};

    let (place, kit) = setup().await;
    let outbox = Outbox::builder(place.outbox_store(kit.clock())).sender("shop@example.com");
    let outbox = outbox.audit(place.audit_sink()).retention(MailRetention::new(HOUR, HOUR)).await?;
    let transport = MemoryTransport::new();
    let mailer = TxSubscriber::new("s", outbox.clone()).on(
        async |outbox: Outbox<Session>, e: Note, _, tx: &mut Tx<Session>| {
            outbox
                .enqueue(
                    tx.session(),
                    crate::mail::hello(&e.label).correlation_id("campaign").build()?,
                )
                .await?;
            Ok(())
        },
    );
    kit.subscribe(mailer).await?;
    kit.add(outbox.worker(transport.clone())).await;
    for label in ["a1", "b1", "c1"] {
        transport.fail_next(SendError::new(SendErrorKind::Rejected, label));
        send(&kit, [Draft::from(note(label)).correlation_id("campaign")]).await?;
        kit.drain().await?;
        kit.clock().advance(SECOND);
    }
    let ops = kit.bus().operator();
    assert_eq!(ops.erase_key("a").with_mail(&outbox).await?.mails, 1);
    kit.clock().advance(DAY);
    assert_eq!(outbox.purge().await?.jobs, 3);
    ops.erase_key("c").with_mail(&outbox).await?;
    let trail = outbox.trail(About::Correlation("campaign".into())).await?;
    let texts = Vec::from_iter(trail.into_iter().filter_map(|it| Some(it.failure?.message)));
    assert_eq!(texts, ["erased", "b1", "erased"]);
    Ok(())
}
