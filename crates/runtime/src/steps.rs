//! Counts what single steps ask of a GPU.

use pavio_kernels::check::Workload;
use pavio_kernels::{
    Activity, BLOCK_SIZE, Backend, Batch, Draw, Precision, Query, Runner, Scored, StateChange, StateCounts,
    StateStep,
};
use pavio_model::{Adapter, AdapterRows, Decoder, KvCache};

use crate::load::{Capacity, FoundAdapter, FoundModel};
use crate::{LoadError, Settings};

/// The alternatives that a request for logprobs asks for.
const NUM_TOP: usize = 5;

/// A decoder that has been loaded and warmed up as a server's is, with no engine around it.
pub struct StepCounter {
    decoder: Decoder,
    precision: Precision,
    adapters: Vec<Adapter>,
    cache: KvCache,
    runner: Runner,
}

impl StepCounter {
    /// `adapters` are folders. The cache has `num_blocks` of zeros, and as many states as may run.
    pub fn load(
        gpu: &Backend,
        name: &str,
        adapters: &[String],
        num_blocks: usize,
        settings: &Settings,
    ) -> Result<Self, LoadError> {
        gpu.set_tiles(settings.tiles);
        let (mut model, _) = FoundModel::open(name, settings)?;
        let checkpoint = model.checkpoint()?;
        let (plan, base) = (model.plan(Capacity::of(gpu)?)?, model.adapter_base(checkpoint));
        let decoder = model.decoder(gpu, &base.checkpoint, &plan)?;
        let mut cache = decoder.new_cache(num_blocks, StateCounts { num_snapshots: 0, ..plan.states() })?;
        (0..plan.states().num_slots as u32)
            .try_for_each(|slot| cache.change_state(StateChange::WipeSlot(slot)))?;
        cache.wipe(&Vec::from_iter(0..num_blocks as u32))?;
        let runner = decoder.warm_up(plan.limits, &mut cache)?;

        let load_adapter = |folder: &String| {
            let adapter = FoundAdapter::find(folder, settings)?.read(&base, &model.chat)?;
            Ok(decoder.load_adapter(adapter.weights)?)
        };
        let adapters = adapters.iter().map(load_adapter).collect::<Result<_, LoadError>>()?;
        Ok(Self { decoder, precision: model.precision, adapters, cache, runner })
    }

    /// The bytes of weights that a step of one token must read as they are stored, and those of `num_blocks` of its cache.
    pub fn least_bytes(&self, num_blocks: usize) -> [u64; 2] {
        let config = self.decoder.config();
        [
            config.active_bytes(Precision { quantization: None, ..self.precision }),
            num_blocks as u64 * config.cache.block_bytes(self.precision),
        ]
    }

    /// One step with its draws, in which the first `num_adapters` share the sequences.
    pub fn count(
        &mut self,
        workload: Workload,
        num_adapters: usize,
        has_logprobs: bool,
    ) -> candle_core::Result<Activity> {
        let Self { decoder, adapters, cache, runner, .. } = self;
        let (Workload { num_sequences, context, len, .. }, vocab_size) =
            (workload, decoder.config().vocab_size);
        let (mut batch, mut adapted) = (Batch::default(), Vec::new());
        for (index, (tokens, blocks)) in workload.sequences(vocab_size).enumerate() {
            batch.push(&tokens, context, &[blocks], 1);
            if decoder.config().delta_heads().is_some() {
                let [num_settled, settles] = [context, context + len - 1].map(|at| at - at % BLOCK_SIZE);
                batch.give_state(StateStep { slot: index as u32, num_settled, settles });
            }
            if num_adapters > 0 {
                let adapter = &adapters[index * num_adapters / num_sequences];
                adapter.join(&mut batch);
                adapted.push(AdapterRows {
                    adapter,
                    rows: index * len..(index + 1) * len,
                    logit_rows: index..index + 1,
                });
            }
        }
        let draws = Vec::from_iter((0..num_sequences).map(Draw::greedy));
        let query = |row| Query { row, scored: Scored::Drawn(row), num_top: NUM_TOP, num_tokens: vocab_size };
        let queries = Vec::from_iter((0..num_sequences).filter(|_| has_logprobs).map(query));

        decoder.backend().take_activity();
        let logits = runner.run(&batch, &mut |batch| decoder.forward(batch, &adapted, cache))?;
        let logits = logits.ok_or_else(|| candle_core::Error::msg("a step gave no logits"))?;
        runner.sample(&logits, vocab_size, &draws, &queries)?;
        runner.sampled()?;
        Ok(decoder.backend().take_activity())
    }
}
