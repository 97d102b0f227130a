//! `POST /v1/messages` and `POST /v1/messages/count_tokens`, as Anthropic has them.
//!
//! `request` uses `content` and `tools`, which read what they are named after. `error` gives a failure its shape.

mod content;
pub mod error;
mod reply;
pub(super) mod request;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use pavio_runtime::Input;
use serde_json::{Value, json};

use self::reply::Writer;
use self::request::Options;
use super::{Dialect, Identity, Sender, counting};
use crate::app::App;
use crate::body::Body;
use crate::error::ApiError;
use crate::governance::{Call, Metered, Order};

pub const ROUTE: &str = "/v1/messages";

pub(super) struct Messages;

impl Dialect for Messages {
    const ROUTE: &str = ROUTE;
    const ID_PREFIX: &str = "msg_";
    type Options = Options;
    type Reply = Writer;

    async fn read(app: &App, call: &Call, _: Sender<'_>, body: Body) -> Result<(Order, Options), ApiError> {
        app.text_workers.run_for(call.scope(), move |_| request::read(&body)).await
    }

    fn reply(options: Options, identity: Identity, _: &Metered) -> Writer {
        Writer::new(identity, options)
    }
}

/// Anthropic's clients send this header with every request.
pub fn is_from_its_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

pub async fn count_tokens(
    State(app): State<Arc<App>>,
    call: Call,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let (Order { job, body_memory, .. }, _) = Messages::read(&app, &call, Sender::Client, body).await?;
    let Input::Chat(conversation) = job.input else { unreachable!("this dialect has only conversations") };
    let tokens =
        counting::conversation(&app, &call, call.resolve(&job.model)?, conversation, body_memory).await?;
    Ok(Json(json!({"input_tokens": tokens.len()})))
}
