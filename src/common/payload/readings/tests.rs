use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering};

use mongodb::bson::{Binary, Bson, Document};
use serde::{Deserialize, Deserializer};

use super::*;

const DATE: &str = "2030-01-31T09:00:00.25Z";

#[derive(Debug, PartialEq, Deserialize)]
struct Address {
    street: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(tag = "kind")]
enum Step {
    Paid { at: DateTime },
    Noted { at: Value },
    Moved { at: Address },
    Batch { lines: Vec<Line> },
}

#[derive(Debug, PartialEq, Deserialize)]
struct Line {
    at: DateTime,
}

fn date() -> DateTime {
    DateTime::parse_rfc3339_str(DATE).unwrap()
}

fn read<T: DeserializeOwned>(payload: Value) -> Result<T, String> {
    decode_for_handler(&payload.to_string())
}

fn refuses_any_text<T: DeserializeOwned + Debug>() {
    for text in ["12 High St", "", "abcd", "12.50", "NaN", DATE] {
        read::<T>(json!(text)).unwrap_err();
        read::<Option<T>>(json!(text)).unwrap_err();
        read::<Vec<T>>(json!([text, text])).unwrap_err();
        read::<(DateTime, T)>(json!([DATE, text])).unwrap_err();
        let problem = read::<BTreeMap<String, T>>(json!({ "a/b~": text })).unwrap_err();
        assert!(problem.starts_with("*: "), "a key of a map may be personal: {problem}");
    }
}

#[test]
fn text_is_never_read_as_a_struct_or_a_map() {
    refuses_any_text::<Address>();
    refuses_any_text::<Document>();
    refuses_any_text::<BTreeMap<String, String>>();
    refuses_any_text::<BTreeMap<String, u64>>();
    refuses_any_text::<BTreeMap<String, Value>>();
    refuses_any_text::<BTreeMap<String, BTreeMap<String, String>>>();
}

#[test]
fn text_beside_a_date_stays_text() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        line: Line,
        #[serde(flatten)]
        rest: BTreeMap<String, Value>,
    }

    let flat: Flat = read(json!({ "at": DATE, "seen": DATE })).unwrap();
    assert_eq!((flat.line.at, &flat.rest["seen"]), (date(), &json!(DATE)));
    assert_eq!(read(json!([DATE, DATE])), Ok((date(), Bson::from(DATE))));

    let step = |kind| json!({ "kind": kind, "at": DATE, "unknown": DATE });
    let expected = vec![Step::Paid { at: date() }, Step::Noted { at: json!(DATE) }];
    assert_eq!(read(json!([step("Paid"), step("Noted")])), Ok(expected));
    read::<Vec<Step>>(json!([step("Paid"), step("Moved")])).unwrap_err();
}

#[test]
fn dates_decimals_and_bytes_are_read_whole_or_not_at_all() {
    #[derive(Deserialize)]
    struct All {
        at: Option<DateTime>,
        time: SystemTime,
        price: Decimal128,
        bytes: Binary,
    }

    let payload = json!({ "at": DATE, "time": DATE, "price": "12.50", "bytes": "AQID" });
    let All { at, time, price, bytes } = read(payload).unwrap();
    assert_eq!((at, time), (Some(date()), date().to_system_time()));
    assert_eq!((price.to_string(), bytes.bytes), ("12.50".into(), vec![1, 2, 3]));

    assert_eq!(read(json!("2030-01-31T10:00:00.250000+01:00")), Ok(date()));
    read::<DateTime>(json!("2030-01-31T09:00:00.250001Z")).unwrap_err();
    for text in ["1.00000000000000000000000000000000001", "1e-7000", &"é1".repeat(20)] {
        read::<Decimal128>(json!(text)).unwrap_err();
    }
    read::<Binary>(json!("12 High St")).unwrap_err();
}

#[test]
fn the_rest_of_a_payload_is_read_as_it_was_written() {
    #[derive(Debug, Deserialize)]
    struct Payment {
        at: DateTime,
        cents: Box<RawValue>,
    }

    let payment =
        |rest: &str| decode_for_handler::<Payment>(&format!(r#" {{"at": "{DATE}", {rest}}}"#));
    let exact = payment(r#""cents": 0.12345678901234567890123"#).unwrap();
    assert_eq!((exact.at, exact.cents.get()), (date(), "0.12345678901234567890123"));
    assert!(payment(r#""cents": 1, "cents": 2"#).unwrap_err().contains("duplicate field"));
    assert!(payment(r#""other": 1"#).unwrap_err().contains("missing field `cents`"));
    decode_for_handler::<Address>(r#"{"street": "a", "street": "b"}"#).unwrap_err();
}

#[test]
fn many_dates_are_each_decoded_a_few_times() {
    static DECODED: AtomicUsize = AtomicUsize::new(0);
    struct Counted;

    impl<'de> Deserialize<'de> for Counted {
        fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            DECODED.fetch_add(1, Ordering::Relaxed);
            DateTime::deserialize(from).map(|_| Self)
        }
    }

    let lists: [Vec<Counted>; 2] = read(json!([vec![DATE; 2000], vec![DATE; 2000]])).unwrap();
    assert_eq!(lists.map(|it| it.len()), [2000; 2]);
    assert!(DECODED.load(Ordering::Relaxed) < 10 * 4000);

    let map = Value::from_iter((0..2000).map(|n| (n.to_string(), DATE)));
    assert_eq!(read::<BTreeMap<String, DateTime>>(map).unwrap().len(), 2000);
    let batch = read(json!({ "kind": "Batch", "lines": vec![json!({ "at": DATE }); 2000] }));
    assert!(matches!(batch, Ok(Step::Batch { lines }) if lines.len() == 2000));
}
