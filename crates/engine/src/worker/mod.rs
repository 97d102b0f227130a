//! The engine thread: it takes messages between steps, and owns the scheduler and the device.

mod drafting;
mod step;

use std::{
    collections::{BTreeSet, HashMap},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{Receiver, Sender, TryRecvError},
    },
};

use candle_core::Result;
use pavio_kernels::Runner;
use pavio_model::{Adapter, AdapterWeights, ModelError};
use tokio::sync::watch;

use self::{drafting::Trail, step::Prediction};
use crate::{
    EngineOptions, Model, Pace, Stats,
    generation::Generation,
    scheduler::{Scheduler, Sequence, SequenceId},
    speculation::History,
};

pub enum Message {
    /// A request's choices.
    Request(Vec<Generation>),
    LoadAdapter(Box<AdapterWeights>, Sender<std::result::Result<Arc<Adapter>, ModelError>>),
    ClearCache,
}

pub struct Worker {
    model: Box<dyn Model>,
    /// Each is held here so that it is freed on this thread: from another, that would break a graph's capture.
    adapters: Vec<Arc<Adapter>>,
    runner: Runner,
    scheduler: Scheduler,
    generations: HashMap<SequenceId, Generation>,
    history: History,
    options: EngineOptions,
    pace: Pace,
    /// Those of the step that is running, if the model has a draft head.
    trails: Vec<Trail>,
    /// The last step's draws, in order, if their tokens have not been read yet.
    unread: Vec<Prediction>,
    num_sequences: u64,
    stats: Stats,
    published: Arc<Mutex<Stats>>,
}

impl Worker {
    pub fn new(mut model: Box<dyn Model>, options: &EngineOptions, pace: Pace) -> Result<Self> {
        let stats = Stats { num_blocks: options.num_blocks, ..Stats::default() };
        let layout = model.cache_layout();
        let scheduler = Scheduler::new(options.num_blocks, layout.groups(), options.limits, pace.cheap_rows)
            .with_host_blocks(options.num_host_blocks);
        let has_state = layout.caches().has_state;
        Ok(Self {
            adapters: Vec::new(),
            runner: model.warm_up(options.limits)?,
            scheduler: if has_state { scheduler.with_states(options.num_snapshots) } else { scheduler },
            generations: HashMap::new(),
            history: History::default(),
            options: *options,
            // A draft head needs a step's tokens before the next step.
            pace: Pace { overlaps: pace.overlaps && model.draft_head().is_none(), ..pace },
            trails: Vec::new(),
            unread: Vec::new(),
            num_sequences: 0,
            published: Arc::new(Mutex::new(stats.clone())),
            stats,
            model,
        })
    }

    pub fn stats(&self) -> Arc<Mutex<Stats>> {
        self.published.clone()
    }

    /// Serves until every handle is gone or the device fails.
    pub fn run(mut self, queue: Receiver<Message>, failure: watch::Sender<Option<String>>) {
        let cause = match catch_unwind(AssertUnwindSafe(|| self.serve(&queue))) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("the device failed: {error}"),
            Err(_) => "the engine crashed; the server's log has the details".to_owned(),
        };
        // The cache now offers blocks that were never written, and a CUDA error outlasts its step.
        tracing::error!("the engine stops: {cause}");
        failure.send_replace(Some(cause.clone()));
        let queued = queue.try_iter().flat_map(|message| match message {
            Message::Request(choices) => choices,
            _ => Vec::new(),
        });
        self.generations.into_values().chain(queued).for_each(|generation| generation.fail(cause.clone()));
    }

    fn serve(&mut self, queue: &Receiver<Message>) -> Result<()> {
        loop {
            self.free_unused_adapters();
            self.publish();
            if self.generations.is_empty() && self.unread.is_empty() {
                let Ok(message) = queue.recv() else { return Ok(()) };
                self.receive(message);
            }
            loop {
                match queue.try_recv() {
                    Ok(message) => self.receive(message),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
            for (id, _) in self.generations.extract_if(|_, generation| generation.is_cancelled()) {
                self.scheduler.remove(id, false);
            }
            self.update_caches()?;
            self.step()?;
            self.run_draft_head()?;
            self.update_caches()?;
        }
    }

    /// Makes the changes to the caches' memory that the scheduler has decided on.
    fn update_caches(&mut self) -> Result<()> {
        self.model.move_blocks(&self.scheduler.take_block_moves())?;
        self.model.wipe(&self.scheduler.take_blocks_to_wipe())?;
        self.scheduler.take_state_changes().into_iter().try_for_each(|change| self.model.change_state(change))
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Request(choices) => choices.into_iter().for_each(|generation| self.add(generation)),
            Message::LoadAdapter(weights, reply) => {
                self.free_unused_adapters();
                let loaded = self.model.load_adapter(*weights, &mut self.runner).map(Arc::new);
                self.adapters.extend(loaded.as_ref().ok().cloned());
                // The caller blocks until it has the reply.
                let _ = reply.send(loaded);
            }
            Message::ClearCache => {
                self.scheduler.clear_cache();
                self.history = History::default();
                self.generations.values_mut().for_each(Generation::stay_out_of_history);
            }
        }
    }

    fn free_unused_adapters(&mut self) {
        self.adapters.retain(|adapter| Arc::strong_count(adapter) > 1);
    }

    fn adapters_of(&self, ids: impl Iterator<Item = SequenceId>) -> Vec<[u8; 32]> {
        if self.adapters.is_empty() {
            return Vec::new();
        }
        let hashes = ids.filter_map(|id| self.generations[&id].request().adapter_hash());
        hashes.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn add(&mut self, generation: Generation) {
        self.num_sequences += 1;
        let (id, request) = (SequenceId(self.num_sequences), generation.request());
        let mut sequence =
            Sequence::new(id, request.prompt.clone(), request.scope, request.root, request.prompt_logprobs);
        (sequence.outline, sequence.images) = (request.outline, request.images.clone());
        if request.is_background {
            sequence.move_to_background();
        }
        self.scheduler.add(sequence);
        self.generations.insert(id, generation);
    }

    fn end(&mut self, id: SequenceId) {
        let generation = self.generations.remove(&id).expect("a generation ends once");
        generation.add_to(&mut self.history);
        self.scheduler.remove(id, generation.awaits_result());
        // Its channel closes after this, so a caller that has read it to the end sees its counts.
        self.publish();
    }

    fn publish(&mut self) {
        self.stats.num_running = self.scheduler.running().len();
        self.stats.num_waiting = self.generations.len() - self.stats.num_running;
        self.stats.num_used_blocks = self.scheduler.num_held_blocks();
        self.stats.num_preemptions = self.scheduler.num_preemptions();
        self.stats.num_graph_replays = self.runner.num_graph_replays();
        self.stats.running_adapters = self.adapters_of(self.scheduler.running());
        self.stats.waiting_adapters = self.adapters_of(self.scheduler.waiting());
        self.published.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&self.stats);
    }
}
