//! The KV cache: the QK norm, RoPE, the write, and attention.

use candle_core::{DType, Result};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{Trial, floats, load, model::logits, random, rope, tolerance};
use crate::{
    Array, Attention, BLOCK_SIZE, Backend, Batch, Caches, DeviceChoice, Heads, KvStore, Matrix, NO_BLOCK,
    Precision, Projections, QkNorm, RmsNorm, Rope, Runner, StagedBatch, StepLimits, Tiles,
};

const NUM_TOKENS: usize = 300;
const LIMITS: StepLimits = StepLimits { max_tokens: 512, max_sequences: 3 + NUM_AGENTS, max_context: 4096 };
/// Sequences from 3 on are agents, which start with this many blocks of sequence 0, and then have two of their own.
const NUM_AGENTS: usize = 9;
const PREFIX_BLOCKS: usize = 67;
const PREFIX_LEN: usize = PREFIX_BLOCKS * BLOCK_SIZE;
/// Sequence 0 may fill the context, sequence 1 has 40 blocks, and sequence 2 has 20.
const NUM_BLOCKS: usize = LIMITS.max_context / BLOCK_SIZE + 60 + 2 * NUM_AGENTS;

/// A step's sequences, each with its position and its number of tokens.
type Step<'a> = &'a [(usize, usize, usize)];

/// Prefill in chunks that cross pages and tiles, decode across a block's end, drafts, and all at once. The first step
/// reads a block that a later sequence of the same step writes.
const MIXED: &[Step] = &[
    &[(2, 16, 3), (1, 0, 1), (0, 0, 21)],
    &[(0, 21, 106), (1, 1, 30)],
    &[(1, 31, 1), (0, 127, 1), (2, 19, 1)],
    &[(1, 32, 1), (0, 128, 2), (2, 20, 1)],
    &[(1, 33, 2), (0, 130, 7), (2, 21, 17)],
];

#[derive(Clone, Copy, Debug)]
struct Case {
    precision: Precision,
    heads: Heads,
    has_norm: bool,
    projections: Projections,
    has_sinks: bool,
    /// It also normalises values, has pairs that never turn, and lies in the second part of larger blocks.
    is_like_gemma4: bool,
    /// Runs of its rows see each other, and have coordinates of their own.
    has_images: bool,
    /// The elements of a head that RoPE turns.
    rotated: usize,
    window: Option<usize>,
    scale: f32,
    /// `None` keeps the card's.
    tiles: Option<Tiles>,
}

impl Case {
    fn new(dtype: DType, num_query: usize, num_kv: usize, dim: usize) -> Self {
        Self {
            precision: floats(dtype),
            heads: Heads { num_query, num_kv, dim },
            has_norm: false,
            projections: Projections::Qkv,
            has_sinks: false,
            is_like_gemma4: false,
            has_images: false,
            rotated: dim,
            window: None,
            scale: 1.0 / (dim as f32).sqrt(),
            tiles: None,
        }
    }

    /// A layer with a window is in the second of two cache groups.
    fn attention(self) -> Attention {
        let Self { heads, projections, window, scale, .. } = self;
        let (value_eps, cache_group) = (self.is_like_gemma4.then_some(0.3), usize::from(window.is_some()));
        Attention {
            heads,
            projections,
            window,
            sees_ahead: self.has_images,
            scale,
            value_eps,
            cache_group,
            part: 0,
        }
    }

    /// For a step from `position`. The blocks that have left the window are gone, and the other group's are wrong here.
    fn tables(self, blocks: &[u32], position: usize) -> Vec<Vec<u32>> {
        let mut own = blocks.to_vec();
        own[..self.attention().first_key(position) / BLOCK_SIZE].fill(NO_BLOCK);
        let other = blocks.iter().map(|block| (block + 1) % NUM_BLOCKS as u32).collect();
        if self.window.is_some() { vec![other, own] } else { vec![own] }
    }

