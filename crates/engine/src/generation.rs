//! One choice of a request: how its next token is drawn, what its caller hears, and when it ends.

mod adjustments;

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use pavio_kernels::Draw;
use pavio_model::Adapter;
use tokio::sync::mpsc::UnboundedSender;

use self::adjustments::Adjustments;
use crate::{
    ChoiceRules, Event, FinishReason, ImageRun, Logprobs, PromptOutline, SamplingParams, TokenId,
    block_hash::BlockHash,
    queue::Place,
    speculation::{Drafter, Guess, History},
};

/// What a [`EngineRequest`](crate::EngineRequest)'s choices have in common. `max_tokens` fits the context.
#[derive(Clone)]
pub struct Common {
    pub prompt: Vec<TokenId>,
    pub images: Arc<[ImageRun]>,
    pub outline: PromptOutline,
    pub sampling: SamplingParams,
    pub max_tokens: usize,
    pub stop_tokens: Vec<TokenId>,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    pub adapter: Option<Arc<Adapter>>,
    pub scope: BlockHash,
    pub is_background: bool,
    /// What the request's blocks and earlier outputs are found by: its scope and its weights.
    pub root: BlockHash,
    /// Ids from here on only pad the vocabulary.
    pub num_tokens: usize,
    pub speculates: bool,
}

impl Common {
    pub fn adapter_hash(&self) -> Option<[u8; 32]> {
        self.adapter.as_deref().map(Adapter::hash)
    }
}

pub struct Generation {
    request: Arc<Common>,
    index: usize,
    choice: ChoiceRules,
    events: UnboundedSender<Event>,
    /// The request's place in the queue, which is free once all its choices have been scheduled.
    queue_place: Option<Arc<Option<Place>>>,
    num_cached_tokens: usize,
    prompt_logprobs: Vec<Logprobs>,
    num_generated: usize,
    /// Made when the choice first draws, so that a long queue holds none.
    adjustments: Option<Adjustments>,
    /// The tokens that must come next. `None` until the constraint has been asked.
    forced: Option<VecDeque<TokenId>>,
    /// Made when the choice first runs, so that a long queue holds no indexes.
    drafter: Option<Drafter>,
    /// Those of the model's draft head, until the next token.
    head_guesses: Vec<Guess>,
    /// False once the cache has been cleared, which must leave nothing of this request behind.
    may_enter_history: bool,
}

impl Generation {
    pub fn new(
        request: Arc<Common>,
        index: usize,
        choice: ChoiceRules,
        events: UnboundedSender<Event>,
        queue_place: Arc<Option<Place>>,
    ) -> Self {
        // Only the first choice scores the prompt, so that the others find it in the cache.
        let request = match request.prompt_logprobs && index > 0 {
            true => Arc::new(Common { prompt_logprobs: false, ..Common::clone(&request) }),
            false => request,
        };
        Self {
            adjustments: None,
            request,
            index,
            choice,
            events,
            queue_place: Some(queue_place),
            num_cached_tokens: 0,
            prompt_logprobs: Vec::new(),
            num_generated: 0,
            forced: None,
            drafter: None,
            head_guesses: Vec::new(),
            may_enter_history: true,
        }
    }

    pub fn request(&self) -> &Common {
        &self.request
    }

    pub fn is_first_choice(&self) -> bool {
        self.index == 0
    }

    pub fn is_cancelled(&self) -> bool {
        self.events.is_closed()
    }

    /// The position of the next token.
    pub fn position(&self) -> usize {
        self.request.prompt.len() + self.num_generated
    }

    /// How many more tokens it may have.
    pub fn room(&self) -> usize {
        self.request.max_tokens - self.num_generated
    }

    /// Notes that a step computes this choice from `position` on, and says whether that is its first.
    pub fn scheduled(&mut self, position: usize) -> bool {
        let is_first = self.queue_place.take().is_some();
        if is_first {
            self.num_cached_tokens = position;
        }
        // A preemption starts the prompt again.
        self.prompt_logprobs.truncate(position);
        is_first
    }

    fn forced(&mut self) -> &VecDeque<TokenId> {
        self.forced.get_or_insert_with(|| {
            let Some(constraint) = &mut self.choice.constraint else { return VecDeque::new() };
            // This is only a short cut. A constraint that fails here, or wants a token that the model lacks, says so
            // when it is asked for its mask.
            let tokens = contain(|| constraint.forced()).unwrap_or_default();
            tokens.into_iter().take_while(|&token| (token as usize) < self.request.num_tokens).collect()
        })
    }

    /// The next token, if it is forced and can be reported without logits.
    pub fn free_token(&mut self) -> Option<TokenId> {
        if self.request.logprobs.is_some() { None } else { self.forced().front().copied() }
    }

    /// What may follow, but for the last token that it has room for, whose row would predict nothing.
    pub fn guesses(&mut self, history: &History) -> Vec<Guess> {
        let most = self.room().saturating_sub(1);
        if most == 0 {
            return Vec::new();
        }
        // Forced tokens are still here before the first step, and when their log-probabilities are wanted.
        if !self.forced().is_empty() {
            return self.forced().iter().take(most).map(|&token| Guess { token, chance: 1.0 }).collect();
        }
        let mut guesses: Vec<_> =
            self.drafter().map(|drafter| drafter.guesses(history).collect()).unwrap_or_default();
        let promise = |guesses: &[Guess]| guesses.iter().map(|guess| guess.chance).sum::<f32>();
        if promise(&self.head_guesses) > promise(&guesses) {
            guesses.clone_from(&self.head_guesses);
        }
        guesses.truncate(most);
        guesses
    }

