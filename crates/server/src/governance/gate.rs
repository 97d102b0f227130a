//! Stands before every route that is not open to all.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Call, admit};
use crate::app::App;
use crate::error::ErrorCode;
use crate::{body, routes};

const METHODS: [&str; 7] = ["GET", "POST", "DELETE", "PATCH", "PUT", "HEAD", "OPTIONS"];
const LINGERING: Duration = Duration::from_millis(250);

pub async fn gate(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    // A path or a method of the client's own making could hold anything, and the record's route is never erased.
    let route = parts.extensions.get::<MatchedPath>().map_or("(unknown)", MatchedPath::as_str);
    let method = METHODS.into_iter().find(|method| parts.method == *method).unwrap_or("(other)");
    let call =
        Call::begin(app.clone(), routes::id_prefix(route), format!("{method} {route}"), &parts.headers);
    parts.extensions.insert(call.clone());

    let admitted = admit::check_headers(&app.governance, &call, &parts).await;
    let request = Request::from_parts(parts, body);
    let mut response = match admitted {
        Ok(()) => run(&call, next.run(request)).await,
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

/// A request that generates is in the ledger before it runs. This puts any other there once it has taken a while, so
/// that quick ones cost no second commit.
async fn run(call: &Call, handling: impl Future<Output = Response>) -> Response {
    let mut handling = pin!(handling);
    if let Ok(response) = tokio::time::timeout(LINGERING, &mut handling).await {
        return response;
    }
    call.note_lingering();
    handling.await
}