    /// Blocks are out of order, and sequence 2 shares the first of sequence 0.
    fn check(self, trial: &Trial, steps: &[Step]) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(7);
        let mut blocks: Vec<u32> = (0..NUM_BLOCKS as u32).collect();
        blocks.shuffle(&mut rng);
        let (blocks, of_agents) = blocks.split_at(NUM_BLOCKS - 2 * NUM_AGENTS);
        let mut tables =
            vec![blocks[60..].to_vec(), blocks[..40].to_vec(), [&blocks[60..61], &blocks[40..60]].concat()];
        tables.extend(of_agents.chunks(2).map(|own| [&blocks[60..][..PREFIX_BLOCKS], own].concat()));
        self.tiles.iter().for_each(|&tiles| trial.gpu.set_tiles(tiles));
        let cpu = Backend::open(DeviceChoice::Cpu, Some(1)).map_err(candle_core::Error::wrap)?;
        let (mut layer, mut reference) = (Layer::new(trial.gpu, self, false)?, Layer::new(&cpu, self, true)?);
        // Besides the result, the kernels round the rotated queries and the softmax's weights. Bytes round keys
        // and values by up to 1/254 of their largest, which the reference does not.
        let bound =
            3.0 * tolerance(self.precision.dtype) + if self.precision.has_int8_cache { 0.03 } else { 0.0 };
        for (index, step) in steps.iter().enumerate() {
            let mut batch = Batch::default();
            for &(sequence, position, len) in *step {
                let tokens: Vec<u32> = (0..len).map(|_| rng.random_range(0..NUM_TOKENS as u32)).collect();
                batch.push(&tokens, position, &self.tables(&tables[sequence], position), len);
                if self.has_images {
                    batch.place(|at| [at, at / 2, at % 7].map(|along| along as u32));
                    if len > 2 {
                        batch.see_together(position + 1..position + len - len / 4);
                    }
                }
            }
            let expected = reference.run(&batch)?.download()?;
            trial.compare(&layer.run(&batch)?, &expected, bound, &format!("step {index} of {self:?}"))?;
        }
        self.tiles.iter().for_each(|_| trial.gpu.set_tiles(Tiles::default()));
        Ok(())
    }
}

/// One attention layer. Its `qkv` is looked up by token, so that decode steps run as graphs.
struct Pass {
    dtype: DType,
    qkv: Matrix,
    rope: Rope,
    /// Of queries and of keys.
    norms: Vec<RmsNorm>,
    sinks: Option<Array>,
    /// Those of a layer that shares its keys and values, and gives the result.
    later_queries: Option<Matrix>,
    attention: Attention,
    cache: KvStore,
}

impl Pass {
    fn forward(&mut self, batch: &StagedBatch) -> Result<Option<Array>> {
        let qk_norm = QkNorm { query: self.norms.first(), key: self.norms.last() };
        let mut attend = |table: &Matrix, attention| {
            let qkv = table.embed(batch, NUM_TOKENS)?.to_dtype(self.dtype)?;
            self.cache.write_and_attend(&qkv, &self.rope, qk_norm, self.sinks.as_ref(), attention, batch)
        };
        let mut output = attend(&self.qkv, self.attention)?;
        if let Some(queries) = &self.later_queries {
            output = attend(queries, Attention { projections: Projections::Q, ..self.attention })?;
        }
        output.to_dtype(DType::F32).map(Some)
    }
}

struct Layer(Pass, Runner);

impl Layer {
    /// The reference is on the CPU, and keeps its cache in the case's floats and all else in `f32`.
    fn new(backend: &Backend, case: Case, is_reference: bool) -> Result<Self> {
        let (Case { precision, heads, .. }, mut attention) = (case, case.attention());
        let norm = |seed, eps| RmsNorm::new(backend, precision, &random(seed, &[heads.dim])?, eps);
        let table = |width| load(backend, floats(DType::F32), &random(3, &[NUM_TOKENS, width])?);
        let cache = if is_reference {
            KvStore::plain(backend, precision.dtype, heads, NUM_BLOCKS)?
        } else if case.is_like_gemma4 {
            attention.part = 1;
            KvStore::shared(
                backend,
                precision,
                &[Heads { num_query: 4, num_kv: 4, dim: heads.num_kv * heads.dim / 2 }, heads],
                NUM_BLOCKS,
            )?
        } else {
            KvStore::new(backend, precision, heads, NUM_BLOCKS)?
        };
        let is_shared = case.projections == Projections::Q;
        attention.projections = if is_shared { Projections::Qkv } else { case.projections };
        let mut pass = Pass {
            dtype: backend.activation_dtype(precision),
            qkv: table(attention.input_width())?,
            rope: match case.is_like_gemma4 {
                true => Rope::scaled(
                    backend,
                    &[vec![0.7, 0.05, 0.001], vec![0.0; heads.dim / 2 - 3]].concat(),
                    1.0,
                    LIMITS.max_context,
                )?,
                false if case.has_images => rope(backend, case.rotated, LIMITS.max_context)?
                    .with_axes(backend, |pair| pair as u32 % 3)?,
                false => rope(backend, case.rotated, LIMITS.max_context)?,
            },
            norms: if case.has_norm { vec![norm(1, 0.1)?, norm(2, 0.5)?] } else { Vec::new() },
            sinks: case
                .has_sinks
                .then(|| Array::upload(backend, &(random(4, &[heads.num_query])? + 3.0)?, DType::F32))
                .transpose()?,
            later_queries: is_shared.then(|| table(heads.num_query * heads.dim)).transpose()?,
            attention,
            cache,
        };
        let mut runner = Runner::with_caches(
            backend,
            LIMITS,
            Caches { num_groups: case.attention().cache_group + 1, has_state: false },
        )?;
        runner.warm_up(&mut |batch| pass.forward(batch))?;
        Ok(Self(pass, runner))
    }

