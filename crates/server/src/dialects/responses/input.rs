//! Converts the items of a Responses request to a conversation.

use pavio_api as api;
use pavio_chat::json::{self, count_values};
use pavio_chat::{Message, Role, ToolCall};
use serde::Deserialize;
use serde_json::{Value, json};

use super::store::{self, ResponseStore};
use super::tools::{self, qualified_name};
use crate::body::read_at;
use crate::dialects::conversation;
use crate::error::{ApiError, TOO_LONG};
use crate::limits::{MAX_BODY_BYTES, MAX_INPUT_ITEMS, MAX_JSON_VALUES};

/// The items of `input`, with each reference replaced by the stored item.
pub fn items(input: Option<&Value>, store: &ResponseStore) -> Result<Vec<Value>, ApiError> {
    let list = match input {
        None => return Ok(Vec::new()),
        Some(Value::String(text)) => return Ok(vec![json!({"role": "user", "content": text})]),
        Some(Value::Array(list)) if list.len() <= MAX_INPUT_ITEMS => list,
        Some(_) => {
            return Err(ApiError::invalid(
                "input",
                format!("expected a string or a list of at most {MAX_INPUT_ITEMS} items"),
            ));
        }
    };
    let (mut num_referenced_bytes, mut num_referenced_values) = (0, 0);
    let resolve = |(index, item): (usize, &Value)| {
        let is_reference =
            item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { return Ok(item.clone()) };
        let item = store.item(id)?.ok_or_else(|| {
            ApiError::bad_request("item_not_found", format!("input[{index}].id"), store::not_found(id))
        })?;
        num_referenced_bytes += item.to_string().len();
        num_referenced_values += count_values(&item);
        if num_referenced_bytes > MAX_BODY_BYTES || num_referenced_values > MAX_JSON_VALUES {
            return Err(ApiError::invalid(
                "input",
                format!(
                    "it refers to more than {} MiB or {MAX_JSON_VALUES} JSON values",
                    MAX_BODY_BYTES >> 20
                ),
            ));
        }
        Ok(item)
    };
    list.iter().enumerate().map(resolve).collect()
}

/// All of a history as JSON, which is how it is stored.
pub fn text_within_limits<'a>(items: impl Iterator<Item = &'a Value> + Clone) -> Result<String, ApiError> {
    let num_values: usize = items.clone().map(count_values).sum();
    let text = format!("[{}]", Vec::from_iter(items.map(json::to_string)).join(","));
    if text.len() > MAX_BODY_BYTES || num_values >= MAX_JSON_VALUES {
        let message = format!(
            "with its earlier turns the input passes {} MiB or {MAX_JSON_VALUES} JSON values; start anew",
            MAX_BODY_BYTES >> 20
        );
        return Err(ApiError::bad_request(TOO_LONG, "input", message));
    }
    Ok(text)
}

#[derive(Deserialize)]
struct Kind<'a> {
    #[serde(rename = "type")]
    kind: Option<&'a str>,
}

#[derive(Deserialize)]
struct MessageItem {
    role: api::Role,
    content: Option<api::Content>,
}

#[derive(Deserialize)]
struct CallItem {
    call_id: String,
    namespace: Option<String>,
}

#[derive(Deserialize)]
struct CustomCall {
    name: String,
    input: String,
}

#[derive(Deserialize)]
struct CallOutputItem {
    call_id: String,
    output: Option<api::Content>,
}

#[derive(Deserialize)]
struct ReasoningItem {
    content: Option<api::Content>,
}

