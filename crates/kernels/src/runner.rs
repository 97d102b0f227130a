//! Runs forward passes: stages each batch on the device and, on CUDA, replays decode steps as graphs.

use std::borrow::Cow;

use candle_core::{Result, bail};

use crate::{
    Array, BLOCK_SIZE, Backend, Batch, Draw, Logprobs, MAX_TOP_LOGPROBS, Query, Scored, StagedBatch, cpu,
};

/// The most that one step may hold.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub max_tokens: usize,
    pub max_sequences: usize,
    pub max_context: usize,
}

impl StepLimits {
    /// Drafts and a prompt's logprobs need more rows of logits than there are sequences.
    pub fn max_logit_rows(self) -> usize {
        2 * self.max_sequences
    }

    /// The step that takes the most memory, for a [rehearsal](Runner::rehearse). It uses only block 0.
    pub fn largest_batch(self) -> Batch {
        let len = self.max_tokens.div_ceil(self.max_sequences).min(self.max_context);
        let (mut batch, blocks) = (Batch::default(), vec![0; len.div_ceil(BLOCK_SIZE)]);
        for tokens in vec![0; self.max_tokens].chunks(len).take(self.max_sequences) {
            batch.push(tokens, 0, &blocks, tokens.len().min(2));
        }
        batch.forbid_graph();
        batch
    }
}

/// A GPU's buffers for logits are this much larger than they need be, so that an adapter can add tokens in place.
pub fn with_room_for_added_tokens(len: usize) -> usize {
    len + len / 16
}

/// A model's forward pass. It gives `f32` `[logit rows, vocabulary]`, or `None` if the batch asks for no logits.
pub type Forward<'a> = &'a mut dyn FnMut(&StagedBatch) -> Result<Option<Array>>;

/// What a round of sampling gave.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampled {
    /// For each draw. A NaN logit is never drawn, and a draw gives `None` if nothing can be.
    pub tokens: Vec<Option<u32>>,
    /// For each query.
    pub logprobs: Vec<Logprobs>,
}

/// Serves one model with one KV cache, since a captured graph holds their addresses.
pub struct Runner {
    cpu: cpu::Cpu,
    /// On a GPU only the number of tokens is known here.
    sampled: Sampled,
    #[cfg(feature = "cuda")]
    cuda: Option<crate::cuda::Runner>,
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl Runner {
    pub fn new(backend: &Backend, limits: StepLimits) -> Result<Self> {
        Ok(Self {
            cpu: backend.cpu.clone(),
            sampled: Sampled::default(),
            #[cfg(feature = "cuda")]
            cuda: backend.gpu.as_ref().map(|gpu| crate::cuda::Runner::new(gpu, limits)).transpose()?,
        })
    }

    /// On a GPU, takes all the memory that steps within the limits need, and captures every graph. After it no step
    /// allocates, unless its pass differs from `forward`.
    pub fn warm_up(&mut self, forward: Forward) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            return runner.warm_up(forward);
        }
        Ok(())
    }

    /// On a GPU, takes the memory that this pass and its sampling need, without computing them. The last logits are lost.
    pub fn rehearse(&mut self, batch: &Batch, forward: Forward) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            return runner.rehearse(batch, forward);
        }
        Ok(())
    }

    /// The steps so far that replayed a CUDA graph.
    pub fn num_graph_replays(&self) -> u64 {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &self.cuda {
            return runner.num_replays;
        }
        0
    }

    /// Runs `forward`, and gives its logits, which are valid until the next call. On a GPU the work may still be
    /// running, and a graph may run in place of `forward`. So it must be the function of the
    /// [warm-up](Self::warm_up), unless the batch [forbids graphs](Batch::forbid_graph).
    pub fn run(&mut self, batch: &Batch, forward: Forward) -> Result<Option<Array>> {
        let num_draws = self.sampled.tokens.len();
        if let Some([_, index]) = batch.drawn.iter().find(|[_, index]| *index as usize >= num_draws) {
            bail!("a batch takes a token from draw {index}, of {num_draws} draws");
        }
        let mut batch = Cow::Borrowed(batch);
        // Only a pass that may be a graph is known not to read its tokens on the host.
        if !batch.drawn.is_empty() && (batch.forbids_graph || !self.can_feed_draws()) {
            let (drawn, batch) = (self.sampled()?.tokens, batch.to_mut());
            for [row, index] in batch.drawn.drain(..) {
                batch.tokens[row as usize] = drawn[index as usize].unwrap_or(0);
            }
        }
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            // SAFETY: the draws that the batch names were checked.
            return unsafe { runner.run(&batch, forward) };
        }
        forward(&StagedBatch {
            host: &batch,
            #[cfg(feature = "cuda")]
            device: None,
        })
    }

    /// Makes each draw from the first `num_tokens` columns of the `f32` `[rows, vocabulary]` logits, and answers each
    /// query. It leaves the logits as they were. On a GPU it does not wait for them.
    pub fn sample(
        &mut self,
        logits: &Array,
        num_tokens: usize,
        draws: &[Draw],
        queries: &[Query],
    ) -> Result<()> {
        self.sampled = Sampled::default();
        let (num_rows, width) = logits.dims();
        if num_tokens > width || draws.iter().any(|draw| draw.row >= num_rows) {
            bail!("a draw lies outside the {num_rows} x {width} logits");
        }
        for query in queries {
            let has_token = match query.scored {
                Scored::Token(token) => (token as usize) < width,
                Scored::Drawn(index) => index < draws.len(),
            };
            let has_alternatives = query.num_tokens <= width && query.num_top <= MAX_TOP_LOGPROBS;
            if query.row >= num_rows || !has_token || !has_alternatives {
                bail!("{query:?} lies outside the {num_rows} x {width} logits");
            }
        }
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            // SAFETY: the draws and the queries were checked.
            unsafe { runner.sample(logits.on_card()?, num_tokens, draws, queries) }?;
            self.sampled.tokens.resize(draws.len(), None);
            return Ok(());
        }
        let logits = logits.on_host()?;
        let tokens = cpu::sample(&self.cpu, logits, num_tokens, draws)?;
        let answer = |query: &Query| Ok(query.answer(&logits.get(query.row)?.to_vec1()?, &tokens));
        self.sampled = Sampled { logprobs: queries.iter().map(answer).collect::<Result<_>>()?, tokens };
        Ok(())
    }

    /// Waits for the last [`sample`](Self::sample), and not for a step that was queued after it.
    pub fn sampled(&self) -> Result<Sampled> {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &self.cuda {
            return runner.sampled();
        }
        Ok(self.sampled.clone())
    }

    fn can_feed_draws(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &self.cuda {
            return runner.can_feed_draws();
        }
        false
    }
}
