//! The page and its scripts. They are part of the binary, and hold no data.

use axum::Router;
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;

macro_rules! scripts {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/assets/", $name), include_str!(concat!("assets/", $name)))),*]
    };
}

/// Each module's path and text.
const SCRIPTS: &[(&str, &str)] = scripts![
    "actions.js",
    "api.js",
    "chart.js",
    "connection.js",
    "delivery-repairs.js",
    "dialog.js",
    "dom.js",
    "filters.js",
    "format.js",
    "intake.js",
    "mail-repairs.js",
    "main.js",
    "pages/deliveries.js",
    "pages/events.js",
    "pages/mail.js",
    "pages/overview.js",
    "pages/timers.js",
    "pages/why.js",
    "parts.js",
    "pauses.js",
    "place.js",
    "pointer.js",
    "repairs.js",
    "stats.js",
    "vendor/preact.mjs",
];

pub(super) fn router<T: Clone + Send + Sync + 'static>() -> Router<T> {
    let mut router = Router::new().route("/", get(async || page()));
    for &(path, text) in SCRIPTS {
        let script = ([(header::CONTENT_TYPE, "text/javascript; charset=utf-8")], text);
        router = router.route(path, get(script));
    }
    router
}

pub(super) fn is_script(path: &str) -> bool {
    SCRIPTS.iter().any(|(known, _)| *known == path)
}

pub(super) fn page() -> Response {
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    let page = format!(
        include_str!("assets/page.html"),
        nonce = nonce,
        style = include_str!("assets/style.css"),
    );
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}' 'strict-dynamic'; \
         style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response()
}
