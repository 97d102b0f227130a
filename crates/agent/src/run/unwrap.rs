//! Finding the JSON in a model's text, at no cost in tokens.

use serde_json::Value;

const TOOL_KEYS: [&str; 3] = ["tool", "name", "action"];
const ARGUMENT_KEYS: [&str; 4] = ["arguments", "args", "parameters", "input"];
const ANSWER_KEYS: [&str; 2] = ["answer", "final_answer"];
pub(super) const CALL_TAG: &str = "<tool_call>";

/// The text after a leading think block. An unfinished block leaves nothing.
pub(crate) fn visible(text: &str) -> &str {
    let text = text.trim_start();
    match text.strip_prefix("<think>") {
        Some(thought) => thought.split_once("</think>").map_or("", |(_, rest)| rest.trim_start()),
        None => text,
    }
}

/// Whether `text` begins as markup does, and so might be a call and not an answer.
pub(crate) fn may_be_markup(text: &str) -> bool {
    text.starts_with(['{', '[', '<', '`'])
}

/// The JSON value that `text` is, or begins with, or holds in a Markdown fence or a call tag.
pub(super) fn json(text: &str) -> Result<Value, String> {
    let first = |text: &str| match serde_json::Deserializer::from_str(text).into_iter::<Value>().next() {
        Some(value) => value.map_err(|error| error.to_string()),
        None => Err("it is empty".to_owned()),
    };
    let fenced = text.split_once("```").map(|(_, rest)| rest.trim_start_matches(char::is_alphabetic));
    let wrapped = text.split_once(CALL_TAG).map(|(_, rest)| rest).or(fenced);
    match (serde_json::from_str(text), wrapped) {
        (Ok(value), _) => Ok(value),
        _ if text.starts_with(['{', '[']) => first(text),
        (Err(_), Some(inner)) => first(inner.strip_suffix("```").unwrap_or(inner)),
        (Err(error), None) => Err(error.to_string()),
    }
}

/// The tool's name and arguments, under the keys that the prompt asks for or those that models are trained on.
pub(super) fn call(object: &Value, is_tool: impl Fn(&str) -> bool) -> Option<(&str, Value)> {
    let mut names = TOOL_KEYS.iter().filter_map(|key| object[key].as_str());
    let name = names.clone().find(|name| is_tool(name));
    let name = name.or_else(|| names.next().filter(|_| answer(object).is_none()))?;
    Some((name, ARGUMENT_KEYS.iter().find_map(|key| object.get(key)).cloned().unwrap_or_default()))
}

pub(super) fn answer(object: &Value) -> Option<&Value> {
    ANSWER_KEYS.iter().find_map(|key| object.get(key).filter(|answer| !answer.is_null()))
}
