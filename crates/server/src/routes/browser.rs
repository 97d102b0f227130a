//! Keeps web pages away from a server that has no keys. With keys there is no need, as a browser adds none by itself.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use crate::error::ApiError;

pub fn check(headers: &HeaderMap, allow_any_host: bool) -> Result<(), ApiError> {
    let get = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or("(not text)"));
    let (host, origin) = (get("host"), get("origin"));
    let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| Some(rest) == host);
    // A link or an image sends no origin.
    let is_foreign = origin.is_some_and(|origin| !is_own(origin))
        || get("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"));
    // A page whose own name was pointed at this machine is the same origin to its browser. Its name gives it away.
    let is_named = host.is_some_and(|host| !is_address(host));

    let (code, message) = if is_foreign || is_named && origin.is_some() {
        (
            "foreign_origin",
            "a server without keys refuses requests from web pages; make a key with `pavio keys create`",
        )
    } else if is_named && !allow_any_host {
        (
            "foreign_host",
            "a server without keys answers only to localhost and to IP addresses; make a key with \
             `pavio keys create`, or restart it with --allow-anonymous",
        )
    } else {
        return Ok(());
    };
    Err(ApiError::new(StatusCode::FORBIDDEN, code, message))
}

/// Whether no one's DNS can decide where `host` leads.
fn is_address(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}
