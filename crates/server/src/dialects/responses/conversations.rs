//! `/v1/conversations`: lists of items that a response continues, and adds its own to.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use pavio_chat::json;
use pavio_ledger::{Change, Edit, Secret, StoredResponse};
use pavio_runtime::Portion;
use serde_json::{Value, json};

use super::store::{self, ResponseStore};
use super::{input, listing};
use crate::app::{App, new_id, unix_time};
use crate::body::{self, Body, list_at};
use crate::error::ApiError;
use crate::governance::{Call, files_named_in};
use crate::page::{self, Page};
use crate::url::{InPath, InQuery};

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        // POST /v1/conversations: Starts a conversation. A response adds its input and output when it ends, unless
        //   `store` is false.
        .route("/v1/conversations", post(create))
        // GET /v1/conversations/{id}: Gives it.
        // POST /v1/conversations/{id}: Changes its `metadata`.
        // DELETE /v1/conversations/{id}: Deletes it.
        .route("/v1/conversations/{id}", get(retrieve).post(update).delete(delete))
        // GET /v1/conversations/{id}/items: Lists its items.
        // POST /v1/conversations/{id}/items: Adds items.
        .route("/v1/conversations/{id}/items", get(list_items).post(add_items))
        // GET /v1/conversations/{id}/items/{item_id}: Gives an item.
        // DELETE /v1/conversations/{id}/items/{item_id}: Deletes it.
        .route("/v1/conversations/{id}/items/{item_id}", get(retrieve_item).delete(delete_item))
}

pub fn not_found(param: &str, id: &str) -> ApiError {
    let message = format!(
        "`{id:.100}` was not found: it is not the whole id, was made by another key, has not changed for 30 days, or \
         was deleted or erased"
    );
    ApiError::not_found("conversation_not_found", message).with_param(param)
}

/// Gives each new item an id that no other item of the conversation has.
pub fn give_ids(earlier: &[Value], new: &mut [Value]) {
    let mut taken: HashSet<_> =
        earlier.iter().filter_map(|item| item["id"].as_str().map(str::to_owned)).collect();
    for item in new.iter_mut().filter(|item| item.is_object()) {
        if !item["id"].as_str().is_some_and(|id| taken.insert(id.to_owned())) {
            item["id"] = new_id("msg_").into();
        }
    }
}

/// A body's `items`, if the conversation can take them and a response could read them. Blocking.
fn new_items(body: &Body, earlier: &[Value]) -> Result<Vec<Value>, ApiError> {
    let Some(list) = body.get("items") else { return Ok(Vec::new()) };
    list_at("items", Some(list))?;
    let read = || {
        let mut items = input::items(Some(list), &ResponseStore::default())?;
        input::append(&mut Vec::new(), &items)?;
        give_ids(earlier, &mut items);
        input::text_within_limits(earlier.iter().chain(&items)).map(|_| items)
    };
    read().map_err(|mut error: ApiError| {
        let param = error.param.as_deref().unwrap_or_default().replacen("input", "items", 1);
        error.message = error.message.replacen("`input", "`items", 1);
        error.with_param(param)
    })
}

/// One that a request has read.
struct Conversation {
    /// As the client has it.
    whole_id: String,
    stored: StoredResponse,
    secret: Secret,
    call: Call,
    _recalled: Portion,
}

impl Conversation {
    async fn find(app: &App, call: &Call, id: String) -> Result<Self, ApiError> {
        let _recalled = store::memory_to_recall(app, call).await;
        let (stored, secret) =
            call.conversation(&id).await?.ok_or_else(|| not_found("conversation_id", &id))?;
        Ok(Self { whole_id: id, stored, secret, call: call.clone(), _recalled })
    }

    /// Replies with what `work` makes of it and its items, which may be many.
    async fn answer(
        self,
        app: &App,
        work: impl FnOnce(&Self, Vec<Value>) -> Result<Value, ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let call = self.call.clone();
        let memory = app.memory.kept.take_now(call.scope(), self.stored.input.len())?;
        let write = move |_: &_| Ok(body::reply(&work(&self, store::input_items(&self.stored)?)?, memory));
        app.text_workers.run_for(call.scope(), write).await
    }

