//! Rendering.

mod checking;
#[cfg(feature = "cli")]
mod preview;
mod values;

use std::fs;

use serde_json::json;

use super::*;

async fn render(templates: &Templates, locale: Option<&str>) -> Result<Rendered, RenderError> {
    templates
        .render(RenderRequest::new("t", locale, json!({ "v": "R&D <x>" }).as_object().unwrap()))
        .await
}

#[tokio::test]
async fn a_value_is_escaped_once_in_html_and_nowhere_else() -> Test {
    let layout = ("layout.html", "<p>{% block body %}{% endblock %}</p>");
    let html = ("t.html", "{% extends 'layout.html' %}{% block body %}{{ v }}{% endblock %}");
    let Rendered { subject, text, html, .. } = render(
        &Templates::embedded([("t.subject", "{{ v }}\n"), ("t.txt", "{{ v }}"), html, layout])?,
        None,
    )
    .await?;
    assert_eq!(
        [subject, text, html].map(Option::unwrap),
        ["R&D <x>", "R&D <x>", "<p>R&amp;D &lt;x&gt;</p>"]
    );
    Ok(())
}

#[tokio::test]
async fn the_part_of_the_mail_decides_on_escaping_and_not_the_file_that_prints() -> Test {
    let uses = [
        ("{{ v }}", "{% include 'FILE' %}"),
        ("{{ v }}", "{% set inner %}{% include 'FILE' %}{% endset %}{{ inner }}"),
        ("{{ v }}{% block b %}{% endblock %}", "{% extends 'FILE' %}"),
        ("{% block b %}{% endblock %}", "{% extends 'FILE' %}{% block b %}{{ v }}{% endblock %}"),
        ("{% macro m(x) %}{{ x }}{% endmacro %}", "{% from 'FILE' import m %}{{ m(v) }}"),
        ("{% macro m(x) %}{{ x }}{% endmacro %}", "{% import 'FILE' as f %}{{ f.m(v) }}"),
        ("{% set w %}{{ v }}{% endset %}", "{% from 'FILE' import w %}{{ w }}"),
    ];
    for file in ["a.txt", "a.html", "a.subject", "a.css", "a.j2", "a"] {
        for (shared, source) in uses {
            let source = &*source.replace("FILE", file);
            let files =
                [(file, shared), ("t.subject", source), ("t.txt", source), ("t.html", source)];
            let Rendered { subject, text, html, .. } =
                render(&Templates::embedded(files)?, None).await?;
            assert_eq!(
                [subject, text, html].map(Option::unwrap),
                ["R&D <x>", "R&D <x>", "R&amp;D &lt;x&gt;"],
                "{source}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn includes_layouts_and_imports_follow_the_locale() -> Test {
    let templates = Templates::embedded([
        ("t.txt", "{% extends 'layout.txt' %}{% block body %}receipt{% endblock %}"),
        ("de/t.txt", "{% extends 'layout.txt' %}{% block body %}Beleg{% endblock %}"),
        ("de_AT/t.txt", "{% extends 't.txt' %}{% block body %}Servus {{ super() }}{% endblock %}"),
        ("layout.txt", "{% block body %}{% endblock %}, {% include 'parts/footer.txt' %}"),
        ("fr/layout.txt", "{% extends 'layout.txt' %}"),
        ("parts/footer.txt", "{% from 'words.txt' import bye %}{{ bye }}"),
        ("de-CH/parts/footer.txt", "Adieu"),
        ("words.txt", "{% set bye = 'Bye' %}"),
        ("de/words.txt", "{% set bye = 'Tschüss' %}"),
    ])?;
    templates.check()?;
    for (locale, expected) in [
        (None, "receipt, Bye"),
        (Some("fr"), "receipt, Bye"),
        (Some("de"), "Beleg, Tschüss"),
        (Some("de-CH"), "Beleg, Adieu"),
        (Some("de-AT"), "Servus Beleg, Tschüss"),
    ] {
        assert_eq!(render(&templates, locale).await?.text.unwrap(), expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_folder_may_hold_styles_images_blank_files_and_any_case_of_extension() -> Test {
    let folder = tempfile::tempdir()?;
    for (name, bytes) in [
        ("t.TXT", &b"text"[..]),
        ("t.HTML", b"<style>{% include 'styles/mail.css' %}</style>"),
        ("styles/mail.css", b"p > b { color: red }"),
        ("de/t.txt", b"Text"),
        ("de/t.html", b" \r\n"),
        ("fr/t.html", b""),
        ("it/t.txt", b"testo"),
        ("it/t.htm", b"{# to be translated #}"),
        ("logo.png", b"\x89PNG\xff"),
        ("README.md", b"Write {{ and a name."),
    ] {
        fs::create_dir_all(folder.path().join(name).parent().unwrap())?;
        fs::write(folder.path().join(name), bytes)?;
    }
    let templates = Templates::from_dir(folder.path())?;
    templates.check()?;
    let english = Rendered::default().text("text").html("<style>p > b { color: red }</style>");
    assert_eq!(render(&templates, None).await?, english);
    assert_eq!(render(&templates, Some("fr")).await?, english);
    assert_eq!(render(&templates, Some("de")).await?, Rendered::default().text("Text"));
    assert_eq!(render(&templates, Some("it")).await?, Rendered::default().text("testo"));

    fs::write(folder.path().join("styles/mail.css"), "@media print{#top{display:none}}")?;
    let error = Templates::from_dir(folder.path())?.check().unwrap_err().to_string();
    assert!(error.contains("styles/mail.css, line 1") && error.contains("`{ #`"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_folder_falls_back_by_locale_however_its_files_were_saved() -> Test {
    let folder = tempfile::tempdir()?;
    let utf16 = Vec::from_iter("\u{feff}grüezi".encode_utf16().flat_map(u16::to_le_bytes));
    for (name, bytes) in [
        ("t.subject", &b"\xef\xbb\xbfhello"[..]),
        ("t.txt", b"text"),
        ("t.html", b"html"),
        ("de/t.txt", "Text für alle".as_bytes()),
        ("de_CH/t.subject", &utf16),
        ("fr/t.txt", b"caf\xe9"),
        ("it/t.txt", b"c\0i\0a\0o\0"),
    ] {
        fs::create_dir_all(folder.path().join(name).parent().unwrap())?;
        fs::write(folder.path().join(name), bytes)?;
    }
    let templates = Templates::from_dir(folder.path())?;
    for (locale, expected) in [
        (None, "hello, text, html"),
        (Some("pt-BR"), "hello, text, html"),
        (Some("DE-at"), "hello, Text für alle, -"),
        (Some("de-CH"), "grüezi, Text für alle, -"),
    ] {
        let Rendered { subject, text, html, .. } = render(&templates, locale).await?;
        assert_eq!(
            [subject, text, html].map(|part| part.unwrap_or("-".into())).join(", "),
            expected
        );
    }
    assert!(
        render(&templates, Some("fr"))
            .await
            .unwrap_err()
            .to_string()
            .contains("fr/t.txt: it is neither UTF-8")
    );
    assert!(render(&templates, Some("it")).await.unwrap_err().to_string().contains("byte order"));
    assert!(templates.check().is_err() && Templates::from_dir(folder.path().join("none")).is_err());
    Ok(())
}

#[tokio::test]
async fn a_broken_template_is_named_and_no_value_is() -> Test {
    for (source, expected) in [
        ("\n{{ missing }}", "t.txt, line 2: undefined value in `missing`"),
        ("{% if missing %}{% endif %}", "undefined value"),
        ("{{ v | int }}", "t.txt, line 1: invalid operation"),
        ("{% include v %}", "template not found"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
    ] {
        let error =
            render(&Templates::embedded([("t.txt", source)])?, None).await.unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("R&D"), "{error}");
    }
    assert!(
        Templates::embedded([("t.txt", "{% if %}")])
            .unwrap_err()
            .to_string()
            .contains("t.txt, line 1: syntax error")
    );
    Ok(())
}

#[tokio::test]
async fn a_value_cannot_add_a_header_through_the_subject() -> Test {
    let desk = Desk::new().await;
    let sent = MemoryTransport::new();
    desk.send(Mail::template("t", &json!({ "v": "a\r\nBcc: b@example.com" })).to("a@example.com"))
        .await;
    drain(
        desk.outbox
            .worker(sent.clone())
            .templates(Templates::embedded([("t.subject", "{{ v }}"), ("t.txt", "x")])?),
    )
    .await;
    assert_eq!(subjects(&sent), ["a Bcc: b@example.com"]);
    Ok(())
}
