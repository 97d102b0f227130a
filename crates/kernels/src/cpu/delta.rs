//! The gated delta rule, a block of tokens at a time.
//!
//! Within a block the state is never formed. With `S` the state at the block's start, `d(j)` the delta that token `j`
//! adds, and `w(t, j)` the product of the decays after token `j` up to token `t`, it is
//!
//! ```text
//! S(t) = w(t, start) S + Σ w(t, j) k(j) d(j)ᵀ
//! ```
//!
//! So a decode step only reads `S`, and all that is large is a product of matrices. Blocks start at multiples of 16
//! however the steps fall, so a sequence gets the same bits in any batch and after a cache hit.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use candle_core::DType;

use super::{
    Shared,
    pointwise::normalise,
    simd::{self, Kernel, LANES, Simd},
    tile::{self, MAX_ROWS, Strided, WEIGHT_LOOKAHEAD, with_tile},
};
use crate::spec::{
    BLOCK_SIZE, CONVOLUTION_WIDTH, DeltaHeads, LENGTH_EPS, MAX_UNSETTLED, Span, StateStep, TAIL_LEN,
};

/// A smaller weight counts as 0. It changes no sum, and would lead to subnormal numbers, which are slow.
const LEAST_WEIGHT: f32 = 1e-20;

/// A task takes one key head, with its value heads, through one span.
pub(super) struct Advance<'a> {
    pub heads: DeltaHeads,
    pub layer: usize,
    pub num_layers: usize,
    pub spans: Vec<(&'a Span, StateStep)>,
    pub input: &'a [f32],
    pub convolution: &'a [f32],
    /// The rates, then the biases.
    pub decay: Vec<Vec<f32>>,
    /// Its weight and epsilon.
    pub norm: Option<(Vec<f32>, f32)>,
    /// Both are `[slots, layers, key heads, the rest]`.
    pub settled: Shared<f32>,
    pub journals: Shared<f32>,
    pub outputs: Shared<f32>,
}

/// What the journal holds of one block.
struct Block<'a> {
    /// A panel: dimensions in, tokens out.
    keys: &'a mut [f32],
    /// For each value head, panels: tokens in, dimensions out.
    deltas: &'a mut [f32],
    /// For each value head.
    decays: &'a mut [[f32; BLOCK_SIZE]],
}

/// The weights of `S` and of each token's delta in the state after `len` tokens.
#[inline(always)]
fn weights_after(decays: &[f32; BLOCK_SIZE], len: usize) -> (f32, [f32; BLOCK_SIZE]) {
    let (mut weight, mut of_deltas) = (1.0, [0.0; BLOCK_SIZE]);
    for token in (0..len).rev() {
        of_deltas[token] = weight;
        weight *= decays[token];
        if weight < LEAST_WEIGHT {
            return (0.0, of_deltas);
        }
    }
    (weight, of_deltas)
}

/// `sums = kept * sums + rows × panels`. `sums` is panels too, each with a vector for every row.
struct Product<'a> {
    rows: &'a [f32],
    /// The width of a row, and the length of a panel.
    depth: usize,
    panels: &'a [f32],
    kept: f32,
    sums: &'a mut [f32],
}

impl Product<'_> {
    #[inline(always)]
    unsafe fn compute<S: Simd>(mut self) {
        let num_rows = self.rows.len() / self.depth;
        assert_eq!(self.sums.len(), num_rows * self.panels.len() / self.depth);
        for first in (0..num_rows).step_by(MAX_ROWS) {
            // SAFETY: the tiles divide the rows, and the caller has the instruction set.
            unsafe { with_tile!(S, num_rows - first, self.tile(first, num_rows)) }
        }
    }

    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &mut self,
        first: usize,
        num_rows: usize,
    ) {
        let (depth, num_panels) = (self.depth, self.panels.len() / (self.depth * LANES));
        let rows = Strided { start: self.rows[first * depth..].as_ptr(), stride: depth };
        for first_panel in (0..num_panels).step_by(PANELS) {
            // A tile that overhangs takes the last panel again, and stores it once.
            let mut panels = [self.panels.as_ptr(); PANELS];
            for panel in 0..PANELS {
                panels[panel] =
                    self.panels[(first_panel + panel).min(num_panels - 1) * depth * LANES..].as_ptr();
            }
            // SAFETY: `compute` checked the lengths.
            unsafe {
                let mut sums = [[S::splat(0.0); PANELS]; ROWS];
                tile::accumulate::<S, f32, ROWS, PANELS>(&mut sums, rows, panels, depth, WEIGHT_LOOKAHEAD);
                for panel in 0..PANELS {
                    for row in 0..ROWS {
                        if first_panel + panel < num_panels {
                            let at = self
                                .sums
                                .as_mut_ptr()
                                .add(((first_panel + panel) * num_rows + first + row) * LANES);
                            S::store(at, S::mul_add(S::load(at), S::splat(self.kept), sums[row][panel]));
                        }
                    }
                }
            }
        }
    }
}

