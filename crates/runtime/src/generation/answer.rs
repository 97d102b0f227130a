//! A choice's pieces, joined.

use std::sync::Arc;

use pavio_api::{FinishReason, ToolCall};

use super::{EchoedPrompt, Event, Piece, ScoredToken};

#[derive(Default)]
pub struct Answer {
    pub prompt: Option<Arc<EchoedPrompt>>,
    pub reasoning: String,
    pub text: String,
    pub tokens: Vec<ScoredToken>,
    pub calls: Vec<ToolCall>,
    pub finish_reason: Option<FinishReason>,
}

impl Answer {
    pub fn add(&mut self, piece: Piece) {
        match piece {
            Piece::Started { echo, .. } => self.prompt = echo,
            Piece::Reasoning(text) => self.reasoning.push_str(&text),
            Piece::Text { text, tokens } => {
                self.text.push_str(&text);
                self.tokens.extend(tokens);
            }
            Piece::CallStart { id, name, .. } => self.calls.push(ToolCall::new(id, name, "")),
            Piece::CallArguments { index, text } => self.calls[index].function.arguments.push_str(&text),
            Piece::Finished { reason, .. } => self.finish_reason = Some(reason),
        }
    }
}

/// Those of a job's choices, in order.
#[derive(Default)]
pub struct Answers(pub Vec<Answer>);

impl Answers {
    pub fn add(&mut self, Event { choice, piece }: Event) {
        if choice >= self.0.len() {
            self.0.resize_with(choice + 1, Answer::default);
        }
        self.0[choice].add(piece);
    }
}