    fn edit(&self, edit: Edit) -> Change {
        self.call.edit_of(&self.stored.id, &self.secret, edit)
    }
}

fn take_item(items: Vec<Value>, id: &str) -> Result<Value, ApiError> {
    let message = || format!("the conversation has no item `{id:.100}`");
    let item = items.into_iter().find(|item| item["id"] == id);
    item.ok_or_else(|| ApiError::not_found("item_not_found", message()).with_param("item_id"))
}

async fn create(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    call.check_room_to_store().await?;
    let scope = call.scope().to_owned();
    let store = move |_: &_| {
        let (id, secret) = (new_id("conv_"), Secret::random());
        let description = json::to_string(&json!({
            "id": secret.join(&id), "object": "conversation", "created_at": unix_time(), "metadata": body.metadata()?,
        }));
        let items = json::to_string(&new_items(&body, &[])?.into());
        call.store_conversation(&id, &secret, items, description.clone());
        Ok(body::reply_text(description, ()))
    };
    app.text_workers.run_for(&scope, store).await
}

async fn retrieve(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
) -> Result<Response, ApiError> {
    Ok(body::reply_text(Conversation::find(&app, &call, id).await?.stored.response, ()))
}

async fn update(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
    body: Body,
) -> Result<Response, ApiError> {
    let conversation = Conversation::find(&app, &call, id).await?;
    let mut description = json::parse(&conversation.stored.response).map_err(|_| store::damaged())?;
    description["metadata"] = body.metadata()?.into();
    call.change(conversation.edit(Edit::Describe(json::to_string(&description))));
    Ok(body::reply(&description, ()))
}

async fn delete(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
) -> Result<Response, ApiError> {
    let Conversation { whole_id, stored, .. } = Conversation::find(&app, &call, id).await?;
    app.governance.recorder.remove(vec![Change::Delete(stored.id)]).await?;
    Ok(body::reply(&json!({"id": whole_id, "object": "conversation.deleted", "deleted": true}), ()))
}

async fn list_items(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
    InQuery(page): InQuery<Page>,
) -> Result<Response, ApiError> {
    Conversation::find(&app, &call, id)
        .await?
        .answer(&app, move |_, items| listing::page_of(items, &page))
        .await
}

async fn add_items(
    State(app): State<Arc<App>>,
    call: Call,
    InPath(id): InPath<String>,
    body: Body,
) -> Result<Response, ApiError> {
    call.check_room_to_store().await?;
    let files = files_named_in(body.get("items").ok_or_else(|| ApiError::missing("items"))?);
    let conversation = Conversation::find(&app, &call, id).await?;
    call.tie_to_subjects(&files).await?;
    let add = move |conversation: &Conversation, earlier: Vec<Value>| {
        let items = new_items(&body, &earlier)?;
        conversation.call.change(conversation.edit(Edit::Append(json::to_string(&json!(items)))));
        Ok(page::list(items.into_iter().map(listing::in_full).collect(), false))
    };
    conversation.answer(&app, add).await
}

async fn retrieve_item(
    State(app): State<Arc<App>>,
    call: Call,
    InPath((id, item_id)): InPath<(String, String)>,
) -> Result<Response, ApiError> {
    let conversation = Conversation::find(&app, &call, id).await?;
    conversation.answer(&app, move |_, items| take_item(items, &item_id).map(listing::in_full)).await
}

async fn delete_item(
    State(app): State<Arc<App>>,
    call: Call,
    InPath((id, item_id)): InPath<(String, String)>,
) -> Result<Response, ApiError> {
    let conversation = Conversation::find(&app, &call, id).await?;
    let (removal, description) =
        (conversation.edit(Edit::RemoveItem(item_id.clone())), conversation.stored.response.clone());
    let check = move |_: &_| take_item(store::input_items(&conversation.stored)?, &item_id);
    app.text_workers.run_for(call.scope(), check).await?;
    app.governance.recorder.remove(vec![removal]).await?;
    Ok(body::reply_text(description, ()))
}
