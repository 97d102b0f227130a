//! Runs a step: one upload, then the forward pass, eagerly or as a graph.
//!
//! A step without a prefill is padded to a bucket of rows, and replays the graph of its [`Form`], which reads all that
//! varies from the upload. The warm-up captures every graph.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    sync::Arc,
};

use candle_core::{Result, bail};
use cudarc::driver::{
    CudaGraph,
    sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
};

use super::{
    CardArray, DeviceBatch,
    batch::Bounds,
    gpu::{Gpu, OnCard},
    memory::{Buffer, Workspace},
    plan::{Form, HostBatch, Layout, MIN_SHARING_ROWS, Planner, shared_prefixes},
    sampling::Sampler,
    transfer::Transfer,
};
use crate::spec::{Activity, Draw, Query, Sampled, Sequences, Span, StepLimits};

/// A model's forward pass, which gives logits if the batch asks for any.
type Forward<'a> = &'a mut dyn FnMut(&DeviceBatch) -> Result<Option<CardArray>>;

/// A larger step takes long enough to hide its launches.
const BUCKETS: [usize; 11] = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128];

struct Graph {
    graph: CudaGraph,
    /// Where a replay leaves its result.
    logits: CardArray,
    /// What a replay does, and what [`DeviceBatch::page_bytes`] and `state_bytes` came to.
    recorded: Activity,
    page_bytes: usize,
    state_bytes: usize,
    _buffers: Vec<Arc<Buffer>>,
}

// SAFETY: CUDA asks only that a graph is not used by two threads at once, and this type is not `Sync`.
unsafe impl Send for Graph {}

pub(crate) struct Runner {
    gpu: Arc<Gpu>,
    limits: StepLimits,
    num_cache_groups: usize,
    planner: Planner,
    /// The packed batch. The stream's order keeps an upload from overtaking the step before it. Dropping it waits for
    /// the card, so it comes before the graphs.
    words: Transfer,
    workspace: Arc<Workspace>,
    sampler: Sampler,
    /// The size of the vocabulary that the last draws were made from.
    num_drawable: usize,
    bounds: RefCell<Bounds>,
    graphs: HashMap<Form, Graph>,
    pub num_replays: u64,
}

/// The buckets that steps within the limits can need.
fn buckets(limits: StepLimits) -> &'static [usize] {
    let num_smaller = BUCKETS.partition_point(|&bucket| bucket < limits.max_tokens);
    &BUCKETS[..BUCKETS.len().min(num_smaller + 1)]
}

impl Runner {
    pub fn new(gpu: &Arc<Gpu>, limits: StepLimits, num_cache_groups: usize) -> Result<Self> {
        let planner = Planner::new(gpu.num_multiprocessors, gpu.tiles());
        let max_rows = buckets(limits).iter().fold(limits.max_tokens, |most, &bucket| most.max(bucket));
        let num_words = planner.capacity(StepLimits { max_tokens: max_rows, ..limits }, num_cache_groups);
        Ok(Self {
            gpu: gpu.clone(),
            limits,
            num_cache_groups,
            words: Transfer::new(gpu, num_words)?,
            workspace: Arc::default(),
            sampler: Sampler::new(gpu, limits)?,
            num_drawable: 0,
            planner,
            bounds: RefCell::default(),
            graphs: HashMap::new(),
            num_replays: 0,
        })
    }

    /// Captures every graph, with a batch of one token.
    pub fn capture_graphs(&mut self, least: &HostBatch, forward: Forward) -> Result<()> {
        // The largest come first, so that no buffer is made too small and then again.
        for form in buckets(self.limits).iter().rev().flat_map(|&bucket| Form::all_of(bucket)) {
            let device = self.stage(least, self.planner.pack(least, &[], form)?.1);
            match Graph::capture(&device, forward) {
                Ok(graph) => _ = self.graphs.insert(form, graph),
                // Its steps still run, eagerly.
                Err(error) => tracing::warn!("there is no CUDA graph for {form:?}, which is slower: {error}"),
            }
        }
        self.gpu.synchronize()
    }

    pub fn rehearse(&mut self, batch: &HostBatch, forward: Forward) -> Result<()> {
        self.gpu.clone().rehearse(|| {
            // Adapters take another way through each product, which has buffers and kernels of its own.
            for is_adapted in [true, false] {
                let form = Form { bucket: None, is_adapted, shares_prefixes: false };
                let device = self.stage(batch, self.planner.pack(batch, &[], form)?.1);
                if let Some(logits) = forward(&device)? {
                    self.sampler.reserve(&logits, self.limits)?;
                }
            }
            Ok(())
        })
    }

    /// # Safety
    /// As for [`Sampler::sample`].
    pub unsafe fn sample(
        &mut self,
        logits: &CardArray,
        num_tokens: usize,
        draws: &[Draw],
        queries: &[Query],
    ) -> Result<()> {
        self.num_drawable = num_tokens;
        // SAFETY: as the caller promises.
        unsafe { self.sampler.sample(logits, num_tokens, draws, queries) }
    }

