//! Quantized matrices as panels, and their product with activations, which are quantized to bytes on the way.
//!
//! A task holds one block of weights for 32 outputs in registers while the rows pass, so unpacking it costs the
//! same for one row as for many. Its weights are one run of memory, in the order of use:
//!
//! ```text
//! stretch: scales, [shifts], blocks
//! block:   [for each group: factors, [shift factors]], then each panel's bit planes
//! ```
//!
//! Scales and factors have one entry for each output. A plane holds 8, 4, 2 or 1 of each value's bits as that many
//! vectors, whose words hold four consecutive inputs of one output.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::{marker::PhantomData, mem::MaybeUninit};

use candle_core::Result;
use half::f16;
use memmap2::MmapMut;

use super::{
    Cpu,
    byte_inputs::{BAND_ROWS, Inputs, Rounding, quantize_inputs},
    matrix::{Operands, Outputs, pack_groups},
    simd::{Dots, Kernel, LANES, Simd},
};
use crate::spec::{
    BlockFormat, Segment,
    ggml::{BLOCK, Format, with_format},
};

const PANELS: usize = 2;
const GROUP_OUTPUTS: usize = PANELS * LANES;
/// The words of a block's values.
const QUADS: usize = BLOCK / 4;
const VECTOR_BYTES: usize = 4 * LANES;
/// How far ahead of its reads the weights are requested, in bytes.
const LOOKAHEAD: usize = 4096;

/// Where things lie in a format's memory.
struct Layout<F>(PhantomData<F>);

impl<F: Format> Layout<F> {
    const KINDS: usize = 1 + F::HAS_SHIFT as usize;
    const SCALE_BYTES: usize = Self::KINDS * GROUP_OUTPUTS * size_of::<f16>();
    const FACTOR_BYTES: usize = if F::STRETCH > 1 { F::GROUPS * Self::KINDS * GROUP_OUTPUTS } else { 0 };
    const BLOCK_BYTES: usize = Self::FACTOR_BYTES + PANELS * F::BITS * VECTOR_BYTES;
    const STRETCH_BYTES: usize = Self::SCALE_BYTES + F::STRETCH * Self::BLOCK_BYTES;

    fn group_bytes(num_inputs: usize) -> usize {
        num_inputs / BLOCK / F::STRETCH * Self::STRETCH_BYTES
    }

    /// The place of the scale (`kind` 0) or the shift (1) of an output, in its group's memory.
    #[inline(always)]
    fn scale(block: usize, kind: usize, output: usize) -> usize {
        block / F::STRETCH * Self::STRETCH_BYTES + (kind * GROUP_OUTPUTS + output) * size_of::<f16>()
    }

    #[inline(always)]
    fn block(block: usize) -> usize {
        block / F::STRETCH * Self::STRETCH_BYTES + Self::SCALE_BYTES + block % F::STRETCH * Self::BLOCK_BYTES
    }

    #[inline(always)]
    fn factor(block: usize, group: usize, kind: usize, output: usize) -> usize {
        Self::block(block) + (group * Self::KINDS + kind) * GROUP_OUTPUTS + output
    }

    /// Calls `visit` for each plane with the place of an output's word for `quad`, the first of that word's bits
    /// for it, the first of the values' bits that it holds, and the mask of those bits in four values.
    #[inline(always)]
    fn planes(block: usize, quad: usize, output: usize, mut visit: impl FnMut(usize, u32, u32, u32)) {
        let first = Self::block(block) + Self::FACTOR_BYTES + output / LANES * F::BITS * VECTOR_BYTES;
        let mut low = 0;
        for width in [8, 4, 2, 1] {
            if F::BITS & width != 0 {
                let at = first + (low + quad % width) * VECTOR_BYTES + output % LANES * 4;
                visit(
                    at,
                    (quad / width * width) as u32,
                    low as u32,
                    (((1 << width) - 1) * 0x0101_0101) << low,
                );
                low += width;
            }
        }
    }
}

/// The format's table, as the bytes that are multiplied.
const fn byte_table<F: Format>() -> Option<[u8; 16]> {
    let Some(levels) = F::TABLE else { return None };
    let (mut bytes, mut at) = ([0; 16], 0);
    while at < bytes.len() {
        bytes[at] = (levels[at] as i32 + F::ZERO) as u8;
        at += 1;
    }
    Some(bytes)
}

/// Groups of outputs end to end, the last of each matrix padded with zeros.
pub struct BlockPanels {
    format: BlockFormat,
    num_outputs: usize,
    num_inputs: usize,
    memory: MmapMut,
}

