//! The one path from a request to the engine and back, whatever its dialect.
//!
//! [`start`] reserves the cost of every [`Job`], and every [`Generation`] is dropped exactly once, however it ends,
//! which tells its call what was produced.

mod answer;
mod choice;
mod job;
mod logprobs;
mod transcript;

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use pavio_api::{FinishReason, Usage};
use pavio_engine as engine;
use pavio_ledger::Tokens;
use serde_json::json;

pub use self::answer::Answer;
use self::choice::Choice;
use self::job::Prepared;
pub use self::job::{Input, Job, Prompt};
pub use self::logprobs::{ScoredToken, Token};
pub use self::transcript::Transcript;
use crate::app::{App, unix_time};
use crate::error::ApiError;
use crate::governance::Call;
use crate::served::ServedModel;

/// A piece of one choice. With several prompts, choices count through the first prompt's, then the second's.
pub struct Event {
    pub choice: usize,
    pub piece: Piece,
}

/// A choice gives `Started` first and `Finished` last.
pub enum Piece {
    /// The prompt has been read. It is given if the job asked for it.
    Started(Option<EchoedPrompt>),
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
    Finished(FinishReason),
}

pub struct EchoedPrompt {
    pub text: String,
    /// Empty unless the job asked for the prompt's log-probabilities. The first token has none.
    pub first_token: Option<Token>,
    pub tokens: Vec<ScoredToken>,
}

/// What every reply to a job says of itself.
#[derive(Clone)]
pub struct Identity {
    /// The audit record's too.
    pub id: String,
    pub created: u64,
    /// The name that was asked for: clients look prices up by it.
    pub model: String,
}

/// A job in the engine. Dropping it cancels what is left.
pub struct Generation {
    pub identity: Identity,
    pub call: Call,
    pub model: Arc<ServedModel>,
    engine_events: SelectAll<BoxStream<'static, (Origin, engine::Event)>>,
    choices: Vec<Choice>,
    /// One for each choice if content is logged, else none.
    transcripts: Vec<Transcript>,
    ready: VecDeque<Event>,
    /// Of the prompts that have been read. One that is cancelled before that costs nothing.
    num_prompt_tokens: usize,
    num_cached_tokens: usize,
}

/// Which prompt an engine event is about.
#[derive(Clone, Copy)]
struct Origin {
    first_choice: usize,
    num_prompt_tokens: usize,
}

/// Checks a job and queues it. Whatever is wrong with a request shows here, before a stream's status is sent.
pub async fn start(app: &App, call: &Call, job: Job) -> Result<Generation, ApiError> {
    start_with_seeds(app, call, job, &[]).await
}

/// `seeds` replace those of the job's prompts, to repeat a run.
pub async fn start_with_seeds(
    app: &App,
    call: &Call,
    mut job: Job,
    seeds: &[u64],
) -> Result<Generation, ApiError> {
    let model = app.resolve(call, &job.model)?;
    let identity = Identity { id: call.id().to_owned(), created: unix_time(), model: job.model.clone() };
    let (prompt_param, max_context) = (job.input.param(), app.engine.max_context());
    if let Input::Chat(request) = &mut job.input {
        (request.cache_scope, request.max_context) = (call.scope().into(), Some(max_context));
    }
    let drafting = app.text_workers.run({
        let (model, scope) = (model.clone(), call.scope().to_owned());
        move || job.draft(&model.chat, max_context, &scope).map(|drafts| (job, drafts))
    });
    let (job, mut drafts) = drafting.await?;
    drafts.iter_mut().zip(seeds).for_each(|(draft, seed)| draft.seed = *seed);

    let input_tokens = drafts.iter().map(|draft| draft.prompt.len() as u64).sum();
    let lengths = drafts.iter().flat_map(|draft| vec![draft.max_tokens as u64; job.sampling.n]).collect();
    let limit = call.reserve(&job.model, input_tokens, lengths, job.max_tokens.is_none()).await;
    if let Ok(Some(limit)) = limit {
        drafts.iter_mut().for_each(|draft| draft.max_tokens = draft.max_tokens.min(limit as usize));
    }
    call.note(|record| record.parameters = job.parameters(&drafts));
    limit?;

    let preparing = app.text_workers.run({
        let (model, scope) = (model.clone(), call.scope().to_owned());
        move || Ok(Vec::from_iter(drafts.into_iter().map(|draft| job.prepare(&model, draft, &scope))))
    });
    let mut engine_events = SelectAll::new();
    let mut all_choices = Vec::new();
    for Prepared { request, choices } in preparing.await? {
        let origin = Origin { first_choice: all_choices.len(), num_prompt_tokens: request.prompt.len() };
        let mut receiver =
            app.engine.submit(request).map_err(|error| ApiError::from_engine(error, prompt_param))?;
        let events = stream::poll_fn(move |context| receiver.poll_recv(context));
        engine_events.push(events.map(move |event| (origin, event)).boxed());
        all_choices.extend(choices);
    }
    Ok(Generation {
        identity,
        call: call.clone(),
        model,
        engine_events,
        transcripts: vec![Transcript::default(); if call.logs_content() { all_choices.len() } else { 0 }],
        choices: all_choices,
        ready: VecDeque::new(),
        num_prompt_tokens: 0,
        num_cached_tokens: 0,
    })
}

