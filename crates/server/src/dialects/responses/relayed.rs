//! Keeps the turns of a conversation here while an upstream answers it, so that any model can take the next one. The
//! upstream gets the whole history each time, and is told to store none of it.

use std::sync::Arc;

use pavio_runtime::Portion;
use serde_json::{Value, json};

use super::store::{self, ResponseStore, Slot, item_id};
use super::{input, request};
use crate::app::App;
use crate::body::Body;
use crate::dialects::Sender;
use crate::error::ApiError;
use crate::governance::Call;

/// Makes an upstream's response one of this server's.
pub struct Keeper {
    id: String,
    /// `None` if it is not to be stored, or has been.
    slot: Option<Slot>,
    is_stored: bool,
    /// The fields that the upstream never saw.
    repeated: [(&'static str, Value); 3],
    _memory: Portion,
}

impl Keeper {
    /// Leaves in the body no id that only this server knows.
    pub async fn detach(app: &Arc<App>, call: &Call, mut body: Body) -> Result<(Body, Self), ApiError> {
        body.refuse(&[("background", "keep the request open, or stream it")])?;
        let store = ResponseStore::fetch(app, call, Sender::Client, &body).await?;
        let is_stored = body.get("store") != Some(&json!(false));
        if is_stored {
            call.check_room_to_store().await?;
        }
        let (own_app, own_call) = (app.clone(), call.clone());
        let work = move |_: &_| {
            let mut items = request::earlier_items(&store, &body)?;
            let (new_items, turn) = request::new_items(&store, &body, &items)?;
            let has_history = store::builds_on_stored(&body)?;
            items.extend(new_items);
            let text = input::text_within_limits(items.iter())?;
            let memory = own_app.memory.kept.take_now(own_call.scope(), 2 * text.len())?;
            if has_history || items.iter().any(has_own_id) {
                let items = items.into_iter().filter_map(|item| {
                    if has_history || has_own_id(&item) { without_id(item) } else { Some(item) }
                });
                body.set("input", items.collect());
            }
            let conversation = store::conversation_id(&body)?.map(|id| json!({"id": id}));
            body.remove("conversation");
            let repeated = [
                ("conversation", json!(conversation)),
                ("previous_response_id", json!(body.remove("previous_response_id"))),
                ("store", json!(is_stored)),
            ];
            body.set("store", false.into());
            let slot = is_stored.then(|| Slot::new(&own_call, text, turn));
            let id = slot.as_ref().map_or_else(|| own_call.id().to_owned(), Slot::response_id);
            Ok((body, Self { id, slot, is_stored, repeated, _memory: memory }))
        };
        app.text_workers.run_for(call.scope(), work).await
    }

    /// For a whole response, or that of an event. One that has ended is stored.
    pub fn adopt_response(&mut self, response: &mut Value) {
        response["id"] = self.id.clone().into();
        for (field, value) in &self.repeated {
            response[field] = value.clone();
        }
        if let Value::Array(items) = &mut response["output"] {
            items.retain(Value::is_object);
            for (index, item) in items.iter_mut().enumerate() {
                self.rename(Some(&mut item["id"]), index);
            }
        }
        if let Some(slot) =
            self.slot.take_if(|_| response["status"] != "in_progress" && response["status"] != "queued")
        {
            slot.fill(response);
        }
    }

    /// For an event about one output item.
    pub fn adopt_item(&self, event: &mut Value) {
        let Some(index) = event["output_index"].as_u64() else { return };
        self.rename(event.get_mut("item_id"), index as usize);
        self.rename(event.pointer_mut("/item/id"), index as usize);
    }

    fn rename(&self, id: Option<&mut Value>, index: usize) {
        if let Some(id) = id.filter(|_| self.is_stored) {
            let prefix = id.as_str().and_then(|id| id.split_once('_')).map_or("item", |(prefix, _)| prefix);
            *id = item_id(prefix, &self.id, index).into();
        }
    }
}

/// Whether [`item_id`] made its id.
fn has_own_id(item: &Value) -> bool {
    let parts = Vec::from_iter(item["id"].as_str().unwrap_or_default().split('_'));
    matches!(parts[..], [_, response, index] if response.len() >= 32 && index.parse::<usize>().is_ok())
}

/// An upstream that stores nothing can take its reasoning back only encrypted, and another model's not at all.
fn without_id(mut item: Value) -> Option<Value> {
    item.as_object_mut()?.shift_remove("id");
    (item["type"] != "reasoning" || item["encrypted_content"].is_string()).then_some(item)
}
