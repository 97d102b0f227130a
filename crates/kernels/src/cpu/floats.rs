//! Matrices of floats as panels, and their product with activations.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range};

use candle_core::{DType, Result};
use half::{bf16, f16};
use memmap2::MmapMut;

use super::{
    Cpu, Shared, filled,
    matrix::{Operands, Outputs, pack_groups},
    simd::{Dots, Kernel, LANES, Simd},
    tile::{self, Element, MAX_ROWS, Strided, WEIGHT_LOOKAHEAD, with_tile},
    with_slice,
};
use crate::spec::Segment;

/// The panels of one task.
const GROUP_PANELS: usize = 4;
const GROUP_OUTPUTS: usize = GROUP_PANELS * LANES;

/// A group's weights for this many inputs stay in the second-level cache while a band of rows passes.
const SLICE_INPUTS: usize = 1024;
const BAND_ROWS: usize = 16 * MAX_ROWS;

/// Evaluates `$body` with `$element` as the type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            DType::F16 => with_element!(@ f16, $element, $body),
            DType::BF16 => with_element!(@ bf16, $element, $body),
            _ => with_element!(@ f32, $element, $body),
        }
    };
    (@ $type:ty, $element:ident, $body:expr) => {{
        type $element = $type;
        $body
    }};
}

/// Writes rows of `num_inputs` into panels.
pub fn pack_rows<E: Element>(panels: &mut [E], rows: &[f32], num_inputs: usize) {
    for (panel, rows) in panels.chunks_mut(num_inputs * LANES).zip(rows.chunks(num_inputs * LANES)) {
        for (lane, row) in rows.chunks(num_inputs).enumerate() {
            for (input, &weight) in row.iter().enumerate() {
                panel[E::index(input, lane)] = E::from_f32(weight);
            }
        }
    }
}

/// Panels end to end, each matrix's padded with zeros to whole groups.
pub struct FloatPanels {
    dtype: DType,
    num_outputs: usize,
    num_inputs: usize,
    memory: MmapMut,
}

impl FloatPanels {
    pub fn pack(cpu: &Cpu, dtype: DType, segments: &[Segment]) -> Result<Self> {
        let num_inputs = segments[0].num_columns;
        let memory = with_element!(dtype, E => {
            let group_bytes = GROUP_OUTPUTS * num_inputs * size_of::<E>();
            pack_groups(cpu, segments, GROUP_OUTPUTS, group_bytes, &|segment, rows, bytes| {
                with_slice(&segment.floats(rows, DType::F32)?, |rows| {
                    pack_rows::<E>(bytemuck::cast_slice_mut(bytes), rows, num_inputs);
                    Ok(())
                })
            })
        })?;
        Ok(Self { dtype, num_outputs: segments[0].num_rows(), num_inputs, memory })
    }

    pub fn unpack(&self, output: usize, weights: &mut [f32]) {
        with_element!(self.dtype, E => {
            let panel = &bytemuck::cast_slice::<_, E>(&self.memory)[output / LANES * LANES * self.num_inputs..];
            for (input, weight) in weights.iter_mut().enumerate() {
                *weight = Element::to_f32(panel[E::index(input, output % LANES)]);
            }
        });
    }

    /// # Safety
    /// Each `x` is whole rows of inputs for a matrix that exists, and its `outputs` has as many rows of outputs.
    pub unsafe fn multiply<'a>(&self, cpu: &Cpu, all: impl Iterator<Item = Operands<'a>>) {
        let num_groups = self.num_outputs.div_ceil(GROUP_OUTPUTS);
        // SAFETY: as the caller promises, and there is a task for each group.
        unsafe {
            if self.dtype == DType::BF16 && cpu.isa.rounds_to_bf16() {
                let (pairs, all): (Vec<_>, Vec<_>) = all.map(|it| (round_to_pairs(cpu, it.x), it)).unzip();
                let rounded = all.into_iter().zip(&pairs).map(|(operands, x)| Operands { x, ..operands });
                cpu.run_each(num_groups, &Vec::from_iter(rounded.map(|it| self.product::<bf16, true>(it))));
            } else {
                with_element!(self.dtype, E => {
                    cpu.run_each(num_groups, &Vec::from_iter(all.map(|it| self.product::<E, false>(it))));
                });
            }
        }
    }

    fn product<'a, E, const PAIRS: bool>(&'a self, operands: Operands<'a>) -> Product<'a, E, PAIRS> {
        let Operands { matrix, x, outputs } = operands;
        let first_group = matrix * self.num_outputs.div_ceil(GROUP_OUTPUTS);
        Product { matrix: self, first_group, inputs: x, outputs, element: PhantomData }
    }
}

