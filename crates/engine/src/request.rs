//! What a caller asks of the engine, and what comes back. Everything here is token ids: the engine knows no text.

use std::sync::Arc;

pub use pavio_kernels::Logprobs;
use pavio_model::Adapter;

use crate::ImageRun;

/// An index into the model's vocabulary.
pub type TokenId = u32;

/// How the next token is drawn. Bias and penalties apply first, then the constraint's mask, the temperature,
/// `top_k`, `top_p` and `min_p`, in that order.
#[derive(Clone, Debug)]
pub struct SamplingParams {
    /// 0 picks the likeliest token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub min_p: f32,
    /// Subtracted from a logit once for each time the token was generated.
    pub frequency_penalty: f32,
    /// Subtracted from a logit if the token was generated at all.
    pub presence_penalty: f32,
    /// Divides positive and multiplies negative logits of tokens in the prompt or the output. 1 is off.
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(TokenId, f32)>,
    pub seed: u64,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// Limits which tokens may come next. It runs on the engine thread, while the device computes the step.
pub trait TokenConstraint: Send {
    /// False while `allowed` would keep the other sequences waiting. The choice then sits out the draw, and is asked
    /// again in the next step.
    fn is_ready(&mut self) -> bool {
        true
    }

    /// The allowed tokens, bit `id % 32` of word `id / 32`, or `None` if all are. Missing words are zero.
    /// A constraint ends its choice by allowing only stop tokens.
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String>;

    /// Records the token that was drawn. It is not called for a stop token.
    fn accept(&mut self, token: TokenId) -> Result<(), String>;

    /// The tokens that must come next, or none if there is a choice. It consumes nothing: the engine calls `accept`
    /// for each, without `allowed`, and spends no step on them.
    fn forced(&mut self) -> Result<Vec<TokenId>, String> {
        Ok(Vec::new())
    }

    /// Whether the reply calls a tool, so that its conversation will come back with the result.
    fn awaits_result(&self) -> bool {
        false
    }
}

/// Ends a choice for a reason that only the caller can see, such as a stop string. It runs on the engine thread.
pub trait StopCheck: Send {
    fn stops_after(&mut self, token: TokenId) -> bool;
}

/// What governs one of a request's `n` continuations.
#[derive(Default)]
pub struct ChoiceRules {
    pub constraint: Option<Box<dyn TokenConstraint>>,
    pub stop_check: Option<Box<dyn StopCheck>>,
}

/// Where later prompts are likely to part from this one. It changes what a model with recurrent layers caches, and no
/// output.
#[derive(Clone, Copy, Debug, Default)]
pub struct PromptOutline {
    /// The tokens of the system prompt and the tools, which other conversations start with too.
    pub preamble_len: usize,
    /// Whether it ends in a tool's result, and not in what a user wrote.
    pub continues_turn: bool,
}

/// A prompt and how to continue it.
#[derive(Default)]
pub struct EngineRequest {
    pub prompt: Vec<TokenId>,
    /// Ascending, and all before the prompt's last token.
    pub images: Vec<ImageRun>,
    pub outline: PromptOutline,
    pub choices: Vec<ChoiceRules>,
    pub sampling: SamplingParams,
    /// Clamped to what the context leaves. 0 only reads the prompt.
    pub max_tokens: usize,
    /// Drawing one of these ends the choice with [`FinishReason::StopToken`], after its [`Event::Token`].
    pub stop_tokens: Vec<TokenId>,
    /// Report each token's log-probability with this many of the likeliest alternatives, up to 20.
    pub logprobs: Option<usize>,
    /// Also report them for the prompt, with the first choice. That choice does not read the prefix cache.
    pub prompt_logprobs: bool,
    /// Who asks. Cached blocks and earlier outputs serve only the same scope, and scopes share the engine equally.
    pub cache_scope: Vec<u8>,
    /// Whether it runs only on what the others leave. It takes no place in the queue, so its caller must bound it.
    pub is_background: bool,
    /// From this engine's [`load_adapter`](crate::Engine::load_adapter). `None` is the base model.
    pub adapter: Option<Arc<Adapter>>,
    /// The size of the adapter's own tokenizer, in place of [`EngineOptions::num_tokens`](crate::EngineOptions).
    pub num_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    StopToken,
    StopCheck,
    Length,
}

/// A request's progress. Each choice gives `Started`, any number of `Token`s, then `Finished`, unless `Failed` ends it.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The prompt has been read.
    Started {
        choice: usize,
        /// Prompt tokens that came from the prefix cache.
        num_cached_tokens: usize,
        /// In the first choice, if asked for: one for each prompt token but the first.
        prompt_logprobs: Vec<Logprobs>,
    },
    Token {
        choice: usize,
        id: TokenId,
        logprobs: Option<Logprobs>,
    },
    Finished {
        choice: usize,
        reason: FinishReason,
    },
    /// The choice's constraint or the device failed.
    Failed {
        choice: usize,
        message: String,
    },
}

/// Why a request was not queued.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    #[error("the prompt is empty; send at least one token")]
    EmptyPrompt,
    #[error("the prompt has {prompt_tokens} tokens, but the context holds {max_context}, the reply included")]
    PromptTooLong { prompt_tokens: usize, max_context: usize },
    #[error("the prompt holds token id {id}, but the vocabulary has {vocab_size} tokens")]
    UnknownPromptToken { id: TokenId, vocab_size: usize },
    #[error("logit_bias holds token id {id}, but the vocabulary has {vocab_size} tokens")]
    UnknownBiasToken { id: TokenId, vocab_size: usize },
    #[error("the queue of {max_queue} requests is full, and this key has its share of it; try again shortly")]
    QueueFull { max_queue: usize },
    #[error("the engine has stopped after a device error; restart the server")]
    Stopped,
}

/// Why an adapter was not loaded. The engine serves on as before.
#[derive(Debug, thiserror::Error)]
pub enum AdapterError {
    #[error(transparent)]
    Model(#[from] pavio_model::ModelError),
    #[error("{}", SubmitError::Stopped)]
    Stopped,
}
