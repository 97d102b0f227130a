//! Converts a job's events to a chat completion, or to its chunks.

use pavio_api::{
    ChatChunk, ChatCompletion, Choice, ChunkChoice, Content, FinishReason, Logprobs, ToolCallDelta, Usage,
};
use pavio_runtime::{Answer, Answers, Event, Piece, ScoredToken};
use serde::Serialize;
use serde_json::{Value, json};

use super::request::Options;
use crate::dialects::{Identity, Reply};
use crate::error::ApiError;
use crate::sse::{self, Frame, Framing};

const FUNCTION_CALL: &str = "function_call";

pub struct Writer {
    identity: Identity,
    options: Options,
    answers: Answers,
}

impl Reply for Writer {
    fn is_streamed(&self) -> bool {
        self.options.stream
    }

    fn collect(&mut self, event: Event) {
        self.answers.add(event);
    }

    fn whole(self, usage: Usage) -> impl Serialize {
        let choice = |(index, answer)| choice(index, answer, &self.options);
        let mut reply = ChatCompletion::default();
        reply.choices = self.answers.0.into_iter().enumerate().map(choice).collect();
        reply.id = self.identity.id;
        reply.created = self.identity.created;
        reply.model = self.identity.model;
        reply.usage = Some(usage);
        reply
    }
}

fn choice(index: usize, answer: Answer, options: &Options) -> Choice {
    let mut choice = Choice::default();
    choice.index = index;
    choice.finish_reason = answer.finish_reason.map(|reason| finish_reason(reason, options));
    choice.logprobs = options.has_logprobs.then(|| logprobs(answer.tokens));
    let only_calls = answer.text.is_empty() && !answer.calls.is_empty();
    choice.message.content = (!only_calls).then_some(Content::Text(answer.text));
    choice.message.reasoning_content = Some(answer.reasoning).filter(|text| !text.is_empty());
    match answer.calls.first().filter(|_| options.has_functions) {
        Some(call) => drop(choice.message.extra.insert(FUNCTION_CALL.into(), json!(call.function))),
        None => choice.message.tool_calls = answer.calls,
    }
    choice.message.extra.insert("refusal".to_owned(), Value::Null);
    choice
}

fn finish_reason(reason: FinishReason, options: &Options) -> FinishReason {
    match reason {
        FinishReason::ToolCalls if options.has_functions => FinishReason::Other(FUNCTION_CALL.into()),
        reason => reason,
    }
}

fn logprobs(tokens: Vec<ScoredToken>) -> Logprobs {
    let mut logprobs = Logprobs::default();
    logprobs.content = tokens.into_iter().map(Into::into).collect();
    logprobs
}

impl Writer {
    pub fn new(identity: Identity, options: Options) -> Self {
        Self { identity, options, answers: Answers::default() }
    }

    fn chunk(&self, choices: Vec<ChunkChoice>, usage: Option<Usage>) -> ChatChunk {
        let mut chunk = ChatChunk::default();
        chunk.id = self.identity.id.clone();
        chunk.created = self.identity.created;
        chunk.model = self.identity.model.clone();
        chunk.choices = choices;
        chunk.usage = usage;
        chunk
    }
}

impl Framing for Writer {
    fn write(&mut self, event: Event) -> Vec<Frame> {
        let mut choice = ChunkChoice::default();
        choice.index = event.choice;
        let delta = &mut choice.delta;
        match event.piece {
            Piece::Started { .. } => {
                (delta.role, delta.content) = (Some("assistant".to_owned()), Some(String::new()))
            }
            Piece::Reasoning(text) => delta.reasoning_content = Some(text),
            Piece::Text { text, tokens } => {
                delta.content = Some(text);
                choice.logprobs = (!tokens.is_empty()).then(|| logprobs(tokens));
            }
            Piece::CallStart { name, .. } if self.options.has_functions => {
                delta.extra.insert(FUNCTION_CALL.into(), json!({"name": name, "arguments": ""}));
            }
            Piece::CallArguments { text, .. } if self.options.has_functions => {
                delta.extra.insert(FUNCTION_CALL.into(), json!({"arguments": text}));
            }
            Piece::CallStart { index, id, name } => {
                delta.tool_calls.push(ToolCallDelta::start(index, id, name))
            }
            Piece::CallArguments { index, text } => {
                delta.tool_calls.push(ToolCallDelta::arguments(index, text))
            }
            Piece::Finished { reason, .. } => {
                choice.finish_reason = Some(finish_reason(reason, &self.options))
            }
        }
        vec![sse::json(&self.chunk(vec![choice], None))]
    }

    fn close(self, outcome: Result<Usage, ApiError>) -> Vec<Frame> {
        sse::done(
            outcome.map(|usage| self.options.include_usage.then(|| self.chunk(Vec::new(), Some(usage)))),
        )
    }
}