/// Adds items to a conversation. The items of one reply, its reasoning, text and calls, become one message, as
/// templates expect.
pub fn append(messages: &mut Vec<Message>, items: &[Value]) -> Result<(), ApiError> {
    for (index, item) in items.iter().enumerate() {
        let param = format!("input[{index}]");
        let content = |field: &str, content| conversation::content(&format!("{param}.{field}"), content);
        match read_at::<Kind>(&param, item)?.kind.unwrap_or("message") {
            "message" => {
                let item: MessageItem = read_at(&param, item)?;
                let (role, message) =
                    (conversation::role(&param, item.role)?, content("content", item.content)?);
                match open_reply(messages) {
                    Some(reply)
                        if role == Role::Assistant
                            && (reply.content.is_empty() || !reply.tool_calls.is_empty()) =>
                    {
                        reply.append(message);
                    }
                    _ => messages.push(Message { role, ..message }),
                }
            }
            // Their tools are offered from the start, as is all that a provider's own search found.
            "additional_tools" => {}
            // An upstream ran it, and its message says what it found.
            "web_search_call" | "file_search_call" => {}
            "tool_search_call" | "tool_search_output" if item["call_id"].is_null() => {}
            kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
                let call = call(&param, kind, item)?;
                match open_reply(messages) {
                    Some(reply) => reply.tool_calls.push(call),
                    None => {
                        messages.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") })
                    }
                }
            }
            kind @ ("function_call_output" | "custom_tool_call_output" | "tool_search_output") => {
                let CallOutputItem { call_id, output } = read_at(&param, item)?;
                let result = match kind {
                    "tool_search_output" => Message::new(
                        Role::Tool,
                        tools::describe_found(&format!("{param}.tools"), item.get("tools"))?,
                    ),
                    _ => content("output", output)?,
                };
                messages.push(Message { role: Role::Tool, tool_call_id: Some(call_id), ..result });
            }
            "reasoning" => {
                // Another provider's reasoning is encrypted, and has no content to read.
                let reasoning = content("content", read_at::<ReasoningItem>(&param, item)?.content)?.content;
                if !reasoning.is_empty() {
                    messages
                        .push(Message { reasoning: Some(reasoning), ..Message::new(Role::Assistant, "") });
                }
            }
            kind => {
                let reason = format!(
                    "it is `{kind:.40}`, but this server reads only messages, reasoning, references, and the items of \
                     functions, custom tools and tool search"
                );
                return Err(ApiError::unsupported(format!("{param}.type"), reason));
            }
        }
    }
    Ok(())
}

pub fn call(param: &str, kind: &str, item: &Value) -> Result<ToolCall, ApiError> {
    let CallItem { call_id, namespace } = read_at(param, item)?;
    let (name, arguments) = match kind {
        "tool_search_call" => (tools::SEARCH.into(), json::to_string(&item["arguments"])),
        "custom_tool_call" => {
            let CustomCall { name, input } = read_at(param, item)?;
            (name, json!({tools::INPUT: input}).to_string())
        }
        _ => read_at(param, item).map(|api::FunctionCall { name, arguments, .. }| (name, arguments))?,
    };
    Ok(ToolCall { id: call_id, name: qualified_name(namespace.as_deref(), &name), arguments })
}

fn open_reply(messages: &mut [Message]) -> Option<&mut Message> {
    messages.last_mut().filter(|message| message.role == Role::Assistant)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_items_of_one_reply_become_one_message() {
        let items = [
            json!({"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}),
            json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]}),
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]}),
            json!({"type": "function_call", "call_id": "a", "name": "sky", "arguments": "{}"}),
            json!({"type": "function_call", "call_id": "b", "namespace": "sea", "name": "tide", "arguments": ""}),
            json!({"type": "function_call_output", "call_id": "a", "output": "clear"}),
        ];
        let mut messages = Vec::new();
        append(&mut messages, &items).unwrap();
        let [user, reply, result] = &messages[..] else { panic!("{messages:?}") };
        assert_eq!(user.content, "Weather?");
        assert_eq!((reply.reasoning.as_deref(), reply.content.as_str()), (Some("Look."), "Wait."));
        assert_eq!(reply.tool_calls.iter().map(|call| &call.name).collect::<Vec<_>>(), ["sky", "sea__tide"]);
        assert_eq!((result.tool_call_id.as_deref(), result.content.as_str()), (Some("a"), "clear"));
    }
}
