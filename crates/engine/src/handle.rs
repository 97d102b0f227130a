//! The callers' side of the engine thread.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
};

use pavio_kernels::StepLimits;
use pavio_model::Decoder;
use tokio::sync::{
    Semaphore,
    mpsc::{UnboundedReceiver, unbounded_channel},
};

use crate::{
    Event, Request, SubmitError,
    generation::{Common, Generation},
    worker::{Message, Worker},
};

#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    /// The KV pool, which holds at least one context.
    pub num_blocks: usize,
    pub limits: StepLimits,
    /// The tokenizer's size. Ids past it only pad the model's vocabulary, and are never drawn.
    pub num_tokens: usize,
    /// The most requests that may wait to be scheduled.
    pub max_queue: usize,
}

/// The state around the last step. Sequences are choices: a request may have several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub num_running: usize,
    pub num_waiting: usize,
    pub num_blocks: usize,
    /// Blocks that live sequences hold, not counting those that only the prefix cache keeps.
    pub num_used_blocks: usize,
    pub num_preemptions: u64,
    pub num_generated_tokens: u64,
    /// Steps that ran as a CUDA graph.
    pub num_graph_replays: u64,
}

/// A handle on the engine thread, which ends with the last clone.
#[derive(Clone)]
pub struct Engine {
    // Dropped before `thread`, whose join waits for the queue to close.
    queue: mpsc::Sender<Message>,
    thread: Arc<Thread>,
    queue_places: Arc<Semaphore>,
    stats: Arc<Mutex<Stats>>,
    options: EngineOptions,
    vocab_size: usize,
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
        let vocab_size = decoder.config().vocab_size;
        let worker = Worker::new(decoder, &options)?;
        let stats = Arc::new(Mutex::new(Stats { num_blocks: options.num_blocks, ..Stats::default() }));
        let ((queue, requests), published) = (mpsc::channel(), stats.clone());
        let thread =
            thread::Builder::new().name("engine".into()).spawn(move || worker.run(requests, published))?;
        let queue_places = Arc::new(Semaphore::new(options.max_queue.min(Semaphore::MAX_PERMITS)));
        Ok(Self { queue, thread: Arc::new(Thread(Some(thread))), queue_places, stats, options, vocab_size })
    }

    /// Queues a request. The channel closes when all its choices have ended, and dropping the receiver cancels
    /// them. It is unbounded so that a slow reader never stalls a step; `max_tokens` bounds what it can hold.
    pub fn submit(&self, request: Request) -> Result<UnboundedReceiver<Event>, SubmitError> {
        self.check(&request)?;
        let place = self.queue_places.clone().try_acquire_owned();
        let place =
            Arc::new(place.map_err(|_| SubmitError::QueueFull { max_queue: self.options.max_queue })?);
        let Request {
            prompt,
            choices,
            sampling,
            max_tokens,
            stop_tokens,
            logprobs,
            prompt_logprobs,
            cache_scope,
        } = request;
        let max_tokens = max_tokens.min(self.max_context() - prompt.len());
        let common = Arc::new(Common {
            prompt,
            sampling,
            max_tokens,
            stop_tokens,
            logprobs,
            prompt_logprobs,
            cache_scope,
        });
        let (events, receiver) = unbounded_channel();
        let generations = (0..).zip(choices).map(|(index, choice)| {
            Generation::new(common.clone(), index, choice, events.clone(), place.clone())
        });
        self.queue.send(Message::Request(generations.collect())).map_err(|_| SubmitError::Stopped)?;
        Ok(receiver)
    }

    fn check(&self, request: &Request) -> Result<(), SubmitError> {
        let (prompt_tokens, max_context, vocab_size) =
            (request.prompt.len(), self.max_context(), self.vocab_size);
        let is_unknown = |&id: &u32| id as usize >= vocab_size;
        if prompt_tokens == 0 {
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

    /// Forgets every cached prefix and zeroes its memory, before any later request runs. Earlier requests go on,
    /// and their blocks are zeroed as they end.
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
        self.thread.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    pub fn stats(&self) -> Stats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
