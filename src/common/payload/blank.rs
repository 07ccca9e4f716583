//! Blanks fields of a payload. A value keeps its JSON type, so that a typed handler still reads it, and all
//! other text stays as it is, so that no number is rounded.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::json::replace;

/// The payload with the field at this dotted path blanked, in every item of each list on the way. It is
/// `None` if the payload has no such field.
pub(crate) fn field(json: &str, path: &str) -> Option<String> {
    let mut found = Vec::new();
    find(serde_json::from_str(json).ok()?, path, &mut found);
    (!found.is_empty())
        .then(|| replace(json, found.into_iter().map(|it| (it.get(), blank("", it)))))
}

fn find<'j>(value: &'j RawValue, path: &str, found: &mut Vec<&'j RawValue>) {
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(value.get()) {
        return items.into_iter().for_each(|item| find(item, path, found));
    }
    for (name, value) in fields(value) {
        match path.strip_prefix(&name) {
            Some("") => found.push(value),
            Some(rest) => rest.strip_prefix('.').into_iter().for_each(|it| find(value, it, found)),
            None => {}
        }
    }
}

/// The fields of an object. JSON may have a name twice, and a map would keep only one of those.
fn fields(value: &RawValue) -> Vec<(String, &RawValue)> {
    struct FieldsVisitor;

    impl<'j> Visitor<'j> for FieldsVisitor {
        type Value = Vec<(String, &'j RawValue)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'j>>(self, mut object: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| object.next_entry().transpose()).collect()
        }
    }
    serde_json::Deserializer::from_str(value.get())
        .deserialize_map(FieldsVisitor)
        .unwrap_or_default()
}

/// The blank value for the field `name`. The special cases are Extended JSON fields, whose blanks
/// must still parse as their BSON types.
fn blank(name: &str, value: &RawValue) -> String {
    let text = value.get();
    match (text.chars().next(), name) {
        (Some('{'), _) => {
            replace(text, fields(value).into_iter().map(|(name, it)| (it.get(), blank(&name, it))))
        }
        (Some('"'), "$oid") => format!("\"{:024}\"", 0),
        (Some('"'), "$date") => r#""1970-01-01T00:00:00Z""#.into(),
        (Some('"'), "subType") => r#""00""#.into(),
        (Some('"'), _) if name.starts_with("$number") => r#""0""#.into(),
        (Some('"'), _) => r#""""#.into(),
        (Some('['), _) => "[]".into(),
        (Some('t' | 'f'), _) => "false".into(),
        (Some('n'), _) => "null".into(),
        _ => "0".into(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_field_keeps_its_type_and_the_rest_its_text() {
        let json = r#"{"n": 123456789012345678901234567890.10, "to": [{"z": "ü", "a": {"age": 7, "tags": ["x"], "vip": true}}, {"a": null}]}"#;
        let expected = r#"{"n": 123456789012345678901234567890.10, "to": [{"z": "ü", "a": {"age": 0, "tags": [], "vip": false}}, {"a": null}]}"#;
        assert_eq!(field(json, "to.a").unwrap(), expected);
        assert_eq!(field(r#"{"a.b": "x", "ab": 1}"#, "a.b").unwrap(), r#"{"a.b": "", "ab": 1}"#);
        assert_eq!((field(json, "z"), field(json, "N"), field("7", "n")), (None, None, None));
    }

    #[test]
    fn a_name_that_comes_twice_is_blanked_twice() {
        let json = r#"{"to": {"email": "a@x", "email": "b@x"}, "to": {"email": "c@x"}}"#;
        let expected = r#"{"to": {"email": "", "email": ""}, "to": {"email": ""}}"#;
        assert_eq!([field(json, "to.email"), field(json, "to")].map(Option::unwrap), [expected; 2]);
    }

    #[test]
    fn bsons_types_still_decode() {
        use mongodb::bson::{DateTime, oid::ObjectId};
        #[derive(serde::Serialize, serde::Deserialize)]
        struct Person {
            about: BTreeMap<u8, DateTime>,
            id: ObjectId,
        }
        let person = Person { about: [(1, DateTime::now())].into(), id: ObjectId::new() };
        let json = field(&serde_json::to_string(&person).unwrap(), "about").unwrap();
        let Person { about, id } = serde_json::from_str(&field(&json, "id").unwrap()).unwrap();
        assert_eq!((about[&1].timestamp_millis(), id.bytes()), (0, [0; 12]));
    }
}
