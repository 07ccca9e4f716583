//! The manual's reference leaves nothing out.

const REFERENCE: &str = include_str!("../../docs/reference.md");

fn assert_listed<'n>(names: impl Iterator<Item = &'n str>) {
    let (listed, missing): (Vec<_>, Vec<_>) =
        names.partition(|name| REFERENCE.contains(&format!("`{name}`")));
    assert!(missing.is_empty() && listed.len() > 10, "missing: {missing:?}");
}

/// The first word of each line that has this prefix.
fn names<'s>(source: &'s str, prefix: &str) -> impl Iterator<Item = &'s str> {
    let lines = source.lines().filter_map(move |line| line.strip_prefix(prefix));
    let words = lines.filter_map(|line| line.split([':', ' ', ',', '(']).next());
    words.filter(|word| word.starts_with(char::is_uppercase))
}

#[test]
fn it_has_every_limit() {
    assert_listed(names(include_str!("../../src/common/limits.rs"), "pub const "));
}

#[test]
fn it_has_every_error() {
    let (_, rest) = include_str!("../../src/common/error.rs").split_once("pub enum Error").unwrap();
    let (variants, _) = rest.split_once("impl Error").unwrap();
    assert_listed(names(variants, "    "));
}

#[cfg(feature = "mail")]
#[test]
fn it_has_every_code_of_mail() {
    assert_listed(relaybus::mail::codes::ALL.iter().copied());
}