/// One task's part of a slot.
struct Head<'a> {
    advance: &'a Advance<'a>,
    span: &'a Span,
    /// Where its query, its key and each of its values lie among the channels.
    channels: Vec<Range<usize>>,
    value_heads: Vec<usize>,
    /// Those channels of the tokens just before `num_settled`, and of those from there on, each at its position's
    /// remainder by [`MAX_UNSETTLED`].
    tail: &'a mut [f32],
    inputs: &'a mut [f32],
    num_settled: usize,
}

impl Head<'_> {
    fn width(&self) -> usize {
        self.tail.len() / TAIL_LEN
    }

    fn row(&self, position: usize) -> usize {
        self.span.rows.end - (self.span.context_len - position)
    }

    /// The row of the step's input.
    fn input(&self, position: usize) -> &[f32] {
        let width = self.advance.heads.input_width();
        &self.advance.input[self.row(position) * width..][..width]
    }

    /// The channels of the token that lies `age` before `position`.
    fn remembered(&self, position: usize, age: usize) -> &[f32] {
        let width = self.width();
        match (self.num_settled + age).checked_sub(position + 1) {
            Some(from_end) => &self.tail[(TAIL_LEN - 1 - from_end) * width..][..width],
            None => &self.inputs[(position - age) % MAX_UNSETTLED * width..][..width],
        }
    }

    /// Remembers a new token's channels, and gives them after the convolution.
    #[inline(always)]
    fn convolve<S: Simd>(&mut self, position: usize, mixed: &mut [f32]) {
        let Advance { heads, convolution, input, .. } = *self.advance;
        let row = &input[self.row(position) * heads.input_width() + heads.output_width()..];
        let mut start = position % MAX_UNSETTLED * self.width();
        for channels in &self.channels {
            self.inputs[start..][..channels.len()].copy_from_slice(&row[channels.clone()]);
            start += channels.len();
        }
        mixed.fill(0.0);
        for (tap, weights) in convolution.chunks_exact(heads.num_channels()).enumerate() {
            let (earlier, mut start) = (self.remembered(position, CONVOLUTION_WIDTH - 1 - tap), 0);
            for channels in &self.channels {
                let terms = earlier[start..].iter().zip(&weights[channels.clone()]);
                for (sum, (&x, &weight)) in mixed[start..].iter_mut().zip(terms) {
                    *sum = simd::mul_add::<S>(x, weight, *sum);
                }
                start += channels.len();
            }
        }
        for x in mixed {
            *x *= simd::sigmoid::<S>(*x);
        }
    }

    /// Computes the outputs of new tokens of one block, and adds the tokens to its journal. `states` are those at its
    /// start.
    #[inline(always)]
    unsafe fn read<S: Simd>(&mut self, positions: Range<usize>, states: &[f32], block: &mut Block) {
        let DeltaHeads { key_dim, value_dim, .. } = self.advance.heads;
        let (len, width) = (positions.len(), self.width());
        // Each token's query and key, as two rows.
        let (mut mixed, mut probes) = (vec![0.0; len * width], Vec::with_capacity(2 * len * key_dim));
        for (position, mixed) in positions.clone().zip(mixed.chunks_exact_mut(width)) {
            self.convolve::<S>(position, mixed);
            for (x, length) in mixed.chunks_exact_mut(key_dim).zip([(key_dim as f32).sqrt().recip(), 1.0]) {
                let scale = length / (simd::sum(x, |x| x * x) + LENGTH_EPS).sqrt();
                x.iter_mut().for_each(|x| *x *= scale);
            }
            probes.extend_from_slice(&mixed[..2 * key_dim]);
            for (at, &element) in mixed[key_dim..2 * key_dim].iter().enumerate() {
                block.keys[at * BLOCK_SIZE + position % BLOCK_SIZE] = element;
            }
        }
        let mut scores = vec![0.0; 2 * len * BLOCK_SIZE];
        // SAFETY: the caller has the instruction set.
        unsafe {
            Product { rows: &probes, depth: key_dim, panels: block.keys, kept: 0.0, sums: &mut scores }
                .compute::<S>()
        };

        let mut recalled = vec![0.0; 2 * len * value_dim];
        for (member, state) in states.chunks_exact(key_dim * value_dim).enumerate() {
            recalled.fill(0.0);
            // SAFETY: as above.
            unsafe {
                Product { rows: &probes, depth: key_dim, panels: state, kept: 0.0, sums: &mut recalled }
                    .compute::<S>()
            };
            for (index, position) in positions.clone().enumerate() {
                let token = Token {
                    position,
                    member,
                    value: &mixed[index * width + 2 * key_dim + member * value_dim..][..value_dim],
                    scores: &scores.as_chunks().0[2 * index..],
                    recalled: &recalled.as_chunks().0[2 * index..],
                    panel_stride: 2 * len,
                };
                // SAFETY: as above.
                unsafe { self.apply_rule::<S>(&token, block) };
            }
        }
    }

    /// Gives a token its delta, and writes its output.
    #[inline(always)]
    unsafe fn apply_rule<S: Simd>(&self, token: &Token, block: &mut Block) {
        let Advance { heads, decay, norm, outputs, .. } = self.advance;
        let (head, own, value_dim) =
            (self.value_heads[token.member], token.position % BLOCK_SIZE, heads.value_dim);
        let input = self.input(token.position);
        let scalars = &input[heads.output_width() + heads.num_channels()..];
        let strength = simd::sigmoid::<S>(scalars[head]);
        let step = scalars[heads.num_value + head] + decay[1][head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        block.decays[token.member][own] = simd::exp::<S>(decay[0][head] * softplus);
        let (of_state, of_deltas) = weights_after(&block.decays[token.member], own + 1);

        // SAFETY: this task alone writes its heads' outputs.
        let output = unsafe {
            outputs.slice(self.row(token.position) * heads.output_width() + head * value_dim, value_dim)
        };
        let deltas = block.deltas[token.member * BLOCK_SIZE * value_dim..].as_chunks_mut::<LANES>().0;
        for (panel, output) in output.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let (deltas, recalled) =
                (&mut deltas[panel * BLOCK_SIZE..][..=own], &token.recalled[panel * token.panel_stride..]);
            // SAFETY: each pointer is to an array of `LANES`, and the caller has the instruction set.
            unsafe {
                let mut by_query = S::mul(S::load(recalled[0].as_ptr()), S::splat(of_state));
                let mut by_key = S::mul(S::load(recalled[1].as_ptr()), S::splat(of_state));
                for earlier in 0..own {
                    let delta = S::load(deltas[earlier].as_ptr());
                    by_query =
                        S::mul_add(delta, S::splat(of_deltas[earlier] * token.scores[0][earlier]), by_query);
                    by_key =
                        S::mul_add(delta, S::splat(of_deltas[earlier] * token.scores[1][earlier]), by_key);
                }
                let value = S::load(token.value[panel * LANES..][..LANES].as_ptr());
                let delta = S::mul(S::mul_add(by_key, S::splat(-1.0), value), S::splat(strength));
                S::store(deltas[own].as_mut_ptr(), delta);
                S::store(output.as_mut_ptr(), S::mul_add(delta, S::splat(token.scores[0][own]), by_query));
            }
        }
        if let Some((weight, eps)) = norm {
            normalise(output, weight, *eps);
            for (x, &gate) in output.iter_mut().zip(&input[head * value_dim..]) {
                *x *= gate * simd::sigmoid::<S>(gate);
            }
        }
    }

    /// Moves the tail past a block whose tokens are all remembered.
    fn settle(&mut self) {
        self.num_settled += BLOCK_SIZE;
        let start = (self.num_settled - TAIL_LEN) % MAX_UNSETTLED * self.width();
        let len = self.tail.len();
        self.tail.copy_from_slice(&self.inputs[start..][..len]);
    }
}

