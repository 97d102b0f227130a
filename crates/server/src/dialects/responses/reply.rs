//! Builds a response from a generation's pieces, and the events that tell a stream's reader of each step.

use pavio_api::{FinishReason, TokenLogprob, Usage};
use pavio_chat::json;
use pavio_runtime::{Event, Piece};
use serde::Serialize;
use serde_json::{Value, json};

use super::request::Options;
use super::store::{Slot, item_id};
use super::tools::{self, Origin, ToolKind};
use crate::app::unix_time;
use crate::dialects::{Identity, Reply};
use crate::error::ApiError;
use crate::governance::Call;
use crate::sse::{self, Frame, Framing};

enum Kind {
    Reasoning,
    Message,
    Call { call_id: String, tool: Origin },
}

/// The output item that is being written.
struct Item {
    id: String,
    kind: Kind,
    /// A call's text is its arguments.
    text: String,
    logprobs: Vec<TokenLogprob>,
}

impl Item {
    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => Some(
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}),
            ),
            Kind::Call { .. } => None,
        }
    }

    /// A call that was cut off has none.
    fn arguments(&self) -> Value {
        json::parse(&self.text).unwrap_or_else(|_| json!({}))
    }

    /// A custom tool's.
    fn input(&self) -> String {
        self.arguments()[tools::INPUT].as_str().unwrap_or_default().to_owned()
    }

    fn to_json(&self, status: &str, part: Option<Value>) -> Value {
        let content = Vec::from_iter(part);
        let mut item = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { call_id, tool: Origin { kind, name, .. } } => match kind {
                ToolKind::Function => {
                    json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": self.text})
                }
                ToolKind::Custom => {
                    json!({"type": "custom_tool_call", "call_id": call_id, "name": name, "input": self.input()})
                }
                ToolKind::Search => json!({
                    "type": "tool_search_call", "call_id": call_id, "execution": "client", "arguments": self.arguments(),
                }),
            },
        };
        if let Kind::Call { tool: Origin { namespace: Some(namespace), .. }, .. } = &self.kind {
            item["namespace"] = json!(namespace);
        }
        merge(item, json!({"id": self.id, "status": status}))
    }
}

fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// The output items of one response, and their events.
#[derive(Default)]
struct Output {
    response_id: String,
    done: Vec<Value>,
    open: Option<Item>,
    /// Not yet sent, and without their sequence numbers. `None` if nobody reads them.
    events: Option<Vec<Value>>,
}

impl Output {
    fn emit(&mut self, kind: &str, fields: impl FnOnce() -> Value) {
        if let Some(events) = &mut self.events {
            events.push(merge(json!({"type": format!("response.{kind}")}), fields()));
        }
    }

    /// Emits an event about the inside of an item.
    fn emit_in(&mut self, item: &Item, kind: &str, fields: impl FnOnce() -> Value) {
        let output_index = self.done.len();
        self.emit(kind, || {
            let mut place = json!({"item_id": item.id, "output_index": output_index});
            if !matches!(item.kind, Kind::Call { .. }) {
                place["content_index"] = json!(0);
            }
            merge(place, fields())
        });
    }

    fn begin(&mut self, kind: Kind) {
        self.end("completed");
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { tool: Origin { kind: ToolKind::Function, .. }, .. } => "fc",
            Kind::Call { tool: Origin { kind: ToolKind::Custom, .. }, .. } => "ctc",
            Kind::Call { .. } => "tsc",
        };
        let index = self.done.len();
        let item = Item {
            id: item_id(prefix, &self.response_id, index),
            kind,
            text: String::new(),
            logprobs: vec![],
        };
        self.emit(
            "output_item.added",
            || json!({"output_index": index, "item": item.to_json("in_progress", None)}),
        );
        if let Some(part) = item.part() {
            self.emit_in(&item, "content_part.added", || json!({"part": part}));
        }
        self.open = Some(item);
    }

    fn continue_or_begin(&mut self, kind: Kind) {
        if self
            .open
            .as_ref()
            .is_none_or(|item| std::mem::discriminant(&item.kind) != std::mem::discriminant(&kind))
        {
            self.begin(kind);
        }
    }

    fn append(&mut self, text: &str, logprobs: Vec<TokenLogprob>) {
        let Some(mut item) = self.open.take() else { return };
        match item.kind {
            Kind::Reasoning => self.emit_in(&item, "reasoning_text.delta", || json!({"delta": text})),
            Kind::Message => {
                self.emit_in(&item, "output_text.delta", || json!({"delta": text, "logprobs": logprobs}))
            }
            Kind::Call { tool: Origin { kind: ToolKind::Function, .. }, .. } => {
                self.emit_in(&item, "function_call_arguments.delta", || json!({"delta": text}))
            }
            // The others are sent once their arguments are whole.
            Kind::Call { .. } => {}
        }
        item.text.push_str(text);
        item.logprobs.extend(logprobs);
        self.open = Some(item);
    }

    fn end(&mut self, status: &str) {
        let Some(item) = self.open.take() else { return };
        let (text, logprobs) = (&item.text, &item.logprobs);
        match &item.kind {
            Kind::Reasoning => self.emit_in(&item, "reasoning_text.done", || json!({"text": text})),
            Kind::Message => {
                self.emit_in(&item, "output_text.done", || json!({"text": text, "logprobs": logprobs}))
            }
            Kind::Call { tool: Origin { kind: ToolKind::Search, .. }, .. } => {}
            Kind::Call { tool: Origin { kind: ToolKind::Custom, .. }, .. } => {
                self.emit_in(&item, "custom_tool_call_input.delta", || json!({"delta": item.input()}));
                self.emit_in(&item, "custom_tool_call_input.done", || json!({"input": item.input()}));
            }
            Kind::Call { tool: Origin { name, .. }, .. } => {
                self.emit_in(
                    &item,
                    "function_call_arguments.done",
                    || json!({"name": name, "arguments": text}),
                );
            }
        }
        let part = item.part();
        if let Some(part) = &part {
            self.emit_in(&item, "content_part.done", || json!({"part": part}));
        }
        let (index, item) = (self.done.len(), item.to_json(status, part));
        self.emit("output_item.done", || json!({"output_index": index, "item": item}));
        self.done.push(item);
    }
}