impl BlockPanels {
    pub fn pack(cpu: &Cpu, format: BlockFormat, segments: &[Segment]) -> Result<Self> {
        let num_inputs = segments[0].num_columns;
        let row_bytes = num_inputs / format.block_size() * format.type_size();
        let memory = with_format!(format, F => {
            let group_bytes = Layout::<F>::group_bytes(num_inputs);
            pack_groups(cpu, segments, GROUP_OUTPUTS, group_bytes, &|segment, rows, memory| {
                for (output, row) in segment.blocks(rows)?.chunks(row_bytes).enumerate() {
                    pack_row::<F>(memory, output, row.chunks(format.type_size()));
                }
                Ok(())
            })
        })?;
        Ok(Self { format, num_outputs: segments[0].num_rows(), num_inputs, memory })
    }

    pub fn unpack(&self, output: usize, weights: &mut [f32]) {
        with_format!(self.format, F => {
            let memory = &self.memory[output / GROUP_OUTPUTS * Layout::<F>::group_bytes(self.num_inputs)..];
            unpack_row::<F>(memory, output % GROUP_OUTPUTS, weights);
        });
    }

    /// # Safety
    /// Each `x` is whole rows of inputs for a matrix that exists, its `outputs` has as many rows of outputs, and `cpu`
    /// packed the matrices.
    pub unsafe fn multiply<'a>(&self, cpu: &Cpu, all: impl Iterator<Item = Operands<'a>>) {
        // SAFETY: as the caller promises.
        with_format!(self.format, F => unsafe { self.multiply_as::<F>(cpu, all) });
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply), and `F` is the matrices' format.
    unsafe fn multiply_as<'a, F: Format>(&self, cpu: &Cpu, all: impl Iterator<Item = Operands<'a>>) {
        // Only levels that are stored around 128 fill a whole byte.
        let bounds_pairs = F::ZERO == 128 && cpu.isa.sums_pairs_in_16_bits();
        let rounding = Rounding { zero: F::ZERO, num_groups: F::GROUPS, bounds_pairs };
        let num_groups = self.num_outputs.div_ceil(GROUP_OUTPUTS);
        let (mut of_one_row, mut of_several) = (Vec::new(), Vec::new());
        for Operands { matrix, x, outputs } in all {
            let inputs = quantize_inputs(cpu, x, self.num_inputs, rounding);
            let first_group = matrix * num_groups;
            let product = Product::<F> { matrix: self, first_group, inputs, outputs, format: PhantomData };
            match x.len() == self.num_inputs {
                true => of_one_row.push(OneRow(product)),
                false => of_several.push(product),
            }
        }
        // SAFETY: as the caller promises, and the tasks cover the groups.
        unsafe {
            cpu.run_each(num_groups.div_ceil(2), &of_one_row);
            cpu.run_each(num_groups, &of_several);
        }
    }
}

fn word(memory: &[u8], at: usize) -> u32 {
    bytemuck::pod_read_unaligned(&memory[at..][..4])
}

fn pack_row<F: Format>(memory: &mut [u8], output: usize, stretches: std::slice::Chunks<u8>) {
    for (stretch, bytes) in stretches.enumerate() {
        for index in 0..F::STRETCH {
            let (block, plain) = (stretch * F::STRETCH + index, F::read(bytes, index));
            let kinds = [(plain.scale, plain.factors), (plain.shift, plain.shift_factors)];
            for (kind, (scale, factors)) in kinds.into_iter().enumerate().take(Layout::<F>::KINDS) {
                memory[Layout::<F>::scale(block, kind, output)..][..2].copy_from_slice(&scale.to_ne_bytes());
                for group in (0..F::GROUPS).filter(|_| F::STRETCH > 1) {
                    memory[Layout::<F>::factor(block, group, kind, output)] = factors[group] as u8;
                }
            }
            for quad in 0..QUADS {
                let values = word(&plain.values, 4 * quad);
                Layout::<F>::planes(block, quad, output, |at, from, to, mask| {
                    let bits = word(memory, at) | (values & mask) >> to << from;
                    memory[at..][..4].copy_from_slice(&bits.to_ne_bytes());
                });
            }
        }
    }
}

fn unpack_row<F: Format>(memory: &[u8], output: usize, weights: &mut [f32]) {
    for (index, weights) in weights.chunks_mut(4).enumerate() {
        let (block, quad) = (index / QUADS, index % QUADS);
        let mut values = 0_u32;
        Layout::<F>::planes(block, quad, output, |at, from, to, mask| {
            values |= word(memory, at) >> from << to & mask
        });
        let scale = |kind| {
            let scale =
                bytemuck::pod_read_unaligned::<f16>(&memory[Layout::<F>::scale(block, kind, output)..][..2]);
            let at = Layout::<F>::factor(block, quad * F::GROUPS / QUADS, kind, output);
            scale.to_f32() * if F::STRETCH > 1 { f32::from(memory[at] as i8) } else { 1.0 }
        };
        let (scale, shift) = (F::UNIT * scale(0), if F::HAS_SHIFT { scale(1) } else { 0.0 });
        for (weight, value) in weights.iter_mut().zip(values.to_ne_bytes()) {
            *weight = scale * F::level(value) as f32 + shift;
        }
    }
}