/// One token of one value head.
struct Token<'a> {
    position: usize,
    /// Among the key head's value heads.
    member: usize,
    value: &'a [f32],
    /// These two start with a vector for the query and one for the key: their products with the block's keys, and with
    /// the first panel of the state.
    scores: &'a [[f32; LANES]],
    recalled: &'a [[f32; LANES]],
    panel_stride: usize,
}

/// Takes `states` from the start of a full block to its end.
#[inline(always)]
unsafe fn absorb<S: Simd>(block: &Block, states: &mut [f32]) {
    let mut weighted = block.deltas.to_vec();
    let (num_members, len) = (block.decays.len(), weighted.len());
    let members =
        states.chunks_exact_mut(states.len() / num_members).zip(weighted.chunks_exact_mut(len / num_members));
    for ((state, deltas), decays) in members.zip(&*block.decays) {
        let (kept, weights) = weights_after(decays, BLOCK_SIZE);
        for (delta, weight) in deltas.as_chunks_mut::<LANES>().0.iter_mut().zip(weights.iter().cycle()) {
            delta.iter_mut().for_each(|x| *x *= weight);
        }
        // SAFETY: the caller has the instruction set.
        unsafe {
            Product { rows: block.keys, depth: BLOCK_SIZE, panels: deltas, kept, sums: state }.compute::<S>()
        };
    }
}