    pub fn wants_guesses(&self) -> bool {
        self.request.speculates && self.room() > 1
    }

    pub fn take_guesses(&mut self, of_draft_head: Vec<Guess>) {
        self.head_guesses = of_draft_head;
    }

    fn drafter(&mut self) -> Option<&mut Drafter> {
        let Common { root, prompt, speculates, max_tokens, .. } = &*self.request;
        (*speculates && *max_tokens > 1)
            .then(|| self.drafter.get_or_insert_with(|| Drafter::new(*root, prompt)))
    }

    pub fn stay_out_of_history(&mut self) {
        self.may_enter_history = false;
    }

    /// Lets later requests guess from this output.
    pub fn add_to(&self, history: &mut History) {
        if let Some(drafter) = self.drafter.as_ref().filter(|_| self.may_enter_history) {
            drafter.add_to(history);
        }
    }

    pub fn awaits_result(&self) -> bool {
        let constraint = self.choice.constraint.as_ref();
        contain(|| Ok(constraint.is_some_and(|it| it.awaits_result()))).unwrap_or(false)
    }

    pub fn push_prompt_logprobs(&mut self, logprobs: Logprobs) {
        self.prompt_logprobs.push(logprobs);
    }

    /// Whether [`next_draw`](Self::next_draw) would not have to wait for the constraint.
    pub fn is_ready(&mut self) -> bool {
        let constraint = self.choice.constraint.as_mut();
        // One that crashes fails again when it is asked for its mask.
        contain(|| Ok(constraint.is_none_or(|it| it.is_ready()))).unwrap_or(true)
    }

    /// How to draw the next token from the first `num_columns` of `row`, or `None` if the choice has failed.
    pub fn next_draw(&mut self, row: usize, num_columns: usize) -> Option<Draw> {
        let mask = match (self.forced().front().copied(), &mut self.choice.constraint) {
            (Some(token), _) => Ok(Some([vec![0; token as usize / 32], vec![1 << (token % 32)]].concat())),
            (None, Some(constraint)) => contain(|| constraint.allowed()),
            (None, None) => Ok(None),
        };
        let mut mask = mask.map_err(|message| self.fail(message)).ok()?;
        // Another request's adapter may have made tokens of ids that are padding to this one.
        let num_tokens = self.request.num_tokens;
        if num_tokens < num_columns {
            let mask = mask.get_or_insert_with(|| vec![u32::MAX; num_tokens.div_ceil(32)]);
            mask.resize(num_tokens / 32 + 1, 0);
            mask[num_tokens / 32] &= (1 << (num_tokens % 32)) - 1;
        }
        let adjustments = self.adjustments().to_vec();
        let sampling = &self.request.sampling;
        Some(Draw {
            row,
            adjustments,
            mask,
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            key: [sampling.seed, self.index as u64, self.position() as u64]
                .into_iter()
                .fold(0, |key, part| mix(key ^ part)),
        })
    }

    fn adjustments(&mut self) -> &mut Adjustments {
        self.adjustments.get_or_insert_with(|| Adjustments::new(&self.request.sampling, &self.request.prompt))
    }

    /// Reports the next token, and says whether the choice goes on.
    pub fn accept(&mut self, token: Option<TokenId>, logprobs: Option<Logprobs>) -> bool {
        if self.num_generated == 0 {
            let prompt_logprobs = std::mem::take(&mut self.prompt_logprobs);
            self.send(Event::Started {
                choice: self.index,
                num_cached_tokens: self.num_cached_tokens,
                prompt_logprobs,
            });
        }
        match self.advance(token, logprobs) {
            Ok(None) => return true,
            Ok(Some(reason)) => self.send(Event::Finished { choice: self.index, reason }),
            Err(message) => self.fail(message),
        }
        false
    }

    fn advance(
        &mut self,
        token: Option<TokenId>,
        logprobs: Option<Logprobs>,
    ) -> Result<Option<FinishReason>, String> {
        if self.request.max_tokens == 0 {
            return Ok(Some(FinishReason::Length));
        }
        let id = token.ok_or(
            "no token can follow: the constraint allows none, or the model's logits are not numbers (`pavio check` \
             finds broken weights; in f16, try --dtype bf16)",
        )?;
        let was_forced = self.forced.as_mut().and_then(VecDeque::pop_front).is_some();
        self.forced.take_if(|forced| forced.is_empty());
        if let Some(drafter) = self.drafter() {
            drafter.push(id, was_forced);
        }
        self.head_guesses.clear();
        self.num_generated += 1;
        self.adjustments().count(id);
        self.send(Event::Token { choice: self.index, id, logprobs });
        if self.request.stop_tokens.contains(&id) {
            return Ok(Some(FinishReason::StopToken));
        }
        let ChoiceRules { constraint, stop_check } = &mut self.choice;
        let is_stopped = contain(|| {
            constraint.as_mut().map(|constraint| constraint.accept(id)).transpose()?;
            Ok(stop_check.as_mut().is_some_and(|check| check.stops_after(id)))
        })?;
        if is_stopped {
            return Ok(Some(FinishReason::StopCheck));
        }
        Ok((self.num_generated == self.request.max_tokens).then_some(FinishReason::Length))
    }

    pub fn fail(&self, message: String) {
        self.send(Event::Failed { choice: self.index, message });
    }

    fn send(&self, event: Event) {
        // A caller that has left is noticed before the next step.
        let _ = self.events.send(event);
    }
}

/// Runs a request's own code, whose panic must end that request alone.
fn contain<T>(code: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(code))
        .unwrap_or_else(|_| Err("the output's constraint or stop check crashed".into()))
}

/// SplitMix64's step: each bit of the input turns about half of the output's.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
