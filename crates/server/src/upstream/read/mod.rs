//! Reads what an upstream sends as a job's events, and its counts of tokens. It reads leniently: a relayed reply reaches
//! its client whatever this makes of it.

mod chat;
mod messages;
mod responses;

use std::collections::BTreeMap;

use pavio_api::FinishReason;
use pavio_chat::json;
use pavio_runtime::{Event, Piece};
use serde_json::Value;

use super::Wire;
use crate::app::new_id;
use crate::limits::MAX_CHOICES;

/// As the upstream has counted them.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// With those that were cached.
    pub input: Option<u64>,
    pub cached: u64,
    pub output: Option<u64>,
    pub reasoning: u64,
}

#[derive(Default)]
struct Choice {
    /// Each with its place as the upstream numbers it.
    calls: Vec<OpenCall>,
    is_finished: bool,
}

struct OpenCall {
    place: u64,
    id: String,
    has_arguments: bool,
}

/// A reply so far.
#[derive(Default)]
pub struct Progress {
    /// Those that nobody has taken yet.
    pub events: Vec<Event>,
    pub counts: Counts,
    /// Of its text, reasoning and calls.
    pub num_bytes: usize,
    choices: BTreeMap<usize, Choice>,
}

impl Progress {
    /// False if it is no reply of that kind.
    pub fn read_whole(&mut self, wire: Wire, reply: &Value) -> bool {
        match wire {
            Wire::Chat | Wire::Completions if reply["choices"][0].is_object() => chat::read(self, reply),
            Wire::Embeddings if reply["data"].is_array() => {
                chat::read(self, reply);
                self.counts.output = Some(0);
            }
            Wire::Messages if reply["content"].is_array() => messages::read_whole(self, reply),
            Wire::Responses if reply["output"].is_array() => responses::read_whole(self, reply),
            _ => return false,
        }
        self.finish_all();
        true
    }

    pub fn read_event(&mut self, wire: Wire, event: &Value) {
        match wire {
            Wire::Chat | Wire::Completions | Wire::Embeddings => chat::read(self, event),
            Wire::Messages => messages::read_event(self, event),
            Wire::Responses => responses::read_event(self, event),
        }
    }

    pub fn has_begun(&self) -> bool {
        !self.choices.is_empty()
    }

    /// Whether every choice that has begun has ended.
    pub fn is_finished(&self) -> bool {
        self.has_begun() && self.choices.values().all(|choice| choice.is_finished)
    }

    /// For a reply that is whole, although it gave no reason.
    pub fn finish_all(&mut self) {
        for choice in Vec::from_iter(self.choices.keys().copied()) {
            self.finish(choice, FinishReason::Stop, None);
        }
    }

    /// `None` once it has finished.
    fn open(&mut self, choice: usize) -> Option<&mut Choice> {
        if choice >= MAX_CHOICES {
            return None;
        }
        if !self.choices.contains_key(&choice) {
            let (num_tokens, num_cached_tokens) =
                (self.counts.input.unwrap_or(0) as usize, self.counts.cached as usize);
            self.events
                .push(Event { choice, piece: Piece::Started { echo: None, num_tokens, num_cached_tokens } });
        }
        Some(self.choices.entry(choice).or_default()).filter(|it| !it.is_finished)
    }

    fn say(&mut self, choice: usize, text: &Value, piece: fn(String) -> Piece) {
        if let Some(text) = text.as_str().filter(|text| !text.is_empty() && self.open(choice).is_some()) {
            self.num_bytes += text.len();
            self.events.push(Event { choice, piece: piece(text.to_owned()) });
        }
    }

    fn text(&mut self, choice: usize, text: &Value) {
        self.say(choice, text, |text| Piece::Text { text, tokens: Vec::new() });
    }

    fn reasoning(&mut self, choice: usize, text: &Value) {
        self.say(choice, text, Piece::Reasoning);
    }

    /// Some servers send every call at place 0, so a new id starts a new call too.
    fn start_call(&mut self, choice: usize, place: u64, id: &str, name: &str) {
        let Some(Choice { calls, .. }) = self.open(choice) else { return };
        let is_known = calls.iter().any(|call| call.place == place && (id.is_empty() || call.id == id));
        if is_known || name.is_empty() {
            return;
        }
        let (index, id) = (calls.len(), if id.is_empty() { new_id("call_") } else { id.to_owned() });
        calls.push(OpenCall { place, id: id.clone(), has_arguments: false });
        self.num_bytes += name.len();
        self.events.push(Event { choice, piece: Piece::CallStart { index, id, name: name.to_owned() } });
    }

    /// A piece of their text, or all of them as an object.
    fn arguments(&mut self, choice: usize, place: u64, arguments: &Value) {
        let text = match arguments {
            Value::String(text) if !text.is_empty() => text.clone(),
            Value::Object(_) => json::to_string(arguments),
            _ => return,
        };
        let Some(Choice { calls, .. }) = self.open(choice) else { return };
        let Some(index) = calls.iter().rposition(|call| call.place == place) else { return };
        calls[index].has_arguments = true;
        self.num_bytes += text.len();
        self.events.push(Event { choice, piece: Piece::CallArguments { index, text } });
    }

    /// A call that got no arguments has `{}`.
    fn end_call(&mut self, choice: usize) {
        let last = self.open(choice).and_then(|it| it.calls.last());
        if let Some(place) = last.filter(|call| !call.has_arguments).map(|call| call.place) {
            self.arguments(choice, place, &"{}".into());
        }
    }

    fn finish(&mut self, choice: usize, reason: FinishReason, stop_string: Option<String>) {
        if reason != FinishReason::Length {
            self.end_call(choice);
        }
        let Some(open) = self.open(choice) else { return };
        open.is_finished = true;
        let reason = if reason == FinishReason::Stop && !open.calls.is_empty() {
            FinishReason::ToolCalls
        } else {
            reason
        };
        self.events.push(Event { choice, piece: Piece::Finished { reason, stop_string } });
    }
}

/// A count that no sum of them can overflow.
fn count(value: &Value) -> Option<u64> {
    value.as_u64().filter(|count| *count <= u32::MAX.into())
}

fn items(list: &Value) -> impl Iterator<Item = (u64, &Value)> {
    (0..).zip(list.as_array().into_iter().flatten())
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
