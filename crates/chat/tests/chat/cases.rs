//! Reads the reference scripts' cases, which are transformers' template variables, as requests.

use pavio_chat::{Conversation, Message, Role, Tool, ToolCall};
use serde_json::{Map, Value};

pub fn request(variables: &Map<String, Value>) -> Conversation {
    let mut template_kwargs = variables.clone();
    let mut take = |key| template_kwargs.remove(key).unwrap_or_default();
    let messages = list(&take("messages")).map(message).collect();
    let tools = list(&take("tools")).map(|item| tool(&item["function"])).collect();
    // Given here, these would be a user's text. The model's folder has the same.
    template_kwargs.retain(|key, _| !key.ends_with("_token"));
    Conversation { messages, tools, template_kwargs, ..Conversation::default() }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn message(value: &Value) -> Message {
    let call = |call: &Value| ToolCall {
        id: text(&call["id"]).unwrap_or_default(),
        name: text(&call["function"]["name"]).unwrap_or_default(),
        arguments: call["function"]["arguments"].to_string(),
    };
    Message {
        images: Vec::new(),
        role: match value["role"].as_str() {
            Some("system") => Role::System,
            Some("assistant") => Role::Assistant,
            Some("tool") => Role::Tool,
            _ => Role::User,
        },
        content: text(&value["content"]).unwrap_or_default(),
        name: text(&value["name"]),
        reasoning: text(&value["reasoning_content"]),
        tool_calls: list(&value["tool_calls"]).map(call).collect(),
        tool_call_id: text(&value["tool_call_id"]),
    }
}

fn tool(function: &Value) -> Tool {
    Tool {
        name: text(&function["name"]).unwrap_or_default(),
        description: text(&function["description"]),
        parameters: function.get("parameters").cloned(),
        ..Tool::default()
    }
}
