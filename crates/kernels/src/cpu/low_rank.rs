//! Adapters' factors as panels. One job applies all the adapters of a batch to a product.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use half::bf16;

use super::{
    Cpu, Shared,
    floats::pack_rows,
    simd::{Kernel, LANES, Simd},
    tile::{self, Element, Strided, WEIGHT_LOOKAHEAD},
    with_slice,
};
use crate::spec::LowRankPart;

/// Rows in a task.
const TASK_ROWS: usize = 32;

/// Both factors of a part, with the rank padded to whole panels.
enum Factors {
    Exact([Vec<f32>; 2]),
    Short([Vec<bf16>; 2]),
}

struct Part {
    outputs: Range<usize>,
    num_inputs: usize,
    rank: usize,
    factors: Factors,
    scale: Option<Vec<f32>>,
}

pub struct PackedLowRank(Vec<Part>);

fn pack<E: Element>(matrix: &Tensor) -> Result<Vec<E>> {
    let (num_outputs, num_inputs) = matrix.dims2()?;
    let mut panels = vec![E::zeroed(); num_outputs.next_multiple_of(LANES) * num_inputs];
    with_slice(&matrix.to_dtype(DType::F32)?.contiguous()?, |rows| {
        pack_rows(&mut panels, rows, num_inputs);
        Ok(())
    })?;
    Ok(panels)
}

impl PackedLowRank {
    /// The parts' shapes agree, with an even number of inputs.
    pub fn new(dtype: DType, parts: &[LowRankPart]) -> Result<Self> {
        let parts = parts.iter().map(|part| {
            let (rank, num_inputs) = part.a.dims2()?;
            let (a, b) = (&part.a, &part.b.pad_with_zeros(1, 0, rank.next_multiple_of(LANES) - rank)?);
            Ok(Part {
                outputs: part.first_output..part.first_output + b.dim(0)?,
                num_inputs,
                rank: b.dim(1)?,
                // Factors can be smaller than `f16` reaches.
                factors: match dtype {
                    DType::F32 => Factors::Exact([pack(a)?, pack(b)?]),
                    _ => Factors::Short([pack(a)?, pack(b)?]),
                },
                scale: part.scale.as_ref().map(|scale| scale.to_dtype(DType::F32)?.to_vec1()).transpose()?,
            })
        });
        parts.collect::<Result<_>>().map(Self)
    }
}

/// Changes `y`, the product of `x` with a matrix of `width` outputs.
///
/// # Safety
/// The updates fit that matrix, and their rows exist and do not overlap.
pub unsafe fn apply(
    cpu: &Cpu,
    x: &[f32],
    y: Shared<f32>,
    width: usize,
    updates: &[(Range<usize>, &PackedLowRank)],
) {
    let mut tasks = Vec::new();
    for (rows, update) in updates {
        for first in rows.clone().step_by(TASK_ROWS) {
            tasks.extend(update.0.iter().map(|part| (first..rows.end.min(first + TASK_ROWS), part)));
        }
    }
    // SAFETY: as the caller promises.
    unsafe { cpu.run(tasks.len(), &Apply { tasks: &tasks, x, y, width }) }
}

struct Apply<'a> {
    tasks: &'a [(Range<usize>, &'a Part)],
    x: &'a [f32],
    y: Shared<f32>,
    width: usize,
}

impl Apply<'_> {
    /// `reduced` has room for `ROWS` times the rank.
    #[inline(always)]
    unsafe fn tile<S: Simd, E: Element, const ROWS: usize>(
        &self,
        part: &Part,
        [a, b]: &[Vec<E>; 2],
        first_row: usize,
        reduced: &mut [f32],
    ) {
        let Part { num_inputs, rank, .. } = *part;
        // SAFETY: the rows exist, panels are whole, and this task alone writes this part of them.
        unsafe {
            let rows = Strided { start: self.x.as_ptr().add(first_row * num_inputs), stride: num_inputs };
            for (index, panel) in a.chunks(num_inputs * LANES).enumerate() {
                let mut sums = [[S::splat(0.0); 1]; ROWS];
                tile::accumulate::<S, E, ROWS, 1>(
                    &mut sums,
                    rows,
                    [panel.as_ptr()],
                    num_inputs,
                    2 * WEIGHT_LOOKAHEAD,
                );
                for (row, [sum]) in sums.into_iter().enumerate() {
                    S::store(reduced.as_mut_ptr().add(row * rank + index * LANES), sum);
                }
            }
            let rows = Strided { start: reduced.as_ptr(), stride: rank };
            for (first, panel) in part.outputs.clone().step_by(LANES).zip(b.chunks(rank * LANES)) {
                let mut sums = [[S::splat(0.0); 1]; ROWS];
                tile::accumulate::<S, E, ROWS, 1>(
                    &mut sums,
                    rows,
                    [panel.as_ptr()],
                    rank,
                    2 * WEIGHT_LOOKAHEAD,
                );
                for (row, [sum]) in sums.into_iter().enumerate() {
                    let y = self
                        .y
                        .slice((first_row + row) * self.width + first, LANES.min(part.outputs.end - first));
                    if y.len() == LANES {
                        S::store(y.as_mut_ptr(), S::add(sum, S::load(y.as_ptr())));
                    } else {
                        let mut changes = [0.0; LANES];
                        S::store(changes.as_mut_ptr(), sum);
                        y.iter_mut().zip(changes).for_each(|(y, change)| *y += change);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn rows<S: Simd, E: Element>(&self, part: &Part, factors: &[Vec<E>; 2], mut rows: Range<usize>) {
        let reduced = &mut vec![0.0; 4 * part.rank];
        while !rows.is_empty() {
            // SAFETY: the tiles divide the rows.
            unsafe {
                match rows.len() {
                    1 => self.tile::<S, E, 1>(part, factors, rows.start, reduced),
                    2 | 3 => self.tile::<S, E, 2>(part, factors, rows.start, reduced),
                    _ => self.tile::<S, E, 4>(part, factors, rows.start, reduced),
                }
            }
            rows.start += 1 << rows.len().min(4).ilog2();
        }
    }
}

impl Kernel for Apply<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let (ref rows, part) = self.tasks[task];
        // SAFETY: this task alone writes this part of its rows.
        unsafe {
            match &part.factors {
                Factors::Exact(factors) => self.rows::<S, _>(part, factors, rows.clone()),
                Factors::Short(factors) => self.rows::<S, _>(part, factors, rows.clone()),
            }
            let Some(scale) = &part.scale else { return };
            for row in rows.clone() {
                let y = self.y.slice(row * self.width + part.outputs.start, scale.len());
                y.iter_mut().zip(scale).for_each(|(y, scale)| *y *= scale);
            }
        }
    }
}
