//! Which requests the dashboard answers.
//!
//! It answers none until the program has chosen who gets access: whoever has the token, or whoever
//! the program's own login lets through.
//!
//! Any site that a user visits can make the browser send requests from the user's network, with the
//! user's cookies. So a request must name a host that such a site cannot control (against DNS
//! rebinding), and a change must come from our own page (against cross-site request forgery).

use std::net::IpAddr;
use std::ops::RangeInclusive;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, StatusCode};
use sha2::{Digest, Sha256};

use super::assets;
use crate::Error;

const CLOSED: &str = "this dashboard is closed; give it a token with `Dashboard::token`, or call \
                      `Dashboard::behind_own_login` if your own login is in front of it";
const TOKEN_BYTES: RangeInclusive<usize> = 16..=512;
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

#[derive(Default)]
pub(super) struct Access {
    pub is_read_only: bool,
    pub hosts: Vec<String>,
    pub is_behind_login: bool,
    token: Option<[u8; 32]>,
}

/// Tokens are compared by their digests, so the duration of a comparison reveals nothing about the
/// token.
fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}

impl Access {
    pub fn set_token(&mut self, token: &str) -> crate::Result<()> {
        // A token that was read from a file often ends in a line break.
        let token = token.trim();
        if !TOKEN_BYTES.contains(&token.len()) || !token.bytes().all(|b| b.is_ascii_graphic()) {
            let problem = "it must have 16 to 512 printable ASCII characters, and no space; \
                           make one with `openssl rand -hex 16`";
            return Err(Error::invalid("token", problem));
        }
        self.token = Some(digest(token));
        Ok(())
    }

    pub fn check(&self, request: &Parts) -> Result<(), (StatusCode, &'static str)> {
        let forbid = |why| Err((StatusCode::FORBIDDEN, why));
        if self.token.is_none() && !self.is_behind_login {
            return forbid(CLOSED);
        }
        // HTTP/2 has the host in the URI.
        let host = header(request, HOST).or(request.uri.authority().map(Authority::as_str));
        let Some(host) = host.filter(|host| self.expects(host)) else {
            return forbid(
                "this host name is not expected; name it with `allow_host` or `--allow-host`",
            );
        };
        // The page needs its scripts to ask for the token.
        let needs_token = self.token.is_some() && !assets::is_script(request.uri.path());
        if needs_token && self.token != bearer(request).map(digest) {
            return Err((StatusCode::UNAUTHORIZED, "the token is missing or wrong"));
        }
        match request.method.is_safe() {
            true => Ok(()),
            false if self.is_read_only => forbid("this dashboard is read-only"),
            false if self.is_from_elsewhere(request, host) => forbid(
                "this change comes from another origin; behind a proxy, name the public host with `allow_host` or `--allow-host`",
            ),
            false => Ok(()),
        }
    }

    fn is_named(&self, host: &str) -> bool {
        self.hosts.iter().any(|named| named.eq_ignore_ascii_case(host))
    }

    fn expects(&self, host: &str) -> bool {
        let authority = host.parse::<Authority>().ok().filter(|_| !host.contains('@'));
        authority.is_some_and(|authority| {
            let name = authority.host();
            self.is_named(host)
                || self.is_named(name)
                || name.eq_ignore_ascii_case("localhost")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        })
    }

    /// Whether a browser has sent the request from another origin. A browser sends at least one of
    /// `Sec-Fetch-Site` and `Origin`. Other clients, such as curl, send neither and are let
    /// through.
    fn is_from_elsewhere(&self, request: &Parts, host: &str) -> bool {
        let is_ours = |origin: &str| {
            let from = origin.split_once("://").map(|(_, from)| from);
            from.is_some_and(|from| from.eq_ignore_ascii_case(host) || self.is_named(from))
        };
        header(request, FETCH_SITE).is_some_and(|site| site != "same-origin")
            || header(request, ORIGIN).is_some_and(|origin| !is_ours(origin))
    }
}

fn bearer(request: &Parts) -> Option<&str> {
    let (scheme, token) = header(request, AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// A header's value. A value that is not text is returned as empty, which matches nothing.
fn header(request: &Parts, name: HeaderName) -> Option<&str> {
    request.headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