pub struct Writer {
    /// `None` if it is not to be stored.
    slot: Option<Slot>,
    options: Options,
    /// The response as it stands before any output.
    response: Value,
    output: Output,
    is_cut_off: bool,
    num_events: usize,
}

impl Writer {
    pub fn new(call: &Call, identity: &Identity, mut options: Options) -> Self {
        let slot = options.input_to_store.take().map(|input| Slot::new(call, input, options.turn.take()));
        let response_id = slot.as_ref().map_or_else(|| identity.id.clone(), Slot::response_id);
        let response = json!({
            "id": response_id,
            "object": "response",
            "created_at": identity.created,
            "completed_at": null,
            "model": identity.model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
        });
        let response = merge(response, options.repeated.take());
        let output = Output { response_id, events: options.stream.then(Vec::new), ..Output::default() };
        Self { slot, options, response, output, is_cut_off: false, num_events: 0 }
    }

    fn add(&mut self, piece: Piece) {
        let output = &mut self.output;
        match piece {
            Piece::Started { .. } => {}
            Piece::Reasoning(text) => {
                output.continue_or_begin(Kind::Reasoning);
                output.append(&text, Vec::new());
            }
            Piece::Text { text, tokens } => {
                output.continue_or_begin(Kind::Message);
                output.append(&text, tokens.into_iter().map(Into::into).collect());
            }
            Piece::CallStart { id, name, .. } => {
                let origin = self.options.functions.iter().find(|origin| origin.qualified_name() == name);
                let unlisted =
                    || Origin { param: String::new(), kind: ToolKind::Function, namespace: None, name };
                output.begin(Kind::Call { call_id: id, tool: origin.cloned().unwrap_or_else(unlisted) });
            }
            Piece::CallArguments { text, .. } => output.append(&text, Vec::new()),
            Piece::Finished { reason, .. } => {
                self.is_cut_off = reason == FinishReason::Length;
                // Agent loops ask again until they get a message or a call, so an empty answer is still a message.
                if !self.is_cut_off
                    && output.open.as_ref().is_none_or(|item| matches!(item.kind, Kind::Reasoning))
                {
                    output.begin(Kind::Message);
                }
            }
        }
    }

    /// The whole response. It is stored before the client hears of its end, as the next turn may follow at once.
    fn finish(&mut self, usage: Usage) -> Value {
        let (status, ending) = if self.is_cut_off {
            ("incomplete", json!({"incomplete_details": {"reason": "max_output_tokens"}}))
        } else {
            ("completed", json!({"completed_at": unix_time()}))
        };
        self.output.end(status);
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.prompt_tokens_details.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": usage.completion_tokens_details,
            "total_tokens": usage.total_tokens,
        });
        let response = self.conclude(status, merge(ending, json!({"usage": usage})));
        if let Some(slot) = self.slot.take() {
            slot.fill(&response);
        }
        response
    }

    fn conclude(&mut self, status: &str, fields: Value) -> Value {
        let mut response = merge(self.response.take(), fields);
        response["status"] = json!(status);
        response["output"] = std::mem::take(&mut self.output.done).into();
        self.output.emit(status, || json!({"response": response}));
        response
    }

    fn take_frames(&mut self) -> Vec<Frame> {
        let events = self.output.events.iter_mut().flat_map(std::mem::take);
        let frame = |mut event: Value| {
            event["sequence_number"] = json!(self.num_events);
            self.num_events += 1;
            sse::named_json(event["type"].as_str().unwrap_or_default(), &event)
        };
        events.map(frame).collect()
    }
}

impl Reply for Writer {
    fn is_streamed(&self) -> bool {
        self.options.stream
    }

    fn collect(&mut self, event: Event) {
        self.add(event.piece);
    }

    fn whole(mut self, usage: Usage) -> impl Serialize {
        self.finish(usage)
    }
}

impl Framing for Writer {
    fn open(&mut self) -> Vec<Frame> {
        for kind in ["created", "in_progress"] {
            self.output.emit(kind, || json!({"response": self.response}));
        }
        self.take_frames()
    }

    fn write(&mut self, event: Event) -> Vec<Frame> {
        self.add(event.piece);
        self.take_frames()
    }

    fn close(mut self, outcome: Result<Usage, ApiError>) -> Vec<Frame> {
        match outcome {
            Ok(usage) => self.finish(usage),
            Err(error) => {
                self.output.end("incomplete");
                self.conclude("failed", json!({"error": {"code": "server_error", "message": error.message}}))
            }
        };
        self.take_frames()
    }
}
