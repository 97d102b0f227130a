//! The paged KV cache: RoPE with the KV write, and attention.
//!
//! A block holds a page for each KV head. A page is its keys as one panel (dimensions in, 16 tokens out) and then
//! its values as `dim / 16` panels (16 tokens in, 16 dimensions out), so both products are the matrices' own tile.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::{borrow::Cow, marker::PhantomData};

use candle_core::{DType, Result, Tensor, bail};
use half::f16;
use memmap2::{MmapMut, MmapOptions};

use super::{
    Cpu, Shared, output,
    pointwise::normalise,
    simd::{self, Kernel, LANES, Simd},
    tile::{self, Element, MAX_ROWS, Strided, with_tile},
    with_slice,
};
use crate::spec::{Attention, BLOCK_SIZE, Heads, Norm, Precision, Projections, Rotation, Sequences, Span};

const _: () = assert!(BLOCK_SIZE == LANES, "a block's keys are one panel");

/// Queries in a task. Their tiles reuse one head's pages while those are in cache.
const TASK_QUERIES: usize = 8 * MAX_ROWS;

pub struct KvBlocks {
    cpu: Cpu,
    /// In elements.
    block_len: usize,
    /// `f32`, or else `f16` for both 16-bit formats: it has three bits more than `bf16`, and keys and values
    /// are within its range.
    is_exact: bool,
    memory: MmapMut,
}

impl Heads {
    fn group_size(self) -> usize {
        self.num_query / self.num_kv
    }

    fn page_len(self) -> usize {
        2 * BLOCK_SIZE * self.dim
    }
}

impl Attention {
    /// Within a block.
    fn page_start(self, kv_head: usize) -> usize {
        (self.part * self.heads.num_kv + kv_head) * self.heads.page_len()
    }
}

impl KvBlocks {
    pub fn covers(heads: &Heads) -> bool {
        heads.dim.is_multiple_of(LANES)
    }

    pub fn new(cpu: &Cpu, precision: Precision, shapes: &[Heads], num_blocks: usize) -> Result<Self> {
        let (dtype, block_bytes) = (precision.dtype, Heads::shared_block_bytes(shapes, precision) as usize);
        let memory = MmapOptions::new().len(num_blocks * block_bytes).no_reserve_swap().map_anon()?;
        // Otherwise a first token may commit 2 MiB in every layer. A refusal only costs that.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::NoHugePage);
        Ok(Self {
            cpu: cpu.clone(),
            block_len: block_bytes / dtype.size_in_bytes(),
            is_exact: dtype == DType::F32,
            memory,
        })
    }

    pub fn wipe(&mut self, block: u32) {
        let len = self.block_len * if self.is_exact { 4 } else { 2 };
        self.memory[block as usize * len..][..len].fill(0);
    }

    /// Gives the rotated and scaled queries as `[kv heads * rows * group, dim]`. The batch's blocks and positions
    /// are in range, a block has the layer's part, and a head has the pairs to rotate.
    pub fn rotate_and_write(
        &mut self,
        qkv: &Tensor,
        rotation: Rotation<Tensor>,
        attention: Attention,
        batch: &Sequences,
    ) -> Result<Tensor> {
        let (heads, num_rows, block_len) = (attention.heads, batch.num_rows(), self.block_len);
        if qkv.dims2()? != (num_rows, attention.input_width()) {
            bail!("{attention:?} got {num_rows} tokens as {:?}", qkv.dims());
        }
        let (num_angles, distance) = (rotation.table.dim(1)?, rotation.distance);
        let read = |norm: Norm<Tensor>| norm.weight.to_vec1().map(|weight| (weight, norm.eps));
        let [of_queries, of_keys] = rotation.norms.map(|norm| norm.map(read).transpose());
        let norms = [of_queries?, of_keys?, attention.value_eps.map(|eps| (vec![1.0; heads.dim], eps))];
        let axes = rotation.axes.map_or(Ok(Vec::new()), Tensor::to_vec1)?;
        let pages = Shared(self.memory.as_mut_ptr());
        with_slice(qkv, |qkv| {
            // SAFETY: there is a task for each KV head, which writes all its queries, and the shapes are checked.
            with_slice(rotation.table, |angles| unsafe {
                output(num_rows * heads.num_query, heads.dim, |queries| {
                    let write = Write {
                        batch,
                        qkv,
                        angles,
                        num_angles,
                        axes,
                        distance,
                        attention,
                        norms,
                        pages,
                        block_len,
                        queries,
                    };
                    if self.is_exact {
                        self.cpu.run(heads.num_kv, &As::<f32, _>(write, PhantomData));
                    } else {
                        self.cpu.run(heads.num_kv, &As::<f16, _>(write, PhantomData));
                    }
                })
            })
        })
    }

