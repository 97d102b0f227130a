//! Stands before every route that is not open to all.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{MatchedPath, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use pavio_ledger::{COMMAND_LINE, KeySettings};

use super::{Call, Governance, browser};
use crate::app::App;
use crate::error::{ApiError, ErrorCode};
use crate::limits::MAX_RUN_ID_BYTES;
use crate::{body, routes};

const METHODS: [&str; 7] = ["GET", "POST", "DELETE", "PATCH", "PUT", "HEAD", "OPTIONS"];
const RUN_HEADER: &str = "x-pavio-run";

pub async fn gate(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    // A path or a method of the client's own making could hold anything, and the record's route is never erased.
    let route = parts.extensions.get::<MatchedPath>().map_or("(unknown)", MatchedPath::as_str);
    let method = METHODS.into_iter().find(|method| parts.method == *method).unwrap_or("(other)");
    let call =
        Call::begin(app.clone(), routes::id_prefix(route), format!("{method} {route}"), &parts.headers);
    parts.extensions.insert(call.clone());

    let admitted = admit(&app.governance, &call, &parts).await;
    let request = Request::from_parts(parts, body);
    let mut response = match admitted {
        Ok(()) => next.run(request).await,
        Err(refusal) => {
            let _ = body::receive(request, 0).await;
            refusal.into_response()
        }
    };
    // A stream finishes its own call.
    let error = response.extensions().get().map(|&ErrorCode(code)| code);
    if !call.is_streaming()
        && let Err(failure) = call.finish(response.status(), error).await
    {
        response = failure.into_response();
    }
    response.headers_mut().insert("x-request-id", HeaderValue::from_str(call.id()).expect("an id is ASCII"));
    response
}

async fn admit(governance: &Governance, call: &Call, request: &Parts) -> Result<(), ApiError> {
    // Each goes on record although the other is refused.
    let run = note_run(call, request);
    identify(governance, call, request).await?;
    run?;
    if request.uri.path().starts_with("/admin") {
        require_admin(call)?;
    } else if let Some(limit) = call.key().rate_limit.filter(|_| request.method == Method::POST) {
        governance.rates.take(call.scope(), limit)?;
    }
    Ok(governance.recorder.check()?)
}

fn note_run(call: &Call, request: &Parts) -> Result<(), ApiError> {
    let Some(run) = request.headers.get(RUN_HEADER) else { return Ok(()) };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let run = run.to_str().ok().filter(|run| (1..=MAX_RUN_ID_BYTES).contains(&run.len()));
    let reason = format!("a run's id has 1 to {MAX_RUN_ID_BYTES} letters, digits, - and _");
    let run = run.filter(|run| run.bytes().all(is_allowed));
    call.note_run(run.ok_or_else(|| ApiError::invalid(RUN_HEADER, reason))?);
    Ok(())
}

fn require_admin(call: &Call) -> Result<(), ApiError> {
    let message = "admin routes need an admin key; make one with `pavio keys create NAME --admin`";
    match call.scope() {
        _ if call.key().admin => Ok(()),
        "" => Err(unauthorized("invalid_api_key", message)),
        _ => Err(ApiError::new(StatusCode::FORBIDDEN, "admin_key_required", message)),
    }
}

async fn identify(governance: &Governance, call: &Call, request: &Parts) -> Result<(), ApiError> {
    let credentials = request.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let credentials = credentials.and_then(|value| value.split_once(' '));
    let secret = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let secret = secret.map(|(_, secret)| secret.trim()).unwrap_or_default();

    if governance.recorder.is_own_token(secret) {
        call.identify(COMMAND_LINE.to_owned(), KeySettings { admin: true, ..KeySettings::default() });
        return Ok(());
    }
    if let Some(key) = governance.ledger.find_key(secret).await? {
        let (is_revoked, is_expired) = (key.revoked.is_some(), key.is_expired());
        call.identify(key.name, key.settings);
        return match (is_revoked, is_expired) {
            (true, _) => {
                Err(unauthorized("key_revoked", "this key was revoked; ask the operator for another"))
            }
            (_, true) => {
                Err(unauthorized("key_expired", "this key has expired; ask the operator to extend it"))
            }
            _ => Ok(()),
        };
    }
    if !governance.has_keys.load(Ordering::Relaxed) && !governance.ledger.has_keys().await? {
        return browser::check(&request.headers, governance.policy.allow_anonymous);
    }
    governance.has_keys.store(true, Ordering::Relaxed);
    let fault =
        if secret.is_empty() { "this server needs a key" } else { "this server does not know the key" };
    let message = format!("{fault}; send one from `pavio keys create` as `Authorization: Bearer KEY`");
    Err(unauthorized("invalid_api_key", message))
}

fn unauthorized(code: &'static str, message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, code, message)
}