impl Generation {
    /// `None` once every choice has finished. A choice that fails ends them all.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        while self.ready.is_empty() && !self.is_over() {
            let (origin, event) = self.engine_events.next().await.ok_or_else(ApiError::engine_stopped)?;
            self.absorb(origin, event)?;
        }
        Ok(self.ready.pop_front())
    }

    /// Whether the last event has been given.
    pub fn is_over(&self) -> bool {
        self.ready.is_empty() && self.choices.iter().all(Choice::is_finished)
    }

    fn absorb(&mut self, origin: Origin, event: engine::Event) -> Result<(), ApiError> {
        let (chat, choices) = (&self.model.chat, &mut self.choices[origin.first_choice..]);
        let (choice, pieces) = match event {
            engine::Event::Started { choice, num_cached_tokens, prompt_logprobs } => {
                // A prompt counts once, and its later choices always find it in the cache.
                if choice == 0 {
                    self.num_prompt_tokens += origin.num_prompt_tokens;
                    self.num_cached_tokens += num_cached_tokens;
                }
                (choice, vec![choices[choice].start(chat, prompt_logprobs)])
            }
            engine::Event::Token { choice, id, logprobs } => {
                if choices[choice].num_tokens() == 0 {
                    self.call.note_first_token();
                }
                (choice, choices[choice].push(chat, id, logprobs))
            }
            engine::Event::Finished { choice, reason } => (choice, choices[choice].finish(reason)),
            engine::Event::Failed { message, .. } => return Err(ApiError::internal(message)),
        };
        let choice = origin.first_choice + choice;
        if let Some(transcript) = self.transcripts.get_mut(choice) {
            pieces.iter().for_each(|piece| transcript.add(piece));
        }
        self.ready.extend(pieces.into_iter().map(|piece| Event { choice, piece }));
        Ok(())
    }

    /// The tokens used so far.
    pub fn usage(&self) -> Usage {
        let sum = |count: fn(&Choice) -> usize| self.choices.iter().map(count).sum::<usize>() as u64;
        let mut usage = Usage::new(self.num_prompt_tokens as u64, sum(Choice::num_tokens));
        usage.prompt_tokens_details.cached_tokens = self.num_cached_tokens as u64;
        usage.completion_tokens_details.reasoning_tokens = sum(Choice::num_reasoning_tokens);
        usage
    }

    /// Waits for the whole of each choice.
    pub async fn collect(mut self) -> Result<(Vec<Answer>, Usage), ApiError> {
        let mut answers: Vec<_> = self.choices.iter().map(|_| Answer::default()).collect();
        while let Some(Event { choice, piece }) = self.next().await? {
            answers[choice].add(piece);
        }
        Ok((answers, self.usage()))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        // The engine runs ahead of a slow reader, and what it has produced is billed. A second panic would abort.
        while !std::thread::panicking()
            && let Some(Some((origin, event))) =
                tokio::task::unconstrained(self.engine_events.next()).now_or_never()
        {
            let _ = self.absorb(origin, event);
            self.ready.clear();
        }
        let tokens = Tokens {
            input: self.num_prompt_tokens as u64,
            cached: self.num_cached_tokens as u64,
            output: self.usage().completion_tokens,
        };
        self.call.note(|record| record.tokens = tokens);
        if !self.transcripts.is_empty() {
            self.call.note_output(json!(self.transcripts));
        }
    }
}
