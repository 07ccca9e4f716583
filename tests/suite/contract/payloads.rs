//! Promise 8.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;

use mongodb::bson;
use mongodb::bson::spec::BinarySubtype::{Generic, Md5};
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
    Bson {
        id: bson::oid::ObjectId,
        at: bson::DateTime,
        price: bson::Decimal128,
    },
    Loose {
        plain: (i32, i64),
        keys: BTreeMap<i64, i32>,
        document: bson::Document,
        list: Vec<bson::Bson>,
    },
    Binary(Option<bson::Binary>),
}

#[tokio::test]
async fn a_handler_gets_the_value_that_was_published() -> Test {
    let deep = (0..110).fold(json!(1), |inner, _| json!([inner]));
    let bytes = |subtype| bson::Binary { subtype, bytes: vec![0, 1, 255] };
    let cases = [
        Case::Loose {
            plain: (-1, 1250),
            keys: [(1, -2)].into(),
            document: bson::doc! {
                "cents": 1250_i64, "refund": -3_i32, "count": 3_i32, "debt": -7_i64, "large": i64::MAX,
                "whole": 2.0, "scan": bytes(Generic), "inner": { "list": [0_i64, { "at": bson::DateTime::MAX }] },
                "stamp": bson::Timestamp { time: 1, increment: 2 },
            },
            list: vec![1_i64.into(), bytes(Md5).into(), bson::Bson::MinKey, i32::MIN.into()],
        },
        Case::Binary(Some(bytes(Generic))),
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
    let (_place, kit) = setup().await;
    let log = Log::default();
    let compare = Subscriber::new("s", (cases.clone(), log.clone()));
    kit.subscribe(compare.on(
        async |(cases, log): ([Case; 17], Log), e: Any<Case>, cx: Context| {
            let sent = &cases[usize::try_from(cx.sequence().unwrap())? - 1];
            log.push(if e.0 == *sent { "equal".into() } else { format!("{sent:?} became {e:?}") });
            Ok(())
        },
    ))
    .await?;
    let drafts = || cases.iter().map(|case| Draft::from(Any(case.clone())).key("k"));
    kit.bus().transaction(async |tx| tx.publish_all(Vec::from_iter(drafts())).await).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["equal"; 17]);
    Ok(())
}

#[tokio::test]
async fn a_value_that_would_change_is_refused_with_its_field_and_cause() -> Test {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Alike {
        Narrow(u8),
        Wide(u64),
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct OneWay {
        count: u8,
        #[serde(skip_deserializing)]
        total: u8,
    }

    fn field<T: Value>(value: T) -> Draft {
        Any(BTreeMap::from([("lines".to_owned(), vec![value])])).into()
    }

    let (_place, kit) = setup().await;
    let work = kit.bus().transaction(async |tx| {
        for (draft, cause) in [
            (field(f64::NAN), "lines[0]: JSON has no number NaN"),
            (field(Some(f64::INFINITY)), "lines[0]: JSON has no number inf"),
            (field([None, Some(None::<u8>)]), "lines[0][1]: JSON writes `Some(None)`"),
            (field(Some(json!(null))), "lines[0]: JSON writes `Some(None)`"),
            (field(Alike::Wide(1)), "lines[0]: it would come back from JSON as another value"),
            (field(OneWay { count: 1, total: 1 }), "lines[0].total: it would come back"),
            (field(BTreeMap::from([((1, 2), 3)])), "lines[0]: key must be a string"),
        ] {
            let error = tx.publish(draft).await.unwrap_err();
            assert!(matches!(error, Error::Payload { event_type: "any", .. }), "{error:?}");
            assert!(error.to_string().contains(cause), "{error}");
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

#[tokio::test]
async fn a_payload_may_be_nested_to_its_limit_and_no_deeper() -> Test {
    let nested = |depth| Any((0..depth).fold(json!(1), |inner, _| vec![inner].into()));
    let (_place, kit) = setup().await;
    let work = kit.bus().transaction(async |tx| {
        for depth in [limits::PAYLOAD_DEPTH + 1, 3000] {
            let error = tx.publish(nested(depth)).await.unwrap_err().to_string();
            assert!(error.contains("nested more than 127 deep"), "{error}");
        }
        tx.publish(nested(limits::PAYLOAD_DEPTH)).await
    });
    work.await?;
    assert_eq!(kit.published::<Any<serde_json::Value>>().await, [nested(limits::PAYLOAD_DEPTH)]);
    Ok(())
}

#[tokio::test]
async fn text_where_a_handler_expects_a_struct_fails_and_reaches_no_handler() -> Test {
    #[derive(Deserialize)]
    struct Address {
        street: Option<String>,
    }

    #[derive(Deserialize)]
    struct Order {
        at: bson::DateTime,
        address: Address,
    }

    let (_place, kit) = setup().await;
    let log = Log::default();
    let ship = async |log: Log, e: Order, _| {
        log.push(format!("{} {:?}", e.at.timestamp_millis(), e.address.street));
        Ok(())
    };
    kit.subscribe(Subscriber::new("s", log.clone()).on_matching("*", ship)).await?;
    for address in [json!("12 High St"), json!({ "street": "12 High St" })] {
        let order = Any(json!({ "at": "1970-01-01T00:00:01Z", "address": address }));
        kit.bus().transaction(async |tx| tx.publish(order).await).await?;
    }
    assert_eq!(kit.drain().await?.retried, 1);
    assert_eq!(log.all(), [r#"1000 Some("12 High St")"#]);
    let failure =
        deliveries(kit.bus()).await.into_iter().flat_map(|it| it.failures).next().unwrap();
    assert!(failure.code == "decode" && failure.message.contains("address: "), "{failure}");
    Ok(())
}
