//! Takes a request to the model that is to answer it, here or at an upstream.
//!
//! | module | job |
//! |---|---|
//! | `sticky` | what keeps a person or a conversation with one model |
//! | `plan` | the first choice, the fallback and the shadow. Only it decides that a request may leave the machine. |
//! | `shadow` | a copy of a request, which nobody waits for |

mod plan;
mod shadow;
mod sticky;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;

use self::plan::Plan;
pub use self::plan::{Target, route_for};
pub use self::sticky::{Affinity, fraction};
use crate::app::App;
use crate::body::{Body, read_at};
use crate::dialects::{self, Read, Sender};
use crate::error::{ApiError, TOO_LONG};
use crate::governance::{Call, Metered, Order};
use crate::routes::embeddings;
use crate::upstream::{self, Wire};

pub async fn respond(app: Arc<App>, call: Call, body: Body, wire: Wire) -> Result<Response, ApiError> {
    let asked = read_at::<&str>("model", body.get("model").ok_or_else(|| ApiError::missing("model"))?)?;
    let Plan { first, fallback, shadow } = Plan::of(&app, &call, asked, &body, wire).await?;
    let shadow = shadow.and_then(|target| shadow::prepare(&app, &call, &body, wire, target));
    let response = answer(&app, &call, body, wire, &first, fallback.as_ref()).await?;
    // Only now, so that it takes nothing from the time to the first byte, and a refused request has none.
    shadow.into_iter().for_each(shadow::Prepared::start);
    Ok(response)
}

async fn answer(
    app: &Arc<App>,
    call: &Call,
    body: Body,
    wire: Wire,
    first: &Target,
    fallback: Option<&Target>,
) -> Result<Response, ApiError> {
    let Some(fallback) = fallback else { return attempt(app, call, body, wire, first, false).await };
    let retained = body.retain(app, call)?;
    match attempt(app, call, body, wire, first, true).await {
        Err(error) if is_the_models_fault(&error, call) => {
            call.note_first_choice_failed(first.name(), &error);
            attempt(app, call, retained.revive(app, call).await?, wire, fallback, false).await
        }
        outcome => outcome,
    }
}

/// It fails only before the reply's first byte.
async fn attempt(
    app: &Arc<App>,
    call: &Call,
    body: Body,
    wire: Wire,
    target: &Target,
    has_fallback: bool,
) -> Result<Response, ApiError> {
    match (target, dialects::at(wire.route())) {
        (Target::Hosted(hosted), _) => upstream::answer(app, call, body, wire, hosted).await,
        (Target::Local(name), None) => embeddings::create(app, call, body, name).await,
        (Target::Local(_), Some(dialect)) => {
            let Read { order, responder } = (dialect.read)(app, call, Sender::Client, body).await?;
            responder.respond(app, generate(app, call, Order { has_fallback, ..order }, target).await).await
        }
    }
}

/// Whether the model is down, full or too short of context. A fallback mends neither a bad request nor a spent budget.
fn is_the_models_fault(error: &ApiError, call: &Call) -> bool {
    let was_sent = call.note(|record| record.has_left());
    match error.code {
        TOO_LONG
        | "model_not_found"
        | "upstream_lacks_model"
        | "queue_full"
        | "engine_stopped"
        | "server_error" => true,
        _ if was_sent
            && matches!(error.status, StatusCode::PAYMENT_REQUIRED | StatusCode::TOO_MANY_REQUESTS) =>
        {
            true
        }
        code => code.starts_with("upstream_") && error.status.is_server_error(),
    }
}

/// Runs a job that has no client waiting for a stream.
pub async fn generate(
    app: &App,
    call: &Call,
    mut order: Order,
    target: &Target,
) -> Result<Metered, ApiError> {
    order.job.model = target.name().to_owned();
    match target {
        Target::Local(_) => call.generate(order).await,
        Target::Hosted(hosted) => upstream::generate(app, call, order, hosted, false).await,
    }
}

/// The model that would answer `body` under the name `asked`.
pub async fn first_choice(app: &Arc<App>, call: &Call, asked: &str, body: &Body) -> Result<Target, ApiError> {
    Ok(Plan::of(app, call, asked, body, Wire::Chat).await?.first)
}

/// The ledger may be shared with other servers, or this one started with other flags, so it is no error.
pub fn warn_of_dead_ends(app: &App) {
    for live in app.deployment.last().routes() {
        for model in live.route.models().filter(|model| !app.has_model(model)) {
            tracing::warn!("the route `{}` leads to `{model}`, which this server does not have", live.alias);
        }
    }
}
