//! The tools of a Responses request. Models know only a flat list, so a namespace becomes a prefix of its names.

use pavio_api as api;
use pavio_chat::json::count_values;
use pavio_chat::{MAX_PROMPT_BYTES, MAX_SCHEMA_VALUES, MAX_TOOLS, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use crate::body::read_at;
use crate::dialects::conversation;
use crate::error::ApiError;

/// A function as the request gave it.
pub struct Origin {
    /// Where it lies, such as `tools[1].tools[0]`.
    pub param: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl Origin {
    pub fn qualified_name(&self) -> String {
        qualified_name(self.namespace.as_deref(), &self.name)
    }
}

/// What the model calls a function.
pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

#[derive(Deserialize)]
struct Kind<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
}

#[derive(Deserialize)]
struct Namespace<'a> {
    name: &'a str,
    description: Option<&'a str>,
}

/// Each function of a namespace gets a copy of its name and description, so the copies are counted before they are made.
pub fn flatten(tools: &[Value]) -> Result<(Vec<Tool>, Vec<Origin>), ApiError> {
    let num_values: usize = tools.iter().map(count_values).sum();
    if num_values > MAX_SCHEMA_VALUES {
        let message =
            format!("the tools have {num_values} JSON values, and the limit is {MAX_SCHEMA_VALUES}");
        return Err(ApiError::bad_request("schema_too_large", "tools", message));
    }
    let (mut functions, mut num_copied_bytes) = (Vec::new(), 0);
    for (index, tool) in tools.iter().enumerate() {
        let param = format!("tools[{index}]");
        if tool["type"] != "namespace" {
            check_count(functions.len() + 1)?;
            functions.push(function(param, None, tool)?);
            continue;
        }
        let Namespace { name, description } = read_at(&param, tool)?;
        let members = list(&format!("{param}.tools"), tool.get("tools"))?;
        check_count(functions.len() + members.len())?;
        num_copied_bytes += members.len() * (name.len() + description.map_or(0, str::len));
        if num_copied_bytes > MAX_PROMPT_BYTES {
            let message = format!(
                "a namespace's name and description are shown with each of its functions, which passes the limit \
                 of {MAX_PROMPT_BYTES} bytes; shorten them"
            );
            return Err(ApiError::bad_request("context_length_exceeded", param, message));
        }
        for (index, tool) in members.iter().enumerate() {
            let (mut tool, origin) = function(format!("{param}.tools[{index}]"), Some(name), tool)?;
            tool.description = conversation::joined(description, tool.description.as_deref());
            functions.push((tool, origin));
        }
    }
    Ok(functions.into_iter().unzip())
}

/// The tools that lie at `param`, without a copy.
pub fn list<'a>(param: &str, tools: Option<&'a Value>) -> Result<&'a [Value], ApiError> {
    let tools = tools.ok_or_else(|| ApiError::missing(param))?;
    tools.as_array().map(Vec::as_slice).ok_or_else(|| ApiError::invalid(param, "expected a list"))
}

fn check_count(num_functions: usize) -> Result<(), ApiError> {
    if num_functions <= MAX_TOOLS {
        return Ok(());
    }
    let message = format!("there are more functions than the limit of {MAX_TOOLS}");
    Err(ApiError::bad_request("array_above_max_length", "tools", message))
}

fn function(param: String, namespace: Option<&str>, tool: &Value) -> Result<(Tool, Origin), ApiError> {
    let Kind { kind } = read_at(&param, tool)?;
    if kind != "function" {
        return Err(conversation::unsupported_tool(&param, kind));
    }
    let mut function: api::Function = read_at(&param, tool)?;
    let origin = Origin { param, namespace: namespace.map(str::to_owned), name: function.name };
    function.name = origin.qualified_name();
    Ok((conversation::function(function), origin))
}

/// `tool_choice` names a function without its namespace.
pub fn qualify_choice(mut choice: ToolChoice, functions: &[Origin]) -> ToolChoice {
    let names = match &mut choice {
        ToolChoice::Function(name) => std::slice::from_mut(name),
        ToolChoice::Allowed { names, .. } => names,
        ToolChoice::Auto | ToolChoice::None | ToolChoice::Required => &mut [],
    };
    // A longer list is refused later.
    for name in names.iter_mut().take(MAX_TOOLS) {
        let matches = functions.iter().filter(|origin| origin.name == *name);
        if let Some(origin) = matches.min_by_key(|origin| origin.namespace.is_some()) {
            *name = origin.qualified_name();
        }
    }
    choice
}

/// A tool as a response repeats it, where a function has these two fields even if they were not set.
pub fn repeated(mut tool: Value) -> Value {
    if let Some(fields) =
        tool.as_object_mut().filter(|fields| fields.get("type").is_some_and(|t| t == "function"))
    {
        fields.entry("parameters").or_insert(Value::Null);
        fields.entry("strict").or_insert(false.into());
    }
    tool
}