    /// Takes what [`rotate_and_write`](Self::rotate_and_write) gave for the same batch.
    pub fn attend(
        &self,
        queries: &Tensor,
        sinks: Option<&Tensor>,
        attention: Attention,
        batch: &Sequences,
    ) -> Result<Tensor> {
        let (heads, num_rows, block_len) = (attention.heads, batch.num_rows(), self.block_len);
        let sinks = sinks.map_or(Ok(Vec::new()), Tensor::to_vec1)?;
        let mut parts = Vec::new();
        for span in &batch.spans {
            // A span's last queries see the most, so they go first and the short tasks even out the end.
            let starts = (0..span.rows.len() * heads.group_size()).step_by(TASK_QUERIES).rev();
            parts.extend(starts.map(|start| (span, start)));
        }
        let num_tasks = parts.len() * heads.num_kv;
        // SAFETY: there is a task for each part and KV head, which writes its outputs, and the shapes were checked
        // for the write.
        with_slice(queries, |queries| unsafe {
            output(num_rows, heads.num_query * heads.dim, |outputs| {
                let attend = Attend {
                    attention,
                    sinks,
                    batch,
                    parts,
                    queries,
                    pages: &self.memory,
                    block_len,
                    outputs,
                };
                if self.is_exact {
                    self.cpu.run(num_tasks, &As::<f32, _>(attend, PhantomData));
                } else {
                    self.cpu.run(num_tasks, &As::<f16, _>(attend, PhantomData));
                }
            })
        })
    }
}

/// Work on pages whose elements are `E`.
struct As<E, T>(T, PhantomData<E>);

/// A task handles one KV head, with its query heads, for all rows.
struct Write<'a> {
    batch: &'a Sequences,
    qkv: &'a [f32],
    angles: &'a [f32],
    /// Of a position.
    num_angles: usize,
    /// For each pair that turns, or empty.
    axes: Vec<u32>,
    distance: usize,
    attention: Attention,
    /// The weight and epsilon of queries, of keys and of values.
    norms: [Option<(Vec<f32>, f32)>; 3],
    pages: Shared<u8>,
    block_len: usize,
    queries: Shared<f32>,
}

impl Write<'_> {
    /// Copies a head of a row, normalised.
    #[inline(always)]
    fn read(&self, row: usize, head: usize, to: &mut [f32]) {
        let attention @ Attention { heads: Heads { num_query, num_kv, dim }, .. } = self.attention;
        to.copy_from_slice(&self.qkv[row * attention.input_width() + attention.first_column(head)..][..dim]);
        if let Some((weight, eps)) =
            &self.norms[usize::from(head >= num_query) + usize::from(head >= num_query + num_kv)]
        {
            normalise(to, weight, *eps);
        }
    }

    /// Copies a query or key head of a row, normalised and rotated.
    #[inline(always)]
    fn rotate(&self, row: usize, head: usize, to: &mut [f32]) {
        self.read(row, head, to);
        let coordinates = self.batch.coordinates[row];
        let angles_at = |axis: u32| {
            &self.angles[coordinates[axis as usize] as usize * self.num_angles..][..self.num_angles]
        };
        let mut angles = Cow::Borrowed(angles_at(0));
        if coordinates != [coordinates[0]; 3] && !self.axes.is_empty() {
            let axes = self.axes.iter().chain(&self.axes);
            angles = axes.enumerate().map(|(at, &axis)| angles_at(axis)[at]).collect();
        }
        let (cosines, sines) = angles.split_at(self.num_angles / 2);
        let (firsts, seconds) = to.split_at_mut(self.distance);
        for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
            (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
        }
    }
}

