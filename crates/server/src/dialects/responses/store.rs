//! One request's view of the stored responses: those of its key.
//!
//! All that it builds on is fetched first, so that no worker waits for the ledger while it reads the request.

use std::collections::{BTreeMap, HashMap, HashSet};

use axum::http::StatusCode;
use pavio_chat::json;
use pavio_ledger::{Edit, Lookup, Secret, StoredResponse};
use pavio_runtime::Portion;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::conversations;
use crate::app::App;
use crate::body::Body;
use crate::dialects::Sender;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::{MAX_BODY_BYTES, MAX_INPUT_ITEMS};

pub fn lookup<'a>(sender: Sender<'a>, call: &'a Call, id: &'a str) -> Lookup<'a> {
    match sender {
        Sender::Client => Lookup { key: call.scope(), id, with_input: false, is_operator: false },
        Sender::Replay { key } => Lookup { key, id, with_input: false, is_operator: true },
    }
}

/// A stored response's size is not known before it is read, so this is room for a large one with its history.
pub async fn memory_to_recall(app: &App, call: &Call) -> Portion {
    app.memory.recalling.take(call.scope(), 2 * MAX_BODY_BYTES).await
}

/// The earlier turns that a request names.
#[derive(Default)]
pub struct ResponseStore {
    /// With the id that the request gave.
    previous: Option<(String, StoredResponse)>,
    pub conversation: Option<(StoredResponse, Secret)>,
    /// As JSON text, by id.
    items: HashMap<String, String>,
    _memory: Portion,
}

impl ResponseStore {
    /// A response or an item that is missing or malformed is left for the request's reader to report.
    pub async fn fetch(app: &App, call: &Call, sender: Sender<'_>, body: &Body) -> Result<Self, ApiError> {
        if !builds_on_stored(body)? {
            return Ok(Self::default());
        }
        let previous_id = body.get("previous_response_id").and_then(Value::as_str);
        let (conversation_id, references) = (conversation_id(body)?, references(body));
        let mut store = Self { _memory: memory_to_recall(app, call).await, ..Self::default() };
        if let Some(id) = previous_id {
            let stored =
                call.stored_response(Lookup { with_input: true, ..lookup(sender, call, id) }).await?;
            store.previous = stored.map(|stored| (id.to_owned(), stored));
        }
        if let Some(id) = conversation_id {
            if let Sender::Replay { .. } = sender {
                let message = "it cannot be replayed: it continued a conversation, which has moved on";
                return Err(ApiError::new(StatusCode::CONFLICT, "not_replayable", message));
            }
            let found = call.conversation(id).await?;
            store.conversation = Some(found.ok_or_else(|| conversations::not_found("conversation", id))?);
        }
        let mut num_bytes = 0;
        for (response_id, wanted) in references {
            let Some(stored) = call.stored_response(lookup(sender, call, &response_id)).await? else { break };
            let items = app.text_workers.run_for(call.scope(), move |_| pick_items(&stored, &wanted)).await?;
            num_bytes += items.iter().map(|(_, item)| item.len()).sum::<usize>();
            if num_bytes > MAX_BODY_BYTES {
                let reason = format!("it refers to more than {} MiB", MAX_BODY_BYTES >> 20);
                return Err(ApiError::invalid("input", reason));
            }
            store.items.extend(items);
        }
        Ok(store)
    }

    /// All items up to the end of this response.
    pub fn items_through(&self, id: &str) -> Result<Option<Vec<Value>>, ApiError> {
        let Some((_, stored)) = self.previous.as_ref().filter(|(own, _)| own == id) else { return Ok(None) };
        let mut items = input_items(stored)?;
        items.extend(output_items(&stored.response)?.iter().map(|item| serde_json::json!(item)));
        Ok(Some(items))
    }

    /// An output item, by an id that [`item_id`] made.
    pub fn item(&self, id: &str) -> Result<Option<Value>, ApiError> {
        self.items.get(id).map(|item| json::parse(item).map_err(|_| damaged())).transpose()
    }
}

