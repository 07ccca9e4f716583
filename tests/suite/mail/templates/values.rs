//! How values print, and filters of the user's own.

use std::time::{Duration, UNIX_EPOCH};

use relaybus::mongodb::bson::oid::ObjectId;
use relaybus::mongodb::bson::{DateTime, Decimal128};
use serde::Serialize;

use super::*;

/// Renders the values as a job would store them.
async fn html(templates: Templates, values: &impl Serialize) -> Result<String, RenderError> {
    let mail = Mail::template("t", values).to("ada@example.com").build().unwrap();
    let request = RenderRequest::new("t", Some("de-CH"), &mail.letter().context);
    Ok(templates.render(request).await?.html.unwrap())
}

fn only(source: &str) -> Templates {
    Templates::embedded([("t.html", source)]).unwrap()
}

#[tokio::test]
async fn null_is_absent_wherever_it_is_used() -> Test {
    let values =
        json!({ "name": null, "user": { "name": null }, "list": ["a", null], "ada": "Ada" });
    for (source, expected) in [
        ("Dear {{ name }}{{ user.name }}{{ list[1] }}{{ none }}", "Dear "),
        ("{{ name | default('you') }} {{ user.name | d('you') }}", "you you"),
        ("{% if name %}yes{% else %}no{% endif %} {{ name or 'you' }}", "no you"),
        ("{% if name is defined %}yes{% else %}no{% endif %}", "no"),
        ("{{ name is none }} {{ ada is none }} {{ nmae is none }}", "true false false"),
        (
            "{{ name == none }} {{ name != None }} {{ none == ada }} == none",
            "true false false == none",
        ),
        ("{{ 'Dear ' ~ name }}|{{ name | upper }}|{{ name | trim | title }}|", "Dear |||"),
        ("{{ name | e }}{{ name | safe }}{{ name | string }}{{ name | urlencode }}.", "."),
        ("{{ list | join('-') }} {{ list | select | join('-') }}", "a- a"),
        ("{% for item in name %}x{% else %}empty{% endfor %}", "empty"),
        ("{% macro m(x) %}[{{ x }}{{ name }}]{% endmacro %}{{ m(name) }}", "[]"),
        ("{% set copy = name %}[{{ copy }}]{% for x in list %}[{{ x }}]{% endfor %}", "[][a][]"),
    ] {
        assert_eq!(html(only(source), &values).await.expect(source), expected, "{source}");
    }
    Ok(())
}

#[tokio::test]
async fn ids_times_and_numbers_print_as_people_write_them() -> Test {
    async fn printed(value: impl Serialize) -> String {
        #[derive(Serialize)]
        struct Values<T> {
            v: [T; 1],
        }
        html(only("{{ v[0] }}"), &Values { v: [value] }).await.unwrap()
    }
    let hex = "507f1f77bcf86cd799439011";
    assert_eq!(printed(ObjectId::parse_str(hex)?).await, hex);
    assert_eq!(printed(DateTime::from_millis(1_927_620_000_000)).await, "2031-01-31T10:00:00Z");
    assert_eq!(printed(json!({ "$date": "2031-01-31T10:00:00Z" })).await, "2031-01-31T10:00:00Z");
    let time = UNIX_EPOCH + Duration::from_secs(1_927_620_000);
    assert_eq!(printed(time).await, "2031-01-31T10:00:00Z");
    assert_eq!(printed("19.90".parse::<Decimal128>()?).await, "19.90");
    assert_eq!(printed(json!({ "$numberLong": "1250" })).await, "1250");
    assert_eq!(printed(true).await, "true");
    for narrow in [0.19_f32, -19.99, 1234.56, 99999.99, 0.5] {
        assert_eq!(printed(narrow).await, narrow.to_string());
    }
    for wide in [0.19_f64, 1_234_567.25, 1024.03125, 0.1 + 0.2] {
        assert_eq!(printed(wide).await, wide.to_string());
    }
    Ok(())
}