    fn run(&mut self, batch: &Batch) -> Result<Array> {
        let Self(pass, runner) = self;
        logits(runner.run(batch, &mut |batch| pass.forward(batch))?)
    }
}

fn tall_tiles() -> Option<Tiles> {
    Some(Tiles { prefill_rows: 128, ..Tiles::default() })
}

pub(super) fn head_shapes(trial: &Trial) -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let cases = [
            Case::new(dtype, 9, 3, 64),
            Case { has_norm: true, window: Some(1), ..Case::new(dtype, 2, 2, 64) },
            Case { has_norm: true, tiles: tall_tiles(), ..Case::new(dtype, 8, 2, 128) },
            Case { rotated: 72, window: Some(50), ..Case::new(dtype, 7, 1, 96) },
            Case { has_norm: true, window: Some(16), scale: 0.04, ..Case::new(dtype, 2, 1, 256) },
            // This group is wider than a warp's rows.
            Case { window: Some(70), tiles: tall_tiles(), ..Case::new(dtype, 18, 1, 64) },
        ];
        cases.into_iter().try_for_each(|case| case.check(trial, MIXED))?;
    }
    // These have no tensor-core kernel.
    let cases = [
        Case { has_norm: true, rotated: 48, window: Some(37), scale: 0.2, ..Case::new(DType::F32, 4, 2, 64) },
        Case { has_norm: true, ..Case::new(DType::BF16, 3, 1, 18) },
        Case::new(DType::F16, 1, 1, 144),
    ];
    cases.into_iter().try_for_each(|case| case.check(trial, MIXED))
}

/// What Qwen3.5, gpt-oss, Gemma 4 and images add.
pub(super) fn kinds(trial: &Trial) -> Result<()> {
    let gemma4 = |projections, case| Case { has_norm: true, is_like_gemma4: true, projections, ..case };
    let mut cases = Vec::new();
    for dtype in
        [DType::F32, DType::F16].into_iter().filter(|&dtype| trial.gpu.is_gpu() || dtype == DType::F32)
    {
        let plain = Case::new(dtype, 4, 2, 64);
        cases.push(Case { has_sinks: true, projections: Projections::GatedQkv, window: Some(40), ..plain });
        cases.extend([gemma4(Projections::Qk, plain), gemma4(Projections::Q, plain)]);
        cases.push(Case { has_images: true, window: Some(40), ..plain });
    }
    if trial.gpu.is_gpu() {
        let wide = gemma4(Projections::Qk, Case::new(DType::BF16, 2, 1, 512));
        cases
            .extend([wide, Case { precision: Precision { has_int8_cache: true, ..wide.precision }, ..wide }]);
        // These have partial results.
        let steps = agent_steps();
        Case { has_sinks: true, ..Case::new(DType::F16, 1, 1, 512) }
            .check(trial, &Vec::from_iter(steps.iter().map(Vec::as_slice)))?;
        Case { has_images: true, tiles: tall_tiles(), ..Case::new(DType::BF16, 1, 1, 96) }
            .check(trial, &Vec::from_iter(steps.iter().map(Vec::as_slice)))?;
    }
    cases.into_iter().try_for_each(|case| case.check(trial, MIXED))
}

