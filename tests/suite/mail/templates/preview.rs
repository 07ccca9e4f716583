//! `relaybus mail preview`.

use std::path::Path;
use std::process::Command;

use mail_parser::MessageParser;

use super::*;

/// The exit status, and what was printed on either stream.
fn preview(folder: &Path, arguments: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_relaybus"))
        .current_dir(folder)
        .env_remove("MONGODB_URI")
        .args(["mail", "preview", "--templates", "mail"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn a_template_is_previewed_without_a_database() -> Test {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    fs::create_dir_all(folder.join("mail/de"))?;
    for (name, text) in [
        ("mail/t.subject", "Hi,\r\n{{ name }}\r\n"),
        ("mail/t.txt", "Dear {{ name }}"),
        ("mail/t.html", "<p>{{ name }}</p>"),
        ("mail/de/t.txt", "Hallo {{ name }}"),
        ("values.json", "\u{feff}{\r\n\"name\": \"Zoë & Co\"}\r\n"),
        ("list.json", "[]"),
    ] {
        fs::write(folder.join(name), text)?;
    }
    for (arguments, expected) in [
        ("t --values values.json", "<p>Zoë &amp; Co</p>"),
        ("t --values values.json --format text", "Dear Zoë & Co"),
        ("t --values values.json --locale de_DE.UTF-8", "Hallo Zoë & Co"),
        ("t --values values.json --output t.EML", ""),
    ] {
        assert_eq!(preview(folder, arguments), (0, expected.into()));
    }
    let eml = fs::read(folder.join("t.EML"))?;
    let mail = MessageParser::default().parse(&eml).unwrap();
    assert_eq!(mail.subject(), Some("Hi, Zoë & Co"));
    assert_eq!(mail.body_html(0).unwrap(), "<p>Zoë &amp; Co</p>");

    for (arguments, cause) in [
        ("t", "undefined value in `name`"),
        ("other", "neither other.txt nor other.html"),
        ("t --values list.json", "write one JSON object"),
        ("t --values none.json", "none.json"),
        ("t --values values.json --locale de --format html", "no such part"),
    ] {
        let (status, printed) = preview(folder, arguments);
        assert!(status == 2 && printed.contains(cause), "{arguments}: {printed}");
    }
    Ok(())
}
