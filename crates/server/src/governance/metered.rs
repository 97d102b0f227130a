//! Runs a job for a call: it reserves the cost first, and tells the call what was produced however it ends.

use std::sync::Arc;

use pavio_api::Usage;
use pavio_ledger::Tokens;
use pavio_runtime::{Event, Generation, Input, Job, Portion, SamplingParams, ServedModel, TokenizedJob};
use serde_json::json;

use super::{Call, Transcript, parameters};
use crate::dialects::hosted::Omitted;
use crate::error::ApiError;
use crate::images;

/// A request that keeps more than this has a reply that takes too long to write among the streams.
const LARGE_BYTES: usize = 1 << 20;

/// A job, with the memory that its request holds.
pub struct Order {
    pub job: Job,
    /// That of its body, which covers it until its prompts are tokens.
    pub body_memory: Arc<Portion>,
    /// What its dialect keeps of the request until the reply is over.
    pub num_kept_bytes: usize,
    /// They replace those of the job's prompts, to repeat a run.
    pub seeds: Vec<u64>,
    pub omitted_tools: Omitted,
}

impl Order {
    pub fn new(job: Job, body_memory: Arc<Portion>) -> Self {
        Self { job, body_memory, num_kept_bytes: 0, seeds: Vec::new(), omitted_tools: Omitted::default() }
    }
}

/// A generation that a call pays for. Dropping it cancels what is left.
pub struct Metered {
    pub call: Call,
    pub model: Arc<ServedModel>,
    /// As the request and the model's own settings have decided it.
    pub sampling: SamplingParams,
    /// Whether its reply may take long to write.
    pub is_large: bool,
    /// What the request keeps until its reply has been sent.
    pub memory: [Portion; 2],
    generation: Generation,
    /// One for each choice if content is logged, else none.
    transcripts: Vec<Transcript>,
}

impl Call {
    /// Checks a job and queues it. Whatever is wrong with a request shows here, before a stream's status is sent.
    pub async fn generate(
        &self,
        Order { mut job, body_memory, num_kept_bytes, seeds, .. }: Order,
    ) -> Result<Metered, ApiError> {
        let (app, model) = (&self.0.app, self.resolve(&job.model)?);
        let dialect_memory = app.memory.kept.take_now(self.scope(), num_kept_bytes)?;
        let _image_memory = match &mut job.input {
            Input::Chat(conversation) => images::read_all(app, self, &model, conversation).await?,
            Input::Raw { .. } => Vec::new(),
        };
        let tokenizing = app.text_workers.run_for(self.scope(), {
            let (app, model, scope) = (app.clone(), model.clone(), self.scope().to_owned());
            move |cancellation| Ok((app.runtime.tokenize(job, model, &scope, cancellation)?, body_memory))
        });
        let (mut tokenized, _body_memory) = tokenizing.await?;
        let choice_memory = app.memory.kept.take_now(self.scope(), tokenized.num_bytes())?;
        tokenized.prompts.iter_mut().zip(seeds).for_each(|(prompt, seed)| prompt.seed = seed);
        tokenized.is_background = self.is_background();

        let reserved = self.reserve_for(&mut tokenized).await;
        self.note(|record| record.parameters = parameters::of(&tokenized));
        reserved?;

        let is_large =
            tokenized.job.logprobs.is_some() || num_kept_bytes + tokenized.num_bytes() > LARGE_BYTES;
        let (sampling, lane) = (tokenized.params.clone(), self.lane());
        while tokenized.has_images_to_encode() {
            let encode =
                move |cancellation: &_| Ok(tokenized.encode_next_image(cancellation).map(|()| tokenized)?);
            tokenized = app.image_workers.run_for(&lane, encode).await?;
        }
        let generation = app.runtime.generate(tokenized)?;
        let num_transcripts = if self.logs_content() { generation.num_choices() } else { 0 };
        Ok(Metered {
            call: self.clone(),
            model,
            sampling,
            is_large,
            memory: [dialect_memory, choice_memory],
            generation,
            transcripts: vec![Transcript::default(); num_transcripts],
        })
    }

    /// Shortens replies of no stated length to what the key's budget pays for.
    async fn reserve_for(&self, tokenized: &mut TokenizedJob) -> Result<(), ApiError> {
        let TokenizedJob { job, prompts, .. } = &*tokenized;
        let input_tokens = prompts.iter().map(|prompt| prompt.tokens.len() as u64).sum();
        let lengths =
            prompts.iter().flat_map(|prompt| vec![prompt.max_tokens as u64; job.sampling.n]).collect();
        if let Some(limit) = self.reserve(&job.model, input_tokens, lengths, job.max_tokens.is_none()).await?
        {
            tokenized.shorten(limit as usize);
        }
        Ok(())
    }
}

impl Metered {
    /// `None` once every choice has finished. A choice that fails ends them all.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        let next = self.generation.next().await;
        self.note_first_token();
        Ok(next?.inspect(|event| transcribe(&mut self.transcripts, event)))
    }

    /// Whether the last event has been given.
    pub fn is_over(&self) -> bool {
        self.generation.is_over()
    }

    /// The tokens used so far.
    pub fn usage(&self) -> Usage {
        self.generation.usage()
    }

    fn note_first_token(&self) {
        if let Some(at) = self.generation.first_token_at() {
            self.call.note_first_token(at);
        }
    }
}

fn transcribe(transcripts: &mut [Transcript], event: &Event) {
    if let Some(transcript) = transcripts.get_mut(event.choice) {
        transcript.add(&event.piece);
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        // What the engine has produced is billed, read or not. A second panic would abort.
        if !std::thread::panicking() {
            self.generation.take_produced().for_each(|event| transcribe(&mut self.transcripts, &event));
            self.note_first_token();
        }
        let usage = self.usage();
        let tokens = Tokens {
            input: usage.prompt_tokens,
            cached: usage.prompt_tokens_details.cached_tokens,
            output: usage.completion_tokens,
        };
        self.call.note(|record| record.tokens = tokens);
        if !self.transcripts.is_empty() {
            self.call.note_output(json!(self.transcripts));
        }
    }
}
