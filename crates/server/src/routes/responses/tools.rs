//! The tools of a Responses request. Models know only a flat list, so a namespace becomes a prefix of its names.

use pavio_api as api;
use pavio_chat::{Tool, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use crate::body::read_at;
use crate::error::ApiError;
use crate::routes::conversation;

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
struct Namespace {
    name: String,
    description: Option<String>,
    tools: Vec<Value>,
}

pub fn flatten(tools: &[Value]) -> Result<(Vec<Tool>, Vec<Origin>), ApiError> {
    let mut functions = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let param = format!("tools[{index}]");
        if tool["type"] == "namespace" {
            let namespace: Namespace = read_at(&param, tool)?;
            for (index, tool) in namespace.tools.iter().enumerate() {
                let (mut tool, origin) =
                    function(format!("{param}.tools[{index}]"), Some(&namespace.name), tool)?;
                tool.description =
                    conversation::joined(namespace.description.as_deref(), tool.description.as_deref());
                functions.push((tool, origin));
            }
        } else {
            functions.push(function(param, None, tool)?);
        }
    }
    Ok(functions.into_iter().unzip())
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
    for name in names {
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