impl<E: Element> Kernel for As<E, Write<'_>> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, kv_head: usize) {
        let Write {
            batch,
            attention: attention @ Attention { heads, .. },
            block_len,
            ref pages,
            ref queries,
            ..
        } = self.0;
        let (dim, group_size) = (heads.dim, heads.group_size());
        let pages = Shared(pages.0.cast::<E>());
        let (mut key, mut value) = (vec![0.0; dim], vec![0.0; dim]);
        for (row, slot) in batch.slots(attention.cache_group).enumerate() {
            for member in 0..group_size {
                let index = (kv_head * batch.num_rows() + row) * group_size + member;
                // SAFETY: this task alone writes its KV head's queries.
                let query = unsafe { queries.slice(index * dim, dim) };
                self.0.rotate(row, kv_head * group_size + member, query);
                query.iter_mut().for_each(|x| *x *= attention.scale);
            }
            if attention.projections == Projections::Q {
                continue;
            }
            self.0.rotate(row, heads.num_query + kv_head, &mut key);
            self.0.read(row, heads.num_query + heads.num_kv + kv_head, &mut value);

            let (block, offset) = (slot / BLOCK_SIZE, slot % BLOCK_SIZE);
            // SAFETY: the block exists, and this task alone writes its KV head's pages.
            let page =
                unsafe { pages.slice(block * block_len + attention.page_start(kv_head), heads.page_len()) };
            let (keys, values) = page.split_at_mut(BLOCK_SIZE * dim);
            if offset == 0 {
                // Attention gives a block's unwritten values the weight 0, which a leftover NaN would survive.
                values.fill(E::from_f32(0.0));
            }
            for (panel, (key, value)) in key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate() {
                // SAFETY: the caller has the instruction set.
                let (key, value) = unsafe { (E::narrow::<S>(*key), E::narrow::<S>(*value)) };
                let keys = &mut keys[panel * LANES * BLOCK_SIZE..][..LANES * BLOCK_SIZE];
                for (at, element) in key.into_iter().enumerate() {
                    keys[at * BLOCK_SIZE + offset] = element;
                }
                values[(panel * BLOCK_SIZE + offset) * LANES..][..LANES].copy_from_slice(&value);
            }
        }
    }
}

/// A task handles one part for one KV head. A span's queries of a KV head are counted by row, then query head.
struct Attend<'a> {
    attention: Attention,
    /// For each query head, or empty.
    sinks: Vec<f32>,
    batch: &'a Sequences,
    /// A span, and the first of up to [`TASK_QUERIES`] of its queries.
    parts: Vec<(&'a Span, usize)>,
    queries: &'a [f32],
    pages: &'a [u8],
    block_len: usize,
    outputs: Shared<f32>,
}

/// The pages of one KV head that a tile of queries sees.
struct Pages<'a, E> {
    start: *const E,
    stride: usize,
    blocks: &'a [u32],
}

impl<E> Pages<'_, E> {
    /// Past the end it gives the last, so that a tile may overhang.
    #[inline(always)]
    fn get(&self, index: usize) -> *const E {
        self.start.wrapping_add(self.blocks[index.min(self.blocks.len() - 1)] as usize * self.stride)
    }

    /// Pages lie apart, so the processor cannot guess the next. A sequence's neighbouring blocks were mostly
    /// allocated together, so one distance serves a few.
    #[inline(always)]
    fn distance(&self, from: usize, to: usize) -> isize {
        self.get(to).addr().wrapping_sub(self.get(from).addr()) as isize
    }
}

/// Turns scores into weights relative to the highest, and gives their sum with that of the sink.
///
/// # Safety
/// As for [`Simd`].
#[inline(always)]
unsafe fn exponentiate<S: Simd>(scores: &mut [[f32; LANES]], sink: f32) -> f32 {
    let mut lanes = [0.0; LANES];
    // SAFETY: as the caller promises.
    unsafe {
        let mut highest = S::splat(sink);
        for scores in scores.iter() {
            highest = S::max(S::load(scores.as_ptr()), highest);
        }
        S::store(lanes.as_mut_ptr(), highest);
        let highest = simd::max(&lanes);
        for score in scores.as_flattened_mut() {
            *score = simd::exp::<S>(*score - highest);
        }
        let mut total = S::splat(0.0);
        for weights in scores.iter() {
            total = S::add(S::load(weights.as_ptr()), total);
        }
        S::store(lanes.as_mut_ptr(), total);
        simd::sum(&lanes, |total| total) + simd::exp::<S>(sink - highest)
    }
}

