//! What a subscriber can ask for: one event type's name, a prefix such as `order.*`, or `*`.

use crate::{Error, Result, limits};

pub(crate) fn is_pattern(name: &str) -> bool {
    name.ends_with('*')
}

/// Whether `asked` matches every event type that `name` matches. Either may be a pattern.
pub(crate) fn covers(asked: &str, name: &str) -> bool {
    asked.strip_suffix('*').map_or(asked == name, |prefix| name.starts_with(prefix))
}

pub(crate) fn any_covers(asked: &[String], name: &str) -> bool {
    asked.iter().any(|it| covers(it, name))
}

/// The most specific entry of `asked` that covers `name`: the exact name, or else the longest
/// pattern.
pub(crate) fn narrowest<'a>(asked: impl Iterator<Item = &'a str>, name: &str) -> Option<&'a str> {
    asked.filter(|it| covers(it, name)).max_by_key(|it| (!is_pattern(it), it.len()))
}

pub(crate) fn check(asked: &str) -> Result<()> {
    match asked.strip_suffix('*').unwrap_or(asked) {
        "" if is_pattern(asked) => Ok(()),
        name if name.contains('*') => {
            Err(Error::invalid("event type", "a `*` may stand only at its end, as in `order.*`"))
        }
        name => limits::check_name("event type", name),
    }
}
