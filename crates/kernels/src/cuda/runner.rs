//! Runs a step: one upload, then the forward pass, eagerly or as a graph.
//!
//! A step without a prefill is padded to a bucket of rows. A bucket's first step runs eagerly, which loads whatever
//! the libraries load lazily, and is then captured. Later steps replay the graph, which reads them from the same
//! buffer. A graph gives the logits of all its rows, since that costs little more than reading the matrix.

use std::{
    cell::Cell,
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use candle_core::{
    DType, Result, Tensor, bail,
    cuda::{
        WrapErr,
        cudarc::driver::{
            CudaGraph, result,
            sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
        },
    },
};

use super::{
    gpu::{Address, Gpu, Grid, WARP, address, operand},
    plan::{Layout, MAX_DECODE_ROWS, Planner, Section},
    pointwise::gather,
    sampling::Sampler,
    transfer::Transfer,
};
use crate::{Activity, Batch, Draw, StagedBatch, StepLimits};

/// Few, since each graph may keep its own activations. A larger step takes long enough to hide its launches.
const BUCKETS: [usize; 11] = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128];

type Forward<'a> = &'a mut dyn FnMut(&StagedBatch) -> Result<Option<Tensor>>;

/// The sizes of what a batch indexes. A replay runs none of the operations' checks, so they leave these behind.
#[derive(Clone, Copy)]
struct Bounds {
    num_tokens: usize,
    num_positions: usize,
    num_blocks: usize,
}

impl Bounds {
    /// The tokens that the batch takes from draws are below `num_drawable`.
    fn check(self, batch: &Batch, num_drawable: usize) -> Result<()> {
        let Self { num_tokens, num_positions, num_blocks } = self;
        if !batch.drawn.is_empty() && num_drawable > num_tokens {
            bail!("a token drawn from {num_drawable} may lie outside the vocabulary of {num_tokens}");
        }
        if let Some(token) = batch.tokens.iter().find(|&&token| token as usize >= num_tokens) {
            bail!("token {token} lies outside the vocabulary of {num_tokens}");
        }
        batch.check_cache(num_positions, num_blocks)
    }
}

/// A batch as the kernels see it.
pub(crate) struct DeviceBatch<'a> {
    gpu: &'a Gpu,
    host: &'a Batch,
    words: &'a Tensor,
    /// `host` is within those of the cache, and if it may be a graph, within the vocabulary too.
    bounds: &'a Cell<Bounds>,
    num_drawable: usize,
    /// Whether the pass gives logits for every row.
    keeps_all: bool,
    pub(super) layout: Layout,
}

impl DeviceBatch<'_> {
    pub(super) fn address(&self, section: Section) -> Result<Address> {
        Ok(address(self.words)? + (section.start * size_of::<u32>()) as u64)
    }

    /// The rows' tokens, once they are known to index `num_tokens` rows.
    pub(super) fn tokens_below(&self, num_tokens: usize) -> Result<Tensor> {
        self.bounds.update(|bounds| Bounds { num_tokens: num_tokens.min(bounds.num_tokens), ..bounds });
        self.bounds.get().check(self.host, self.num_drawable)?;
        self.words.narrow(0, self.layout.tokens.start, self.layout.tokens.len)
    }

    pub(super) fn check_cache(&self, num_positions: usize, num_blocks: usize) -> Result<()> {
        let bounds = self.bounds.get();
        if num_positions < bounds.num_positions || num_blocks < bounds.num_blocks {
            let (num_positions, num_blocks) =
                (num_positions.min(bounds.num_positions), num_blocks.min(bounds.num_blocks));
            self.bounds.set(Bounds { num_positions, num_blocks, ..bounds });
            self.host.check_cache(num_positions, num_blocks)?;
        }
        Ok(())
    }

    pub fn keep_logit_rows(&self, x: &Tensor) -> Result<Tensor> {
        if self.keeps_all { Ok(x.clone()) } else { self.gather_logit_rows(x) }
    }

    fn gather_logit_rows(&self, x: &Tensor) -> Result<Tensor> {
        let (wanted, num_rows) = (self.layout.logit_rows, x.dim(0)?);
        if num_rows != self.layout.rows.len {
            bail!("a batch of {} rows cannot select from {num_rows}", self.layout.rows.len);
        }
        // SAFETY: the logit rows are rows of the batch.
        unsafe { gather(self.gpu, x, self.address(wanted)?, wanted.len, x.dtype()) }
    }

    /// The logits that the batch asked for, of those of a whole bucket.
    fn wanted_logits(&self, of_bucket: &Tensor) -> Result<Option<Tensor>> {
        let num_rows = self.host.tokens.len();
        match self.host.logit_rows.len() == num_rows {
            true => of_bucket.narrow(0, 0, num_rows).map(Some),
            false => self.gather_logit_rows(of_bucket).map(Some),
        }
    }

    /// Fills in the tokens that the host did not know.
    ///
    /// # Safety
    /// `drawn` holds a token for each draw that the batch names.
    unsafe fn feed(&self, drawn: &Tensor) -> Result<()> {
        let Layout { drawn: pairs, tokens, .. } = self.layout;
        let grid = Grid { blocks: (pairs.len.min(1), 1), num_threads: 4 * WARP, shared_bytes: 0 };
        let (num_pairs, pairs, tokens) = (pairs.len as u32, self.address(pairs)?, self.address(tokens)?);
        // SAFETY: as the caller promises, and the pairs' rows are rows of the batch.
        unsafe {
            self.gpu.launch("feed_drawn", DType::U32, grid, &[&pairs, &num_pairs, &address(drawn)?, &tokens])
        }
    }
}

