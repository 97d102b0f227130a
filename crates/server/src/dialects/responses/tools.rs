//! The tools of a Responses request. Models know only a flat list of functions, so a namespace becomes a prefix of its
//! names, a custom tool a function of one string, and the client's tool search a function like any other.

use std::collections::HashSet;

use pavio_api as api;
use pavio_chat::json::count_values;
use pavio_chat::{MAX_PROMPT_BYTES, MAX_SCHEMA_VALUES, MAX_TOOLS, TextGrammar, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::{list_at, read_at};
use crate::dialects::conversation;
use crate::dialects::hosted::{self, Omitted};
use crate::error::{ApiError, TOO_LONG};

/// What the model calls the client's tool search.
pub const SEARCH: &str = "tool_search";
/// The one parameter of a custom tool.
pub const INPUT: &str = "input";

/// How the types of OpenAI's own tools begin.
const HOSTED: [&str; 13] = [
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video",
    "web_search",
];

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    Custom,
    Search,
}

/// A tool as the request gave it.
#[derive(Clone)]
pub struct Origin {
    /// Where it lies, such as `tools[1].tools[0]`.
    pub param: String,
    pub kind: ToolKind,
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

#[derive(Clone, Copy, Deserialize)]
struct Namespace<'a> {
    name: &'a str,
    description: Option<&'a str>,
}

#[derive(Deserialize)]
struct Custom {
    name: String,
    description: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Format {
    Text,
    Grammar { syntax: Syntax, definition: String },
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Syntax {
    Lark,
    Regex,
}

/// What the model is offered.
#[derive(Default)]
pub struct Toolbox {
    pub tools: Vec<Tool>,
    /// One for each.
    pub origins: Vec<Origin>,
    pub omitted: Omitted,
    /// Each function of a namespace gets a copy of its name and description, which is counted before it is made.
    num_copied_bytes: usize,
}

/// Some tools, and where they lie.
struct Shelf<'a> {
    param: String,
    tools: &'a [Value],
    /// Whether a search found them. It may find one again.
    is_found: bool,
}

impl Toolbox {
    /// The request's `offered` tools, and those that its `items` add.
    pub fn read(offered: &[Value], items: &[Value]) -> Result<Self, ApiError> {
        let mut shelves = vec![Shelf { param: "tools".into(), tools: offered, is_found: false }];
        for (index, item) in items.iter().enumerate() {
            let is_found = item["type"] == "tool_search_output";
            if is_found || item["type"] == "additional_tools" {
                let param = format!("input[{index}].tools");
                shelves.push(Shelf { tools: list_at(&param, item.get("tools"))?, param, is_found });
            }
        }
        let all = || shelves.iter().flat_map(|shelf| shelf.tools);
        let num_values: usize = all().map(count_values).sum();
        if num_values > MAX_SCHEMA_VALUES {
            let message =
                format!("the tools have {num_values} JSON values, and the limit is {MAX_SCHEMA_VALUES}");
            return Err(ApiError::bad_request("schema_too_large", "tools", message));
        }

        // Only the client can search here. If it does not, the model must see the deferred tools from the start.
        let can_search = all().any(is_clients_search);
        let (mut shown, mut names) = (Vec::new(), HashSet::new());
        for shelf in &shelves {
            for (index, tool) in shelf.tools.iter().enumerate() {
                let (namespace, members) = members(format!("{}[{index}]", shelf.param), tool)?;
                for (param, tool) in members {
                    if shelf.is_found || !can_search || tool["defer_loading"] != true {
                        let is_new = names.insert((namespace.map(|it| it.name), tool["name"].as_str()));
                        shown.extend((is_new || !shelf.is_found).then_some((param, namespace, tool)));
                    }
                }
            }
        }
        if shown.iter().filter(|(.., tool)| !tool["type"].as_str().is_some_and(is_hosted)).count() > MAX_TOOLS
        {
            let message = format!("there are more functions than the limit of {MAX_TOOLS}");
            return Err(ApiError::bad_request("array_above_max_length", "tools", message));
        }
        let mut toolbox = Self::default();
        shown.into_iter().try_for_each(|(param, namespace, tool)| toolbox.add(param, namespace, tool))?;
        Ok(toolbox)
    }

    fn add(&mut self, param: String, namespace: Option<Namespace>, tool: &Value) -> Result<(), ApiError> {
        self.num_copied_bytes += namespace.map_or(0, |it| it.name.len() + it.description.map_or(0, str::len));
        let (kind, mut function) = match read_at::<Kind>(&param, tool)?.kind {
            "function" => (ToolKind::Function, conversation::function(read_at(&param, tool)?)),
            "custom" => (ToolKind::Custom, custom(&param, read_at(&param, tool)?)?),
            _ if is_clients_search(tool) => (ToolKind::Search, search(tool)),
            kind if is_hosted(kind) => return self.omitted.add(&param, kind),
            kind => {
                let reason = format!("it is `{kind:.40}`; use function, custom, namespace or tool_search");
                return Err(ApiError::unsupported(format!("{param}.type"), reason));
            }
        };
        self.num_copied_bytes += function.text_pattern.as_ref().map_or(0, String::len);
        if self.num_copied_bytes > MAX_PROMPT_BYTES {
            let message = format!(
                "with a namespace's description beside each of its functions, and with grammars written out, the tools \
                 pass the limit of {MAX_PROMPT_BYTES} bytes; shorten them"
            );
            return Err(ApiError::bad_request(TOO_LONG, param, message));
        }

        let origin =
            Origin { param, kind, namespace: namespace.map(|it| it.name.to_owned()), name: function.name };
        function.name = origin.qualified_name();
        function.description =
            conversation::joined(namespace.and_then(|it| it.description), function.description.as_deref());
        self.tools.push(function);
        self.origins.push(origin);
        Ok(())
    }

