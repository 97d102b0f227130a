//! Internal to Pavio: everything between a conversation and token ids, in both directions.
//!
//! [`Chat::prepare`] turns a [`Conversation`] into a prompt and an [`Output`], which makes each choice's
//! [`Constraint`], [`StopCheck`] and [`Parser`].
//!
//! | module | job |
//! |---|---|
//! | `files` | reads a model folder's configuration and templates |
//! | `gguf` | rebuilds the same from a GGUF file's metadata |
//! | `sampling` | the sampling settings that either comes with |
//! | `json` | reads JSON as clients write it, and counts it first |
//! | `check` | whether tokenizer, template and stop tokens agree |
//! | `token_cache` | the tokens of turns already seen |
//! | `vocabulary` | text to tokens and back |
//! | `guard` | keeps special-token text in users' strings as text |
//! | `python` | Python's string methods and `json.dumps`, which templates rely on |
//! | `template` | Jinja as transformers runs it, and what a template can show |
//! | `prompt` | fits a conversation to what its template can show |
//! | `history` | the rewrites of its messages that this takes |
//! | `images` | where its images stand in the prompt |
//! | `aid` | help with tools for a small model, if its catalog entry asks |
//! | `format` | one description of each tool-call format |
//! | `framing` | how each model sets its reasoning apart |
//! | `validate` | the limits on a request |
//! | `cancellation` | ends the work on a request whose client has left |
//! | `overlong` | refuses a huge prompt before it is tokenized whole |
//! | `grammar` | schemas and formats to llguidance grammars, cached, within limits on work and memory |
//! | `output` | one state machine that parses the reply and tells the constraint where it is |

mod aid;
mod cancellation;
mod check;
mod error;
mod files;
mod format;
mod framing;
mod gguf;
mod grammar;
mod guard;
mod history;
mod images;
pub mod json;
mod output;
mod overlong;
mod prompt;
mod python;
mod request;
mod sampling;
mod template;
mod token_cache;
mod validate;
mod vocabulary;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

pub use cancellation::Cancellation;
pub use check::{Finding, Level};
pub use error::{ConstraintError, LoadError, Overflow, RequestError};
pub use format::ToolFormat;
pub use images::MAX_IMAGES;
pub use output::{Constraint, Delta, Output, Parser, StopCheck};
pub use request::{
    Conversation, Image, ImageSource, Message, ReasoningEffort, ResponseFormat, Role, TextGrammar, Tool,
    ToolCall, ToolChoice,
};
pub use sampling::SamplingDefaults;
pub use template::Template;
pub use validate::{MAX_PROMPT_BYTES, MAX_SCHEMA_VALUES, MAX_TOOLS};

use files::ModelFiles;
use gguf::Gguf;
use grammar::{CallRules, Compiler};
use output::{Calls, Plan, Reasoning, Start, ThinkTokens};
use prompt::{Prompter, TurnEnd};
use token_cache::TokenCache;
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
    files: ModelFiles,
    token_cache: TokenCache,
    vocabulary: Arc<Vocabulary>,
    compiler: Compiler,
    /// `None` for a base model.
    prompter: Option<Prompter>,
    /// `None` for a model that does not reason.
    think_tokens: Option<Arc<ThinkTokens>>,
    template_variables: Map<String, Value>,
    /// The instructions of the aid, if it is on.
    tool_aid: Option<String>,
}

/// A request, ready for the engine.
pub struct Prepared {
    pub prompt: Vec<TokenId>,
    /// The conversation's images, by their numbers, as the prompt has them.
    pub image_order: Vec<usize>,
    pub output: Output,
}

impl Chat {
    pub fn load(folder: &Path, options: &Options) -> Result<Self, LoadError> {
        let mut files = ModelFiles::read(folder)?;
        files.replace_template(options.template.as_deref())?;
        let vocabulary = read_vocabulary(folder, &files)?;
        Self::new(files, vocabulary, options.tool_format)
    }

    /// `metadata` holds the keys and values of the GGUF file at `path`.
    pub fn from_gguf(
        path: &Path,
        metadata: &Map<String, Value>,
        options: &Options,
    ) -> Result<Self, LoadError> {
        let gguf = Gguf::new(metadata).map_err(|reason| LoadError::file(path, reason))?;
        let mut files = gguf.files();
        files.sampling =
            SamplingDefaults::of_gguf(metadata).map_err(|reason| LoadError::file(path, reason))?;
        files.replace_template(options.template.as_deref())?;
        let tokenizer = gguf.tokenizer_json().map_err(|reason| LoadError::file(path, reason))?;
        let vocabulary = Vocabulary::new(tokenizer, &files).map_err(|error| LoadError::file(path, error))?;
        Self::new(files, vocabulary, options.tool_format)
    }