/// The graphs serve short contexts and long ones. With a window, most splits of a long context get no keys.
pub(super) fn long_contexts(trial: &Trial) -> Result<()> {
    let chunk_len = if trial.is_small { 100 } else { 450 };
    let mut steps = vec![vec![(0, 0, 1), (1, 0, 1)], vec![(0, 1, 4), (1, 1, 4)]];
    steps.extend((0..9).map(|chunk| vec![(0, 5 + chunk_len * chunk, chunk_len), (1, 5 + 30 * chunk, 30)]));
    let end = 5 + 9 * chunk_len;
    steps.extend([
        vec![(1, 275, 1), (0, end, 1)],
        vec![(0, end + 1, 6), (1, 276, 1)],
        vec![(0, end + 7, 1), (2, 16, 20), (1, 277, 3)],
    ]);
    let steps: Vec<_> = steps.iter().map(Vec::as_slice).collect();
    Case::new(DType::F16, 4, 2, 128).check(trial, &steps)?;
    if !trial.is_small {
        // Llama 3 8B's heads, with the context in the fewest splits and in the most.
        for decode_blocks in [1, 8] {
            let tiles = Some(Tiles { decode_blocks, ..Tiles::default() });
            Case { tiles, ..Case::new(DType::BF16, 32, 8, 128) }.check(trial, &steps)?;
        }
    }
    Case { window: Some(150), ..Case::new(DType::F16, 6, 1, 64) }.check(trial, &steps)
}

/// Sequence 0 reads a prompt, whose last chunk has its keys cut into pieces. Agents then decode after it: in a graph,
/// with drafts that fill more than a tile, and beside a prefill and a stream that shares nothing.
fn agent_steps() -> Vec<Vec<(usize, usize, usize)>> {
    let agents =
        |offset, len| Vec::from_iter((3..3 + NUM_AGENTS).map(|agent| (agent, PREFIX_LEN + offset, len)));
    vec![
        vec![(0, 0, 512)],
        vec![(0, 512, 512)],
        vec![(0, 1024, PREFIX_LEN - 1024 + 5)],
        agents(0, 1),
        [agents(1, 9), vec![(0, PREFIX_LEN + 5, 2)]].concat(),
        [vec![(1, 0, 20), (2, 16, 1)], agents(10, 7)].concat(),
    ]
}

pub(super) fn shared_prefixes(trial: &Trial) -> Result<()> {
    let steps = agent_steps();
    let steps: Vec<_> = steps.iter().map(Vec::as_slice).collect();
    Case::new(DType::BF16, 4, 1, 64).check(trial, &steps)?;
    // The window leaves the first piece of the prefix without keys, and the last agents' rows see none of it.
    Case { window: Some(9), tiles: tall_tiles(), ..Case::new(DType::F16, 3, 1, 128) }.check(trial, &steps)?;
    if !trial.is_small {
        Case::new(DType::BF16, 32, 8, 128).check(trial, &steps)?;
    }
    Ok(())
}

/// One of the model's KV heads, with its query heads.
pub(super) fn served(trial: &Trial, precision: Precision, heads: Heads) -> Result<()> {
    let case = Case { precision, ..Case::new(precision.dtype, heads.num_query / heads.num_kv, 1, heads.dim) };
    Case { has_norm: true, has_sinks: true, projections: Projections::GatedQkv, window: Some(100), ..case }
        .check(trial, MIXED)?;
    // In f32 one kernel does all of it alike.
    if precision.dtype != DType::F32 {
        case.check(trial, &agent_steps().iter().map(Vec::as_slice).collect::<Vec<_>>())?;
    }
    Ok(())
}

pub(super) fn int8_cache(trial: &Trial) -> Result<()> {
    let cases = [
        Case::new(DType::BF16, 3, 1, 64),
        Case { window: Some(50), ..Case::new(DType::F16, 2, 2, 96) },
        Case { tiles: tall_tiles(), ..Case::new(DType::F16, 4, 1, 128) },
        Case::new(DType::BF16, 2, 1, 256),
        Case::new(DType::F32, 2, 1, 18),
    ];
    cases.into_iter().try_for_each(|case| {
        Case { precision: Precision { has_int8_cache: true, ..case.precision }, ..case }.check(trial, MIXED)
    })
}
