//! Describing a collection and its indexes, and comparing a wanted index with those that exist.

use mongodb::IndexModel;
use mongodb::bson::{Bson, Document};
use mongodb::options::IndexOptions;

use crate::{Error, Result};

/// A collection that relaybus needs, for those who manage the schema themselves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CollectionSchema {
    /// The collection's name, with its prefix.
    pub name: String,
    /// Its indexes. They may be created under other names.
    pub indexes: Vec<IndexModel>,
    /// The field to shard it on, hashed. A collection without one stays small.
    pub shard_key: Option<&'static str>,
    /// The validator that rejects malformed documents, at the validation level `moderate`. The
    /// collection also works without it.
    pub validator: Option<Document>,
}

pub(crate) fn index(name: &str, keys: Document, only: Option<Document>) -> IndexModel {
    let options = IndexOptions::builder().name(name.to_owned()).partial_filter_expression(only);
    IndexModel::builder().keys(keys).options(options.build()).build()
}

/// Whether the `wanted` index exists, under any name. It fails if another index is in its way.
pub(super) fn is_present(
    collection: &str,
    wanted: &IndexModel,
    present: &[IndexModel],
) -> Result<bool> {
    // Queries name an index by its keys, so no other index may have the same ones.
    let has_keys = |index: &IndexModel| has_same_keys(index, wanted);
    let is_equal = |index: &IndexModel| has_keys(index) && behaviour(index) == behaviour(wanted);
    let found = present.iter().any(is_equal);
    let obstacle = present.iter().find(|index| {
        !is_equal(index) && (has_keys(index) || (!found && name_of(index) == name_of(wanted)))
    });
    obstacle.map_or(Ok(found), |obstacle| {
        let problem = format!(
            "`{collection}` needs the index {}, and the index `{}` has its name or keys with other \
             options; drop that index, then run set-up again",
            describe(wanted),
            name_of(obstacle),
        );
        Err(Error::Schema { problem })
    })
}

pub(crate) fn has_same_keys(a: &IndexModel, b: &IndexModel) -> bool {
    directions(&a.keys).eq(directions(&b.keys))
}

/// An index's fields, each with whether it ascends. A shell may have stored the directions as any
/// numeric type.
fn directions(keys: &Document) -> impl Iterator<Item = (&String, Option<bool>)> {
    keys.iter().map(|(field, direction)| {
        let ascending = match direction {
            Bson::Int32(number) => Some(*number > 0),
            Bson::Int64(number) => Some(*number > 0),
            Bson::Double(number) => Some(*number > 0.0),
            _ => None,
        };
        (field, ascending)
    })
}

/// The options that change what an index holds or can answer.
fn behaviour(index: &IndexModel) -> impl PartialEq + use<> {
    let options = index.options.clone().unwrap_or_default();
    let flags = [options.unique, options.sparse, options.hidden].map(|flag| flag == Some(true));
    // From 9.0 on, the server lists a plain index with the collation that compares bytes.
    let is_collated = options.collation.is_some_and(|collation| collation.locale != "simple");
    (options.partial_filter_expression, options.expire_after, is_collated, flags)
}

fn name_of(index: &IndexModel) -> &str {
    index.options.as_ref().and_then(|options| options.name.as_deref()).unwrap_or_default()
}

pub(super) fn describe(index: &IndexModel) -> String {
    let only =
        index.options.as_ref().and_then(|options| options.partial_filter_expression.as_ref());
    let partial = only.map(|only| format!(", partial on {only}")).unwrap_or_default();
    format!("`{}` ({}{partial})", name_of(index), index.keys)
}

#[cfg(test)]
mod tests {
    use mongodb::bson::doc;

    use super::*;

    #[test]
    fn an_index_that_is_listed_with_the_simple_collation_is_the_plain_one() {
        let wanted = index("type", doc! { "type": 1 }, None);
        let listed = |locale| {
            let spec = doc! { "v": 2, "key": { "type": 1 }, "name": "type", "collation": { "locale": locale } };
            [crate::mongo::decode::<IndexModel>(spec).unwrap()]
        };
        assert!(is_present("events", &wanted, &listed("simple")).unwrap());
        assert!(is_present("events", &wanted, &listed("de")).is_err());
    }
}
