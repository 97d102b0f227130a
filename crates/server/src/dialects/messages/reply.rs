//! Converts a job's events to a message, or to the events of its stream.

use pavio_api::{FinishReason, Usage};
use pavio_chat::json;
use pavio_runtime::{Event, Piece};
use serde::Serialize;
use serde_json::{Value, json};

use super::error;
use super::request::Options;
use crate::dialects::{Identity, Reply};
use crate::error::ApiError;
use crate::sse::{self, Frame, Framing};

/// Clients drop a thinking block that has none. It proves nothing.
pub const SIGNATURE: &str = "cGF2aW8=";

pub fn ping() -> Frame {
    sse::named_json("ping", &json!({"type": "ping"}))
}

#[derive(PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse { id: String, name: String },
}

impl Kind {
    /// A call's text is its input. One that was cut off has none.
    fn block(&self, text: &str) -> Value {
        match self {
            Self::Thinking => {
                json!({"type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { SIGNATURE }})
            }
            Self::Text => json!({"type": "text", "text": text, "citations": null}),
            Self::ToolUse { id, name } => {
                let input = json::parse(text).unwrap_or_else(|_| json!({}));
                json!({"type": "tool_use", "id": id, "name": name, "input": input})
            }
        }
    }

    fn delta(&self, text: &str) -> Value {
        match self {
            Self::Thinking => json!({"type": "thinking_delta", "thinking": text}),
            Self::Text => json!({"type": "text_delta", "text": text}),
            Self::ToolUse { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        }
    }
}

pub struct Writer {
    identity: Identity,
    options: Options,
    /// The last is open. A stream keeps no text.
    blocks: Vec<(Kind, String)>,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    /// Not yet sent.
    frames: Vec<Frame>,
}

impl Writer {
    pub fn new(identity: Identity, options: Options) -> Self {
        Self {
            identity,
            options,
            blocks: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            frames: Vec::new(),
        }
    }

    fn emit(&mut self, kind: &str, fields: impl FnOnce(&Self) -> Value) {
        if self.options.stream {
            let mut event = fields(self);
            event["type"] = kind.into();
            self.frames.push(sse::named_json(kind, &event));
        }
    }

    fn add(&mut self, piece: Piece) {
        match piece {
            Piece::Started { num_tokens, num_cached_tokens, .. } => {
                let mut so_far = Usage::new(num_tokens as u64, 0);
                so_far.prompt_tokens_details.cached_tokens = num_cached_tokens as u64;
                self.emit("message_start", |this| json!({"message": this.message(so_far)}));
            }
            Piece::Reasoning(text) if self.options.shows_thinking => self.write_to(Kind::Thinking, &text),
            Piece::Reasoning(_) => {}
            Piece::Text { text, .. } => self.write_to(Kind::Text, &text),
            Piece::CallStart { id, name, .. } => self.begin(Kind::ToolUse { id, name }),
            Piece::CallArguments { text, .. } => self.append(&text),
            Piece::Finished { reason, stop_string } => {
                // A template's own end of a turn may be a stop string too.
                self.stop_sequence = stop_string.filter(|text| self.options.stop_sequences.contains(text));
                self.stop_reason = Some(match reason {
                    _ if self.stop_sequence.is_some() => "stop_sequence",
                    FinishReason::Length => "max_tokens",
                    FinishReason::ToolCalls => "tool_use",
                    FinishReason::ContentFilter => "refusal",
                    _ => "end_turn",
                });
                self.end_block();
            }
        }
    }

    fn write_to(&mut self, kind: Kind, text: &str) {
        if self.blocks.last().is_none_or(|(open, _)| *open != kind) {
            self.begin(kind);
        }
        self.append(text);
    }

    fn begin(&mut self, kind: Kind) {
        self.end_block();
        self.emit(
            "content_block_start",
            |this| json!({"index": this.blocks.len(), "content_block": kind.block("")}),
        );
        self.blocks.push((kind, String::new()));
    }

    fn append(&mut self, text: &str) {
        let Some(index) = self.blocks.len().checked_sub(1) else { return };
        self.emit(
            "content_block_delta",
            |this| json!({"index": index, "delta": this.blocks[index].0.delta(text)}),
        );
        if !self.options.stream {
            self.blocks[index].1.push_str(text);
        }
    }

    fn end_block(&mut self) {
        let Some(index) = self.blocks.len().checked_sub(1) else { return };
        if self.blocks[index].0 == Kind::Thinking {
            let delta = json!({"type": "signature_delta", "signature": SIGNATURE});
            self.emit("content_block_delta", |_| json!({"index": index, "delta": delta}));
        }
        self.emit("content_block_stop", |_| json!({"index": index}));
    }

    fn message(&self, used: Usage) -> Value {
        json!({
            "id": self.identity.id,
            "type": "message",
            "role": "assistant",
            "model": self.identity.model,
            "content": Vec::from_iter(self.blocks.iter().map(|(kind, text)| kind.block(text))),
            "stop_reason": self.stop_reason,
            "stop_sequence": self.stop_sequence,
            "usage": usage(used),
        })
    }
}

/// Here the input tokens leave out those that were cached. Writing to the cache costs nothing more.
fn usage(used: Usage) -> Value {
    let num_cached = used.prompt_tokens_details.cached_tokens;
    json!({
        "input_tokens": used.prompt_tokens - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": used.completion_tokens,
        "output_tokens_details": {"thinking_tokens": used.completion_tokens_details.reasoning_tokens},
    })
}

impl Reply for Writer {
    fn is_streamed(&self) -> bool {
        self.options.stream
    }

    fn collect(&mut self, event: Event) {
        self.add(event.piece);
    }

    fn whole(self, usage: Usage) -> impl Serialize {
        self.message(usage)
    }
}

impl Framing for Writer {
    fn open(&mut self) -> Vec<Frame> {
        vec![Self::keep_alive()]
    }

    fn write(&mut self, event: Event) -> Vec<Frame> {
        self.add(event.piece);
        std::mem::take(&mut self.frames)
    }

    fn close(mut self, outcome: Result<Usage, ApiError>) -> Vec<Frame> {
        let used = match outcome {
            Ok(used) => used,
            Err(error) => return Self::unrecorded(error, &self.identity.id),
        };
        self.emit("message_delta", |this| {
            json!({"delta": {"stop_reason": this.stop_reason, "stop_sequence": this.stop_sequence}, "usage": usage(used)})
        });
        self.emit("message_stop", |_| json!({}));
        self.frames
    }

    fn keep_alive() -> Frame {
        ping()
    }

    fn unrecorded(error: ApiError, request_id: &str) -> Vec<Frame> {
        vec![sse::named_json("error", &error::body(&error, request_id))]
    }
}