    /// `tool_choice` names a tool without its namespace.
    pub fn choice(&self, choice: Option<&Value>) -> Result<ToolChoice, ApiError> {
        let Some(choice) = choice else { return Ok(ToolChoice::Auto) };
        let hosted_kind =
            |choice: &Value| choice["type"].as_str().filter(|kind| is_hosted(kind)).map(str::to_owned);
        let has_search = self.origins.iter().any(|origin| origin.kind == ToolKind::Search);
        let as_function = |choice: &Value| match choice["type"].as_str() {
            Some(SEARCH) if has_search => json!({"type": "function", "name": SEARCH}),
            Some("custom") => json!({"type": "function", "name": choice["name"]}),
            _ => choice.clone(),
        };
        let mut choice = as_function(choice);
        if let Some(kind) = hosted_kind(&choice) {
            return Err(hosted::forced(&kind));
        }
        if let Some(Value::Array(allowed)) = choice.get_mut("tools") {
            *allowed = allowed.iter().map(as_function).filter(|it| hosted_kind(it).is_none()).collect();
        }

        let mut choice =
            conversation::tool_choice(Some(read_at::<api::ToolChoice>("tool_choice", &choice)?))?;
        let names = match &mut choice {
            ToolChoice::Function(name) => std::slice::from_mut(name),
            ToolChoice::Allowed { names, .. } => names,
            ToolChoice::Auto | ToolChoice::None | ToolChoice::Required => &mut [],
        };
        // A longer list is refused later.
        for name in names.iter_mut().take(MAX_TOOLS) {
            let matches = self.origins.iter().filter(|origin| origin.name == *name);
            if let Some(origin) = matches.min_by_key(|origin| origin.namespace.is_some()) {
                *name = origin.qualified_name();
            }
        }
        Ok(choice)
    }
}

type Members<'a> = Vec<(String, &'a Value)>;

/// Those of a namespace, or else the tool itself, each with where it lies.
fn members(param: String, tool: &Value) -> Result<(Option<Namespace<'_>>, Members<'_>), ApiError> {
    if tool["type"] != "namespace" {
        return Ok((None, vec![(param, tool)]));
    }
    let members = list_at(&format!("{param}.tools"), tool.get("tools"))?.iter().enumerate();
    Ok((
        Some(read_at(&param, tool)?),
        members.map(|(index, tool)| (format!("{param}.tools[{index}]"), tool)).collect(),
    ))
}

/// What the model is told of a search's result.
pub fn describe_found(param: &str, tools: Option<&Value>) -> Result<String, ApiError> {
    let mut names = Vec::new();
    for (index, tool) in list_at(param, tools)?.iter().enumerate().take(MAX_TOOLS) {
        let (namespace, members) = members(format!("{param}[{index}]"), tool)?;
        // A longer name is refused later.
        let namespace = namespace.map(|it| format!("{:.128}", it.name));
        let own_names = members.iter().filter_map(|(_, tool)| tool["name"].as_str());
        names.extend(own_names.map(|name| qualified_name(namespace.as_deref(), name)));
    }
    Ok(if names.is_empty() {
        "No tool was found.".into()
    } else {
        format!("These tools are loaded: {}", names.join(", "))
    })
}

fn is_hosted(kind: &str) -> bool {
    HOSTED.iter().any(|hosted| kind.starts_with(hosted))
}

fn is_clients_search(tool: &Value) -> bool {
    tool["type"] == SEARCH && tool["execution"] == "client"
}

fn search(tool: &Value) -> Tool {
    let description = tool["description"].as_str().map(str::to_owned);
    Tool { name: SEARCH.into(), description, parameters: tool.get("parameters").cloned(), ..Tool::default() }
}

fn custom(param: &str, Custom { name, description, format }: Custom) -> Result<Tool, ApiError> {
    let (note, grammar) = match format {
        None | Some(Format::Text) => ("The tool's whole input, as plain text.".to_owned(), None),
        Some(Format::Grammar { syntax: Syntax::Lark, definition }) => (
            format!("Plain text that follows this Lark grammar:\n{definition}"),
            Some(TextGrammar::Lark(definition)),
        ),
        Some(Format::Grammar { syntax: Syntax::Regex, definition }) => (
            format!("Plain text that matches this regex: {definition}"),
            Some(TextGrammar::Regex(definition)),
        ),
    };
    let text_pattern = grammar.map(|grammar| grammar.to_pattern()).transpose();
    let text_pattern =
        text_pattern.map_err(|reason| ApiError::invalid(format!("{param}.format.definition"), reason))?;
    let parameters = json!({
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": note}},
        "required": [INPUT],
        "additionalProperties": false,
    });
    Ok(Tool { name, description, parameters: Some(parameters), strict: true, text_pattern })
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
