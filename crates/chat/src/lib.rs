//! Internal to Pavio: everything between a conversation and token ids, in both directions.
//!
//! [`Chat::prepare`] turns a [`ChatRequest`] into a prompt and an [`Output`], which makes each choice's
//! [`Constraint`], [`StopCheck`] and [`Parser`].
//!
//! | module | job |
//! |---|---|
//! | `files` | reads a model folder's configuration and templates |
//! | `vocabulary` | text to tokens and back |
//! | `guard` | keeps special-token text in users' strings as text |
//! | `template` | Jinja as transformers runs it, and what a template can show |
//! | `prompt` | fits a conversation to what its template can show |
//! | `format` | one description of each tool-call format |
//! | `validate` | the limits on a request |
//! | `grammar` | schemas and formats to llguidance grammars, cached |
//! | `output` | one state machine that parses the reply and tells the constraint where it is |

mod error;
mod files;
mod format;
mod grammar;
mod guard;
mod output;
mod prompt;
mod request;
mod template;
mod validate;
mod vocabulary;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use error::{ConstraintError, LoadError, RequestError};
pub use format::ToolFormat;
pub use output::{Constraint, Delta, Output, Parser, StopCheck};
pub use request::{ChatRequest, Message, ReasoningEffort, ResponseFormat, Role, Tool, ToolCall, ToolChoice};
pub use template::Template;

use files::ModelFiles;
use grammar::{CallRules, Compiler};
use output::{Calls, Plan, Reasoning, ThinkTokens};
use prompt::Prompter;
use vocabulary::Vocabulary;

/// An index into the model's vocabulary.
pub type TokenId = u32;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A file that replaces the model's own template.
    pub template: Option<PathBuf>,
    /// From the flag, or else the catalog. `None` detects it.
    pub tool_format: Option<ToolFormat>,
}

/// A model's tokenizer, template and grammars.
pub struct Chat {
    vocabulary: Arc<Vocabulary>,
    compiler: Compiler,
    /// `None` for a base model.
    prompter: Option<Prompter>,
    /// `None` for a model that does not reason.
    think_tokens: Option<Arc<ThinkTokens>>,
}

/// A request, ready for the engine.
pub struct Prepared {
    pub prompt: Vec<TokenId>,
    pub output: Output,
}

impl Chat {
    pub fn load(folder: &Path, options: &Options) -> Result<Self, LoadError> {
        let files = ModelFiles::read(folder, options.template.as_deref())?;
        let mut vocabulary = Vocabulary::load(&folder.join("tokenizer.json"), &files)?;
        let prompter = Prompter::new(&files, options.tool_format, &mut vocabulary)?;
        let reasons = prompter.as_ref().is_some_and(|prompter| prompter.reasons(&vocabulary));
        let think_tokens = reasons.then(|| Arc::new(ThinkTokens::new(&vocabulary)));
        let vocabulary = Arc::new(vocabulary);
        Ok(Self { compiler: Compiler::new(vocabulary.clone()), vocabulary, prompter, think_tokens })
    }

    /// The tokenizer's size. The model's may be larger.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.len()
    }

    /// Every token that ends a turn, by the configuration, the generation configuration, the tokenizer or the template.
    pub fn stop_tokens(&self) -> &[TokenId] {
        self.vocabulary.stop_tokens()
    }

    /// `None` for a model without a template.
    pub fn tool_format(&self) -> Option<ToolFormat> {
        self.prompter.as_ref().map(Prompter::format)
    }

    /// Encodes a raw prompt, in which special-token text is special. `add_special_tokens` never doubles a BOS.
    /// Blocking.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, RequestError> {
        validate::prompt_size(text.len(), "prompt")?;
        self.vocabulary
            .encode(text, add_special_tokens)
            .map_err(|error| RequestError::invalid("prompt", format!("cannot tokenize the prompt: {error}")))
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[TokenId]) -> Result<String, RequestError> {
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= self.vocab_size()) {
            let message = format!("there is no token {id}: the vocabulary has {} tokens", self.vocab_size());
            return Err(RequestError::invalid("tokens", message));
        }
        self.vocabulary
            .decode(tokens)
            .map_err(|error| RequestError::invalid("tokens", format!("cannot decode the tokens: {error}")))
    }

    /// A token's bytes, which may be part of a character. Empty for an id past the tokenizer's size.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// Renders and tokenizes the prompt, and compiles the reply's grammars. Blocking.
    pub fn prepare(&self, request: &ChatRequest) -> Result<Prepared, RequestError> {
        let Some(prompter) = &self.prompter else {
            let message = "this model has no chat template, so it is probably a base model; use /v1/completions, \
                           or start the server with --chat-template FILE";
            return Err(RequestError::new("no_chat_template", "messages", message));
        };
        validate::request(request)?;
        let stop = validate::stop_strings(&request.stop)?;
        let text = prompter.render(request)?;
        validate::prompt_size(text.len(), "messages")?;

        let calls = self.calls(request, prompter.format())?;
        let must_call = calls.as_ref().is_some_and(|calls| calls.required);
        let answer = if must_call { None } else { self.compiler.answer(&request.response_format)? };
        let reasoning = self.think_tokens.as_ref().and_then(|tokens| Reasoning::after(&text, tokens));
        let plan =
            Plan { vocabulary: self.vocabulary.clone(), is_chat: true, stop, reasoning, answer, calls };
        let mut output = Output::new(plan, request.reasoning_effort);
        if let Some(max_tokens) = request.max_tokens {
            output.fit_reasoning(max_tokens);
        }
        Ok(Prepared { prompt: prompter.encode(&text, &self.vocabulary)?, output })
    }

    /// The output of a raw prompt: text and stop strings, with neither reasoning nor calls.
    /// Blocking, unless the format is `Text`.
    pub fn plain_output(&self, stop: &[String], format: &ResponseFormat) -> Result<Output, RequestError> {
        let plan = Plan {
            vocabulary: self.vocabulary.clone(),
            is_chat: false,
            stop: validate::stop_strings(stop)?,
            reasoning: None,
            answer: self.compiler.answer(format)?,
            calls: None,
        };
        Ok(Output::new(plan, None))
    }

    fn calls(&self, request: &ChatRequest, format: ToolFormat) -> Result<Option<Calls>, RequestError> {
        let beside_answer = !matches!(request.response_format, ResponseFormat::Text);
        let choice = &request.tool_choice;
        let tools: Vec<_> =
            request.tools.iter().enumerate().filter(|(_, tool)| choice.allows(tool)).collect();
        // A formatted answer leaves no room for a call, so there is then none to forbid.
        if request.tools.is_empty() || (tools.is_empty() && beside_answer) {
            return Ok(None);
        }
        let rules = CallRules {
            format,
            tools,
            required: choice.requires_call(),
            parallel: request.parallel_tool_calls != Some(false)
                && !matches!(choice, ToolChoice::Function(_)),
            beside_answer,
        };
        Ok(Some(Calls { grammar: self.compiler.calls(&rules)?, required: rules.required }))
    }
}
