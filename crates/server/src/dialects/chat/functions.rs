//! `functions` and `function_call`, which OpenAI had before `tools`.

use serde_json::{Value, json};

use crate::body::Body;
use crate::error::ApiError;

/// Rewrites them as tools and calls. True if the request offers `functions`, so that its reply must be in their shape.
pub fn rewrite(body: &mut Body) -> Result<bool, ApiError> {
    rewrite_history(
        body.get_mut("messages").and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice),
    );
    let functions = match body.get_mut("functions").map(Value::take) {
        None => Vec::new(),
        Some(Value::Array(functions)) => functions,
        Some(_) => return Err(ApiError::invalid("functions", "expected a list")),
    };
    if let Some(choice) = body.get("function_call") {
        let choice =
            if choice.is_string() { choice.clone() } else { json!({"type": "function", "function": choice}) };
        body.set("tool_choice", choice);
    }
    if functions.is_empty() {
        return Ok(false);
    }
    if body.get("tools").is_some_and(|tools| *tools != json!([])) {
        return Err(ApiError::invalid("functions", "the request has `tools` too; move them there"));
    }
    body.set("tools", functions.into_iter().map(|it| json!({"type": "function", "function": it})).collect());
    body.set("parallel_tool_calls", false.into());
    Ok(true)
}

/// These calls have no ids. A result answers the last one.
fn rewrite_history(messages: &mut [Value]) {
    let mut id = String::new();
    for (index, message) in messages.iter_mut().enumerate().filter(|(_, message)| message.is_object()) {
        if !message["function_call"].is_null() {
            id = format!("call_{index}");
            message["tool_calls"] = json!([{"id": id, "function": message["function_call"].take()}]);
        } else if message["role"] == "function" {
            (message["role"], message["tool_call_id"]) = ("tool".into(), id.as_str().into());
        }
    }
}
