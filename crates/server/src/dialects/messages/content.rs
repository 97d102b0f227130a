//! Converts a request's system prompt and its messages' blocks to a conversation.

use pavio_chat::{ImageSource, Message, Role, ToolCall, json};
use serde::Deserialize;
use serde_json::Value;

use super::tools::Change;
use crate::body::{Body, list_at, read_at};
use crate::dialects::conversation::{self, TEXT_ONLY};
use crate::error::ApiError;
use crate::images;

/// Claude Code opens its system prompt with such a line. It differs in every request, so no prefix would be cached.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct History<'a> {
    pub messages: Vec<Message>,
    /// In their order.
    pub tool_changes: Vec<Change<'a>>,
}

#[derive(Deserialize)]
struct Turn {
    role: Speaker,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    User,
    Assistant,
    System,
}

#[derive(Deserialize)]
struct ToolUse {
    id: String,
    name: String,
}

#[derive(Deserialize)]
struct ToolResult {
    tool_use_id: String,
    is_error: Option<bool>,
    status: Option<String>,
}

/// An item of a content, with where it lies.
struct Block<'a> {
    param: String,
    kind: &'a str,
    value: &'a Value,
}

impl<'a> Block<'a> {
    /// A string is one block, of a kind of its own.
    fn all(param: &str, content: &'a Value) -> Result<Vec<Self>, ApiError> {
        if content.is_string() {
            return Ok(vec![Self { param: param.to_owned(), kind: "", value: content }]);
        }
        let block = |(index, value): (usize, &'a Value)| {
            let block = Self { param: format!("{param}[{index}]"), kind: "", value };
            Ok(Self { kind: block.text("type")?, ..block })
        };
        list_at(param, Some(content))?.iter().enumerate().map(block).collect()
    }

    fn field(&self, name: &str) -> Result<(String, &'a Value), ApiError> {
        let param = format!("{}.{name}", self.param);
        let value = name.split('.').try_fold(self.value, |value, key| value.get(key));
        Ok((param.clone(), value.ok_or_else(|| ApiError::missing(param))?))
    }

    fn text(&self, name: &str) -> Result<&'a str, ApiError> {
        let (param, value) = self.field(name)?;
        read_at(&param, value)
    }
}

impl<'a> History<'a> {
    pub fn read(body: &'a Body) -> Result<Self, ApiError> {
        let mut history = Self::default();
        if let Some(system) = body.get("system") {
            let mut system = history.content_of("system", system)?;
            if system.content.starts_with(BILLING_LINE) && system.images.is_empty() {
                system.content = system.content.split_once('\n').map_or("", |(_, rest)| rest).to_owned();
            }
            history.add_content(Role::System, system);
        }
        for (index, turn) in list_at("messages", body.get("messages"))?.iter().enumerate() {
            let param = format!("messages[{index}]");
            let role = match read_at::<Turn>(&param, turn)?.role {
                Speaker::User => Role::User,
                Speaker::Assistant => Role::Assistant,
                Speaker::System => Role::System,
            };
            let param = format!("{param}.content");
            for block in Block::all(&param, turn.get("content").ok_or_else(|| ApiError::missing(&param))?)? {
                history.add(role, &block)?;
            }
        }
        Ok(history)
    }

    fn add(&mut self, role: Role, block: &Block<'a>) -> Result<(), ApiError> {
        match (role, block.kind) {
            (Role::Assistant, "thinking") => {
                self.open(role).reasoning.get_or_insert_default().push_str(block.text("thinking")?)
            }
            // Only Anthropic can read it.
            (Role::Assistant, "redacted_thinking") => {}
            (Role::Assistant, "tool_use") => {
                let ToolUse { id, name } = read_at(&block.param, block.value)?;
                let arguments = json::to_string(block.field("input")?.1);
                self.open(role).tool_calls.push(ToolCall { id, name, arguments });
            }
            (Role::User, "tool_result") => self.add_result(block)?,
            (_, "tool_addition") => self.tool_changes.push(match block.field("tool.definition") {
                Ok((param, definition)) => Change::Define { param, definition },
                Err(_) => Change::Load(block.text("tool.name")?),
            }),
            (_, "tool_removal") => self.tool_changes.push(Change::Remove(block.text("tool.name")?)),
            _ => {
                let content = self.content_of_block(block)?;
                self.add_content(role, content);
            }
        }
        Ok(())
    }

    /// Neighbouring messages of one role are one turn.
    fn open(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message::new(role, ""));
        }
        self.messages.last_mut().expect("there is one now")
    }

    fn add_content(&mut self, role: Role, content: Message) {
        if role != Role::System || !content.content.is_empty() || !content.images.is_empty() {
            self.open(role).append(content);
        }
    }

    fn add_result(&mut self, block: &Block<'a>) -> Result<(), ApiError> {
        let result: ToolResult = read_at(&block.param, block.value)?;
        let mut message = match block.field("content") {
            Ok((param, content)) if !content.is_null() => self.content_of(&param, content)?,
            _ => Message::default(),
        };
        // Templates have no place for the flag.
        if result.is_error == Some(true) || result.status.as_deref() == Some("failed") {
            message.prepend("Error: ");
        }
        self.messages.push(Message { role: Role::Tool, tool_call_id: Some(result.tool_use_id), ..message });
        Ok(())
    }

    /// A message with only that.
    fn content_of(&mut self, param: &str, content: &'a Value) -> Result<Message, ApiError> {
        let mut joined = Message::default();
        for block in Block::all(param, content)? {
            joined.append(self.content_of_block(&block)?);
        }
        Ok(joined)
    }

    fn content_of_block(&mut self, block: &Block<'a>) -> Result<Message, ApiError> {
        let text = |text: &str| Message::new(Role::User, text);
        let image = |source| conversation::image(block.param.clone(), source, false);
        let headed = |fields: [&str; 2], mut message: Message| {
            let lines = fields.into_iter().filter_map(|field| block.value[field].as_str());
            message.prepend(&String::from_iter(lines.flat_map(|line| [line, "\n"])));
            message
        };
        match (block.kind, block.value["source"]["type"].as_str()) {
            ("", _) if block.value.is_string() => read_at(&block.param, block.value).map(text),
            ("text", _) => block.text("text").map(text),
            ("image", Some("url")) => {
                images::source_of_url(&block.param, block.text("source.url")?).map(image)
            }
            ("image", Some("file")) => Ok(image(ImageSource::File(block.text("source.file_id")?.to_owned()))),
            ("image", _) => images::source_of_base64(&block.param, block.text("source.data")?).map(image),
            ("document", Some("text")) => Ok(headed(["title", "context"], text(block.text("source.data")?))),
            ("document", Some("content")) => {
                let (param, content) = block.field("source.content")?;
                Ok(headed(["title", "context"], self.content_of(&param, content)?))
            }
            ("search_result", _) => {
                let (param, content) = block.field("content")?;
                Ok(headed(["title", "source"], self.content_of(&param, content)?))
            }
            ("tool_reference", _) => {
                let name = block.text("tool_name")?;
                self.tool_changes.push(Change::Load(name));
                Ok(text(&format!("The tool {name} is loaded.")))
            }
            ("document", _) => Err(ApiError::unsupported(&block.param, TEXT_ONLY)),
            (kind, _) => Err(ApiError::unsupported(
                &block.param,
                format!("this server reads no `{kind:.40}` block here"),
            )),
        }
    }
}
