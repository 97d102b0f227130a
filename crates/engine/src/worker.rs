//! The engine thread: schedule, execute, update.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{Receiver, TryRecvError},
    },
};

use candle_core::{Result, Tensor};
use pavio_kernels::{Batch, Runner};
use pavio_model::{Decoder, KvCache};

use crate::{
    EngineOptions, Stats,
    generation::Generation,
    logprobs::logprobs,
    scheduler::{Scheduler, Sequence, SequenceId},
};

pub enum Message {
    /// A request's choices.
    Request(Vec<Generation>),
    ClearCache,
}

/// A sequence's rows of a step's logits.
struct Logits {
    id: SequenceId,
    first_row: usize,
    /// The position of the token that each row predicts.
    predicted: std::ops::Range<usize>,
    /// Whether the last row predicts a new token.
    reaches_end: bool,
}

pub struct Worker {
    decoder: Decoder,
    cache: KvCache,
    runner: Runner,
    scheduler: Scheduler,
    generations: HashMap<SequenceId, Generation>,
    num_tokens: usize,
    num_sequences: u64,
    num_generated_tokens: u64,
}

impl Worker {
    pub fn new(decoder: Decoder, options: &EngineOptions) -> Result<Self> {
        Ok(Self {
            cache: decoder.new_cache(options.num_blocks)?,
            runner: Runner::new(decoder.backend(), options.limits)?,
            scheduler: Scheduler::new(options.num_blocks, options.limits),
            generations: HashMap::new(),
            num_tokens: options.num_tokens.min(decoder.config().vocab_size),
            num_sequences: 0,
            num_generated_tokens: 0,
            decoder,
        })
    }

    /// Serves until every handle is gone or the device fails.
    pub fn run(mut self, queue: Receiver<Message>, stats: Arc<Mutex<Stats>>) {
        let Err(error) = self.serve(&queue, &stats) else { return };
        // The cache now offers blocks that were never written, and a CUDA error outlasts its step.
        tracing::error!("the engine stops: {error}");
        queue.try_iter().for_each(|message| self.receive(message));
        self.generations
            .values()
            .for_each(|generation| generation.fail(format!("the device failed: {error}")));
    }

    fn serve(&mut self, queue: &Receiver<Message>, stats: &Mutex<Stats>) -> Result<()> {
        loop {
            self.publish(stats);
            if self.generations.is_empty() {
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
                self.scheduler.remove(id);
            }
            self.cache.wipe(&self.scheduler.take_blocks_to_wipe())?;
            self.step(stats)?;
            self.cache.wipe(&self.scheduler.take_blocks_to_wipe())?;
        }
    }

    fn receive(&mut self, message: Message) {
        let Message::Request(choices) = message else { return self.scheduler.clear_cache() };
        for generation in choices {
            self.num_sequences += 1;
            let (id, request) = (SequenceId(self.num_sequences), generation.request());
            self.scheduler.add(Sequence::new(
                id,
                request.prompt.clone(),
                &request.cache_scope,
                request.prompt_logprobs,
            ));
            self.generations.insert(id, generation);
        }
    }

    fn step(&mut self, stats: &Mutex<Stats>) -> Result<()> {
        let (mut batch, mut wanted) = (Batch::default(), Vec::new());
        for work in self.scheduler.schedule() {
            let (sequence, positions) = (work.sequence, work.positions.clone());
            generation(&mut self.generations, sequence.id).scheduled(positions.start);
            wanted.push(Logits {
                id: sequence.id,
                first_row: batch.num_logit_rows(),
                predicted: positions.end + 1 - work.num_logits()..positions.end + 1,
                reaches_end: work.reaches_end(),
            });
            batch.push(
                &sequence.tokens[positions.clone()],
                positions.start,
                &sequence.blocks,
                work.num_logits(),
            );
        }
        if wanted.is_empty() {
            return Ok(());
        }
        self.publish(stats);
        match self.runner.run(&batch, &mut |batch| self.decoder.forward(batch, &mut self.cache))? {
            Some(logits) => self.update(&logits, &wanted),
            None => Ok(()),
        }
    }

    fn update(&mut self, logits: &Tensor, wanted: &[Logits]) -> Result<()> {
        let row_logprobs = |row: usize, token, num_top| {
            Result::Ok(logprobs(&logits.get(row)?.to_vec1()?, token, num_top, self.num_tokens))
        };
        // A GPU is still computing the logits while the constraints compute their masks here.
        let (mut ids, mut draws, mut ended) = (Vec::new(), Vec::new(), Vec::new());
        for Logits { id, first_row, predicted, reaches_end } in wanted {
            let generation = generation(&mut self.generations, *id);
            let num_known = predicted.len() - usize::from(*reaches_end);
            for (row, position) in (*first_row..).zip(predicted.clone().take(num_known)) {
                let request = generation.request();
                let logprobs = row_logprobs(row, request.prompt[position], request.logprobs.unwrap_or(0))?;
                generation.push_prompt_logprobs(logprobs);
            }
            if *reaches_end {
                match generation.next_draw(first_row + num_known) {
                    Some(draw) => {
                        ids.push(*id);
                        draws.push(draw);
                    }
                    None => ended.push(*id),
                }
            }
        }

        let tokens = pavio_kernels::sample(self.decoder.backend(), logits, self.num_tokens, &draws)?;
        for ((id, draw), token) in ids.into_iter().zip(&draws).zip(tokens) {
            let generation = generation(&mut self.generations, id);
            let asked = token.zip(generation.request().logprobs);
            let logprobs =
                asked.map(|(token, num_top)| row_logprobs(draw.row, token, num_top)).transpose()?;
            self.num_generated_tokens += u64::from(token.is_some() && generation.request().max_tokens > 0);
            match (generation.accept(token, logprobs), token) {
                (true, Some(token)) => self.scheduler.append(id, token),
                _ => ended.push(id),
            }
        }
        for id in ended {
            self.scheduler.remove(id);
            self.generations.remove(&id);
        }
        Ok(())
    }

    fn publish(&self, stats: &Mutex<Stats>) {
        let mut stats = stats.lock().unwrap_or_else(PoisonError::into_inner);
        stats.num_running = self.scheduler.num_running();
        stats.num_waiting = self.scheduler.num_waiting();
        stats.num_used_blocks = self.scheduler.num_held_blocks();
        stats.num_preemptions = self.scheduler.num_preemptions();
        stats.num_generated_tokens = self.num_generated_tokens;
        stats.num_graph_replays = self.runner.num_graph_replays();
    }
}

fn generation(generations: &mut HashMap<SequenceId, Generation>, id: SequenceId) -> &mut Generation {
    generations.get_mut(&id).expect("a sequence and its generation come and go together")
}
