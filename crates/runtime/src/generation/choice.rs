//! Turns one choice's tokens into pieces of a reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pavio_api::FinishReason;
use pavio_chat::{Chat, Delta, Parser};
use pavio_engine::{self as engine, TokenId};
use rand::distr::{Alphanumeric, SampleString};

use super::logprobs::Unsent;
use super::{Piece, ScoredToken};

pub struct ChoiceReader {
    parser: Parser,
    /// The job's own, which are no part of the text.
    stop_tokens: Vec<TokenId>,
    /// Set if its grammar could go no further.
    pub is_cut_off: Arc<AtomicBool>,
    unsent: Unsent,
    num_tokens: usize,
    is_finished: bool,
}

impl ChoiceReader {
    pub fn new(parser: Parser, stop_tokens: Vec<TokenId>) -> Self {
        Self {
            parser,
            stop_tokens,
            is_cut_off: Arc::default(),
            unsent: Unsent::default(),
            num_tokens: 0,
            is_finished: false,
        }
    }

    pub fn push(&mut self, chat: &Chat, id: TokenId, logprobs: Option<engine::Logprobs>) -> Vec<Piece> {
        self.num_tokens += 1;
        if self.stop_tokens.contains(&id) {
            return Vec::new();
        }
        if let Some(logprobs) = logprobs {
            self.unsent.push(ScoredToken::new(chat, id, logprobs));
        }
        self.parser.push(id).into_iter().map(|delta| self.piece(delta)).collect()
    }

    pub fn finish(&mut self, reason: engine::FinishReason) -> Vec<Piece> {
        self.is_finished = true;
        let mut pieces: Vec<_> = self.parser.finish().into_iter().map(|delta| self.piece(delta)).collect();
        let reason = if reason == engine::FinishReason::Length {
            // No stop token or stop string is among these, so they belong to the answer though they gave no text.
            let tokens = self.unsent.take_rest();
            if !tokens.is_empty() {
                pieces.push(Piece::Text { text: String::new(), tokens });
            }
            FinishReason::Length
        } else if reason == engine::FinishReason::StopToken && self.is_cut_off.load(Ordering::Relaxed) {
            FinishReason::Length
        } else if self.parser.num_calls() > 0 {
            FinishReason::ToolCalls
        } else {
            FinishReason::Stop
        };
        pieces.push(Piece::Finished { reason, stop_string: self.parser.stop_string().map(str::to_owned) });
        pieces
    }

    fn piece(&mut self, delta: Delta) -> Piece {
        if !matches!(delta, Delta::Content(_)) {
            self.unsent.leave_answer();
        }
        match delta {
            Delta::Content(text) => Piece::Text { tokens: self.unsent.take_through(&text), text },
            Delta::Reasoning(text) => Piece::Reasoning(text),
            Delta::CallStart { index, name } => {
                let id = format!("call_{}", Alphanumeric.sample_string(&mut rand::rng(), 24));
                Piece::CallStart { index, id, name }
            }
            Delta::CallArguments { index, text } => Piece::CallArguments { index, text },
        }
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn num_tokens(&self) -> usize {
        self.num_tokens
    }

    pub fn num_reasoning_tokens(&self) -> usize {
        self.parser.num_reasoning_tokens()
    }
}
