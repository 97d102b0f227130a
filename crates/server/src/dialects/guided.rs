//! vLLM's ways to ask for a format: `structured_outputs`, and the `guided_` fields before it.

use pavio_chat::{ResponseFormat, TextGrammar, json};
use serde_json::Value;

use crate::body::{Body, read_at};
use crate::error::ApiError;

const KINDS: [&str; 6] = ["json", "json_object", "regex", "choice", "grammar", "structural_tag"];

/// The format that they give, or else the dialect's `own`.
pub fn format(body: &Body, own: ResponseFormat) -> Result<ResponseFormat, ApiError> {
    let nested = body.get("structured_outputs");
    if nested.is_some_and(|fields| !fields.is_object()) {
        return Err(ApiError::invalid("structured_outputs", "expected an object"));
    }
    let places = |kind: &'static str| {
        let flat = format!("guided_{kind}");
        [
            (kind, body.get(&flat), flat),
            (kind, nested.and_then(|it| it.get(kind)), format!("structured_outputs.{kind}")),
        ]
    };
    let is_set = |value: &&Value| !(value.is_null() || **value == false || **value == "");
    let mut given = KINDS
        .into_iter()
        .flat_map(places)
        .filter_map(|(kind, value, param)| Some((kind, value.filter(is_set)?, param)));
    let Some((kind, value, param)) = given.next() else { return Ok(own) };
    if given.next().is_some() || !matches!(own, ResponseFormat::Text) {
        return Err(ApiError::invalid(param, "the request asks for another format too; keep one"));
    }
    Ok(match kind {
        "json" => {
            let parsed = value.as_str().map_or_else(|| Ok(value.clone()), json::parse);
            let schema = parsed.map_err(|reason| ApiError::invalid(param, reason))?;
            ResponseFormat::JsonSchema { schema, strict: false }
        }
        "json_object" => ResponseFormat::JsonObject,
        "regex" => ResponseFormat::Grammar(TextGrammar::Regex(read_at(&param, value)?)),
        "choice" => ResponseFormat::Grammar(TextGrammar::Choice(read_at(&param, value)?)),
        "grammar" => ResponseFormat::Grammar(grammar(read_at(&param, value)?)),
        _ => {
            return Err(ApiError::unsupported(param, "offer `tools`, whose calls are held to their schemas"));
        }
    })
}

/// vLLM takes both notations in one field.
fn grammar(rules: String) -> TextGrammar {
    let defines_root = |line: &str| {
        line.trim_start().strip_prefix("root").is_some_and(|it| it.trim_start().starts_with("::="))
    };
    if rules.lines().any(defines_root) { TextGrammar::Gbnf(rules) } else { TextGrammar::Lark(rules) }
}