    /// For the adapter in `folder`, whose own files come before those of this model. `None` if they change nothing.
    pub fn for_adapter(&self, folder: &Path, options: &Options) -> Result<Option<Self>, LoadError> {
        let mut files = ModelFiles::read(folder)?;
        files.replace_template(options.template.as_deref())?;
        files.fall_back_on(&self.files);
        let vocabulary = if folder.join("tokenizer.json").exists() {
            read_vocabulary(folder, &files)?
        } else {
            let vocabulary =
                self.vocabulary.adapted(&files).map_err(|error| LoadError::file(folder, error))?;
            if let Some(fault) = vocabulary.misplaced(&files).next() {
                return Err(LoadError::file(folder, fault));
            }
            vocabulary
        };
        if let Some(id) = self.vocabulary.first_difference(&vocabulary) {
            let [base, adapter] = [&self.vocabulary, &vocabulary]
                .map(|tokens| String::from_utf8_lossy(tokens.bytes(id)).into_owned());
            return Err(LoadError::OtherBase { folder: folder.to_owned(), id, base, adapter });
        }

        let renders_alike = files.rendering() == self.files.rendering();
        let format = options.tool_format.or(self.tool_format().filter(|_| renders_alike));
        let mut chat = Self::new(files, vocabulary, format)?;
        if renders_alike {
            chat.set_template_variables(self.template_variables.clone());
        }
        let is_same = renders_alike
            && chat.tool_format() == self.tool_format()
            && chat.sampling_defaults() == self.sampling_defaults()
            && chat.vocabulary.is_same(&self.vocabulary);
        Ok((!is_same).then_some(chat))
    }

    fn new(
        files: ModelFiles,
        mut vocabulary: Vocabulary,
        format: Option<ToolFormat>,
    ) -> Result<Self, LoadError> {
        let prompter = Prompter::new(&files, format, &mut vocabulary)?;
        let framing = prompter.as_ref().and_then(Prompter::framing);
        let think_tokens = framing.map(|framing| Arc::new(ThinkTokens::new(framing, &vocabulary)));
        let vocabulary = Arc::new(vocabulary);
        let compiler = Compiler::new(vocabulary.clone());
        Ok(Self {
            files,
            token_cache: TokenCache::new(),
            vocabulary,
            compiler,
            prompter,
            think_tokens,
            template_variables: Map::new(),
            tool_aid: None,
        })
    }

    /// Defaults for the template, which a request's reasoning effort and its own variables override.
    pub fn set_template_variables(&mut self, variables: Map<String, Value>) {
        self.template_variables = variables;
    }

    pub fn set_tool_aid(&mut self, instructions: Option<String>) {
        self.tool_aid = instructions;
    }

    /// Rewrites a request for a model that needs help with tools, and leaves it alone for any other.
    pub fn apply_tool_aid(&self, request: &mut Conversation) {
        if let Some(instructions) = &self.tool_aid {
            aid::apply(instructions, request);
        }
    }

    /// The SHA-256, in hexadecimal, of the templates, their variables, the tool format and the aid. `None` without a
    /// template.
    pub fn template_fingerprint(&self) -> Option<String> {
        let mut described = vec![self.files.rendering(), self.tool_format()?.to_string().into()];
        if !self.template_variables.is_empty() {
            described.push(self.template_variables.clone().into());
        }
        described.extend(self.tool_aid.as_deref().map(Value::from));
        Some(Sha256::digest(json!(described).to_string()).iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Forgets all that requests have left here: their tokenized turns and their compiled schemas.
    pub fn clear_cache(&self) {
        self.token_cache.clear();
        self.compiler.clear_cache();
    }

    /// The tokenizer's size. The model's may be larger.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.len()
    }

    /// Every token that ends a turn, by the configuration, the generation configuration, the tokenizer or the template.
    pub fn stop_tokens(&self) -> &[TokenId] {
        self.vocabulary.stop_tokens()
    }

    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.files.sampling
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

    /// As [`encode`](Self::encode), but gives up early on a text that is far past `max_context` tokens.
    pub fn encode_within(
        &self,
        text: &str,
        add_special_tokens: bool,
        max_context: usize,
    ) -> Result<Vec<TokenId>, RequestError> {
        overlong::refuse(text, 0, max_context, "prompt", |piece| self.encode(piece, false))?;
        self.encode(text, add_special_tokens)
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[TokenId]) -> Result<String, RequestError> {
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= self.vocab_size()) {
            let message = format!("there is no token {id}: the vocabulary has {} tokens", self.vocab_size());
            return Err(RequestError::invalid("tokens", message));
        }
        validate::prompt_size(tokens.iter().map(|&id| self.token_bytes(id).len()).sum(), "tokens")?;
        self.vocabulary
            .decode(tokens)
            .map_err(|error| RequestError::invalid("tokens", format!("cannot decode the tokens: {error}")))
    }