struct Graph {
    graph: CudaGraph,
    /// Where a replay leaves its result.
    logits: Tensor,
    /// What a replay does.
    recorded: Activity,
}

// SAFETY: CUDA asks only that a graph is not used by two threads at once, and this type is not `Sync`.
unsafe impl Send for Graph {}

pub(crate) struct Runner {
    gpu: Arc<Gpu>,
    planner: Planner,
    /// The packed batch. The stream's order keeps an upload from overtaking the step before it.
    words: Transfer,
    sampler: Sampler,
    /// The size of the vocabulary that the last draws were made from.
    num_drawable: usize,
    bounds: Cell<Bounds>,
    max_bucket: usize,
    /// By bucket. `None` where a capture failed, so that it is not tried at every step.
    graphs: HashMap<usize, Option<Graph>>,
    /// `[max_bucket, vocabulary]`, shared by the graphs.
    logits: Option<Tensor>,
    /// How often candle's scratch buffers had moved when `graphs` were captured.
    num_scratch_moves: usize,
    pub num_replays: u64,
}

fn bucket_of(num_rows: usize) -> Option<usize> {
    BUCKETS.into_iter().find(|&bucket| bucket >= num_rows)
}

impl Runner {
    pub fn new(gpu: &Arc<Gpu>, limits: StepLimits) -> Result<Self> {
        let planner = Planner::new(gpu.num_multiprocessors, gpu.tiles());
        let max_bucket = bucket_of(limits.max_tokens).unwrap_or(BUCKETS[BUCKETS.len() - 1]);
        Ok(Self {
            gpu: gpu.clone(),
            words: Transfer::new(gpu, planner.capacity(limits, max_bucket))?,
            sampler: Sampler::new(gpu)?,
            num_drawable: 0,
            planner,
            bounds: Cell::new(Bounds {
                num_tokens: usize::MAX,
                num_positions: usize::MAX,
                num_blocks: usize::MAX,
            }),
            max_bucket,
            graphs: HashMap::new(),
            logits: None,
            num_scratch_moves: 0,
            num_replays: 0,
        })
    }

    /// # Safety
    /// The draws' rows and `num_tokens` lie within `logits`.
    pub unsafe fn draw(&mut self, logits: &Tensor, num_tokens: usize, draws: &[Draw]) -> Result<()> {
        self.num_drawable = num_tokens;
        // SAFETY: as the caller promises.
        unsafe { self.sampler.draw(&self.gpu, logits, num_tokens, draws) }
    }

    /// Whether the embedding is known to have a row for whatever the last draws gave. Beside an adapter that adds
    /// tokens, they are made from more.
    pub fn can_feed_draws(&self) -> bool {
        (self.num_drawable..usize::MAX).contains(&self.bounds.get().num_tokens)
    }

    pub fn drawn(&self, num_draws: usize) -> Result<Vec<Option<u32>>> {
        self.sampler.drawn(&self.gpu, num_draws)
    }

