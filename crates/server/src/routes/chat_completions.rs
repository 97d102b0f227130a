//! `POST /v1/chat/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use pavio_api::{
    ChatChunk, ChatCompletion, ChatRequest, Choice, ChunkChoice, Content, Logprobs, ToolCallDelta, Usage,
};
use serde_json::Value;

use super::conversation::{self, FUNCTIONS_ONLY, TEXT_ONLY};
use crate::app::App;
use crate::body::Body;
use crate::error::ApiError;
use crate::generation::{self, Answer, Event, Identity, Input, Job, Piece, ScoredToken};
use crate::governance::Call;
use crate::limits::MAX_TOP_LOGPROBS;
use crate::sampling::{Sampling, token_limit, within};
use crate::sse::{self, Frame, Framing};

const REFUSED: &[(&str, &str)] = &[
    ("audio", TEXT_ONLY),
    ("web_search_options", FUNCTIONS_ONLY),
    ("moderation", "this server does not moderate"),
    ("functions", "use `tools`"),
    ("function_call", "use `tool_choice`"),
    ("continue_final_message", "use /v1/completions to continue a text"),
];

pub async fn create(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    let read = move |_: &_| {
        let request: ChatRequest = body.read()?;
        let stream = request.stream.unwrap_or(false);
        let include_usage = request.stream_options.as_ref().is_some_and(|options| options.include_usage);
        Ok((job(body, request)?, stream, include_usage))
    };
    let (job, stream, include_usage) = app.text_workers.run_for(call.scope(), read).await?;
    let has_logprobs = job.logprobs.is_some();

    let generation = generation::start(&app, &call, job).await?;
    let identity = generation.identity.clone();
    if stream {
        return Ok(sse::respond(generation, Chunks { identity, include_usage }));
    }
    let write = move |answers: Vec<Answer>, usage| {
        let mut reply = ChatCompletion::default();
        (reply.id, reply.created, reply.model) = (identity.id, identity.created, identity.model);
        reply.choices =
            answers.into_iter().enumerate().map(|(i, answer)| choice(i, answer, has_logprobs)).collect();
        reply.usage = Some(usage);
        reply
    };
    generation.reply(&app, write).await
}

pub fn job(body: Body, request: ChatRequest) -> Result<Job, ApiError> {
    body.refuse(REFUSED)?;
    conversation::refuse_stray_schema(&body)?;
    if body.get("modalities").and_then(Value::as_array).is_some_and(|kinds| kinds.iter().any(|k| k != "text"))
    {
        return Err(ApiError::unsupported("modalities", TEXT_ONLY));
    }
    let top_logprobs = within("top_logprobs", request.top_logprobs.unwrap_or(0), 0..=MAX_TOP_LOGPROBS)?;
    let logprobs = request.logprobs.unwrap_or(false);
    if top_logprobs > 0 && !logprobs {
        return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
    }
    Ok(Job {
        model: request.model.clone(),
        sampling: Sampling::read(&body)?,
        max_tokens: token_limit("max_completion_tokens", request.max_completion_tokens)?
            .or(token_limit("max_tokens", request.max_tokens)?),
        logprobs: logprobs.then_some(top_logprobs),
        input: Input::Chat(conversation::convert(request)?),
        _memory: body.memory,
        num_kept_bytes: 0,
    })
}

fn choice(index: usize, answer: Answer, has_logprobs: bool) -> Choice {
    let mut choice = Choice::default();
    choice.index = index;
    choice.finish_reason = answer.finish_reason;
    choice.logprobs = has_logprobs.then(|| logprobs(answer.tokens));
    let only_calls = answer.text.is_empty() && !answer.calls.is_empty();
    choice.message.content = (!only_calls).then_some(Content::Text(answer.text));
    choice.message.reasoning_content = Some(answer.reasoning).filter(|text| !text.is_empty());
    choice.message.tool_calls = answer.calls;
    choice.message.extra.insert("refusal".to_owned(), Value::Null);
    choice
}

fn logprobs(tokens: Vec<ScoredToken>) -> Logprobs {
    let mut logprobs = Logprobs::default();
    logprobs.content = tokens.into_iter().map(Into::into).collect();
    logprobs
}

struct Chunks {
    identity: Identity,
    include_usage: bool,
}

impl Chunks {
    fn chunk(&self, choices: Vec<ChunkChoice>, usage: Option<Usage>) -> ChatChunk {
        let mut chunk = ChatChunk::default();
        let Identity { id, created, model } = self.identity.clone();
        (chunk.id, chunk.created, chunk.model, chunk.choices, chunk.usage) =
            (id, created, model, choices, usage);
        chunk
    }
}

impl Framing for Chunks {
    fn write(&mut self, event: Event) -> Vec<Frame> {
        let mut choice = ChunkChoice::default();
        choice.index = event.choice;
        let delta = &mut choice.delta;
        match event.piece {
            Piece::Started(_) => {
                (delta.role, delta.content) = (Some("assistant".to_owned()), Some(String::new()))
            }
            Piece::Reasoning(text) => delta.reasoning_content = Some(text),
            Piece::Text { text, tokens } => {
                delta.content = Some(text);
                choice.logprobs = (!tokens.is_empty()).then(|| logprobs(tokens));
            }
            Piece::CallStart { index, id, name } => {
                delta.tool_calls.push(ToolCallDelta::start(index, id, name))
            }
            Piece::CallArguments { index, text } => {
                delta.tool_calls.push(ToolCallDelta::arguments(index, text))
            }
            Piece::Finished(reason) => choice.finish_reason = Some(reason),
        }
        vec![sse::json(&self.chunk(vec![choice], None))]
    }

    fn close(self, outcome: Result<Usage, ApiError>) -> Vec<Frame> {
        sse::done(outcome.map(|usage| self.include_usage.then(|| self.chunk(Vec::new(), Some(usage)))))
    }
}
