//! `POST /v1/responses`, and the routes that read and delete a stored response.
//!
//! `request` uses `input` and `tools`, which read what they are named after, and `store`, which reads earlier turns.
//! `conversations` has the routes that keep those turns under one id, and `relayed` keeps them for an upstream.

pub mod conversations;
mod input;
mod listing;
pub mod relayed;
mod reply;
mod request;
mod store;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::response::Response;
use pavio_ledger::{Change, Ledger, Lookup, Record, Secret, StoredResponse};
use pavio_runtime::Portion;
use serde_json::{Value, json};

pub use self::input::call as read_call;
use self::reply::Writer;
use self::request::Options;
use self::store::ResponseStore;
use super::{Dialect, Identity, Sender};
use crate::app::App;
use crate::body::{self, Body};
use crate::error::ApiError;
use crate::governance::{Call, Metered, Order};
use crate::page::Page;
use crate::url::{InPath, InQuery};

pub(super) struct Responses;

impl Dialect for Responses {
    const ROUTE: &str = "/v1/responses";
    const ID_PREFIX: &str = "resp_";
    type Options = Options;
    type Reply = Writer;

    async fn read(
        app: &App,
        call: &Call,
        sender: Sender<'_>,
        body: Body,
    ) -> Result<(Order, Options), ApiError> {
        let store = ResponseStore::fetch(app, call, sender, &body).await?;
        let (order, options) =
            app.text_workers.run_for(call.scope(), move |_| request::read(&store, &body)).await?;
        if matches!(sender, Sender::Client) && options.input_to_store.is_some() {
            call.check_room_to_store().await?;
        }
        Ok((order, options))
    }

    fn rename_param(options: &Options, error: ApiError) -> ApiError {
        options.rename_param(error)
    }

    fn reply(mut options: Options, identity: Identity, generation: &Metered) -> Writer {
        options.repeat_sampling(&generation.sampling);
        Writer::new(&generation.call, &identity, options)
    }
}

pub(super) fn read_alone(body: &Body) -> Result<Order, ApiError> {
    request::read(&ResponseStore::default(), body).map(|(order, _)| order)
}

/// What stays the same through the turns of a request's conversation: its id, or else its first items.
pub async fn origin(app: &App, call: &Call, body: &Body) -> Result<Value, ApiError> {
    if let Some(id) = store::conversation_id(body)? {
        return Ok(json!([{"role": "user", "content": Secret::split(id).0}]));
    }
    let store = ResponseStore::fetch(app, call, Sender::Client, body).await?;
    let mut items = request::earlier_items(&store, body)?;
    if items.is_empty() {
        items = input::items(body.get("input"), &store)?;
    }
    Ok(items.into())
}

/// Gives a logged body the earlier turns that it only names. They are in its own stored response.
pub async fn add_history(ledger: &Ledger, record: &Record, body: &mut Body) -> Result<(), ApiError> {
    if !store::builds_on_stored(body)? {
        return Ok(());
    }
    let key = record.key.as_deref().unwrap_or_default();
    let lookup = Lookup { key, id: &record.id, with_input: true, is_operator: true };
    let Some(stored) = ledger.stored_response(lookup).await? else { return Ok(()) };
    body.remove("previous_response_id");
    body.remove("conversation");
    body.set("input", store::input_items(&stored)?.into());
    Ok(())
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::unsupported("stream", "a stored response can only be read whole"));
    }
    let text = find(&app, &call, &id, false).await?.0.response;
    let memory = app.memory.kept.take_now(call.scope(), text.len())?;
    Ok(body::reply_text(text, memory))
}

pub async fn delete(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
) -> Result<Json<Value>, ApiError> {
    let public_id = find(&app, &call, &id, false).await?.0.id;
    app.governance.recorder.remove(vec![Change::Delete(public_id)]).await?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

pub async fn input_items(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
    InQuery(page): InQuery<Page>,
) -> Result<Response, ApiError> {
    let (stored, recalled) = find(&app, &call, &id, true).await?;
    let memory = app.memory.kept.take_now(call.scope(), stored.input.len())?;
    let write = move |_: &_| {
        let (mut items, _recalled) = (store::input_items(&stored)?, recalled);
        listing::number(&mut items);
        Ok(body::reply(&listing::page_of(items, &page)?, memory))
    };
    app.text_workers.run_for(call.scope(), write).await
}

/// With the memory that reading it may take.
async fn find(
    app: &App,
    call: &Call,
    id: &str,
    with_input: bool,
) -> Result<(StoredResponse, Portion), ApiError> {
    let memory = store::memory_to_recall(app, call).await;
    let stored =
        call.stored_response(Lookup { with_input, ..store::lookup(Sender::Client, call, id) }).await?;
    let not_found =
        || ApiError::not_found("response_not_found", store::not_found(id)).with_param("response_id");
    Ok((stored.ok_or_else(not_found)?, memory))
}
