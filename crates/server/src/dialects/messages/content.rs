//! Converts a request's system prompt and its messages' blocks to a conversation.

use pavio_chat::{Message, Role, ToolCall, json};
use serde::Deserialize;
use serde_json::Value;

use super::tools::Change;
use crate::body::{Body, list_at, read_at};
use crate::dialects::conversation::TEXT_ONLY;
use crate::error::ApiError;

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
            let text = history.text_of("system", system)?;
            let after_billing =
                text.strip_prefix(BILLING_LINE).map(|rest| rest.split_once('\n').map_or("", |it| it.1));
            history.add_text(Role::System, after_billing.unwrap_or(&text));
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
                let text = self.text_of_block(block)?;
                self.add_text(role, &text);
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

    fn add_text(&mut self, role: Role, text: &str) {
        if role != Role::System || !text.is_empty() {
            let content = &mut self.open(role).content;
            content.extend([if content.is_empty() { "" } else { "\n" }, text]);
        }
    }

    fn add_result(&mut self, block: &Block<'a>) -> Result<(), ApiError> {
        let result: ToolResult = read_at(&block.param, block.value)?;
        let mut text = match block.field("content") {
            Ok((param, content)) if !content.is_null() => self.text_of(&param, content)?,
            _ => String::new(),
        };
        // Templates have no place for the flag.
        if result.is_error == Some(true) || result.status.as_deref() == Some("failed") {
            text.insert_str(0, "Error: ");
        }
        self.messages
            .push(Message { tool_call_id: Some(result.tool_use_id), ..Message::new(Role::Tool, text) });
        Ok(())
    }

    fn text_of(&mut self, param: &str, content: &'a Value) -> Result<String, ApiError> {
        let blocks = Block::all(param, content)?;
        Ok(blocks.iter().map(|block| self.text_of_block(block)).collect::<Result<Vec<_>, _>>()?.join("\n"))
    }

    fn text_of_block(&mut self, block: &Block<'a>) -> Result<String, ApiError> {
        let headed = |fields: [&str; 2], text: String| {
            let lines = fields.into_iter().filter_map(|field| block.value[field].as_str());
            Vec::from_iter(lines.chain([&*text])).join("\n")
        };
        match (block.kind, block.value["source"]["type"].as_str()) {
            ("", _) if block.value.is_string() => read_at(&block.param, block.value),
            ("text", _) => block.text("text").map(str::to_owned),
            ("document", Some("text")) => Ok(headed(["title", "context"], block.text("source.data")?.into())),
            ("document", Some("content")) => {
                let (param, content) = block.field("source.content")?;
                Ok(headed(["title", "context"], self.text_of(&param, content)?))
            }
            ("search_result", _) => {
                let (param, content) = block.field("content")?;
                Ok(headed(["title", "source"], self.text_of(&param, content)?))
            }
            ("tool_reference", _) => {
                let name = block.text("tool_name")?;
                self.tool_changes.push(Change::Load(name));
                Ok(format!("The tool {name} is loaded."))
            }
            ("image" | "document", _) => Err(ApiError::unsupported(&block.param, TEXT_ONLY)),
            (kind, _) => Err(ApiError::unsupported(
                &block.param,
                format!("this server reads no `{kind:.40}` block here"),
            )),
        }
    }
}
