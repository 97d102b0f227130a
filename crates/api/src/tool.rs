//! Tools that a model may call, and its calls to them.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::lenient;

/// A tool offered to the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tool {
    /// `function`, or the name of a tool that the provider hosts.
    #[serde(rename = "type")]
    pub kind: String,
    /// Set if the kind is `function`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<Function>,
}

impl Tool {
    /// A function whose arguments follow the JSON Schema `parameters`.
    pub fn function(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        let function = Function {
            name: name.into(),
            description: Some(description.into()),
            parameters: Some(parameters),
            strict: None,
        };
        Self { kind: "function".to_owned(), function: Some(function) }
    }
}

/// A function that the caller runs when the model asks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Function {
    /// What the model calls it.
    pub name: String,
    /// What it does, and when to use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// A JSON Schema of its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<Value>,
    /// Whether the server must enforce the whole schema or refuse it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strict: Option<bool>,
}

/// Whether the model calls a tool, and which.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It answers without a call.
    None,
    /// It makes at least one call.
    Required,
    /// It calls the function of this name.
    Function(String),
    /// It decides, but may call only these functions.
    AutoAmong(Vec<String>),
    /// It calls at least one of these functions.
    RequiredAmong(Vec<String>),
}

impl Serialize for ToolChoice {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let named = |name: &String| json!({"type": "function", "function": {"name": name}});
        let among = |mode: &str, names: &[String]| {
            let tools: Vec<_> = names.iter().map(named).collect();
            json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}})
        };
        match self {
            Self::Auto => json!("auto"),
            Self::None => json!("none"),
            Self::Required => json!("required"),
            Self::Function(name) => named(name),
            Self::AutoAmong(names) => among("auto", names),
            Self::RequiredAmong(names) => among("required", names),
        }
        .serialize(output)
    }
}

/// Also reads the Responses API's form, which has the same fields without the nesting.
impl<'de> Deserialize<'de> for ToolChoice {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        fn name(choice: &Value) -> Option<String> {
            let function =
                (choice["type"] == "function").then(|| choice.get("function").unwrap_or(choice))?;
            Some(function["name"].as_str()?.to_owned())
        }
        fn among(choice: &Value) -> Option<ToolChoice> {
            let allowed = choice.get("allowed_tools").unwrap_or(choice);
            let names = allowed["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?;
            match allowed["mode"].as_str()? {
                "auto" => Some(ToolChoice::AutoAmong(names)),
                "required" => Some(ToolChoice::RequiredAmong(names)),
                _ => None,
            }
        }
        let choice = Value::deserialize(input)?;
        match choice.as_str() {
            Some("auto") => Some(Self::Auto),
            Some("none") => Some(Self::None),
            Some("required") => Some(Self::Required),
            _ if choice["type"] == "allowed_tools" => among(&choice),
            _ => name(&choice).map(Self::Function),
        }
        .ok_or_else(|| {
            D::Error::custom("expected \"auto\", \"none\", \"required\", a named function or allowed_tools")
        })
    }
}

/// A model's call to a function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What the result refers to. Some servers leave it empty, or repeat it.
    #[serde(default, deserialize_with = "lenient::text")]
    pub id: String,
    #[serde(rename = "type", default)]
    kind: FunctionKind,
    /// The name and the arguments.
    pub function: FunctionCall,
    /// Every other field. Some providers need theirs sent back with the call.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl ToolCall {
    /// A call whose `arguments` are a JSON object as text.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        let function = FunctionCall { name: name.into(), arguments: arguments.into() };
        Self { id: id.into(), function, ..Self::default() }
    }
}

/// Written as `"function"`, and read from anything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Value", rename_all = "lowercase")]
enum FunctionKind {
    #[default]
    Function,
}

impl From<Value> for FunctionKind {
    fn from(_: Value) -> Self {
        Self::Function
    }
}

/// The function that a call names, and what it passes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FunctionCall {
    /// The function's name.
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub name: String,
    /// A JSON object as text, if the model and the server did well. It may be empty or cut off.
    #[serde(default, deserialize_with = "lenient::text")]
    pub arguments: String,
}

/// A piece of a streamed call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// Which call of the reply it belongs to. Some servers give 0 for all, and tell calls apart by id.
    #[serde(deserialize_with = "lenient::or_default")]
    pub index: usize,
    /// Set in a call's first piece.
    #[serde(deserialize_with = "lenient::optional_text", skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<FunctionKind>,
    /// The name, or more of the arguments.
    #[serde(deserialize_with = "lenient::or_default")]
    pub function: FunctionDelta,
    /// Every other field.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl ToolCallDelta {
    /// A call's first piece.
    pub fn start(index: usize, id: impl Into<String>, name: impl Into<String>) -> Self {
        let function = FunctionDelta { name: Some(name.into()), arguments: String::new() };
        Self { index, id: Some(id.into()), kind: Some(FunctionKind::Function), function, extra: Map::new() }
    }

    /// More of a call's arguments.
    pub fn arguments(index: usize, text: impl Into<String>) -> Self {
        Self { index, function: FunctionDelta { name: None, arguments: text.into() }, ..Self::default() }
    }
}

/// A piece of a streamed call's name and arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FunctionDelta {
    /// Set in a call's first piece.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Text to append to the arguments.
    #[serde(deserialize_with = "lenient::text")]
    pub arguments: String,
}