impl<E: Element> As<E, Attend<'_>> {
    /// Attends with `ROWS` queries from `first`, to `PANELS` blocks or panels of values at a time. `scores` has
    /// room for their whole context, rounded up to that many blocks.
    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        span: &Span,
        kv_head: usize,
        first: usize,
        scores: &mut [f32],
    ) {
        let Attend {
            attention: attention @ Attention { heads, .. },
            batch,
            queries,
            pages,
            block_len,
            ref sinks,
            ref outputs,
            ..
        } = self.0;
        let (dim, group_size) = (heads.dim, heads.group_size());
        let visible = |query: usize| batch.visible(span.rows.start + query / group_size, attention);
        let (num_rows, first_block) = (batch.num_rows(), visible(first).start / BLOCK_SIZE);
        let table = &span.tables[attention.cache_group];
        let blocks = &table[first_block..visible(first + ROWS - 1).end.div_ceil(BLOCK_SIZE)];
        let stride = blocks.len().next_multiple_of(PANELS) * BLOCK_SIZE;
        let scores = &mut scores[..ROWS * stride];
        let queries =
            &queries[((kv_head * num_rows + span.rows.start) * group_size + first) * dim..][..ROWS * dim];
        let start = pages.as_ptr().cast::<E>().wrapping_add(attention.page_start(kv_head));
        let pages = Pages { start, stride: block_len, blocks };

        // SAFETY: the blocks exist, the slices above cover what is read and written through them, and this task
        // alone writes its queries' outputs.
        unsafe {
            for index in (0..blocks.len()).step_by(PANELS) {
                let (mut keys, lookahead) = ([start; PANELS], pages.distance(index, index + PANELS));
                for panel in 0..PANELS {
                    keys[panel] = pages.get(index + panel);
                }
                let mut sums = [[S::splat(0.0); PANELS]; ROWS];
                let rows = Strided { start: queries.as_ptr(), stride: dim };
                tile::accumulate::<S, E, ROWS, PANELS>(&mut sums, rows, keys, dim, lookahead);
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        let at = row * stride + (index + panel) * BLOCK_SIZE;
                        S::store(scores.as_mut_ptr().add(at), sums[row][panel]);
                    }
                }
            }

            let mut inverse_totals = [0.0; ROWS];
            for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
                let (keys, skipped) = (visible(first + row), first_block * BLOCK_SIZE);
                scores[..keys.start - skipped].fill(f32::NEG_INFINITY);
                scores[keys.end - skipped..].fill(f32::NEG_INFINITY);
                let sink = sinks.get(kv_head * group_size + (first + row) % group_size).copied();
                inverse_totals[row] =
                    1.0 / exponentiate::<S>(scores.as_chunks_mut().0, sink.unwrap_or(f32::NEG_INFINITY));
            }

            let num_panels = dim / LANES;
            for first_panel in (0..num_panels).step_by(PANELS) {
                let mut sums = [[S::splat(0.0); PANELS]; ROWS];
                for index in 0..blocks.len() {
                    let mut values = [pages.get(index); PANELS];
                    for panel in 0..PANELS {
                        let at = dim + (first_panel + panel).min(num_panels - 1) * LANES;
                        values[panel] = values[panel].add(BLOCK_SIZE * at);
                    }
                    let rows = Strided { start: scores.as_ptr().add(index * BLOCK_SIZE), stride };
                    let lookahead = pages.distance(index, index + 4);
                    tile::accumulate::<S, E, ROWS, PANELS>(&mut sums, rows, values, BLOCK_SIZE, lookahead);
                }
                for row in 0..ROWS {
                    let (token, member) =
                        (span.rows.start + (first + row) / group_size, (first + row) % group_size);
                    let head = outputs.0.add((token * heads.num_query + kv_head * group_size + member) * dim);
                    for panel in 0..PANELS {
                        let at = head.add((first_panel + panel).min(num_panels - 1) * LANES);
                        S::store(at, S::mul(sums[row][panel], S::splat(inverse_totals[row])));
                    }
                }
            }
        }
    }
}

impl<E: Element> Kernel for As<E, Attend<'_>> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let heads = self.0.attention.heads;
        let ((span, start), kv_head) = (self.0.parts[task / heads.num_kv], task % heads.num_kv);
        let end = (span.rows.len() * heads.group_size()).min(start + TASK_QUERIES);
        let scores =
            &mut vec![0.0; (end - start).min(MAX_ROWS) * span.num_blocks().next_multiple_of(4) * BLOCK_SIZE];
        for first in (start..end).step_by(MAX_ROWS) {
            // SAFETY: the tiles divide the part.
            unsafe { with_tile!(S, end - first, self.tile(span, kv_head, first, scores)) }
        }
    }
}