#[tokio::test]
async fn a_map_or_a_list_is_never_printed() {
    let values = json!({ "user": { "name": "secret" }, "list": [{ "name": "secret" }] });
    for (source, expected) in [
        ("{{ user }}", "a map cannot be printed"),
        ("{{ user | safe }}", "a map cannot be printed"),
        ("{{ list }}", "a list cannot be printed"),
        ("{{ list | string }}", "a list cannot be printed"),
        ("{{ list | join(', ') }}", "a map cannot be printed"),
        ("{{ list | map(attribute='nmae') | first }}", "undefined value"),
        ("{{ nmae | e }}", "undefined value"),
    ] {
        let error = html(only(source), &values).await.expect_err(source).to_string();
        assert!(error.contains(expected) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
async fn only_what_html_needs_is_escaped() -> Test {
    let values = json!({ "link": "https://example.com/a?b=1&c=\"'<>" });
    let escaped = "https://example.com/a?b=1&amp;c=&quot;&#x27;&lt;&gt;";
    for source in ["{{ link }}", "{{ link | e }}", "{{ '' | safe ~ link }}", "{{ [link] | join }}"]
    {
        assert_eq!(html(only(source), &values).await?, escaped, "{source}");
    }
    Ok(())
}

#[tokio::test]
async fn values_that_are_nested_too_deep_are_refused_before_the_stack_runs_out() {
    /// A list that holds itself without end.
    struct Endless;

    impl Serialize for Endless {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq([Endless])
        }
    }

    let endless = std::collections::BTreeMap::from([("v", Endless)]);
    let error = Mail::template("t", &endless).to("ada@example.com").build().unwrap_err();
    assert!(error.to_string().contains("nested more than 64 deep"), "{error}");

    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!({ "a": inner }));
    assert_eq!(html(only("x"), &nested(64)).await.unwrap(), "x");
    let deeper = nested(65);
    let request = RenderRequest::new("t", None, deeper.as_object().unwrap());
    assert!(matches!(only("x").render(request).await, Err(RenderError::Invalid(_))));
}

#[tokio::test]
async fn filters_and_functions_get_typed_values_and_the_locale() -> Test {
    let templates = |source| {
        only(source)
            .filter("money", |cents: u64, call| {
                let currency = call.argument::<Option<String>>(0)?.unwrap_or("CHF".into());
                Ok(format!("{currency} {}.{:02}", cents / 100, cents % 100))
            })
            .filter("greet", |name: Option<String>, _| Ok(name))
            .function("home", |call| Ok(format!("/{}?a&b", call.locale().unwrap_or("en"))))
            .function("rate", |_| Err::<u8, _>("no rate is loaded".into()))
    };
    let values = json!({ "total": 1990, "name": "secret", "nobody": null });
    let source = "{{ total | money }}, {{ 5 | money('EUR') }}, {{ home() }}{{ nobody | greet }}";
    assert_eq!(html(templates(source), &values).await?, "CHF 19.90, EUR 0.05, /de-CH?a&amp;b");
    for (source, expected) in [
        ("{{ name | money }}", "its input must be of type u64"),
        ("{{ total | money(1) }}", "argument 1 must be of type"),
        ("{{ nmae | greet }}", "undefined value"),
        ("{{ rate() }}", "no rate is loaded"),
    ] {
        let error = html(templates(source), &values).await.unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("secret"), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn null_and_booleans_keep_their_meaning_through_the_filters_for_lists() -> Test {
    let values = json!({ "paid": true, "users": [{ "name": "Ada" }, { "name": null }] });
    for (source, expected) in [
        ("{{ [paid, false] | join('-') }}", "true-false"),
        ("{{ users | join('-', attribute='name') }}", "Ada-"),
        ("{{ users | map(attribute='name') | join('-') }}", "Ada-"),
        ("{{ users | selectattr('name', 'none') | list | length }}", "1"),
        ("{% for name in users | map(attribute='name') %}[{{ name }}]{% endfor %}", "[Ada][]"),
        ("{{ users | map(attribute='name', default='?') | map('upper') | join }}", "ADA?"),
        ("{{ users | selectattr('name') | list | length }}", "1"),
        ("{{ users[1]['name'] }}{{ (users | last).name }}{{ users[1] | attr('name') }}.", "."),
    ] {
        assert_eq!(html(only(source), &values).await.expect(source), expected, "{source}");
    }
    Ok(())
}

#[tokio::test]
async fn named_arguments_come_as_one_map() -> Test {
    let templates = only("{{ days(1, weeks=2) }}").function("days", |call| {
        let named: std::collections::HashMap<String, u32> = call.argument(1)?;
        Ok(call.argument::<u32>(0)? + 7 * named["weeks"])
    });
    assert_eq!(html(templates, &()).await?, "15");
    Ok(())
}
