//! Promise 8.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;

use mongodb::bson;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
struct Any<T>(T);

trait Value: Serialize + DeserializeOwned + PartialEq + Debug + Clone + Send + Sync + 'static {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug + Clone + Send + Sync + 'static> Value
    for T
{
}

impl<T: Value> Event for Any<T> {
    const NAME: &str = "any";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Case {
    Unit,
    Big(u64, i128),
    Floats(f32, f64, f64),
    Keys(BTreeMap<i32, char>),
    Set(HashSet<String>),
    Json(serde_json::Value),
    Uuid(bson::Uuid),
    Bson { id: bson::oid::ObjectId, at: bson::DateTime, price: bson::Decimal128 },
}

#[tokio::test]
async fn a_handler_gets_the_value_that_was_published() -> Test {
    let deep = (0..110).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        Case::Unit,
        Case::Big(u64::MAX, i128::MIN),
        Case::Big(1 << 53 | 1, -1),
        Case::Floats(0.1, -0.0, 1.0),
        Case::Floats(f32::MAX, f64::MIN_POSITIVE, 0.1 + 0.2),
        Case::Keys([(-1, '\0'), (2, '😀')].into()),
        Case::Set(series("tag", 30).into_iter().collect()),
        Case::Json(json!({ "$oid": "507f1f77bcf86cd799439011" })),
        Case::Json(json!({ "$oid": "507F1F77BCF86CD799439011" })),
        Case::Json(json!({ "$numberLong": "5" })),
        Case::Json(json!({ "$date": "not a date", "$set": { "a.b": "$c" } })),
        Case::Json(json!({ "nul\0": null, "": [], "a.b": {} })),
        Case::Json(deep),
        Case::Uuid(bson::Uuid::new()),
        Case::Bson {
            id: bson::oid::ObjectId::new(),
            at: bson::DateTime::now(),
            price: "1.50".parse()?,
        },
    ];
    let ((_place, kit), log) = (setup().await, Log::default());
    let compare = Subscriber::new("s", (cases.clone(), log.clone()));
    kit.subscribe(compare.on(
        async |(cases, log): ([Case; 15], Log), e: Any<Case>, cx: Context| {
            let sent = &cases[usize::try_from(cx.sequence().unwrap())? - 1];
            log.push(if e.0 == *sent { "equal".into() } else { format!("{sent:?} became {e:?}") });
            Ok(())
        },
    ))
    .await?;
    let drafts = || cases.iter().map(|case| Draft::from(Any(case.clone())).key("k"));
    kit.bus().transaction(async |tx| tx.publish_all(Vec::from_iter(drafts())).await).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["equal"; 15]);
    Ok(())
}

#[tokio::test]
async fn a_value_that_would_change_is_refused() -> Test {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Alike {
        Narrow(u8),
        Wide(u64),
    }

    let (_place, kit) = setup().await;
    let work = kit.bus().transaction(async |tx| {
        for draft in [
            Draft::from(Any(f64::NAN)),
            Any(Some(f64::INFINITY)).into(),
            Any(Some(None::<u8>)).into(),
            Any(Alike::Wide(1)).into(),
            Any(BTreeMap::from([((1, 2), 3)])).into(),
        ] {
            let result = tx.publish(draft).await;
            assert!(matches!(result, Err(Error::Payload { event_type: "any", .. })), "{result:?}");
        }
        tx.publish(Any(None::<u8>)).await
    });
    work.await?;
    assert_eq!(kit.published::<Any<Option<u8>>>().await, [Any(None)]);
    Ok(())
}

#[tokio::test]
async fn a_payload_that_no_longer_decodes_is_retried_with_its_field_named() -> Test {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        lines: Vec<BTreeMap<String, u32>>,
    }

    let (_place, kit) = setup().await;
    kit.subscribe(Subscriber::new("s", ()).on(async |(), _: Any<Order>, _| Ok(()))).await?;
    let old = Any(json!({ "lines": [{ "cents": "12" }] }));
    kit.bus().transaction(async |tx| tx.publish(old).await).await?;
    assert_eq!(kit.drain().await?.retried, 1);
    let failure = deliveries(kit.bus()).await.remove(0).failures.remove(0);
    assert_eq!(failure.code, "decode");
    assert!(failure.message.contains("lines[0].cents"), "{failure}");
    Ok(())
}
