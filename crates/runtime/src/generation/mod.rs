//! A job in the engine, and its tokens as text, reasoning and calls.

mod answer;
mod choice;
mod event;
mod logprobs;
mod pacing;
mod submit;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::stream::{BoxStream, SelectAll, StreamExt};
use pavio_api::Usage;
use pavio_chat::Chat;
use pavio_engine as engine;

pub use self::answer::{Answer, Answers};
use self::choice::ChoiceReader;
pub use self::event::{EchoedPrompt, Event, Piece};
pub use self::logprobs::{ScoredToken, Token};
pub(crate) use self::pacing::Pacing;
use crate::job::Echo;
use crate::{JobError, ServedModel};

/// Dropping it cancels what is left.
pub struct Generation {
    model: Arc<ServedModel>,
    /// Each with the index of its prompt.
    engine_events: SelectAll<BoxStream<'static, (usize, engine::Event)>>,
    prompts: Vec<PromptState>,
    choices: Vec<ChoiceReader>,
    ready: VecDeque<Event>,
    /// Of the prompts that have been read. One that is cancelled before that costs nothing.
    num_prompt_tokens: usize,
    num_cached_tokens: usize,
    first_token_at: Option<Instant>,
}

struct PromptState {
    first_choice: usize,
    num_tokens: usize,
    /// Only the first choice scores the prompt, so the others' events are held until it has started.
    unscored: Option<(Echo, Vec<engine::Event>)>,
    echoed: Option<Arc<EchoedPrompt>>,
}

impl Generation {
    /// `None` once every choice has finished. A choice that fails ends them all.
    pub async fn next(&mut self) -> Result<Option<Event>, JobError> {
        while self.ready.is_empty() && !self.is_over() {
            let (prompt, event) = self.engine_events.next().await.ok_or(JobError::Stopped)?;
            self.receive(prompt, event)?;
        }
        Ok(self.ready.pop_front())
    }

    /// The events that the engine has produced and that were not taken yet, since it runs ahead of a slow reader.
    pub fn take_produced(&mut self) -> impl Iterator<Item = Event> {
        while let Some(Some((prompt, event))) =
            tokio::task::unconstrained(self.engine_events.next()).now_or_never()
        {
            // A choice that has failed has produced nothing more.
            let _ = self.receive(prompt, event);
        }
        self.ready.drain(..)
    }

    /// When the first token was taken from the engine, which may be before it gave any text.
    pub fn first_token_at(&self) -> Option<Instant> {
        self.first_token_at
    }

    pub fn num_choices(&self) -> usize {
        self.choices.len()
    }

    /// Whether the last event has been given.
    pub fn is_over(&self) -> bool {
        self.ready.is_empty() && self.choices.iter().all(ChoiceReader::is_finished)
    }

    fn receive(&mut self, index: usize, mut event: engine::Event) -> Result<(), JobError> {
        let prompt = &mut self.prompts[index];
        let Some((echo, mut held)) = prompt.unscored.take() else { return self.absorb(index, event) };
        match &mut event {
            engine::Event::Started { choice: 0, prompt_logprobs, .. } => {
                let logprobs = std::mem::take(prompt_logprobs);
                prompt.echoed = Some(scored(echo, &self.model.chat, logprobs).into());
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

    fn absorb(&mut self, index: usize, event: engine::Event) -> Result<(), JobError> {
        let prompt = &self.prompts[index];
        let (chat, choices) = (&self.model.chat, &mut self.choices[prompt.first_choice..]);
        let (choice, pieces) = match event {
            engine::Event::Started { choice, num_cached_tokens, .. } => {
                // A prompt counts once, and its later choices always find it in the cache.
                if choice == 0 {
                    self.num_prompt_tokens += prompt.num_tokens;
                    self.num_cached_tokens += num_cached_tokens;
                }
                let (echo, num_tokens) = (prompt.echoed.clone(), prompt.num_tokens);
                (choice, vec![Piece::Started { echo, num_tokens, num_cached_tokens }])
            }
            engine::Event::Token { choice, id, logprobs } => {
                self.first_token_at.get_or_insert_with(Instant::now);
                (choice, choices[choice].push(chat, id, logprobs))
            }
            engine::Event::Finished { choice, reason } => (choice, choices[choice].finish(reason)),
            engine::Event::Failed { message, .. } => return Err(JobError::Failed(message)),
        };
        let choice = prompt.first_choice + choice;
        self.ready.extend(pieces.into_iter().map(|piece| Event { choice, piece }));
        Ok(())
    }

    /// The tokens used so far.
    pub fn usage(&self) -> Usage {
        let sum = |count: fn(&ChoiceReader) -> usize| self.choices.iter().map(count).sum::<usize>() as u64;
        let mut usage = Usage::new(self.num_prompt_tokens as u64, sum(ChoiceReader::num_tokens));
        usage.prompt_tokens_details.cached_tokens = self.num_cached_tokens as u64;
        usage.completion_tokens_details.reasoning_tokens = sum(ChoiceReader::num_reasoning_tokens);
        usage
    }
}

fn scored(echo: Echo, chat: &Chat, logprobs: Vec<engine::Logprobs>) -> EchoedPrompt {
    let scored = echo.tokens.iter().skip(1).zip(logprobs);
    EchoedPrompt {
        text: echo.text,
        first_token: echo.tokens.first().map(|id| Token::new(chat, *id)),
        tokens: scored.map(|(id, logprobs)| ScoredToken::new(chat, *id, logprobs)).collect(),
    }
}
