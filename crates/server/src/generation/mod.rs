//! The one path from a request to the engine and back, whatever its dialect.
//!
//! [`start`] admits every [`Job`], and every [`Generation`] is dropped exactly once, however it ends. Whatever must
//! see all requests belongs in those two places.

mod answer;
mod choice;
mod job;
mod logprobs;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use pavio_api::{FinishReason, Usage};
use pavio_engine as engine;

pub use self::answer::Answer;
use self::choice::Choice;
use self::job::Prepared;
pub use self::job::{Input, Job, Prompt};
pub use self::logprobs::{ScoredToken, Token};
use crate::app::{App, unix_time};
use crate::error::ApiError;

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
    /// Unique, and not to be guessed. A dialect adds its prefix.
    pub id: String,
    pub created: u64,
    /// The name that was asked for: clients look prices up by it.
    pub model: String,
}

/// A job in the engine. Dropping it cancels what is left.
pub struct Generation {
    pub identity: Identity,
    app: Arc<App>,
    /// Tagged with the index of their prompt's first choice.
    engine_events: SelectAll<BoxStream<'static, (usize, engine::Event)>>,
    choices: Vec<Choice>,
    ready: VecDeque<Event>,
    num_prompt_tokens: usize,
    num_cached_tokens: usize,
    failed: bool,
    started: Instant,
}

/// Checks a job and queues it. Whatever is wrong with a request shows here, before a stream's status is sent.
pub async fn start(app: &Arc<App>, job: Job) -> Result<Generation, ApiError> {
    let started = Instant::now();
    app.check_model(&job.model)?;
    let identity = Identity {
        id: uuid::Uuid::new_v4().simple().to_string(),
        created: unix_time(),
        model: job.model.clone(),
    };
    let prompt_param = job.input.param();
    let prompts = app.text_workers.run({
        let app = app.clone();
        move || job.prepare(&app)
    });

    let mut engine_events = SelectAll::new();
    let mut all_choices = Vec::new();
    let mut num_prompt_tokens = 0;
    for Prepared { request, choices } in prompts.await? {
        num_prompt_tokens += request.prompt.len();
        let mut receiver =
            app.engine.submit(request).map_err(|error| ApiError::from_engine(error, prompt_param))?;
        let first_choice = all_choices.len();
        let events = stream::poll_fn(move |context| receiver.poll_recv(context));
        engine_events.push(events.map(move |event| (first_choice, event)).boxed());
        all_choices.extend(choices);
    }
    Ok(Generation {
        identity,
        app: app.clone(),
        engine_events,
        choices: all_choices,
        ready: VecDeque::new(),
        num_prompt_tokens,
        num_cached_tokens: 0,
        failed: false,
        started,
    })
}

impl Generation {
    /// `None` once every choice has finished. A choice that fails ends them all.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        while self.ready.is_empty() && !self.is_finished() {
            let result = match self.engine_events.next().await {
                Some((first_choice, event)) => self.absorb(first_choice, event),
                None => Err(ApiError::engine_stopped()),
            };
            result.inspect_err(|_| self.failed = true)?;
        }
        Ok(self.ready.pop_front())
    }

    fn is_finished(&self) -> bool {
        self.choices.iter().all(Choice::is_finished)
    }

    fn absorb(&mut self, first_choice: usize, event: engine::Event) -> Result<(), ApiError> {
        let chat = &self.app.chat;
        let (choice, pieces) = match event {
            engine::Event::Started { choice, num_cached_tokens, prompt_logprobs } => {
                // A prompt counts once, and its later choices always find it in the cache.
                if choice == 0 {
                    self.num_cached_tokens += num_cached_tokens;
                }
                (choice, vec![self.choices[first_choice + choice].start(chat, prompt_logprobs)])
            }
            engine::Event::Token { choice, id, logprobs } => {
                (choice, self.choices[first_choice + choice].push(chat, id, logprobs))
            }
            engine::Event::Finished { choice, reason } => {
                (choice, self.choices[first_choice + choice].finish(reason))
            }
            engine::Event::Failed { message, .. } => return Err(ApiError::internal(message)),
        };
        self.ready.extend(pieces.into_iter().map(|piece| Event { choice: first_choice + choice, piece }));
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
        let usage = self.usage();
        let outcome = match (self.failed, self.is_finished()) {
            (true, _) => "failed",
            (false, true) => "finished",
            (false, false) => "cancelled",
        };
        tracing::info!(
            id = %self.identity.id,
            model = %self.identity.model,
            prompt_tokens = usage.prompt_tokens,
            cached_tokens = usage.prompt_tokens_details.cached_tokens,
            output_tokens = usage.completion_tokens,
            ms = self.started.elapsed().as_millis(),
            "request {outcome}"
        );
    }
}
