//! What is asked of a model, whatever the dialect, and the same as tokens.

use std::sync::Arc;

use pavio_chat::{Cancellation, Conversation, Output, Overflow, RequestError, ResponseFormat};
use pavio_engine::{ImageRun, SamplingParams, TokenId};

use crate::images::{ChatPrompt, PlacedImage};
use crate::{Runtime, Sampling, ServedModel};

/// In one reply: those of each token and of its alternatives, in all choices.
pub const MAX_LOGPROBS: usize = 1 << 20;
/// The hosted API's default for a raw prompt. A conversation runs to the end of the context.
const RAW_MAX_TOKENS: usize = 16;
/// About what a choice takes while it waits, and what a log-probability takes on its way into a reply.
const CHOICE_BYTES: usize = 2048;
const LOGPROB_BYTES: usize = 250;

#[derive(Clone)]
pub struct Job {
    pub model: String,
    pub input: Input,
    pub sampling: Sampling,
    /// `None` if the client left it open.
    pub max_tokens: Option<usize>,
    /// Report log-probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
}

#[derive(Clone)]
pub enum Input {
    /// A conversation, for the model's template.
    Chat(Conversation),
    /// Prompts to continue as they are. With `echo`, their tokens are scored too.
    Raw { prompts: Vec<Prompt>, stop: Vec<String>, format: ResponseFormat, echo: bool },
}

impl Input {
    /// The field that errors blame for it.
    pub(crate) fn param(&self) -> &'static str {
        match self {
            Self::Chat(_) => "messages",
            Self::Raw { .. } => "prompt",
        }
    }
}

#[derive(Clone)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

/// A job as tokens, which is enough to price it. A budget may yet shorten its replies.
pub struct TokenizedJob {
    pub job: Job,
    pub model: Arc<ServedModel>,
    /// As the job and the model's own settings have decided them.
    pub params: SamplingParams,
    pub prompts: Vec<TokenizedPrompt>,
    /// Whether it runs only on what other jobs leave.
    pub is_background: bool,
    pub(crate) scope: String,
}

pub struct TokenizedPrompt {
    pub tokens: Vec<TokenId>,
    /// Of each of its choices.
    pub max_tokens: usize,
    pub seed: u64,
    pub(crate) output: Output,
    pub(crate) echo: Option<Echo>,
    /// Each becomes `runs` when it is encoded.
    pub(crate) images: Vec<PlacedImage>,
    pub(crate) runs: Vec<ImageRun>,
}

/// A prompt that its choices give back.
pub(crate) struct Echo {
    pub text: String,
    /// Empty unless their log-probabilities are wanted.
    pub tokens: Vec<TokenId>,
}

impl Runtime {
    /// Renders and tokenizes a job's prompts, and compiles its grammars. Blocking.
    ///
    /// `scope` says who asks. Caches serve only the same scope, and scopes share the engine equally.
    pub fn tokenize(
        &self,
        mut job: Job,
        model: Arc<ServedModel>,
        scope: &str,
        cancellation: &Cancellation,
    ) -> Result<TokenizedJob, RequestError> {
        let max_context = self.max_context();
        let mut chat_prompt = None;
        if let Input::Chat(conversation) = &mut job.input {
            conversation.cache_scope = scope.into();
            conversation.max_context = Some(max_context);
            conversation.cancellation = cancellation.clone();
            chat_prompt = Some(model.prepare(conversation)?);
        }
        let tokenizer = Tokenizer { job: &job, model: &model, max_context };
        let prompts = match chat_prompt {
            Some(ChatPrompt { tokens, images, output }) => {
                vec![TokenizedPrompt { images, ..tokenizer.fitted(tokens, output, usize::MAX)? }]
            }
            None => tokenizer.raw_prompts(scope, cancellation)?,
        };
        let params = job.sampling.params(model.chat.sampling_defaults());
        let mut tokenized =
            TokenizedJob { job, model, params, prompts, is_background: false, scope: scope.to_owned() };
        tokenized.fit_logprobs()?;
        Ok(tokenized)
    }
}

struct Tokenizer<'a> {
    job: &'a Job,
    model: &'a ServedModel,
    max_context: usize,
}

