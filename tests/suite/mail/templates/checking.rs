//! What is found before a mail is rendered, and who is at fault when a render fails.

use super::*;

#[test]
fn check_names_what_is_missing_even_in_a_branch_that_is_not_taken() -> Test {
    for (source, expected) in [
        ("{% if false %}\n{{ v | mony }}{% endif %}", "t.html, line 2: there is no filter `mony`"),
        ("{% block b %}{% filter shout %}{% endfilter %}{% endblock %}", "no filter `shout`"),
        ("{% macro m() %}{{ v is evn }}{% endmacro %}", "no test `evn`"),
        ("{{ link(v) }}", "no function or macro `link`"),
        ("{% extends 'layuot.html' %}", "no file layuot.html"),
        ("{% include ['a.html', 'b.html'] %}", "no file a.html or b.html"),
        ("{% from 'macros.html' import m %}", "no file macros.html"),
        ("{% include 'inner.css' %}", "inner.css, line 1: there is no filter `darken`"),
    ] {
        let templates =
            Templates::embedded([("t.html", source), ("inner.css", "{{ 1 | darken }}")])?;
        let error = Renderer::check(&templates).expect_err(source).to_string();
        assert!(error.contains(expected), "{error}");
    }
    let other_language = [("de/t.html", "{% extends 'layout.html' %}"), ("fr/layout.html", "x")];
    assert!(Templates::embedded(other_language)?.check().is_err());
    let twins = Templates::embedded([("t.html", "a"), ("t.HTML", "b")]).unwrap_err();
    assert!(twins.to_string().contains("mean the same"), "{twins}");
    Ok(())
}

#[test]
fn a_character_that_came_with_pasted_text_is_named() {
    for source in ["Dear\n{{\u{a0}name }}", "{{ name | default(“you”) }}"] {
        let error = Templates::embedded([("t.txt", source)]).unwrap_err().to_string();
        assert!(error.contains("a no-break space or a curly quote"), "{error}");
    }
}

#[test]
fn check_passes_whatever_can_work() -> Test {
    for source in [
        "{% include 'none.html' ignore missing %}{% include ['none.html', 'macros.html'] %}",
        "{% include v ~ '.html' %}{% include 'only_in_german.html' %}",
        "{% from 'macros.html' import box as frame %}{% call frame() %}x{% endcall %}",
        "{% for n in range(2) recursive %}{{ loop([]) | own }}{% endfor %}{{ mine() }}",
    ] {
        let macros = ("macros.html", "{% macro box() %}{{ caller() }}{% endmacro %}");
        Templates::embedded([("t.html", source), macros, ("de/only_in_german.html", "x")])?
            .filter("own", |text: String, _| Ok(text))
            .function("mine", |_| Ok(1))
            .check()?;
    }
    Ok(())
}

#[test]
fn sample_values_find_a_misspelt_variable_in_any_locale() -> Test {
    let sample = json!({ "name": "Ada" });
    let templates = |german| Templates::embedded([("t.txt", "{{ name }}"), ("de/t.txt", german)]);
    templates("{{ name }}")?.check_with("t", &sample)?;
    let error = templates("{{ nmae }}")?.check_with("t", &sample).unwrap_err().to_string();
    assert!(error.contains("de/t.txt, line 1: undefined value in `nmae`"), "{error}");
    assert!(templates("x")?.check_with("other", &sample).is_err());
    Ok(())
}

#[tokio::test]
async fn what_a_worker_lacks_is_told_from_what_can_never_work() -> Test {
    for (name, source, is_missing) in [
        ("other.txt", "x", true),
        ("t.txt", "{% include 'inner.txt' %}", true),
        ("t.txt", "{% extends 'none.txt' %}", true),
        ("t.txt", "{{ v | money }}", true),
        ("t.txt", "{{ link(v) }}", true),
        ("t.txt", "{{ nmae }}", false),
        ("t.txt", "{{ v + 1 }}", false),
    ] {
        let files = [(name, source), ("inner.txt", "{% include 'none.txt' %}")];
        let error = render(&Templates::embedded(files)?, None).await.unwrap_err();
        assert_eq!(matches!(error, RenderError::Missing(_)), is_missing, "{source}: {error:?}");
    }
    Ok(())
}
