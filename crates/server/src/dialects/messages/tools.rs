//! The tools of a Messages request, as its conversation has left them.

use std::collections::HashMap;

use pavio_chat::{Tool, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use crate::body::{Body, list_at, read_at};
use crate::dialects::hosted::{self, Omitted};
use crate::error::ApiError;

/// What a block in the conversation does to the tools.
pub enum Change<'a> {
    Load(&'a str),
    Define { param: String, definition: &'a Value },
    Remove(&'a str),
}

#[derive(Deserialize)]
pub struct Choice {
    #[serde(flatten)]
    kind: ChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum ChoiceKind {
    Auto,
    Any,
    None,
    Tool { name: String },
}

impl Choice {
    /// With whether a reply may hold several calls.
    pub fn convert(self) -> (ToolChoice, Option<bool>) {
        let choice = match self.kind {
            ChoiceKind::Auto => ToolChoice::Auto,
            ChoiceKind::Any => ToolChoice::Required,
            ChoiceKind::None => ToolChoice::None,
            ChoiceKind::Tool { name } => ToolChoice::Function(name),
        };
        (choice, self.disable_parallel_tool_use.map(|is_disabled| !is_disabled))
    }
}

#[derive(Deserialize)]
struct Definition {
    name: String,
    description: Option<String>,
    input_schema: Value,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

#[derive(Default)]
struct Toolbox<'a> {
    forced: Option<&'a str>,
    /// Each with whether the model sees it.
    tools: Vec<(Tool, bool)>,
    omitted: Omitted,
    /// Anthropic's own search would find the deferred tools. Without it they must all be shown.
    lacks_search: bool,
}

impl Toolbox<'_> {
    fn add(&mut self, param: &str, tool: &Value) -> Result<(), ApiError> {
        match tool["type"].as_str() {
            None | Some("custom") => {
                let Definition { name, description, input_schema, strict, defer_loading } =
                    read_at(param, tool)?;
                let is_shown = defer_loading != Some(true) || self.forced == Some(&name);
                let (parameters, strict) = (Some(input_schema), strict.unwrap_or(false));
                self.tools
                    .push((Tool { name, description, parameters, strict, ..Tool::default() }, is_shown));
            }
            Some(kind) if self.forced.is_some() && self.forced == tool["name"].as_str() => {
                return Err(hosted::forced(kind));
            }
            Some(kind) if is_hosted(kind) => {
                self.lacks_search |= kind.starts_with("tool_search");
                self.omitted.add(param, kind)?;
            }
            Some(kind) => {
                let reason =
                    format!("it is `{kind:.40}`; a tool here has `name` and `input_schema`, and no type");
                return Err(ApiError::unsupported(format!("{param}.type"), reason));
            }
        }
        Ok(())
    }
}

/// Anthropic's own tools have a date in their types, as `web_search_20250305` does.
fn is_hosted(kind: &str) -> bool {
    let is_dated =
        kind.rsplit_once('_').is_some_and(|(_, date)| date.len() == 8 && date.parse::<u32>().is_ok());
    is_dated || kind.starts_with("tool_search")
}

pub fn offered(
    body: &Body,
    changes: Vec<Change>,
    choice: Option<&Choice>,
) -> Result<(Vec<Tool>, Omitted), ApiError> {
    let mut toolbox = Toolbox::default();
    if let Some(Choice { kind: ChoiceKind::Tool { name }, .. }) = choice {
        toolbox.forced = Some(name);
    }
    for (index, tool) in
        body.get("tools").map_or(Ok(&[][..]), |it| list_at("tools", Some(it)))?.iter().enumerate()
    {
        toolbox.add(&format!("tools[{index}]"), tool)?;
    }
    let mut is_shown_now = HashMap::new();
    for change in changes {
        match change {
            Change::Load(name) => is_shown_now.insert(name, true),
            Change::Remove(name) => is_shown_now.insert(name, false),
            Change::Define { param, definition } => {
                toolbox.add(&param, definition)?;
                is_shown_now.insert(definition["name"].as_str().unwrap_or_default(), true)
            }
        };
    }
    let Toolbox { tools, omitted, lacks_search, .. } = toolbox;
    let shown = tools.into_iter().filter_map(|(tool, is_shown)| {
        is_shown_now.get(&*tool.name).copied().unwrap_or(is_shown || lacks_search).then_some(tool)
    });
    Ok((shown.collect(), omitted))
}