    /// # Safety
    /// Each draw that the batch names was one of the last [`draw`](Self::draw).
    pub unsafe fn run(&mut self, batch: &Batch, forward: Forward) -> Result<Option<Tensor>> {
        let bounds = self.bounds.get();
        match batch.forbids_graph {
            // It may hold tokens that an adapter added. If it looks them up in the embedding, they are checked then.
            true => batch.check_cache(bounds.num_positions, bounds.num_blocks)?,
            false => bounds.check(batch, self.num_drawable)?,
        }
        let num_rows = batch.tokens.len();
        let suits_graph = !batch.forbids_graph
            && !batch.logit_rows.is_empty()
            && batch.spans.iter().all(|span| span.rows.len() <= MAX_DECODE_ROWS);
        let bucket = bucket_of(num_rows).filter(|&bucket| suits_graph && bucket <= self.max_bucket);
        let (words, layout) = self.planner.pack(batch, bucket);
        self.words.upload(&self.gpu, &words)?;

        let (gpu, graphs) = (&*self.gpu, &mut self.graphs);
        let mut drop_stale = |graphs: &mut HashMap<_, _>| {
            let num_moves = gpu.quantized_scratch.num_moves();
            if std::mem::replace(&mut self.num_scratch_moves, num_moves) != num_moves {
                graphs.clear();
            }
        };
        let device = DeviceBatch {
            gpu,
            host: batch,
            words: &self.words.device,
            bounds: &self.bounds,
            num_drawable: self.num_drawable,
            keeps_all: bucket.is_some() || batch.logit_rows.len() == num_rows,
            layout,
        };
        // SAFETY: as the caller promises.
        unsafe { device.feed(&self.sampler.tokens.device) }?;
        let staged = StagedBatch { host: batch, device: Some(&device) };
        let Some(bucket) = bucket else { return forward(&staged) };

        drop_stale(graphs);
        if let Some(Some(Graph { graph, logits, recorded })) = graphs.get(&bucket) {
            graph.launch().w()?;
            self.num_replays += 1;
            gpu.activity().graph_launches += 1;
            gpu.activity().graph_kernels += recorded.kernel_launches;
            gpu.activity().graph_allocations += recorded.allocations;
            return device.wanted_logits(logits);
        }
        let Some(logits) = forward(&staged)? else { return Ok(None) };
        drop_stale(graphs);
        if let Entry::Vacant(entry) = graphs.entry(bucket) {
            let shared = match &self.logits {
                Some(shared) => shared,
                None => self.logits.insert(gpu.uninitialised((self.max_bucket, logits.dim(1)?), DType::F32)?),
            };
            let captured = capture(gpu, shared.narrow(0, 0, bucket)?, || forward(&staged));
            // The step itself has run, and the next ones can run the same way.
            let report = |error: &_| {
                tracing::warn!("decoding {bucket} rows without a CUDA graph, which is slower: {error}")
            };
            entry.insert(captured.inspect_err(report).ok());
        }
        device.wanted_logits(&logits)
    }
}

/// Records `forward` and a copy of its result to `logits`, without running them. All that the graph allocates it
/// also frees, so the driver can give every graph the same memory.
fn capture(gpu: &Gpu, logits: Tensor, mut forward: impl FnMut() -> Result<Option<Tensor>>) -> Result<Graph> {
    let mut record = || {
        let Some(output) = forward()? else { bail!("the forward pass gave logits only once") };
        let (from, num_bytes) =
            (operand(&output, logits.dims(), DType::F32)?, logits.elem_count() * size_of::<f32>());
        // SAFETY: both have that size.
        unsafe { result::memcpy_dtod_async(address(&logits)?, from, num_bytes, gpu.stream.cu_stream()) }.w()
    };
    gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
    let before = std::mem::take(&mut *gpu.activity());
    let outcome = record();
    let recorded = std::mem::replace(&mut *gpu.activity(), before);
    // An error from dropping a tensor waits in the context, where it would keep the capture from ending.
    let dropped = gpu.stream.context().check_err();
    let graph = gpu.stream.end_capture(CUgraphInstantiate_flags(0));
    outcome?;
    dropped.w()?;
    match graph.w()? {
        Some(graph) => Ok(Graph { graph, logits, recorded }),
        None => bail!("the capture gave no graph"),
    }
}
