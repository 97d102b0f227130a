//! Queues a job's prompts in the engine.

use std::collections::VecDeque;

use futures::stream::{self, SelectAll, StreamExt};
use pavio_chat::{Output, Role, StopCheck};
use pavio_engine::{ChoiceRules, EngineRequest, PromptOutline, SamplingParams, TokenId};

use super::pacing::PacedConstraint;
use super::{ChoiceReader, Generation, PromptState};
use crate::job::TokenizedPrompt;
use crate::{Input, JobError, Runtime, TokenizedJob};

impl Runtime {
    /// Whatever the engine refuses shows here, before any event.
    pub fn generate(&self, tokenized: TokenizedJob) -> Result<Generation, JobError> {
        let TokenizedJob { job, model, params, prompts, is_background, scope } = tokenized;
        let (lane, stop_tokens) = (self.pacing.lane(&scope), model.chat.stop_tokens());
        let model_stop_tokens = if job.sampling.ignore_eos { &[] } else { stop_tokens };
        let rules = |output: &Output, reader: &ChoiceReader| {
            let (stop_token, is_cut_off) = (stop_tokens.first().copied(), reader.is_cut_off.clone());
            let paced =
                || Box::new(PacedConstraint::new(lane.clone(), output.clone(), stop_token, is_cut_off)) as _;
            ChoiceRules {
                constraint: output.is_constrained().then(paced),
                stop_check: output.stop_check().map(|check| Box::new(ForEngine(check)) as _),
            }
        };

        let (mut engine_events, mut states, mut choices) = (SelectAll::new(), Vec::new(), Vec::new());
        for (index, TokenizedPrompt { tokens, max_tokens, seed, mut output, echo, images, runs }) in
            prompts.into_iter().enumerate()
        {
            assert!(images.is_empty(), "a job's images are encoded before it runs");
            output.fit_reasoning(max_tokens);
            let reader = |_| ChoiceReader::new(output.parser(), job.sampling.stop_tokens.clone());
            let readers: Vec<_> = (0..job.sampling.n).map(reader).collect();
            let num_tokens = tokens.len();
            let request = EngineRequest {
                outline: outline(&job.input, &tokens, stop_tokens),
                prompt: tokens,
                images: runs,
                choices: readers.iter().map(|reader| rules(&output, reader)).collect(),
                sampling: SamplingParams { seed, ..params.clone() },
                max_tokens,
                stop_tokens: [model_stop_tokens, &job.sampling.stop_tokens].concat(),
                logprobs: job.logprobs,
                prompt_logprobs: echo.as_ref().is_some_and(|echo| !echo.tokens.is_empty()),
                cache_scope: scope.clone().into(),
                is_background,
                adapter: model.adapter.clone(),
                num_tokens: Some(model.chat.vocab_size()),
            };
            let not_queued = |error| JobError::NotQueued { error, prompt_param: job.input.param() };
            let mut receiver =
                self.engine.as_ref().ok_or(JobError::Stopped)?.submit(request).map_err(not_queued)?;
            let events = stream::poll_fn(move |context| receiver.poll_recv(context));
            engine_events.push(events.map(move |event| (index, event)).boxed());

            let unscored = echo.map(|echo| (echo, Vec::new()));
            states.push(PromptState { first_choice: choices.len(), num_tokens, unscored, echoed: None });
            choices.extend(readers);
        }
        Ok(Generation {
            model,
            engine_events,
            prompts: states,
            choices,
            ready: VecDeque::new(),
            num_prompt_tokens: 0,
            num_cached_tokens: 0,
            first_token_at: None,
        })
    }
}

fn outline(input: &Input, prompt: &[TokenId], stop_tokens: &[TokenId]) -> PromptOutline {
    let Input::Chat(conversation) = input else { return PromptOutline::default() };
    let has_preamble = !conversation.tools.is_empty()
        || conversation.messages.first().is_some_and(|first| first.role == Role::System);
    // A template ends each message with a token that also ends a reply.
    let first_end = prompt.iter().position(|token| stop_tokens.contains(token));
    PromptOutline {
        preamble_len: first_end.filter(|_| has_preamble).unwrap_or(0),
        continues_turn: conversation.messages.last().is_some_and(|last| last.role == Role::Tool),
    }
}

/// Joins `chat` to the engine's trait, as neither crate knows the other.
struct ForEngine(StopCheck);

impl pavio_engine::StopCheck for ForEngine {
    fn stops_after(&mut self, token: TokenId) -> bool {
        self.0.stops_after(token)
    }
}
