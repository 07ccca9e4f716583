//! Says why a payload does not decode, by its field and the types alone. The text is stored and shown, so it must
//! quote no value.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;

use crate::common::failure;

/// The beginnings of the serde error messages that quote no value from the input.
const WITHOUT_VALUES: [&str; 7] = [
    "missing field",
    "duplicate field",
    "invalid length",
    "data did not match any variant",
    "number out of range",
    "recursion limit exceeded",
    "expected value",
];
/// The beginnings of the serde error messages that quote the input, and then say what was expected.
const WITH_VALUES: [&str; 4] =
    ["invalid type", "invalid value", "unknown variant", "unknown field"];
/// The names that serde's error messages use for the types of JSON.
const TYPES: [&str; 9] = [
    "string",
    "integer",
    "floating point",
    "boolean",
    "null",
    "map",
    "sequence",
    "character",
    "unit variant",
];

pub(super) fn decode<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    // Tracking the path costs time, so it is done only once there is an error to explain.
    serde_json::from_str(json).map_err(|error| {
        let again =
            serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(json));
        let path = again.err().map(|it| String::from_iter(it.path().iter().map(segment)));
        match path.as_deref().map(|path| path.trim_start_matches('.')) {
            None | Some("") => failure::clip(cause(&error)),
            Some(path) => failure::clip(format_args!("{path:.200}: {}", cause(&error))),
        }
    })
}

/// The key of a map may be somebody's data. So only what looks like a field's name is shown.
fn segment(segment: &Segment) -> String {
    match segment {
        Segment::Seq { index } => format!("[{index}]"),
        Segment::Map { key: name } | Segment::Enum { variant: name } if is_name(name) => {
            format!(".{name}")
        }
        _ => ".*".into(),
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || "_$".contains(c))
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_$-".contains(c))
}

fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let place = format!(" at line {} column {}", error.line(), error.column());
    let text = text.strip_suffix(&place).unwrap_or(&text);
    if !error.is_data() || WITHOUT_VALUES.iter().any(|start| text.starts_with(start)) {
        return text.into();
    }
    let Some((start, rest)) =
        WITH_VALUES.iter().find_map(|start| Some((start, text.strip_prefix(start)?)))
    else {
        return "its type refuses the value".into();
    };
    let found =
        TYPES.iter().find(|name| rest.strip_prefix(": ").is_some_and(|it| it.starts_with(*name)));
    // The "expected" clause comes last, so splitting at its last occurrence keeps a quoted value
    // from posing as that clause. The message for a type without fields or variants has no such
    // clause.
    let expected = rest.rsplit_once(", expected ").filter(|_| !rest.contains("`, there are no "));
    let found = found.map(|name| format!(": {name}")).unwrap_or_default();
    let expected = expected.map(|(_, it)| format!(", expected {it}")).unwrap_or_default();
    format!("{start}{found}{expected}")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::IpAddr;

    #[derive(Debug, serde::Deserialize)]
    enum Plan {
        Free,
    }

    #[derive(Debug, Default, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Person {
        age: u8,
        plans: Vec<Plan>,
        visits: BTreeMap<String, u8>,
        host: Option<IpAddr>,
    }

    #[test]
    fn the_text_has_the_field_and_the_types_and_no_value() {
        for (json, expected) in [
            (r#"{"age": "ada, expected ada"}"#, "age: invalid type: string, expected u8"),
            (r#"{"age": 1815}"#, "age: invalid value: integer, expected u8"),
            (r#"{"plans": ["ada"]}"#, "plans[0]: unknown variant, expected `Free`"),
            (r#"{"visits": {"ada@x": true}}"#, "visits.*: invalid type: boolean, expected u8"),
            (r#"{"host": "ada"}"#, "host: its type refuses the value"),
            (
                r#"{"ada@x": 1}"#,
                "*: unknown field, expected one of `age`, `plans`, `visits`, `host`",
            ),
            (r#""ada""#, "invalid type: string, expected struct Person"),
        ] {
            assert_eq!(super::decode::<Person>(json).unwrap_err(), expected);
        }
    }
}