/// One block of weights, unpacked.
struct Weights<S: Simd> {
    values: [[S::Ints; QUADS]; PANELS],
    /// By kind (scale or shift), group and panel.
    scales: [[[S::Floats; PANELS]; 2]; 2],
}

impl<S: Simd> Weights<S> {
    /// # Safety
    /// As for [`Simd`]; `memory` is a group's, and holds the block.
    #[inline(always)]
    unsafe fn load<F: Format>(memory: *const u8, block: usize) -> Self {
        let ahead = memory.wrapping_add(Layout::<F>::block(block) + LOOKAHEAD);
        for line in 0..(Layout::<F>::BLOCK_BYTES + Layout::<F>::SCALE_BYTES) / 64 {
            S::prefetch(ahead.wrapping_add(64 * line));
        }
        // SAFETY: as the caller promises.
        unsafe {
            let mut weights = Self {
                values: [[S::splat_int(0); QUADS]; PANELS],
                scales: [[[S::splat(0.0); PANELS]; 2]; 2],
            };
            for panel in 0..PANELS {
                for quad in 0..QUADS {
                    let values = &mut weights.values[panel][quad];
                    Layout::<F>::planes(
                        block,
                        quad,
                        panel * LANES,
                        #[inline(always)]
                        |at, from, to, mask| {
                            *values = S::merge_bits(*values, S::load_words(memory.add(at)), from, to, mask)
                        },
                    );
                    if let Some(table) = const { byte_table::<F>() } {
                        *values = S::look_up(table, *values);
                    }
                }
                for kind in 0..Layout::<F>::KINDS {
                    let scale =
                        S::load_f16(memory.add(Layout::<F>::scale(block, kind, panel * LANES)).cast());
                    let scale = S::mul(scale, S::splat(F::UNIT));
                    for group in 0..F::GROUPS {
                        weights.scales[kind][group][panel] = if F::STRETCH > 1 {
                            let factors = memory.add(Layout::<F>::factor(block, group, kind, panel * LANES));
                            S::mul(scale, S::to_floats(S::load_bytes(factors.cast())))
                        } else {
                            scale
                        };
                    }
                }
            }
            weights
        }
    }

    /// Adds this block's products to the sums of `ROWS` rows, for `WIDTH` panels at a time.
    ///
    /// # Safety
    /// As for [`Simd`]; both pointers have that many.
    #[inline(always)]
    unsafe fn add<F: Format, const ROWS: usize, const WIDTH: usize>(
        &self,
        inputs: *const Inputs,
        totals: *mut [f32; GROUP_OUTPUTS],
    ) {
        // SAFETY: as the caller promises.
        unsafe {
            for first_panel in (0..PANELS).step_by(WIDTH) {
                for group in 0..F::GROUPS {
                    let dots = self.dots::<F, ROWS, WIDTH>(first_panel, group, inputs);
                    for row in 0..ROWS {
                        let inputs = &*inputs.add(row);
                        for panel in first_panel..first_panel + WIDTH {
                            let at = totals.add(row).cast::<f32>().add(panel * LANES);
                            let dot =
                                S::mul(S::to_floats(dots[row][panel - first_panel]), S::splat(inputs.scale));
                            let mut total = S::mul_add(dot, self.scales[0][group][panel], S::load(at));
                            if F::HAS_SHIFT {
                                total = S::mul_add(
                                    S::splat(inputs.sums[group]),
                                    self.scales[1][group][panel],
                                    total,
                                );
                            }
                            S::store(at, total);
                        }
                    }
                }
            }
        }
    }

    /// The exact products of one group of the block's values.
    ///
    /// # Safety
    /// As for [`add`](Self::add).
    #[inline(always)]
    unsafe fn dots<F: Format, const ROWS: usize, const WIDTH: usize>(
        &self,
        first_panel: usize,
        group: usize,
        inputs: *const Inputs,
    ) -> [[S::Ints; WIDTH]; ROWS] {
        let (num_quads, sums_pairs) = (QUADS / F::GROUPS, S::PAIRS && F::TABLE.is_none() && F::BITS < 7);
        // A pair of products is below 2^(BITS + 8), and this many of them fit in 15 bits.
        let run = if sums_pairs { num_quads.min(1 << (7 - F::BITS)) } else { num_quads };
        // SAFETY: as the caller promises.
        unsafe {
            let mut dots = [[S::splat_int(0); WIDTH]; ROWS];
            for row in 0..ROWS {
                if F::ZERO != 0 {
                    dots[row] = [S::splat_int((*inputs.add(row)).starts[group]); WIDTH];
                }
            }
            for part in 0..num_quads / run {
                let mut pairs = [[S::splat_int(0); WIDTH]; ROWS];
                for quad in group * num_quads + part * run..group * num_quads + (part + 1) * run {
                    for row in 0..ROWS {
                        let x = S::splat_int(*inputs.add(row).cast::<i32>().add(quad));
                        for panel in 0..WIDTH {
                            let values = self.values[first_panel + panel][quad];
                            if sums_pairs {
                                pairs[row][panel] = S::dot_pairs(values, x, pairs[row][panel]);
                            } else {
                                dots[row][panel] = S::dot_bytes(values, x, dots[row][panel]);
                            }
                        }
                    }
                }
                for row in 0..if sums_pairs { ROWS } else { 0 } {
                    for panel in 0..WIDTH {
                        dots[row][panel] = S::add_halves(pairs[row][panel], dots[row][panel]);
                    }
                }
            }
            dots
        }
    }
}

