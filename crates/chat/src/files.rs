//! Reads what a model's folder says about text: its tokenizer, templates, named tokens, stop tokens and sampling.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::{LoadError, SamplingDefaults, TokenId};

#[derive(Default)]
pub(crate) struct ModelFiles {
    pub template: Option<String>,
    /// The template named `tool_use`, which transformers prefers when there are tools.
    pub tool_template: Option<String>,
    /// `bos_token` and its like, which a template sees as variables.
    pub named_tokens: Map<String, Value>,
    /// The text of every token that the configuration calls special.
    pub special_tokens: Vec<String>,
    /// The added tokens that are listed outside `tokenizer.json`, which may lack them.
    pub added_tokens: BTreeMap<TokenId, AddedToken>,
    /// Each with the file that lists it.
    pub eos_ids: Vec<(TokenId, &'static str)>,
    pub sampling: SamplingDefaults,
}

impl ModelFiles {
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let mut files = Self::default();
        let tokenizer_config = read_json(&folder.join("tokenizer_config.json"))?;
        let token_map = read_json(&folder.join("special_tokens_map.json"))?;
        for (key, value) in [&token_map, &tokenizer_config].into_iter().filter_map(Value::as_object).flatten()
        {
            if let Some(text) = token_text(value).filter(|_| key.ends_with("_token")) {
                files.named_tokens.insert(key.clone(), text.into());
                files.special_tokens.push(text.to_owned());
            } else if key.ends_with("_special_tokens") {
                let listed = value.as_array().into_iter().flatten();
                files.special_tokens.extend(listed.filter_map(token_text).map(str::to_owned));
            }
        }

        let by_text = read_json(&folder.join("added_tokens.json"))?;
        files.added_tokens.extend(
            entries(&by_text).filter_map(|(text, id)| Some((token_id(id)?, AddedToken::from(text, false)))),
        );
        files.added_tokens.extend(
            entries(&tokenizer_config["added_tokens_decoder"]).filter_map(|(id, token)| {
                Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?))
            }),
        );

        let generation_path = folder.join("generation_config.json");
        let (model, generation) = (read_json(&folder.join("config.json"))?, read_json(&generation_path)?);
        files.sampling = SamplingDefaults::of_generation_config(&generation)
            .map_err(|reason| LoadError::file(&generation_path, reason))?;
        for (name, config) in [("config.json", model), ("generation_config.json", generation)] {
            let lists = [&config["eos_token_id"], &config["text_config"]["eos_token_id"]].into_iter();
            let ids = lists.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
            files.eos_ids.extend(ids.filter_map(token_id).map(|id| (id, name)));
        }
        (files.template, files.tool_template) = read_templates(folder, &tokenizer_config)?;
        Ok(files)
    }

    pub fn replace_template(&mut self, path: Option<&Path>) -> Result<(), LoadError> {
        if let Some(path) = path {
            let template = read_text(path)?.ok_or_else(|| LoadError::file(path, "no such file"))?;
            (self.template, self.tool_template) = (Some(template), None);
        }
        Ok(())
    }

    /// Fills what an adapter's folder leaves out from its base.
    pub fn fall_back_on(&mut self, base: &Self) {
        if self.template.is_none() {
            (self.template, self.tool_template) = (base.template.clone(), base.tool_template.clone());
        }
        for (name, text) in &base.named_tokens {
            self.named_tokens.entry(name).or_insert_with(|| text.clone());
        }
        self.special_tokens.extend_from_slice(&base.special_tokens);
        self.eos_ids.extend_from_slice(&base.eos_ids);
        self.sampling = self.sampling.or(base.sampling);
    }

    /// All that decides how a conversation is rendered: the templates, and the named tokens that they use.
    pub fn rendering(&self) -> Value {
        let templates: Vec<_> = self.template.iter().chain(&self.tool_template).collect();
        let is_used = |(name, _): &(&String, _)| templates.iter().any(|template| template.contains(*name));
        let used: BTreeMap<_, _> = self.named_tokens.iter().filter(is_used).collect();
        serde_json::json!([templates, used])
    }
}

pub(crate) fn read_tokenizer(folder: &Path) -> Result<Value, LoadError> {
    let path = folder.join("tokenizer.json");
    let tokenizer = read_json(&path)?;
    if !tokenizer.is_null() {
        return Ok(tokenizer);
    }
    // What these become depends on the tokenizer's Python class and on the version of transformers.
    let other =
        ["tokenizer.model", "vocab.json", "tekken.json"].into_iter().find(|name| folder.join(name).exists());
    let reason = match other {
        Some(name) => format!(
            "no such file, and {name} alone does not say how the trainer split text. Write it where the model was \
             trained: python -c \"import sys, transformers; \
             transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])\" FOLDER"
        ),
        None => {
            "no such file; have the trainer call tokenizer.save_pretrained(FOLDER), or copy the tokenizer's \
                 files from the base model"
                .to_owned()
        }
    };
    Err(LoadError::file(&path, reason))
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn token_id(id: &Value) -> Option<TokenId> {
    id.as_u64()?.try_into().ok()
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
fn read_text(path: &Path) -> Result<Option<String>, LoadError> {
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
