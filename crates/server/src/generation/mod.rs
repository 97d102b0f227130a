//! The one path from a request to the engine and back, whatever its dialect.
//!
//! [`start`] reserves the cost of every [`Job`], and every [`Generation`] is dropped exactly once, however it ends,
//! which tells its call what was produced.

mod answer;
mod choice;
mod job;
mod logprobs;
mod pacing;
mod transcript;

use std::collections::VecDeque;
use std::sync::Arc;

use axum::response::Response;
use futures::FutureExt;
use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use pavio_api::{FinishReason, Usage};
use pavio_engine as engine;
use pavio_ledger::Tokens;
use serde::Serialize;
use serde_json::json;

pub use self::answer::Answer;
use self::choice::{Choice, Echo};
use self::job::Prepared;
pub use self::job::{Input, Job, Prompt};
pub use self::logprobs::{ScoredToken, Token};
pub use self::pacing::Pacing;
pub use self::transcript::Transcript;
use crate::app::{App, Portion, unix_time};
use crate::body;
use crate::error::ApiError;
use crate::governance::Call;
use crate::served::ServedModel;

/// A request that keeps more than this has a reply that takes too long to write among the streams.
const LARGE_BYTES: usize = 1 << 20;

/// A piece of one choice. With several prompts, choices count through the first prompt's, then the second's.
pub struct Event {
    pub choice: usize,
    pub piece: Piece,
}

/// A choice gives `Started` first and `Finished` last.
pub enum Piece {
    /// The prompt has been read. It is given if the job asked for it.
    Started(Option<Arc<EchoedPrompt>>),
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
    /// As the request and the model's own settings have decided it.
    pub sampling: engine::SamplingParams,
    /// Whether its reply may take long to write.
    pub is_large: bool,
    memory: [Portion; 2],
    /// Each with the index of its prompt.
    engine_events: SelectAll<BoxStream<'static, (usize, engine::Event)>>,
    prompts: Vec<PromptState>,
    choices: Vec<Choice>,
    /// One for each choice if content is logged, else none.
    transcripts: Vec<Transcript>,
    ready: VecDeque<Event>,
    /// Of the prompts that have been read. One that is cancelled before that costs nothing.
    num_prompt_tokens: usize,
    num_cached_tokens: usize,
}

struct PromptState {
    first_choice: usize,
    num_tokens: usize,
    /// Only the first choice scores the prompt, so the others' events are held until it has started.
    unscored: Option<(Echo, Vec<engine::Event>)>,
    echoed: Option<Arc<EchoedPrompt>>,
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
    job.sampling.fall_back_on(model.chat.sampling_defaults());
    let dialect_memory = app.memory.kept.take_now(call.scope(), job.num_kept_bytes)?;
    let drafting = app.text_workers.run_for(call.scope(), {
        let (model, scope) = (model.clone(), call.scope().to_owned());
        move |cancellation| job.draft(&model, max_context, &scope, cancellation).map(|drafts| (job, drafts))
    });
    let (job, mut drafts) = drafting.await?;
    let num_choice_bytes = job.num_choice_bytes(&drafts);
    let choice_memory = app.memory.kept.take_now(call.scope(), num_choice_bytes)?;
    drafts.iter_mut().zip(seeds).for_each(|(draft, seed)| draft.seed = *seed);

    let input_tokens = drafts.iter().map(|draft| draft.prompt.len() as u64).sum();
    let lengths = drafts.iter().flat_map(|draft| vec![draft.max_tokens as u64; job.sampling.n]).collect();
    let limit = call.reserve(&job.model, input_tokens, lengths, job.max_tokens.is_none()).await;
    if let Ok(Some(limit)) = limit {
        drafts.iter_mut().for_each(|draft| draft.max_tokens = draft.max_tokens.min(limit as usize));
    }
    call.note(|record| record.parameters = job.parameters(&drafts));
    limit?;