impl Tokenizer<'_> {
    fn raw_prompts(
        &self,
        scope: &str,
        cancellation: &Cancellation,
    ) -> Result<Vec<TokenizedPrompt>, RequestError> {
        let Input::Raw { prompts, stop, format, echo } = &self.job.input else { return Ok(Vec::new()) };
        let output = self.model.chat.raw_output(stop, format, scope.as_bytes(), cancellation)?;
        let tokenize = |prompt| {
            cancellation.check()?;
            self.raw(prompt, output.clone(), *echo)
        };
        prompts.iter().map(tokenize).collect()
    }

    fn raw(&self, prompt: &Prompt, output: Output, is_echoed: bool) -> Result<TokenizedPrompt, RequestError> {
        let (chat, has_logprobs) = (&self.model.chat, self.job.logprobs.is_some());
        let tokens = match prompt {
            Prompt::Text(text) => chat.encode_within(text, true, self.max_context)?,
            Prompt::Tokens(tokens) => tokens.clone(),
        };
        let mut tokenized = self.fitted(tokens, output, RAW_MAX_TOKENS)?;
        // The offsets that come with log-probabilities count from the start of the prompt, echoed or not.
        if is_echoed || has_logprobs {
            let text = match prompt {
                Prompt::Text(text) => text.clone(),
                Prompt::Tokens(tokens) => {
                    chat.decode(tokens).map_err(|error| RequestError { param: "prompt".into(), ..error })?
                }
            };
            let scored = if is_echoed && has_logprobs { tokenized.tokens.clone() } else { Vec::new() };
            tokenized.echo = Some(Echo { text, tokens: scored });
        }
        Ok(tokenized)
    }

    /// With a reply that fits the context.
    fn fitted(
        &self,
        tokens: Vec<TokenId>,
        output: Output,
        default_max_tokens: usize,
    ) -> Result<TokenizedPrompt, RequestError> {
        let asked = self.job.max_tokens.unwrap_or(default_max_tokens);
        // The engine checks this too, but only once the budget has been asked and other prompts queued.
        if tokens.len() + asked.min(1) > self.max_context {
            let overflow =
                Overflow { max_context: self.max_context, num_tokens: tokens.len(), is_whole: true };
            return Err(RequestError::too_long(self.job.input.param(), overflow));
        }
        let max_tokens = asked.min(self.max_context - tokens.len());
        let seed = self.job.sampling.seed.unwrap_or_else(rand::random);
        Ok(TokenizedPrompt {
            tokens,
            max_tokens,
            seed,
            output,
            echo: None,
            images: Vec::new(),
            runs: Vec::new(),
        })
    }
}

impl TokenizedJob {
    /// Lets no choice generate more than `max_tokens`.
    pub fn shorten(&mut self, max_tokens: usize) {
        self.prompts.iter_mut().for_each(|prompt| prompt.max_tokens = prompt.max_tokens.min(max_tokens));
    }

    /// What its choices take before they have generated anything: each has a copy of its prompt.
    pub fn num_bytes(&self) -> usize {
        let is_echoed = matches!(self.job.input, Input::Raw { echo: true, .. });
        let size = |prompt: &TokenizedPrompt| {
            let text = prompt.echo.as_ref().map_or(0, |echo| echo.text.len());
            let choice = CHOICE_BYTES + size_of_val(&*prompt.tokens) + if is_echoed { 3 * text } else { 0 };
            let images = self
                .model
                .vision
                .iter()
                .flat_map(|vision| prompt.images.iter().map(|it| vision.num_bytes(it)));
            text + images.sum::<usize>() + self.job.sampling.n * choice
        };
        self.prompts.iter().map(size).sum::<usize>() + LOGPROB_BYTES * self.num_echoed_logprobs()
    }

    /// Of the prompts that all the choices give back.
    fn num_echoed_logprobs(&self) -> usize {
        let echoes = self.prompts.iter().flat_map(|prompt| &prompt.echo);
        let num_tokens: usize = echoes.map(|echo| echo.tokens.len()).sum();
        self.job.sampling.n * num_tokens * self.job.logprobs.map_or(0, |num_top| num_top + 1)
    }

    /// Shortens the replies to the log-probabilities that one reply may hold.
    fn fit_logprobs(&mut self) -> Result<(), RequestError> {
        let Some(num_top) = self.job.logprobs else { return Ok(()) };
        let num_echoed = self.num_echoed_logprobs();
        let Some(room) = MAX_LOGPROBS.checked_sub(num_echoed) else {
            let message = format!(
                "invalid `logprobs`: echoing the prompts would take {num_echoed} log-probabilities, and the limit is \
                 {MAX_LOGPROBS}; ask for fewer alternatives, choices or prompts"
            );
            return Err(RequestError::invalid("logprobs", message));
        };
        let num_choices = self.prompts.len() * self.job.sampling.n;
        self.shorten((room / (num_choices * (num_top + 1))).max(1));
        Ok(())
    }
}
