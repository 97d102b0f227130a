//! What the engine runs: a decoder's weights, or anything else that gives logits for a batch.

use std::ops::Range;

use pavio_kernels::{
    Array, Batch, BlockMove, Draw, Query, Runner, Sampled, Scored, StagedBatch, StateChange, StateCounts,
    StepLimits,
};
use pavio_model::{Adapter, AdapterRows, AdapterWeights, CacheLayout, Decoder, Hidden, KvCache, ModelError};

use crate::{EngineOptions, TokenId};

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// One sequence of a step.
pub struct Member<'a> {
    pub adapter: Option<&'a Adapter>,
    /// Its part of the batch's rows, and of those that give logits.
    pub rows: Range<usize>,
    pub logit_rows: Range<usize>,
    /// The prompt, and then what was generated. When steps overlap, the last token may only stand in for its draw.
    pub tokens: &'a [TokenId],
    pub num_prompt_tokens: usize,
    /// Guesses that follow `tokens`.
    pub draft: &'a [TokenId],
    /// The position after that of its last row.
    pub end: usize,
}

/// The engine thread owns it.
pub trait Model: Send {
    fn vocab_size(&self) -> usize;

    /// What it keeps of each sequence.
    fn cache_layout(&self) -> &CacheLayout;

    /// A runner that is ready for any step within the limits.
    fn warm_up(&mut self, limits: StepLimits) -> Result<Runner>;

    /// As [`Decoder::forward`]. `members` are in the order of the batch.
    fn forward(&mut self, batch: &StagedBatch, members: &[Member]) -> Result<Option<Array>>;

    fn draft_head(&mut self) -> Option<&mut dyn DraftHead> {
        None
    }

    /// Overwrites all that these blocks hold.
    fn wipe(&mut self, blocks: &[u32]) -> Result<()>;

    fn move_blocks(&mut self, moves: &[BlockMove]) -> Result<()>;

    fn change_state(&mut self, change: StateChange) -> Result<()>;

    /// An adapter for which the steps' memory cannot be had is refused here, and not in a step.
    fn load_adapter(&mut self, weights: AdapterWeights, runner: &mut Runner) -> Result<Adapter, ModelError>;
}

/// A model's own source of guesses.
pub trait DraftHead {
    /// The time of one guess, as a share of a step's.
    fn cost(&self) -> f32;

    /// As [`Decoder::draft`]. It gives each logit row's likeliest token below `num_tokens`, with its probability.
    fn guess(
        &mut self,
        batch: &Batch,
        hidden: &Hidden,
        num_tokens: usize,
    ) -> Result<Vec<Option<(TokenId, f32)>>>;
}

pub(crate) struct CachedDecoder {
    decoder: Decoder,
    cache: KvCache,
    /// With the cost of a guess.
    draft_runner: Option<(Runner, f32)>,
}

impl CachedDecoder {
    pub fn new(decoder: Decoder, options: &EngineOptions) -> Result<Self> {
        let states =
            StateCounts { num_slots: options.limits.max_sequences, num_snapshots: options.num_snapshots };
        let mut cache = decoder.new_cache(options.num_blocks, states)?;
        cache.reserve_host_blocks(options.num_host_blocks)?;
        let runner = decoder.warm_up_draft_head(options.limits.max_context, &mut cache)?;
        Ok(Self { cache, draft_runner: runner.zip(decoder.draft_cost()), decoder })
    }
}

impl Model for CachedDecoder {
    fn vocab_size(&self) -> usize {
        self.decoder.config().vocab_size
    }

    fn cache_layout(&self) -> &CacheLayout {
        &self.decoder.config().cache
    }

    fn warm_up(&mut self, limits: StepLimits) -> Result<Runner> {
        self.decoder.warm_up(limits, &mut self.cache)
    }

    fn forward(&mut self, batch: &StagedBatch, members: &[Member]) -> Result<Option<Array>> {
        let adapted = members.iter().filter_map(|Member { adapter, rows, logit_rows, .. }| {
            Some(AdapterRows { adapter: (*adapter)?, rows: rows.clone(), logit_rows: logit_rows.clone() })
        });
        self.decoder.forward(batch, &adapted.collect::<Vec<_>>(), &mut self.cache)
    }

    fn draft_head(&mut self) -> Option<&mut dyn DraftHead> {
        self.draft_runner.is_some().then_some(self)
    }

    fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        self.cache.wipe(blocks)
    }

    fn move_blocks(&mut self, moves: &[BlockMove]) -> Result<()> {
        self.cache.move_blocks(moves)
    }

    fn change_state(&mut self, change: StateChange) -> Result<()> {
        self.cache.change_state(change)
    }

    fn load_adapter(&mut self, weights: AdapterWeights, runner: &mut Runner) -> Result<Adapter, ModelError> {
        let adapter = self.decoder.load_adapter(weights)?;
        if adapter.has_own_weights() {
            let batch = runner.largest_batch();
            let (rows, logit_rows) = (0..batch.num_rows(), 0..batch.num_logit_rows());
            let adapted = [AdapterRows { adapter: &adapter, rows, logit_rows }];
            runner.rehearse(&batch, &mut |batch| self.decoder.forward(batch, &adapted, &mut self.cache))?;
        }
        Ok(adapter)
    }
}

impl DraftHead for CachedDecoder {
    fn cost(&self) -> f32 {
        self.draft_runner.as_ref().map_or(f32::INFINITY, |(_, cost)| *cost)
    }

    fn guess(
        &mut self,
        batch: &Batch,
        hidden: &Hidden,
        num_tokens: usize,
    ) -> Result<Vec<Option<(TokenId, f32)>>> {
        let Some((runner, _)) = &mut self.draft_runner else { return Ok(Vec::new()) };
        let Some(logits) = self.decoder.draft(runner, batch, hidden, &mut self.cache)? else {
            return Ok(Vec::new());
        };
        let rows = 0..batch.num_logit_rows();
        let query = |row| Query { row, scored: Scored::Drawn(row), num_top: 0, num_tokens };
        let (draws, queries): (Vec<_>, Vec<_>) = rows.map(|row| (Draw::greedy(row), query(row))).unzip();
        runner.sample(&logits, num_tokens, &draws, &queries)?;
        let Sampled { tokens, logprobs } = runner.sampled()?;
        Ok(tokens.into_iter().zip(logprobs).map(|(token, it)| Some((token?, it.logprob.exp()))).collect())
    }
}
