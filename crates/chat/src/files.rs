//! Reads what a model's folder says about text: its templates, named tokens and end-of-sequence ids.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{LoadError, TokenId};

pub(crate) struct ModelFiles {
    pub template: Option<String>,
    /// The template named `tool_use`, which transformers prefers when there are tools.
    pub tool_template: Option<String>,
    /// `bos_token` and its like, which a template sees as variables.
    pub named_tokens: Map<String, Value>,
    /// The text of every token that the configuration calls special.
    pub special_tokens: Vec<String>,
    pub eos_ids: Vec<TokenId>,
}

impl ModelFiles {
    pub fn read(folder: &Path, template_override: Option<&Path>) -> Result<Self, LoadError> {
        let tokenizer_config = read_json(&folder.join("tokenizer_config.json"))?;
        let token_map = read_json(&folder.join("special_tokens_map.json"))?;
        let mut named_tokens = Map::new();
        let mut special_tokens = Vec::new();
        for (key, value) in [&token_map, &tokenizer_config].into_iter().filter_map(Value::as_object).flatten()
        {
            if let Some(text) = token_text(value).filter(|_| key.ends_with("_token")) {
                named_tokens.insert(key.clone(), text.into());
                special_tokens.push(text.to_owned());
            } else if key.ends_with("_special_tokens") {
                let listed = value.as_array().into_iter().flatten();
                special_tokens.extend(listed.filter_map(token_text).map(str::to_owned));
            }
        }

        let config = read_json(&folder.join("config.json"))?;
        let generation_config = read_json(&folder.join("generation_config.json"))?;
        let eos_ids = [&config, &config["text_config"], &generation_config]
            .into_iter()
            .map(|config| &config["eos_token_id"])
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| TokenId::try_from(id.as_u64()?).ok())
            .collect();

        let (template, tool_template) = match template_override {
            Some(path) => {
                (Some(read_text(path)?.ok_or_else(|| LoadError::file(path, "no such file"))?), None)
            }
            None => read_templates(folder, &tokenizer_config)?,
        };
        Ok(Self { template, tool_template, named_tokens, special_tokens, eos_ids })
    }
}

/// The default template and the one for tools. Files of their own come before the tokenizer's configuration.
fn read_templates(folder: &Path, config: &Value) -> Result<(Option<String>, Option<String>), LoadError> {
    if let Some(template) = read_text(&folder.join("chat_template.jinja"))? {
        return Ok((Some(template), read_text(&folder.join("additional_chat_templates/tool_use.jinja"))?));
    }
    let file = read_json(&folder.join("chat_template.json"))?;
    let entry = file.get("chat_template").unwrap_or(&config["chat_template"]);
    let named = |name: &str| {
        let template = match entry {
            Value::Array(list) => &list.iter().find(|item| item["name"] == name)?["template"],
            other => &other[name],
        };
        template.as_str().map(str::to_owned)
    };
    match entry {
        Value::Null => Ok((None, None)),
        Value::String(template) => Ok((Some(template.clone()), None)),
        _ => match named("default") {
            Some(template) => Ok((Some(template), named("tool_use"))),
            None => Err(LoadError::Template("the model lists templates, but none named `default`".into())),
        },
    }
}

/// A token is saved as its text, or as an object that holds it.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, LoadError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(LoadError::file(path, error)),
    }
}

/// Null if there is no such file.
fn read_json(path: &Path) -> Result<Value, LoadError> {
    let Some(text) = read_text(path)? else { return Ok(Value::Null) };
    serde_json::from_str(&text).map_err(|error| LoadError::file(path, error))
}