/// A task computes one group's outputs for all rows.
struct Product<'a, F> {
    matrix: &'a BlockPanels,
    first_group: usize,
    inputs: Vec<Inputs>,
    outputs: Outputs,
    format: PhantomData<F>,
}

impl<F: Format> Product<'_, F> {
    #[inline(always)]
    fn weights_of(&self, group: usize) -> *const u8 {
        let group_bytes = Layout::<F>::group_bytes(self.matrix.num_inputs);
        self.matrix.memory.as_ptr().wrapping_add((self.first_group + group) * group_bytes)
    }
}

#[repr(align(64))]
struct Totals([[f32; GROUP_OUTPUTS]; BAND_ROWS]);

impl<F: Format> Kernel for Product<'_, F> {
    const DOTS: Dots = Dots::Bytes;

    #[inline(always)]
    unsafe fn run<S: Simd>(&self, group: usize) {
        let (num_inputs, mut totals) = (self.matrix.num_inputs, MaybeUninit::<Totals>::uninit());
        let num_blocks = num_inputs / BLOCK;
        // SAFETY: the group is whole, each band's inputs and totals exist, and this task alone writes its outputs.
        unsafe {
            let totals = (&raw mut (*totals.as_mut_ptr()).0).cast::<[f32; GROUP_OUTPUTS]>();
            let memory = self.weights_of(group);
            for (band, inputs) in self.inputs.chunks(BAND_ROWS * num_blocks).enumerate() {
                let num_rows = inputs.len() / num_blocks;
                totals.write_bytes(0, num_rows);
                for block in 0..num_blocks {
                    let (weights, inputs) =
                        (Weights::<S>::load::<F>(memory, block), inputs.as_ptr().add(block * num_rows));
                    let mut row = 0;
                    // Enough sums at once to hide each instruction's latency.
                    while S::WIDE && S::VNNI && row + 4 <= num_rows {
                        weights.add::<F, 4, PANELS>(inputs.add(row), totals.add(row));
                        row += 4;
                    }
                    // With half the registers the weights lie in memory, so rows share each read of them.
                    while S::PAIRS && row + 3 <= num_rows {
                        weights.add::<F, 3, 1>(inputs.add(row), totals.add(row));
                        row += 3;
                    }
                    for row in row..num_rows {
                        weights.add::<F, 1, PANELS>(inputs.add(row), totals.add(row));
                    }
                }
                for row in 0..num_rows {
                    self.outputs.write(band * BAND_ROWS + row, group * GROUP_OUTPUTS, &*totals.add(row));
                }
            }
        }
    }
}

/// One row only waits for memory, and a thread reads two streams faster than one. So a task computes a group from each
/// half of the matrix, in turns, with the same sums as a [`Product`].
struct OneRow<'a, F>(Product<'a, F>);

impl<F: Format> Kernel for OneRow<'_, F> {
    const DOTS: Dots = Dots::Bytes;

    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let Product { matrix, inputs, outputs, .. } = &self.0;
        let num_groups = matrix.num_outputs.div_ceil(GROUP_OUTPUTS);
        let groups = [task, task + num_groups.div_ceil(2)];
        let (groups, mut totals) =
            (&groups[..1 + usize::from(groups[1] < num_groups)], [[0.0; GROUP_OUTPUTS]; 2]);
        // SAFETY: the groups are whole, there is one row of inputs, and this task alone writes its outputs.
        unsafe {
            for (block, inputs) in inputs.iter().enumerate() {
                for (group, totals) in groups.iter().zip(&mut totals) {
                    Weights::<S>::load::<F>(self.0.weights_of(*group), block)
                        .add::<F, 1, PANELS>(inputs, totals);
                }
            }
            for (group, totals) in groups.iter().zip(&totals) {
                outputs.write(0, group * GROUP_OUTPUTS, totals);
            }
        }
    }
}
