//! Finding the JSON in a model's text, at no cost in tokens.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::json;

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

/// The JSON that `text` is, or begins with, or holds in a Markdown fence or a call tag, as it was written.
pub(super) fn json(text: &str) -> Result<&str, String> {
    fn first(text: &str) -> Result<&str, String> {
        match serde_json::Deserializer::from_str(text).into_iter::<&RawValue>().next() {
            Some(raw) => raw.map(RawValue::get).map_err(|error| error.to_string()),
            None => Err("it is empty".to_owned()),
        }
    }
    let fenced = text.split_once("```").map(|(_, rest)| rest.trim_start_matches(char::is_alphabetic));
    let wrapped = text.split_once(CALL_TAG).map(|(_, rest)| rest).or(fenced);
    match (serde_json::from_str::<&RawValue>(text), wrapped) {
        (Ok(raw), _) => Ok(raw.get()),
        _ if text.starts_with(['{', '[']) => first(text),
        (Err(_), Some(inner)) => first(inner.strip_suffix("```").unwrap_or(inner)),
        (Err(error), None) => Err(error.to_string()),
    }
}

/// The items of a JSON list, or else the one value that it is.
pub(super) fn items(json: &str) -> Vec<&str> {
    let list = serde_json::from_str::<Vec<&RawValue>>(json);
    list.map_or_else(|_| vec![json], |items| items.into_iter().map(RawValue::get).collect())
}

/// The tool's name and arguments, under the keys that the prompt asks for or those that models are trained on.
pub(super) fn call(object: &str, is_tool: impl Fn(&str) -> bool) -> Option<(String, String)> {
    let fields = json::fields(object);
    let mut names =
        TOOL_KEYS.iter().filter_map(|key| serde_json::from_str::<String>(fields.get(*key)?.get()).ok());
    let name = names.clone().find(|name| is_tool(name));
    let name = name.or_else(|| names.next().filter(|_| answer(object).is_none()))?;
    let arguments = ARGUMENT_KEYS.iter().find_map(|key| fields.get(*key));
    Some((name, arguments.map(|raw| unquoted(raw)).unwrap_or_default()))
}

/// The answer of an object of the JSON protocol: a string's text, or any other value as JSON.
pub(super) fn answer(object: &str) -> Option<String> {
    let fields = json::fields(object);
    ANSWER_KEYS
        .iter()
        .find_map(|key| fields.get(*key).filter(|raw| raw.get() != "null"))
        .map(|raw| unquoted(raw))
}

fn unquoted(raw: &RawValue) -> String {
    match serde_json::from_str(raw.get()) {
        Ok(Value::String(text)) => text,
        Ok(value) => json::compact(raw.get(), &value),
        Err(_) => raw.get().into(),
    }
}
