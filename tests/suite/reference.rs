//! The manual leaves nothing out, and agrees with the code.

use std::path::Path;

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

#[test]
fn the_tutorial_shows_exactly_its_example() {
    let blocks = include_str!("../../docs/tutorial.md").split("```rust\n").skip(1);
    let blocks = Vec::from_iter(blocks.map(|it| it.split_once("```").unwrap().0));
    let (_, example) = include_str!("../../examples/tutorial.rs").split_once("\n\n").unwrap();
    assert_eq!(blocks.join("\n"), example);
}

/// As GitHub makes it of a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
}

#[test]
fn every_link_leads_somewhere() -> std::io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = std::fs::read_dir(root)?.chain(std::fs::read_dir(root.join("docs"))?);
    let pages =
        files.map(|it| it.unwrap().path()).filter(|it| it.extension() == Some("md".as_ref()));
    let (mut links, mut broken) = (0, Vec::new());
    for page in pages {
        let text = std::fs::read_to_string(&page)?;
        let targets = text.split("](").skip(1).filter_map(|it| Some(it.split_once(')')?.0));
        for target in targets.filter(|it| !it.starts_with("https://")) {
            let (file, wanted) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == wanted);
            if !(file.exists()
                && (wanted.is_empty() || has_heading(std::fs::read_to_string(file)?)))
            {
                broken.push(format!("{}: {target}", page.display()));
            }
            links += 1;
        }
    }
    assert!(broken.is_empty() && links > 100, "{broken:#?}");
    Ok(())
}
