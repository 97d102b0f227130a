//! The callers' side of the engine thread.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
};

use pavio_model::{Adapter, AdapterWeights, Decoder};
use tokio::sync::{
    mpsc::{UnboundedReceiver, unbounded_channel},
    watch,
};

use crate::{
    AdapterError, EngineOptions, EngineRequest, Event, Pace, Stats, SubmitError,
    block_hash::BlockHash,
    generation::{Common, Generation},
    model::{CachedDecoder, Model},
    queue::Queue,
    scheduler::background,
    worker::{Message, Worker},
};

/// A handle on the engine thread, which ends with the last clone.
#[derive(Clone)]
pub struct Engine {
    // Dropped before `_thread`, whose join waits for the queue to close.
    queue: mpsc::Sender<Message>,
    _thread: Arc<Thread>,
    places: Arc<Queue>,
    failure: watch::Receiver<Option<String>>,
    stats: Arc<Mutex<Stats>>,
    options: EngineOptions,
    vocab_size: usize,
    background_capacity: usize,
    speculates: bool,
}

struct Thread(Option<JoinHandle<()>>);

impl Drop for Thread {
    fn drop(&mut self) {
        // The device must be idle before the process unloads its driver. A panic has already been printed.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Engine {
    /// Allocates the KV cache and starts the thread.
    pub fn start(decoder: Decoder, options: EngineOptions) -> candle_core::Result<Self> {
        let pace = Pace::of(decoder.backend());
        Self::start_at(pace, decoder, options)
    }

    /// Like [`start`](Self::start), at another pace than the device's own.
    pub fn start_at(pace: Pace, decoder: Decoder, options: EngineOptions) -> candle_core::Result<Self> {
        Self::start_model(pace, Box::new(CachedDecoder::new(decoder, &options)?), options)
    }

    pub fn start_model(
        pace: Pace,
        model: Box<dyn Model>,
        options: EngineOptions,
    ) -> candle_core::Result<Self> {
        let vocab_size = model.vocab_size();
        let worker = Worker::new(model, &options, pace)?;
        let (queue, messages) = mpsc::channel();
        let (report, failure) = watch::channel(None);
        let stats = worker.stats();
        let thread =
            thread::Builder::new().name("engine".into()).spawn(move || worker.run(messages, report))?;
        Ok(Self {
            queue,
            _thread: Arc::new(Thread(Some(thread))),
            places: Queue::new(options.max_queue),
            failure,
            stats,
            options,
            vocab_size,
            background_capacity: background::max_rows(pace.cheap_rows).min(options.limits.max_sequences),
            speculates: true,
        })
    }

    /// A handle whose requests guess no tokens, and leave no output for others to guess from.
    pub fn without_speculation(self) -> Self {
        Self { speculates: false, ..self }
    }

    /// Puts an adapter on the device between two steps, and blocks until it is there. Once nothing else holds it,
    /// the engine frees it before its next step or load.
    pub fn load_adapter(&self, weights: AdapterWeights) -> Result<Arc<Adapter>, AdapterError> {
        let (reply, loaded) = mpsc::channel();
        self.queue.send(Message::LoadAdapter(Box::new(weights), reply)).map_err(|_| AdapterError::Stopped)?;
        Ok(loaded.recv().map_err(|_| AdapterError::Stopped)??)
    }

    /// Queues a request. The channel closes when all its choices have ended, and dropping the receiver cancels
    /// them. It is unbounded so that a slow reader never stalls a step; `max_tokens` bounds what it can hold.
    pub fn submit(&self, request: EngineRequest) -> Result<UnboundedReceiver<Event>, SubmitError> {
        let vocab_size = request.adapter.as_deref().map_or(self.vocab_size, Adapter::vocab_size);
        self.check(&request, vocab_size)?;
        let scope = BlockHash::root(&request.cache_scope);
        let full = SubmitError::QueueFull { max_queue: self.options.max_queue };
        let enter = || self.places.enter(scope, request.choices.len()).ok_or(full);
        let place = Arc::new((!request.is_background).then(enter).transpose()?);
        let common = Arc::new(Common {
            max_tokens: request.max_tokens.min(self.max_context() - request.prompt.len()),
            prompt: request.prompt,
            images: request.images.into(),
            outline: request.outline,
            sampling: request.sampling,
            stop_tokens: request.stop_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            scope,
            is_background: request.is_background,
            root: request.adapter.as_ref().map_or(scope, |adapter| scope.adapted(adapter.hash())),
            adapter: request.adapter,
            num_tokens: request.num_tokens.unwrap_or(self.options.num_tokens).min(vocab_size),
            speculates: self.speculates,
        });
        let (events, receiver) = unbounded_channel();
        let generations = (0..).zip(request.choices).map(|(index, choice)| {
            Generation::new(common.clone(), index, choice, events.clone(), place.clone())
        });
        self.queue.send(Message::Request(generations.collect())).map_err(|_| SubmitError::Stopped)?;
        Ok(receiver)
    }

    /// How many background requests keep the engine busy.
    pub fn background_capacity(&self) -> usize {
        self.background_capacity
    }

    fn check(&self, request: &EngineRequest, vocab_size: usize) -> Result<(), SubmitError> {
        let (prompt_tokens, max_context) = (request.prompt.len(), self.max_context());
        let is_unknown = |&id: &u32| id as usize >= vocab_size;
        if !self.is_alive() {
            Err(SubmitError::Stopped)
        } else if prompt_tokens == 0 {
            Err(SubmitError::EmptyPrompt)
        } else if prompt_tokens + request.max_tokens.min(1) > max_context {
            Err(SubmitError::PromptTooLong { prompt_tokens, max_context })
        } else if let Some(id) = request.prompt.iter().copied().find(is_unknown) {
            Err(SubmitError::UnknownPromptToken { id, vocab_size })
        } else if let Some(id) = request.sampling.logit_bias.iter().map(|bias| bias.0).find(is_unknown) {
            Err(SubmitError::UnknownBiasToken { id, vocab_size })
        } else {
            Ok(())
        }
    }

    /// Forgets every cached prefix and earlier output, and zeroes the prefixes' memory, before any later request
    /// runs. Earlier requests go on, but leave nothing behind: their blocks are zeroed as they end.
    pub fn clear_cache(&self) {
        // A stopped engine has no cache.
        let _ = self.queue.send(Message::ClearCache);
    }

    /// The most tokens in a prompt and its reply together.
    pub fn max_context(&self) -> usize {
        self.options.limits.max_context
    }

    /// False once the device has failed.
    pub fn is_alive(&self) -> bool {
        self.failure.borrow().is_none()
    }

    /// Waits until the device fails, and gives the cause. Every request that was in the engine then fails too.
    pub async fn failure(&self) -> String {
        let mut failure = self.failure.clone();
        let cause = failure.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        cause.unwrap_or_else(|| "the engine thread has ended".to_owned())
    }

    pub fn stats(&self) -> Stats {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