    let lane = app.pacing.lane(call.scope());
    let mut engine_events = SelectAll::new();
    let (mut prompts, mut all_choices) = (Vec::new(), Vec::new());
    for (index, draft) in drafts.into_iter().enumerate() {
        let Prepared { request, choices, echo } = job.prepare(&model, draft, call.scope(), &lane);
        prompts.push(PromptState {
            first_choice: all_choices.len(),
            num_tokens: request.prompt.len(),
            unscored: echo.map(|echo| (echo, Vec::new())),
            echoed: None,
        });
        let mut receiver =
            app.engine.submit(request).map_err(|error| ApiError::from_engine(error, prompt_param))?;
        let events = stream::poll_fn(move |context| receiver.poll_recv(context));
        engine_events.push(events.map(move |event| (index, event)).boxed());
        all_choices.extend(choices);
    }
    Ok(Generation {
        identity,
        call: call.clone(),
        model,
        sampling: job.sampling.params(),
        is_large: job.logprobs.is_some() || job.num_kept_bytes + num_choice_bytes > LARGE_BYTES,
        memory: [dialect_memory, choice_memory],
        engine_events,
        prompts,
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
            let (prompt, event) = self.engine_events.next().await.ok_or_else(ApiError::engine_stopped)?;
            self.receive(prompt, event)?;
        }
        Ok(self.ready.pop_front())
    }

    /// Whether the last event has been given.
    pub fn is_over(&self) -> bool {
        self.ready.is_empty() && self.choices.iter().all(Choice::is_finished)
    }

    fn receive(&mut self, index: usize, mut event: engine::Event) -> Result<(), ApiError> {
        let prompt = &mut self.prompts[index];
        let Some((echo, mut held)) = prompt.unscored.take() else { return self.absorb(index, event) };
        match &mut event {
            engine::Event::Started { choice: 0, prompt_logprobs, .. } => {
                prompt.echoed = Some(echo.scored(&self.model.chat, std::mem::take(prompt_logprobs)).into());
            }
            engine::Event::Failed { .. } => {}
            _ => {
                held.push(event);
                prompt.unscored = Some((echo, held));
                return Ok(());
            }
        }
        [event].into_iter().chain(held).try_for_each(|event| self.absorb(index, event))
    }

    fn absorb(&mut self, index: usize, event: engine::Event) -> Result<(), ApiError> {
        let prompt = &self.prompts[index];
        let (chat, choices) = (&self.model.chat, &mut self.choices[prompt.first_choice..]);
        let (choice, pieces) = match event {
            engine::Event::Started { choice, num_cached_tokens, .. } => {
                // A prompt counts once, and its later choices always find it in the cache.
                if choice == 0 {
                    self.num_prompt_tokens += prompt.num_tokens;
                    self.num_cached_tokens += num_cached_tokens;
                }
                (choice, vec![Piece::Started(prompt.echoed.clone())])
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
        let choice = prompt.first_choice + choice;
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

    /// Waits for the whole of each choice, and replies with what `write` makes of them.
    pub async fn reply<T: Serialize>(
        mut self,
        app: &App,
        write: impl FnOnce(Vec<Answer>, Usage) -> T + Send + 'static,
    ) -> Result<Response, ApiError> {
        let mut answers: Vec<_> = self.choices.iter().map(|_| Answer::default()).collect();
        while let Some(Event { choice, piece }) = self.next().await? {
            answers[choice].add(piece);
        }
        self.send(app, |usage| write(answers, usage)).await
    }

    /// Replies with what `write` makes, once every event has been taken.
    pub async fn send<T: Serialize>(
        mut self,
        app: &App,
        write: impl FnOnce(Usage) -> T + Send + 'static,
    ) -> Result<Response, ApiError> {
        let (usage, memory) = (self.usage(), std::mem::take(&mut self.memory));
        let reply = move || Ok(body::reply(&write(usage), memory));
        if self.is_large { app.text_workers.run_for(self.call.scope(), |_| reply()).await } else { reply() }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        // The engine runs ahead of a slow reader, and what it has produced is billed. A second panic would abort.
        while !std::thread::panicking()
            && let Some(Some((prompt, event))) =
                tokio::task::unconstrained(self.engine_events.next()).now_or_never()
        {
            let _ = self.receive(prompt, event);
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
