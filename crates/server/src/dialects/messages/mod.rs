//! `POST /v1/messages`, as Anthropic has it.
//!
//! `request` uses `content` and `tools`, which read what they are named after. `error` gives a failure its shape.

mod content;
pub mod error;
mod reply;
pub(super) mod request;
mod tools;

use std::sync::Arc;

use axum::http::HeaderMap;
use pavio_chat::Conversation;
use pavio_runtime::{Input, Portion};

use self::reply::Writer;
pub use self::reply::{SIGNATURE, ping};
use self::request::Options;
use super::{Dialect, Identity, Sender};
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

/// The version of the API that a request is written for, and the betas that it uses.
pub fn own_headers(headers: &HeaderMap) -> HeaderMap {
    let own =
        headers.iter().filter(|(name, _)| ["anthropic-version", "anthropic-beta"].contains(&name.as_str()));
    own.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// With the memory of its body.
pub async fn conversation(
    app: &App,
    call: &Call,
    body: Body,
) -> Result<(Conversation, Arc<Portion>), ApiError> {
    let (Order { job, body_memory, .. }, _) = Messages::read(app, call, Sender::Client, body).await?;
    let Input::Chat(conversation) = job.input else { unreachable!("this dialect has only conversations") };
    Ok((conversation, body_memory))
}