    /// A token's bytes, which may be part of a character. Empty for an id past the tokenizer's size.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// Renders and tokenizes the prompt, and compiles the reply's grammars. Blocking.
    pub fn prepare(&self, request: &Conversation) -> Result<Prepared, RequestError> {
        let Some(prompter) = &self.prompter else {
            let message = "this model has no chat template, so it is probably a base model; use /v1/completions, \
                           or start the server with --chat-template FILE";
            return Err(RequestError::new("no_chat_template", "messages", message));
        };
        validate::request(request)?;
        let mut stop = validate::stop_strings(&request.stop)?;
        if let TurnEnd::Text(marker) = prompter.turn_end() {
            stop.push(marker.clone());
        }
        let (text, image_order) = prompter.render(request, self.template_variables.clone())?;
        let prompt = self.encode_turns(prompter, &text, request)?;

        let calls = self.calls(request, prompter.format())?;
        let must_call = calls.as_ref().is_some_and(|calls| calls.required);
        let answer = if must_call {
            None
        } else {
            self.compiler.answer(&request.response_format, &request.cache_scope, &request.cancellation)?
        };
        let reasoning = self.think_tokens.as_ref().and_then(|tokens| Reasoning::after(&text, tokens));
        // Once an answer has begun, it is too late to think.
        let reasoning = reasoning.filter(|reasoning| reasoning.is_open || !request.continues_last);
        let start = if request.continues_last { Start::WithinTurn } else { Start::Turn };
        let plan = Plan { vocabulary: self.vocabulary.clone(), start, stop, reasoning, answer, calls };
        Ok(Prepared { prompt, image_order, output: Output::new(plan, request.reasoning_budget()) })
    }

    /// Tokenizes only the turns that the request's scope has not sent before.
    fn encode_turns(
        &self,
        prompter: &Prompter,
        text: &str,
        request: &Conversation,
    ) -> Result<Vec<TokenId>, RequestError> {
        let encode = |text: &str| prompter.encode(text, &self.vocabulary);
        let max_context = request.max_context.unwrap_or(usize::MAX);
        let cuts =
            self.vocabulary.turn_boundary().into_iter().flat_map(|boundary| text.match_indices(boundary));
        let (mut prompt, mut start) = (Vec::new(), 0);
        for end in cuts.map(|(at, _)| at).chain([text.len()]) {
            let (turn, num_before) = (&text[start..end], prompt.len());
            self.token_cache.extend(&mut prompt, &request.cache_scope, turn, || {
                request.cancellation.check()?;
                // Past the context, what is left counts as one text, however short its turns are.
                let counted = if num_before > max_context { &text[start..] } else { turn };
                overlong::refuse(counted, num_before, max_context, "messages", encode)?;
                encode(turn)
            })?;
            start = end;
        }
        Ok(prompt)
    }

    /// The output of a raw prompt: text and stop strings, with neither reasoning nor calls.
    /// Blocking, unless the format is `Text`.
    pub fn raw_output(
        &self,
        stop: &[String],
        format: &ResponseFormat,
        cache_scope: &[u8],
        cancellation: &Cancellation,
    ) -> Result<Output, RequestError> {
        let plan = Plan {
            vocabulary: self.vocabulary.clone(),
            start: Start::Raw,
            stop: validate::stop_strings(stop)?,
            reasoning: None,
            answer: self.compiler.answer(format, cache_scope, cancellation)?,
            calls: None,
        };
        Ok(Output::new(plan, 0))
    }

    fn calls(&self, request: &Conversation, format: ToolFormat) -> Result<Option<Calls>, RequestError> {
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
        Ok(Some(Calls {
            grammar: self.compiler.calls(&rules, &request.cache_scope, &request.cancellation)?,
            required: rules.required,
        }))
    }
}

fn read_vocabulary(folder: &Path, files: &ModelFiles) -> Result<Vocabulary, LoadError> {
    Vocabulary::new(files::read_tokenizer(folder)?, files)
        .map_err(|error| LoadError::file(&folder.join("tokenizer.json"), error))
}
