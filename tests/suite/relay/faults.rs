//! Whose fault a failure is: the event's, its tenant's or the endpoint's.

use relaybus::testing::{ManualClock, MemorySession};

use super::*;

fn relay(endpoint: &Endpoint) -> Relay {
    let webhook = Webhook::new(&endpoint.url).unwrap().secret(SECRET).unwrap();
    Relay::new("s", webhook).matching("*").timeout(MINUTE)
}

/// One event each for so many keys.
fn heads(prefix: &str, count: usize) -> Vec<Draft> {
    spread(prefix, count).iter().map(|label| named(label)).collect()
}

fn each(labels: &[String], answer: Value) -> Value {
    Value::Object(labels.iter().map(|label| (label.clone(), answer.clone())).collect())
}

async fn stats(kit: &TestBus<MemorySession>) -> Stats {
    kit.bus().operator().stats("s").await.unwrap()
}

#[tokio::test]
async fn among_good_events_each_answer_has_its_outcome() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    let cases = [
        (json!([400]), "held 1 0 relay.refused"),
        (json!([410]), "held 1 0 relay.refused"),
        (json!([413]), "held 1 0 relay.refused"),
        (json!([422]), "held 1 0 relay.refused"),
        (json!([500, 600]), "pending 1 10 relay.failed"),
        (json!([500, 0]), "pending 1 0 relay.failed"),
        (json!([307]), "pending 0 0 -"),
        (json!([429, 120]), "pending 0 2 -"),
        (json!([204]), "completed 1 0 -"),
    ];
    for (n, (answer, expected)) in cases.into_iter().enumerate() {
        let (key, id) = (format!("k{n}-"), format!("k{n}-1"));
        endpoint.answer(json!({ &id: answer }));
        send(&kit, heads(&format!("good{n}-"), 3)).await?;
        kit.drain().await?;
        send(&kit, [named(&id).tenant(&key)]).await?;
        kit.drain().await?;
        let it = kit.bus().operator().list(&Deliveries::of("s").key(&key)).await?.items.remove(0);
        let wait = it.due_at.duration_since(kit.clock().now())?;
        let code = it.failure().map_or("-", |it| &it.code);
        assert_eq!(
            format!("{} {} {} {code}", it.state, it.attempts, wait.as_secs() / 60),
            expected
        );
        assert!(it.state != DeliveryState::Pending || wait > SECOND / 2, "{answer} has no backoff");
    }
    let stats = stats(&kit).await;
    assert_eq!(
        Vec::from_iter(stats.tenants.iter().filter(|it| it.paused).map(|it| &it.tenant)),
        ["k7-"]
    );
    let refused = kit.bus().operator().why("s", "k3-").await?.head.unwrap();
    assert_eq!(refused.failure().unwrap().message, "the endpoint answered 422: because");
    Ok(())
}

/// The kit's clock stands still, so any wait of the whole relay would leave events behind.
#[tokio::test]
async fn one_tenants_failures_hold_up_no_other_tenant() -> Test {
    for answer in [json!([503]), json!([503, 600]), json!([401]), json!([400])] {
        let endpoint = Endpoint::new().await;
        let kit = TestBus::memory();
        kit.subscribe(relay(&endpoint).fair()).await?;
        endpoint.answer(each(&spread("t0-", 20), answer.clone()));
        for tenant in (0..10).map(|n| format!("t{n}-")) {
            send(&kit, heads(&tenant, 20).into_iter().map(|it| it.tenant(&tenant))).await?;
        }
        assert_eq!(kit.drain().await?.completed, 180, "with {answer}");
    }
    Ok(())
}

#[tokio::test]
async fn while_nothing_gets_through_events_wait_uncharged_whatever_the_status() -> Test {
    let waits_it_out = async |status: u16, tenant: Option<&str>| {
        let endpoint = Endpoint::new().await;
        let kit = TestBus::memory();
        kit.subscribe(relay(&endpoint).retry(Retry::never())).await?;
        endpoint.answer(json!({ "*": [status] }));
        send(&kit, heads("k", 40).into_iter().map(|it| tenant.into_iter().fold(it, Draft::tenant)))
            .await?;
        for _ in 0..4 {
            assert_eq!(kit.drain().await?.dead, 0, "with {status}");
            kit.clock().advance(3 * MINUTE);
        }
        let stats = stats(&kit).await;
        let cause = format!("the endpoint answered {status}");
        let tells = |wait: &Obstacle| wait.detail.as_ref().is_some_and(|it| it.contains(&cause));
        assert!(
            stats.oldest_due == Some(12 * MINUTE) && stats.waits.iter().any(tells),
            "{stats:?}"
        );
        endpoint.answer(Value::Null);
        assert_eq!(kit.drain().await?.completed, 40, "with {status}");
        anyhow::Ok(())
    };
    let cases =
        [400, 401, 403, 404, 415, 422, 429, 500, 503].map(|it| [(it, None), (it, Some("only"))]);
    let all = cases.concat().into_iter().map(|(status, tenant)| waits_it_out(status, tenant));
    futures::future::try_join_all(all).await.map(drop)
}

#[tokio::test]
async fn a_secret_that_goes_wrong_under_traffic_makes_no_dead_letter() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    send(&kit, heads("before", 40)).await?;
    kit.drain().await?;
    endpoint.answer(json!({ "*": [400] }));
    send(&kit, heads("after", 40)).await?;
    for _ in 0..3 {
        assert_eq!(kit.drain().await?.dead, 0);
        kit.clock().advance(MINUTE);
    }
    Ok(())
}