impl Kernel for Advance<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let heads @ DeltaHeads { num_key, key_dim, value_dim, .. } = self.heads;
        let ((span, StateStep { slot, num_settled, settles }), key_head) =
            (self.spans[task / num_key], task % num_key);
        let (group_size, index) =
            (heads.group_size(), (slot as usize * self.num_layers + self.layer) * num_key + key_head);
        let own_part = |layer_bytes: usize| layer_bytes / size_of::<f32>() / num_key;
        let (settled_len, journal_len) =
            (own_part(heads.state_bytes(DType::F32)), own_part(heads.journal_bytes(DType::F32, false)));
        // SAFETY: the slot and the layer exist, and no other task has this part of them.
        let (settled, journal) = unsafe {
            (
                self.settled.slice(index * settled_len, settled_len),
                self.journals.slice(index * journal_len, journal_len),
            )
        };
        if num_settled == 0 {
            settled.fill(0.0);
        }
        // For each value head, panels: the key's dimensions in, the value's out.
        let (states, tail) = settled.split_at_mut(group_size * key_dim * value_dim);
        let (inputs, blocks) = journal.split_at_mut(tail.len() / TAIL_LEN * MAX_UNSETTLED);

        let value_heads = Vec::from_iter((0..group_size).map(|member| heads.value_head(key_head, member)));
        let keys = [key_head, num_key + key_head].map(|head| head * key_dim..(head + 1) * key_dim);
        let first_value = 2 * num_key * key_dim;
        let values = value_heads
            .iter()
            .map(|head| first_value + head * value_dim..first_value + (head + 1) * value_dim);
        let channels = keys.into_iter().chain(values).collect();
        let mut head = Head { advance: self, span, channels, value_heads, tail, inputs, num_settled };

        // The states past a block that is not to be settled.
        let mut ahead: Option<Vec<f32>> = None;
        let Range { start, end } = span.positions();
        for first in (num_settled..end).step_by(BLOCK_SIZE) {
            let block_len = blocks.len() * BLOCK_SIZE / MAX_UNSETTLED;
            let (keys, rest) = blocks[first % MAX_UNSETTLED / BLOCK_SIZE * block_len..][..block_len]
                .split_at_mut(key_dim * BLOCK_SIZE);
            let (deltas, decays) = rest.split_at_mut(group_size * BLOCK_SIZE * value_dim);
            let (mut block, next) =
                (Block { keys, deltas, decays: decays.as_chunks_mut().0 }, first + BLOCK_SIZE);
            // SAFETY: the caller has the instruction set.
            unsafe {
                if start < next {
                    head.read::<S>(
                        start.max(first)..end.min(next),
                        ahead.as_deref().unwrap_or(states),
                        &mut block,
                    );
                }
                if next <= settles {
                    absorb::<S>(&block, states);
                    head.settle();
                } else if next < end {
                    absorb::<S>(&block, ahead.insert(states.to_vec()));
                }
            }
        }
    }
}