    /// Whether the embedding is known to have a row for whatever the last draws gave. Beside an adapter that adds
    /// tokens, they are made from more.
    pub fn can_feed_draws(&self) -> bool {
        (self.num_drawable..usize::MAX).contains(&self.bounds.borrow().num_tokens)
    }

    pub fn sampled(&self) -> Result<Sampled> {
        self.sampler.sampled()
    }

    fn stage<'a>(&'a self, host: &'a HostBatch<'a>, layout: Layout) -> DeviceBatch<'a> {
        let Self { gpu, workspace, words, bounds, .. } = self;
        let num_cache_groups = self.num_cache_groups;
        DeviceBatch {
            gpu,
            workspace,
            host,
            num_cache_groups,
            words,
            layout,
            bounds,
            page_bytes: Cell::new(0),
            state_bytes: Cell::new(0),
        }
    }

    fn bucket_of(&self, batch: &Sequences) -> Option<usize> {
        let suits_graph =
            !batch.forbids_graph && !batch.logit_rows.is_empty() && batch.spans.iter().all(Span::is_stream);
        buckets(self.limits).iter().copied().find(|&bucket| suits_graph && bucket >= batch.num_rows())
    }

    /// # Safety
    /// Each draw that the batch names was one of the last [`sample`](Self::sample), and each sequence has a table for each
    /// cache group.
    pub unsafe fn run(&mut self, batch: &HostBatch, forward: Forward) -> Result<Option<CardArray>> {
        let sequences = batch.sequences;
        let bucket = self.bucket_of(sequences);
        match bucket {
            Some(_) => self.bounds.borrow().check(batch)?,
            None => self.bounds.borrow().check_cache(sequences)?,
        }
        let may_share = sequences.num_rows() >= MIN_SHARING_ROWS;
        let prefixes = if may_share { shared_prefixes(sequences) } else { Vec::new() };
        let form = Form {
            bucket,
            is_adapted: !batch.adapted_rows.is_empty(),
            shares_prefixes: !prefixes.is_empty(),
        };
        let (words, layout) = self.planner.pack(batch, &prefixes, form)?;
        self.words.upload(&words)?;
        let device = self.stage(batch, layout);
        // SAFETY: as the caller promises.
        unsafe { device.feed(self.sampler.tokens()) }?;

        let replayed = self.graphs.get(&form);
        let logits = match replayed {
            Some(graph) => Some(graph.replay(&device)?),
            None => forward(&device)?,
        };
        count_reads(&device);
        self.num_replays += u64::from(replayed.is_some());
        logits.map(|logits| logits.rows(0..sequences.logit_rows.len())).transpose()
    }
}

/// Adds what depends on the batch to the counts of a step that has been queued.
fn count_reads(device: &DeviceBatch) {
    let mut tables: Vec<_> = device.host.adapted_rows.iter().map(|(_, table)| table).collect();
    tables.sort_by_key(|table| table.address());
    tables.dedup_by_key(|table| table.address());
    let mut activity = device.gpu.activity();
    activity.weight_bytes += tables.iter().map(|table| table.num_bytes() as u64).sum::<u64>();
    activity.cache_bytes += (device.layout.num_pages_read * device.page_bytes.get()) as u64;
    activity.cache_bytes += (device.host.sequences.spans.len() * device.state_bytes.get()) as u64;
    activity.attention_pieces += device.layout.num_pieces as u64;
}

impl Graph {
    fn replay(&self, device: &DeviceBatch) -> Result<CardArray> {
        self.graph.launch().on_card()?;
        device.page_bytes.set(self.page_bytes);
        device.state_bytes.set(self.state_bytes);
        let mut activity = device.gpu.activity();
        activity.graph_launches += 1;
        activity.graph_kernels += self.recorded.kernel_launches;
        activity.weight_bytes += self.recorded.weight_bytes;
        Ok(self.logits.clone())
    }

    /// Records `forward` without running it.
    fn capture(device: &DeviceBatch, forward: Forward) -> Result<Self> {
        let stream = &device.gpu.stream;
        // A capture may neither allocate nor load a kernel.
        device.gpu.rehearse(|| forward(device))?;
        device.page_bytes.set(0);
        device.state_bytes.set(0);
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).on_card()?;
        let before = std::mem::take(&mut *device.gpu.activity());
        let logits = forward(device);
        let recorded = std::mem::replace(&mut *device.gpu.activity(), before);
        // An error from freeing a buffer waits in the context, where it would keep the capture from ending.
        let freed = stream.context().check_err();
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        let logits = logits?;
        freed.on_card()?;
        let Some((graph, logits)) = graph.on_card()?.zip(logits) else { bail!("the pass gave no logits") };
        // Otherwise its first replay would take the memory that it needs on the card.
        graph.upload().on_card()?;
        Ok(Self {
            graph,
            logits,
            recorded,
            page_bytes: device.page_bytes.get(),
            state_bytes: device.state_bytes.get(),
            _buffers: device.workspace.buffers(),
        })
    }
}