#[tokio::test]
async fn a_few_tenants_at_their_own_limits_hold_up_no_other() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    let limited = spread("limited", 4);
    endpoint.answer(each(&limited, json!([429, 3600])));
    send(&kit, limited.iter().map(|it| named(it).tenant(it))).await?;
    assert_eq!(kit.drain().await?.deferred, 4);
    send(&kit, [named("other1").tenant("other")]).await?;
    assert_eq!(kit.drain().await?.completed, 1);
    Ok(())
}

#[tokio::test]
async fn a_row_of_refused_events_that_looked_like_an_outage_ends_as_dead_letters() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    endpoint.answer(each(&spread("bad", 5), json!([400])));
    send(&kit, heads("bad", 5)).await?;
    assert_eq!(kit.drain().await?.dead, 0);
    send(&kit, heads("good", 5)).await?;
    kit.clock().advance(200 * MILLI);
    assert_eq!(kit.drain().await?.completed, 5);
    kit.clock().advance(2 * SECOND);
    assert_eq!(kit.drain().await?.dead, 5);
    Ok(())
}

#[tokio::test]
async fn an_endpoint_that_is_gone_for_everything_pauses_the_relay_until_it_is_resumed() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    endpoint.answer(json!({ "*": [410] }));
    send(&kit, heads("k", 40)).await?;
    assert_eq!(kit.drain().await?.dead, 0);
    endpoint.take();
    endpoint.answer(Value::Null);
    kit.clock().advance(30 * DAY);
    kit.drain().await?;
    let stats = stats(&kit).await;
    let pause = stats.waits.iter().find(|it| it.kind == ObstacleKind::Paused).unwrap();
    assert_eq!((stats.paused, endpoint.take().len(), pause.until), (true, 0, None));
    assert_eq!(pause.detail.as_deref(), Some("the endpoint answered 410"));
    kit.bus().operator().resume("s").await?;
    assert_eq!(kit.drain().await?.completed, 40);
    Ok(())
}

#[tokio::test]
async fn a_relay_that_is_resumed_judges_its_endpoint_afresh() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    endpoint.answer(json!({ "*": [410] }));
    send(&kit, heads("k", 3)).await?;
    kit.drain().await?;
    assert_eq!((stats(&kit).await.paused, endpoint.take().len()), (true, 3));
    for key in ["k1-", "k2-"] {
        kit.bus().operator().cancel(&Deliveries::of("s").key(key)).await?;
    }
    kit.bus().operator().resume("s").await?;
    kit.clock().advance(MINUTE);
    kit.drain().await?;
    assert_eq!((stats(&kit).await.paused, endpoint.take().len()), (false, 1));
    Ok(())
}

#[tokio::test]
async fn a_wait_that_the_endpoint_asks_for_binds_every_tenant_and_process() -> Test {
    for (status, has_tenants) in [(429, true), (429, false), (503, true)] {
        let (endpoint, db) = (Endpoint::new().await, test_database().await?);
        let clock = ManualClock::new();
        let process = async || {
            let kit = TestBus::new(MongoEventStore::new(&db), clock.clone()).await?;
            kit.subscribe(relay(&endpoint)).await?;
            anyhow::Ok(kit)
        };
        let first = process().await?;
        endpoint.answer(json!({ "*": [status, 3600] }));
        let of_own_tenant =
            |(n, it): (usize, Draft)| if has_tenants { it.tenant(n.to_string()) } else { it };
        let drafts = Vec::from_iter(heads("k", 60).into_iter().enumerate().map(of_own_tenant));
        first.bus().transaction(async |tx| tx.publish_all(drafts).await).await?;
        first.drain().await?;
        assert!((1..=18).contains(&endpoint.take().len()));

        endpoint.answer(Value::Null);
        let second = process().await?;
        clock.advance(59 * MINUTE);
        tokio::try_join!(first.drain(), second.drain())?;
        assert_eq!(endpoint.take().len(), 0);
        clock.advance(2 * MINUTE);
        assert_eq!(second.drain().await?.completed, 60);
        assert_eq!(states(second.bus()).await, [(DeliveryState::Completed, 1); 60]);
    }
    Ok(())
}

#[tokio::test]
async fn an_endpoint_that_is_away_gets_only_probes() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = TestBus::memory();
    kit.subscribe(relay(&endpoint).timeout(4 * SECOND)).await?;
    send(&kit, heads("k", 40)).await?;
    endpoint.answer(json!({ "*": "hang" }));
    kit.drain().await?;
    assert!((3..=18).contains(&endpoint.take().len()));
    endpoint.answer(json!({ "*": [503] }));
    for _ in 0..5 {
        kit.clock().advance(MINUTE);
        kit.drain().await?;
        assert_eq!(endpoint.take().len(), 1);
    }
    endpoint.answer(Value::Null);
    kit.clock().advance(MINUTE);
    assert_eq!(kit.drain().await?.completed, 40);
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Completed, 1); 40]);
    Ok(())
}

#[tokio::test]
async fn an_event_that_alone_makes_the_endpoint_choke_is_charged() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    endpoint.answer(json!({ "poison1": [502] }));
    send(&kit, [named("poison1")]).await?;
    for n in 0..10 {
        kit.drain().await?;
        send(&kit, [named(&n.to_string())]).await?;
        kit.clock().advance(MINUTE);
    }
    let poison = kit.bus().operator().why("s", "poison").await?.head.unwrap();
    assert!(poison.attempts > 1 && poison.failure().unwrap().code == "relay.failed", "{poison:?}");
    Ok(())
}