/// What a later turn needs of an output item.
#[derive(Deserialize, Serialize)]
struct OutputItem {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Vec<Part>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Without its log-probabilities, which take thousands of times the memory of its text.
#[derive(Deserialize, Serialize)]
struct Part {
    #[serde(rename = "type")]
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<String>,
}

pub fn input_items(stored: &StoredResponse) -> Result<Vec<Value>, ApiError> {
    match json::parse(&stored.input) {
        Ok(Value::Array(items)) => Ok(items),
        _ => Err(damaged()),
    }
}

fn output_items(response: &str) -> Result<Vec<OutputItem>, ApiError> {
    #[derive(Deserialize)]
    struct Reply {
        output: Vec<OutputItem>,
    }

    serde_json::from_str::<Reply>(response).map(|reply| reply.output).map_err(|_| damaged())
}

pub fn damaged() -> ApiError {
    ApiError::internal("a stored response is damaged; start anew")
}

pub fn builds_on_stored(body: &Body) -> Result<bool, ApiError> {
    Ok(conversation_id(body)?.is_some()
        || body.get("previous_response_id").is_some()
        || !references(body).is_empty())
}

pub fn conversation_id(body: &Body) -> Result<Option<&str>, ApiError> {
    let Some(given) = body.get("conversation") else { return Ok(None) };
    let id = given.as_str().or(given["id"].as_str());
    id.map(Some).ok_or_else(|| ApiError::invalid("conversation", "expected an id, or an object with one"))
}

/// The ids of the items that `input` refers to, by their responses' ids, in the order of each one's first mention.
fn references(body: &Body) -> Vec<(String, HashSet<String>)> {
    let items = body.get("input").and_then(Value::as_array).into_iter().flatten().take(MAX_INPUT_ITEMS);
    let (mut responses, mut places) = (Vec::new(), BTreeMap::new());
    for item in items {
        let is_reference =
            item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { continue };
        let Some(response) = id.split('_').nth(1) else { continue };
        let place = *places.entry(response).or_insert_with(|| {
            responses.push((format!("resp_{response}"), HashSet::new()));
            responses.len() - 1
        });
        responses[place].1.insert(id.to_owned());
    }
    responses
}

/// Each as its id and its JSON text.
fn pick_items(stored: &StoredResponse, wanted: &HashSet<String>) -> Result<Vec<(String, String)>, ApiError> {
    let picked = output_items(&stored.response)?.into_iter().filter(|item| wanted.contains(&item.id));
    Ok(picked.map(|item| (item.id.clone(), serde_json::json!(item).to_string())).collect())
}

/// The items that a request adds to a conversation, before those of its reply.
pub struct Turn {
    /// Its id without the secret.
    pub conversation: String,
    pub secret: Secret,
    /// Each as JSON text.
    pub input: Vec<String>,
}

/// Where a response that is being written will be stored.
pub struct Slot {
    call: Call,
    secret: Secret,
    /// The items before it, as JSON text.
    input: String,
    turn: Option<Turn>,
}

impl Slot {
    pub fn new(call: &Call, input: String, turn: Option<Turn>) -> Self {
        Self { call: call.clone(), secret: Secret::random(), input, turn }
    }

    /// Its record's id, and then the secret that opens it.
    pub fn response_id(&self) -> String {
        self.secret.join(self.call.id())
    }

    /// It is stored together with the request's record.
    pub fn fill(self, response: &Value) {
        let (Self { call, secret, input, turn }, response) = (self, json::to_string(response));
        if let Some(Turn { conversation, secret, input: mut items }) = turn {
            let output = output_items(&response).unwrap_or_default();
            items.extend(output.iter().map(|item| serde_json::json!(item).to_string()));
            call.change(call.edit_of(&conversation, &secret, Edit::Append(format!("[{}]", items.join(",")))));
        }
        call.store_response(&secret, input, response);
    }
}

/// An output item's id holds its response's, so that the store needs no second index.
pub fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"))
}

pub fn not_found(id: &str) -> String {
    format!(
        "`{id:.100}` was not found: it is not the whole id, was made with `store` false or by another key, is past its \
         30 days, or was deleted or erased"
    )
}
