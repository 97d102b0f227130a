//! Runs forward passes: stages each batch on the device and, on CUDA, replays decode steps as graphs.

use std::borrow::Cow;

use candle_core::{Result, bail};

use crate::{
    Array, Backend, Batch, StagedBatch, cpu,
    spec::{BLOCK_SIZE, Caches, Draw, MAX_TOP_LOGPROBS, Query, Sampled, Scored, StateStep, StepLimits},
};

/// A model's forward pass. It gives `f32` `[logit rows, vocabulary]`, or `None` if the batch asks for no logits.
pub type Forward<'a> = &'a mut dyn FnMut(&StagedBatch) -> Result<Option<Array>>;

/// Serves one model with one KV cache, since a captured graph holds their addresses.
pub struct Runner {
    cpu: cpu::Cpu,
    limits: StepLimits,
    caches: Caches,
    /// On a GPU only the number of tokens is known here.
    sampled: Sampled,
    #[cfg(feature = "cuda")]
    cuda: Option<crate::cuda::Runner>,
}

impl Runner {
    /// For a model whose layers all share one block table.
    pub fn new(backend: &Backend, limits: StepLimits) -> Result<Self> {
        Self::with_caches(backend, limits, Caches { num_groups: 1, has_state: false })
    }

    pub fn with_caches(backend: &Backend, limits: StepLimits, caches: Caches) -> Result<Self> {
        Ok(Self {
            cpu: backend.cpu.clone(),
            limits,
            caches,
            sampled: Sampled::default(),
            #[cfg(feature = "cuda")]
            cuda: match &backend.gpu {
                Some(gpu) => Some(crate::cuda::Runner::new(gpu, limits, caches.num_groups)?),
                None => None,
            },
        })
    }

    /// The step that takes the most memory, for a [rehearsal](Self::rehearse). It uses only block 0.
    pub fn largest_batch(&self) -> Batch {
        let StepLimits { max_tokens, max_sequences, max_context } = self.limits;
        let len = max_tokens.div_ceil(max_sequences).min(max_context);
        let mut batch = Batch::default();
        for tokens in vec![0; max_tokens].chunks(len).take(max_sequences) {
            self.push_trial(&mut batch, tokens);
        }
        batch.forbid_graph();
        batch
    }

    /// Adds a sequence that is never computed.
    fn push_trial(&self, batch: &mut Batch, tokens: &[u32]) {
        let (slot, len) = (batch.sequences.spans.len() as u32, tokens.len());
        batch.push(tokens, 0, &vec![vec![0; len.div_ceil(BLOCK_SIZE)]; self.caches.num_groups], len.min(2));
        if self.caches.has_state {
            batch.give_state(StateStep { slot, num_settled: 0, settles: len / BLOCK_SIZE * BLOCK_SIZE });
        }
    }

    /// On a GPU, takes all the memory that steps within the limits need, and captures every graph. After it no step
    /// allocates, unless its pass differs from `forward`.
    pub fn warm_up(&mut self, forward: Forward) -> Result<()> {
        self.rehearse(&self.largest_batch(), forward)?;
        let mut least = Batch::default();
        self.push_trial(&mut least, &[0]);
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            return runner.capture_graphs(&least.for_card()?, &mut on_card(&least, forward));
        }
        Ok(())
    }

    /// On a GPU, takes the memory that this pass and its sampling need, without computing them. The last logits are lost.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn rehearse(&mut self, batch: &Batch, forward: Forward) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            return runner.rehearse(&batch.for_card()?, &mut on_card(batch, forward));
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
        let (sequences, num_draws) = (&batch.sequences, self.sampled.tokens.len());
        let Caches { num_groups, has_state } = self.caches;
        if sequences.spans.iter().any(|span| span.tables.len() != num_groups) {
            bail!("each sequence needs a block table for each of the {num_groups} cache groups");
        }
        if sequences.spans.iter().any(|span| span.state.is_some() != has_state) {
            bail!("a sequence needs a state if its model has recurrent layers, and only then");
        }
        if let Some([_, index]) = sequences.drawn.iter().find(|[_, index]| *index as usize >= num_draws) {
            bail!("a batch takes a token from draw {index}, of {num_draws} draws");
        }
        let mut batch = Cow::Borrowed(batch);
        // Only a pass that may be a graph is known not to read its tokens on the host.
        if !sequences.drawn.is_empty() && (sequences.forbids_graph || !self.can_feed_draws()) {
            let (drawn, sequences) = (self.sampled()?.tokens, &mut batch.to_mut().sequences);
            for [row, index] in sequences.drawn.drain(..) {
                sequences.tokens[row as usize] = drawn[index as usize].unwrap_or(0);
            }
        }
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            // SAFETY: the draws that the batch names were checked, and so were its tables.
            let logits = unsafe { runner.run(&batch.for_card()?, &mut on_card(&batch, forward)) }?;
            return Ok(logits.map(Array::from));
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

/// `forward`, as the CUDA runner calls it once it has staged `host`.
#[cfg(feature = "cuda")]
fn on_card(
    host: &Batch,
    forward: Forward,
) -> impl FnMut(&crate::cuda::DeviceBatch) -> Result<Option<crate::cuda::CardArray>> {
    move |device| {
        let logits = forward(&StagedBatch { host, device: Some(device) })?;
        logits.map(|logits| logits.on_card().cloned()).transpose()
    }
}

/// [`Runner::sample`] and [`Runner::sampled`], for logits that no runner gave.
pub fn sample(
    backend: &Backend,
    logits: &Array,
    num_tokens: usize,
    draws: &[Draw],
    queries: &[Query],
) -> Result<Sampled> {
    let mut runner = Runner::new(backend, StepLimits { max_tokens: 1, max_sequences: 1, max_context: 1 })?;
    runner.sample(logits, num_tokens, draws, queries)?;
    runner.sampled()
}
