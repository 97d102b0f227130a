//! What can go wrong while loading a model's text files, preparing a request and constraining its output.

use std::path::{Path, PathBuf};

use crate::{TokenId, ToolFormat};

/// A model's tokenizer or template cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error("the chat template does not work: {0}; pass another with --chat-template FILE")]
    Template(String),
    #[error(
        "the tool format {0} does not suit this chat template: harmony goes with a template that writes channels, \
         and no other format does; remove --tool-format"
    )]
    OtherChannels(ToolFormat),
    #[error(
        "the adapter in {} was trained on another model: token {id} is {adapter:?} in its tokenizer, but {base:?} in \
         the base's; serve it on the base that its adapter_config.json names",
        folder.display()
    )]
    OtherBase { folder: PathBuf, id: TokenId, base: String, adapter: String },
}

impl LoadError {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// A request that cannot be served as it stands: an HTTP 400, unless its code is [`Self::MEMORY_FULL`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    /// The offending field as Chat Completions names it, such as `tools[0].function.parameters`.
    pub param: String,
    pub code: &'static str,
    pub message: String,
    /// For a prompt that is too long, so that a dialect can say it in its own words.
    pub overflow: Option<Overflow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overflow {
    pub max_context: usize,
    pub num_tokens: usize,
    /// If not, there are more.
    pub is_whole: bool,
}

impl RequestError {
    /// The code of a refusal that waiting mends.
    pub const MEMORY_FULL: &str = "memory_full";

    pub fn new(code: &'static str, param: impl Into<String>, message: impl Into<String>) -> Self {
        Self { param: param.into(), code, message: message.into(), overflow: None }
    }

    /// Agent frameworks match these words to decide that they should shorten the history.
    pub fn too_long(param: &str, overflow: Overflow) -> Self {
        let Overflow { max_context, num_tokens, is_whole } = overflow;
        let bound = if is_whole { "" } else { "at least " };
        let message = format!(
            "This model's maximum context length is {max_context} tokens, the reply included, but the prompt has \
             {bound}{num_tokens} tokens. Shorten it. The server's start-up summary says what bounds its context."
        );
        Self { overflow: Some(overflow), ..Self::new("context_length_exceeded", param, message) }
    }

    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new("invalid_value", param, message)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConstraintError {
    /// What was written so far is valid, but the reply can go no further.
    #[error("the output's grammar has reached a dead end, or its limit on work or memory")]
    Exhausted,
    #[error("the output's grammar did not allow token {0}")]
    NotAllowed(TokenId),
}
