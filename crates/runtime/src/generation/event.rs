//! What a job gives.

use std::sync::Arc;

use pavio_api::FinishReason;

use super::{ScoredToken, Token};

/// A piece of one choice. With several prompts, choices count through the first prompt's, then the second's.
pub struct Event {
    pub choice: usize,
    pub piece: Piece,
}

/// A choice gives `Started` first and `Finished` last.
pub enum Piece {
    /// The prompt has been read. `echo` gives it, if the job asked for it.
    Started {
        echo: Option<Arc<EchoedPrompt>>,
        num_tokens: usize,
        num_cached_tokens: usize,
    },
    Reasoning(String),
    /// The text is empty only if the tokens have none.
    Text {
        text: String,
        tokens: Vec<ScoredToken>,
    },
    CallStart {
        index: usize,
        id: String,
        name: String,
    },
    CallArguments {
        index: usize,
        text: String,
    },
    Finished {
        reason: FinishReason,
        stop_string: Option<String>,
    },
}

pub struct EchoedPrompt {
    pub text: String,
    /// Empty unless the job asked for the prompt's log-probabilities. The first token has none.
    pub first_token: Option<Token>,
    pub tokens: Vec<ScoredToken>,
}
