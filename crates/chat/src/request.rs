//! What a caller asks for, in the one shape that every HTTP dialect converts to.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::Cancellation;

/// A conversation to continue, and what the reply may be.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Whether the reply is the rest of the last message, which is an assistant's text.
    pub continues_last: bool,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// `None` allows several calls in one reply.
    pub parallel_tool_calls: Option<bool>,
    pub response_format: ResponseFormat,
    /// Ignored by a model that does not reason.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// The most tokens of reasoning, in place of the effort's.
    pub reasoning_budget: Option<usize>,
    /// More variables for the template, such as `enable_thinking`.
    pub template_kwargs: Map<String, Value>,
    /// Strings that end the answer. They do not apply inside reasoning or a call.
    pub stop: Vec<String>,
    /// A prompt far past this many tokens is refused before it is tokenized whole. The caller checks the rest.
    pub max_context: Option<usize>,
    /// Tokenized turns and compiled grammars are shared only between requests with the same scope.
    pub cache_scope: Vec<u8>,
    pub cancellation: Cancellation,
}

impl Conversation {
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| &message.images)
    }

    pub fn images_mut(&mut self) -> impl Iterator<Item = &mut Image> {
        self.messages.iter_mut().flat_map(|message| &mut message.images)
    }

    pub(crate) fn reasoning_budget(&self) -> usize {
        self.reasoning_budget
            .unwrap_or(self.reasoning_effort.unwrap_or(ReasoningEffort::Medium).budget_tokens())
    }

    /// The tools that the prompt lists. A model that sees tools which it may not call writes broken calls in place of
    /// an answer.
    pub(crate) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Also the `developer` role.
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    /// Text parts joined. Empty for a null content.
    pub content: String,
    /// In their order.
    pub images: Vec<Image>,
    /// A participant's name.
    pub name: Option<String>,
    /// What an assistant thought before this message.
    pub reasoning: Option<String>,
    /// The calls that an assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Adds another's text and images. Where two texts meet, a line break parts them.
    pub fn append(&mut self, more: Self) {
        let ends_in_image = self.images.last().is_some_and(|last| last.offset == self.content.len());
        let starts_with_image = more.images.first().is_some_and(|first| first.offset == 0);
        if !(self.content.is_empty() || ends_in_image || starts_with_image) {
            self.content.push('\n');
        }
        let start = self.content.len();
        self.images
            .extend(more.images.into_iter().map(|image| Image { offset: start + image.offset, ..image }));
        self.content += &more.content;
    }

    pub fn prepend(&mut self, text: &str) {
        self.content.insert_str(0, text);
        self.images.iter_mut().for_each(|image| image.offset += text.len());
    }
}

/// An image in a message.
#[derive(Clone, Debug)]
pub struct Image {
    /// The bytes of its message's text that come before it.
    pub offset: usize,
    /// The field of the request that gave it.
    pub param: String,
    pub source: ImageSource,
    /// Whether few tokens will do.
    pub is_coarse: bool,
    /// What the template writes for it, and what stands there in the prompt. Its model fills in both.
    pub marker: &'static str,
    pub text: String,
}

#[derive(Clone, Debug)]
pub enum ImageSource {
    Bytes(Arc<[u8]>),
    /// These two are yet to be read.
    Url(String),
    File(String),
}

/// A call made earlier in the conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object as text. Anything else is tolerated, since a call may have been cut off.
    pub arguments: String,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON Schema of the arguments. `None` is a function without any.
    pub parameters: Option<Value>,
    /// Refuse a schema keyword that cannot be enforced, where the default is to relax it.
    pub strict: bool,
    /// For a function of one string: what that must match. The prompt does not show it.
    pub text_pattern: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    /// Exactly one call, to the function of this name.
    Function(String),
    /// Calls only to these functions, though the prompt lists all.
    Allowed {
        names: Vec<String>,
        required: bool,
    },
}

impl ToolChoice {
    pub(crate) fn allows(&self, tool: &Tool) -> bool {
        match self {
            Self::Auto | Self::Required => true,
            Self::None => false,
            Self::Function(name) => *name == tool.name,
            Self::Allowed { names, .. } => names.contains(&tool.name),
        }
    }

    pub(crate) fn requires_call(&self) -> bool {
        matches!(self, Self::Required | Self::Function(_) | Self::Allowed { required: true, .. })
    }
}

#[derive(Clone, Debug, Default)]
pub enum ResponseFormat {
    #[default]
    Text,
    JsonObject,
    /// `strict` refuses a keyword that cannot be enforced, where the default is to relax it.
    JsonSchema {
        schema: Value,
        strict: bool,
    },
    Grammar(TextGrammar),
}

/// What a whole text must follow.
#[derive(Clone, Debug)]
pub enum TextGrammar {
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
    Gbnf(String),
}

/// How long a reasoning model may think. Parses from the API's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    /// `xhigh` or `max`.
    Highest,
}

impl ReasoningEffort {
    /// What a template may call this effort, the nearest first.
    pub(crate) fn template_names(self) -> &'static [&'static str] {
        match self {
            Self::None => &["none", "minimal", "low"],
            Self::Minimal => &["minimal", "low", "medium", "high"],
            Self::Low => &["low", "medium", "high"],
            Self::Medium => &["medium", "high"],
            Self::High => &["high", "xhigh"],
            Self::Highest => &["xhigh", "high"],
        }
    }

    /// The least that allows so many tokens.
    pub fn for_budget(num_tokens: usize) -> Self {
        let efforts = [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High];
        efforts.into_iter().find(|effort| effort.budget_tokens() >= num_tokens).unwrap_or(Self::Highest)
    }

    pub(crate) fn budget_tokens(self) -> usize {
        match self {
            Self::None => 0,
            Self::Minimal => 128,
            Self::Low => 1024,
            Self::Medium => 8192,
            Self::High => 32768,
            Self::Highest => usize::MAX,
        }
    }
}

impl std::str::FromStr for ReasoningEffort {
    type Err = crate::RequestError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "none" => Ok(Self::None),
            "minimal" => Ok(Self::Minimal),
            "low" => Ok(Self::Low),
            "medium" => Ok(Self::Medium),
            "high" => Ok(Self::High),
            "xhigh" | "max" => Ok(Self::Highest),
            _ => Err(crate::RequestError::invalid(
                "reasoning_effort",
                "the reasoning effort must be none, minimal, low, medium, high, xhigh or max",
            )),
        }
    }
}