/// Words that each hold two of `x` as `bf16`.
fn round_to_pairs(cpu: &Cpu, x: &[f32]) -> Vec<f32> {
    const TASK_LEN: usize = 1 << 14;
    struct Round<'a>(&'a [f32], Shared<u16>);

    impl Kernel for Round<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(&self, task: usize) {
            let floats = &self.0[task * TASK_LEN..self.0.len().min((task + 1) * TASK_LEN)];
            // SAFETY: there are as many halves as floats, and tasks divide them.
            for (half, x) in unsafe { self.1.slice(task * TASK_LEN, floats.len()) }.iter_mut().zip(floats) {
                *half = bf16::from_f32(*x).to_bits();
            }
        }
    }

    // SAFETY: the tasks cover the words.
    unsafe {
        filled(x.len() / 2, |words: Shared<f32>| {
            cpu.run(x.len().div_ceil(TASK_LEN), &Round(x, Shared(words.0.cast())))
        })
    }
}

/// A task computes one group's outputs for all rows. With `PAIRS` the inputs come from [`round_to_pairs`].
struct Product<'a, E, const PAIRS: bool> {
    matrix: &'a FloatPanels,
    first_group: usize,
    inputs: &'a [f32],
    outputs: Outputs,
    element: PhantomData<E>,
}

impl<E: Element, const PAIRS: bool> Product<'_, E, PAIRS> {
    const WORD_INPUTS: usize = if PAIRS { 2 } else { 1 };

    /// Adds a slice of the inputs to the sums of `ROWS` rows. The first slice starts them.
    #[inline(always)]
    unsafe fn tiles<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        group: usize,
        first_row: usize,
        slice: Range<usize>,
        totals: *mut [f32; GROUP_OUTPUTS],
    ) {
        let FloatPanels { num_inputs, ref memory, .. } = *self.matrix;
        let stride = num_inputs / Self::WORD_INPUTS;
        // SAFETY: the rows and their totals exist, and groups are whole.
        unsafe {
            let start = self.inputs.as_ptr().add(first_row * stride + slice.start / Self::WORD_INPUTS);
            for first_panel in (0..GROUP_PANELS).step_by(PANELS) {
                let total = |row, panel| totals.add(row).cast::<f32>().add((first_panel + panel) * LANES);
                let mut panels = [memory.as_ptr().cast::<E>(); PANELS];
                let mut sums = [[S::splat(0.0); PANELS]; ROWS];
                for panel in 0..PANELS {
                    let index = (self.first_group + group) * GROUP_PANELS + first_panel + panel;
                    panels[panel] = panels[panel].add((index * num_inputs + slice.start) * LANES);
                    for row in 0..ROWS {
                        if slice.start > 0 {
                            sums[row][panel] = S::load(total(row, panel));
                        }
                    }
                }
                let rows = Strided { start, stride };
                if PAIRS {
                    tile::accumulate_pairs::<S, ROWS, PANELS>(
                        &mut sums,
                        rows,
                        panels.map(<*const E>::cast),
                        slice.len() / 2,
                    );
                } else {
                    tile::accumulate::<S, E, ROWS, PANELS>(
                        &mut sums,
                        rows,
                        panels,
                        slice.len(),
                        WEIGHT_LOOKAHEAD,
                    );
                }
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        S::store(total(row, panel), sums[row][panel]);
                    }
                }
            }
        }
    }
}

impl<E: Element, const PAIRS: bool> Kernel for Product<'_, E, PAIRS> {
    const DOTS: Dots = if PAIRS { Dots::Bf16 } else { Dots::None };

    #[inline(always)]
    unsafe fn run<S: Simd>(&self, group: usize) {
        let num_inputs = self.matrix.num_inputs;
        let num_rows = self.inputs.len() * Self::WORD_INPUTS / num_inputs;
        let mut totals = MaybeUninit::<[[f32; GROUP_OUTPUTS]; BAND_ROWS]>::uninit();
        let totals = totals.as_mut_ptr().cast::<[f32; GROUP_OUTPUTS]>();
        for first_row in (0..num_rows).step_by(BAND_ROWS) {
            let band_rows = BAND_ROWS.min(num_rows - first_row);
            // SAFETY: the tiles divide the band, and this task alone writes its group's outputs.
            unsafe {
                for first in (0..num_inputs).step_by(SLICE_INPUTS) {
                    let mut row = 0;
                    // Tiles of even height: 8 rows run faster as 4 and 4 than as 6 and 2.
                    for tiles_left in (1..=band_rows.div_ceil(MAX_ROWS)).rev() {
                        let (height, slice) = (
                            (band_rows - row).div_ceil(tiles_left),
                            first..num_inputs.min(first + SLICE_INPUTS),
                        );
                        with_tile!(S, height, self.tiles(group, first_row + row, slice, totals.add(row)));
                        row += height;
                    }
                }
                for row in 0..band_rows {
                    self.outputs.write(first_row + row, group * GROUP_OUTPUTS, &*totals.add(row));
                }
            }
        }
    }
}
