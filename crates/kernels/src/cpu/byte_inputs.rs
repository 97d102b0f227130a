//! Activations rounded to bytes, in blocks, for a product with quantized weights.

use super::{
    Cpu, Shared, filled,
    simd::{self, Kernel, LANES, Simd},
};
use crate::spec::ggml::BLOCK;

/// The rows whose sums stay in the first-level cache.
pub const BAND_ROWS: usize = 64;

/// One block of a row of activations.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Inputs {
    pub values: [i8; BLOCK],
    pub scale: f32,
    /// What each group's dot product starts from, to take the weights' zero out of it.
    pub starts: [i32; 2],
    /// Each group's sum, which the weights' shift multiplies.
    pub sums: [f32; 2],
}

/// What the weights' format and the processor ask of the inputs.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub zero: i32,
    pub num_groups: usize,
    /// Whether the sum of each two neighbours must stay within 128 too. Their products with any two unsigned bytes then
    /// add up to at most 255 * 128, which fits in 16 bits. Should two ties both round up, saturation takes at most
    /// that one step off again.
    pub bounds_pairs: bool,
}

impl Rounding {
    /// What a byte's 1 stands for.
    #[inline(always)]
    fn scale(self, floats: &[f32; BLOCK]) -> f32 {
        // Magnitudes are ordered as their bits are, and a NaN's are the highest, so it is passed on.
        let larger = |most: u32, x: f32| most.max(x.abs().to_bits());
        let of_singles = f32::from_bits(floats.iter().fold(0, |most, &x| larger(most, x))) / 127.0;
        if !self.bounds_pairs {
            return of_singles;
        }
        let pairs = floats.as_chunks::<2>().0;
        let of_pairs = f32::from_bits(pairs.iter().fold(0, |most, [a, b]| larger(most, a + b))) / 128.0;
        simd::larger(of_singles, of_pairs)
    }
}

/// Gives bands of rows, each by block and then by row.
pub fn quantize_inputs(cpu: &Cpu, x: &[f32], num_inputs: usize, rounding: Rounding) -> Vec<Inputs> {
    const TASK_ROWS: usize = 16;
    struct Quantize<'a> {
        x: &'a [[f32; BLOCK]],
        num_blocks: usize,
        rounding: Rounding,
        inputs: Shared<Inputs>,
    }

    impl Kernel for Quantize<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(&self, task: usize) {
            // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
            const ROUNDER: f32 = 12_582_912.0;
            let Self { x, num_blocks, rounding, .. } = *self;
            let num_rows = x.len() / num_blocks;
            for row in task * TASK_ROWS..num_rows.min((task + 1) * TASK_ROWS) {
                let first_row = row / BAND_ROWS * BAND_ROWS;
                let band_rows = BAND_ROWS.min(num_rows - first_row);
                for (block, floats) in x[row * num_blocks..][..num_blocks].iter().enumerate() {
                    let scale = rounding.scale(floats);
                    let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
                    let (mut values, mut halves) = ([0; BLOCK], [0; 2]);
                    for (half, sum) in halves.iter_mut().enumerate() {
                        for at in half * LANES..(half + 1) * LANES {
                            let rounded = simd::mul_add::<S>(floats[at], inverse, ROUNDER).to_bits();
                            values[at] = rounded as i8;
                            *sum += rounded.wrapping_sub(ROUNDER.to_bits()) as i32;
                        }
                    }
                    if rounding.num_groups == 1 {
                        halves[0] += halves[1];
                    }
                    let (starts, sums) =
                        (halves.map(|sum| -rounding.zero * sum), halves.map(|sum| scale * sum as f32));
                    let at = first_row * num_blocks + block * band_rows + row - first_row;
                    // SAFETY: there are as many blocks out as in, and tasks divide the rows.
                    unsafe { self.inputs.0.add(at).write(Inputs { values, scale, starts, sums }) };
                }
            }
        }
    }

    let (num_tasks, x) = ((x.len() / num_inputs).div_ceil(TASK_ROWS), x.as_chunks().0);
    let num_blocks = num_inputs / BLOCK;
    // SAFETY: the tasks cover the rows.
    unsafe { filled(x.len(), |inputs| cpu.run(num_tasks, &Quantize { x, num_blocks, rounding, inputs })) }
}
