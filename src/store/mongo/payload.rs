//! Stores a payload as BSON, which can be queried, whenever the conversion is lossless.

use mongodb::bson::Bson;

/// Atlas's shared tiers allow 50 levels in all, and commands and change events add some of their own.
const MAX_DEPTH: usize = 40;

/// The payload as BSON, if that gives back the very same JSON text. Otherwise, as with an integer
/// beyond `i64` or a field that starts with `$`, the text itself has to be stored.
pub(super) fn to_bson(json: &str) -> Option<Bson> {
    let bson = serde_json::from_str(json).ok()?;
    (is_plain(&bson, MAX_DEPTH) && to_json(&bson) == json).then_some(bson)
}

pub(super) fn to_json(bson: &Bson) -> String {
    // On an error, the empty text fails to decode later, which fails only the deliveries of this
    // event.
    serde_json::to_string(bson).unwrap_or_default()
}

/// Whether the server and the driver pass the value through untouched.
fn is_plain(bson: &Bson, depth: usize) -> bool {
    match bson {
        Bson::Document(fields) => {
            depth > 0
                && fields.iter().all(|(name, value)| {
                    !name.starts_with('$') && !name.contains('\0') && is_plain(value, depth - 1)
                })
        }
        Bson::Array(items) => depth > 0 && items.iter().all(|item| is_plain(item, depth - 1)),
        Bson::Null
        | Bson::Boolean(_)
        | Bson::Int32(_)
        | Bson::Int64(_)
        | Bson::Double(_)
        | Bson::Decimal128(_)
        | Bson::String(_)
        | Bson::ObjectId(_)
        | Bson::DateTime(_) => true,
        _ => false,
    }
}
