//! The innermost loops: a few rows of activations times a few panels, summed in registers.
//!
//! A panel holds 16 outputs, input by input, so that one load serves 16 outputs and no sum crosses lanes.
//! Weight matrices, keys and values are all stored as panels.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use half::{bf16, f16};

use super::simd::{Kernel, LANES, Simd};

/// The most rows in a tile: their sums fill 12 of AVX2's 16 registers.
pub const MAX_ROWS: usize = 6;

/// How far ahead of its reads a stream of weights is requested, in bytes.
pub const WEIGHT_LOOKAHEAD: isize = 1024;

pub type Sums<S, const ROWS: usize, const PANELS: usize> = [[<S as Simd>::Floats; PANELS]; ROWS];

/// A float type that panels can hold. Two inputs take `2 * LANES` elements.
pub trait Element: bytemuck::Pod + Send + Sync {
    fn from_f32(x: f32) -> Self;
    fn to_f32(self) -> f32;

    /// Where a lane's value for an input lies in its panel.
    #[inline(always)]
    fn index(input: usize, lane: usize) -> usize {
        input * LANES + lane
    }

    /// Loads the first or the second of two inputs.
    ///
    /// # Safety
    /// As for [`Simd`].
    unsafe fn load<S: Simd>(pair: *const Self, second: bool) -> S::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        x
    }
    fn to_f32(self) -> f32 {
        self
    }
    #[inline(always)]
    unsafe fn load<S: Simd>(pair: *const Self, second: bool) -> S::Floats {
        // SAFETY: as the caller promises.
        unsafe { S::load(pair.add(LANES * usize::from(second))) }
    }
}

impl Element for f16 {
    /// Saturates, since an infinity would turn every sum that it enters into NaN.
    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        Self::from_f32(x.clamp(-65_504.0, 65_504.0))
    }
    fn to_f32(self) -> f32 {
        self.to_f32()
    }
    #[inline(always)]
    unsafe fn load<S: Simd>(pair: *const Self, second: bool) -> S::Floats {
        // SAFETY: as the caller promises.
        unsafe { S::load_f16(pair.add(LANES * usize::from(second))) }
    }
}

/// A lane's two inputs share a word, so that widening either is one shift or one mask.
impl Element for bf16 {
    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        Self::from_f32(x)
    }
    fn to_f32(self) -> f32 {
        self.to_f32()
    }
    #[inline(always)]
    fn index(input: usize, lane: usize) -> usize {
        input / 2 * 2 * LANES + 2 * lane + input % 2
    }
    #[inline(always)]
    unsafe fn load<S: Simd>(pair: *const Self, second: bool) -> S::Floats {
        // SAFETY: as the caller promises.
        unsafe { S::load_bf16(pair.cast(), second) }
    }
}

/// Rows or panels that lie at even distances.
pub struct Strided<T> {
    pub start: *const T,
    pub stride: usize,
}

/// Adds the products of `num_inputs` (an even number) inputs to `sums`, and prefetches `lookahead` bytes
/// from each read.
///
/// # Safety
/// As for [`Simd`]; each row and each panel holds that many inputs.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, E: Element, const ROWS: usize, const PANELS: usize>(
    sums: &mut Sums<S, ROWS, PANELS>,
    rows: Strided<f32>,
    panels: Strided<E>,
    num_inputs: usize,
    lookahead: isize,
) {
    // SAFETY: as the caller promises.
    unsafe {
        for pair in 0..num_inputs / 2 {
            for second in [false, true] {
                let mut weights = [S::splat(0.0); PANELS];
                for panel in 0..PANELS {
                    let at = panels.start.add(panel * panels.stride + pair * 2 * LANES);
                    weights[panel] = E::load::<S>(at, second);
                    if !second || size_of::<E>() == 4 {
                        S::prefetch(at.cast::<u8>().wrapping_offset(lookahead + 64 * isize::from(second)));
                    }
                }
                for row in 0..ROWS {
                    let x = S::splat(*rows.start.add(row * rows.stride + 2 * pair + usize::from(second)));
                    for panel in 0..PANELS {
                        sums[row][panel] = S::mul_add(x, weights[panel], sums[row][panel]);
                    }
                }
            }
        }
    }
}

/// Inputs in a Q8_0 block.
pub const BLOCK: usize = 32;

/// One Q8_0 block of each of a panel's outputs.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct WeightBlock {
    /// By pair of inputs, then lane.
    pub values: [[[i8; 2]; LANES]; BLOCK / 2],
    pub scales: [f16; LANES],
}

/// One block of activations. Sixteen bits cost no more multiplications than eight without VNNI, and leave the
/// weights as the only source of error.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct InputBlock {
    pub values: [i16; BLOCK],
    pub scale: f32,
}

/// [`accumulate`] for Q8_0 panels.
///
/// # Safety
/// As for [`Simd`]; each row and each panel holds `num_blocks`.
#[inline(always)]
pub unsafe fn accumulate_blocks<S: Simd, const ROWS: usize, const PANELS: usize>(
    sums: &mut Sums<S, ROWS, PANELS>,
    rows: Strided<InputBlock>,
    panels: Strided<WeightBlock>,
    num_blocks: usize,
) {
    // Hidden from the compiler, which would unroll the block, reorder its sums and run out of registers.
    let num_lines = std::hint::black_box(BLOCK / 4);
    // SAFETY: as the caller promises.
    unsafe {
        for block in 0..num_blocks {
            let (inputs, weights) = (rows.start.add(block), panels.start.add(block));
            let mut dots = [[S::splat_int(0); PANELS]; ROWS];
            for line in 0..num_lines {
                for second in 0..2 {
                    let pair = 2 * line + second;
                    let mut values = [S::splat_int(0); PANELS];
                    for panel in 0..PANELS {
                        let at = weights.add(panel * panels.stride).cast::<i8>().add(pair * 2 * LANES);
                        values[panel] = S::load_i8_pairs(at);
                        if second == 0 {
                            S::prefetch(at.cast::<u8>().wrapping_offset(WEIGHT_LOOKAHEAD));
                        }
                    }
                    for row in 0..ROWS {
                        let x = S::splat_int(*inputs.add(row * rows.stride).cast::<i32>().add(pair));
                        for panel in 0..PANELS {
                            dots[row][panel] = S::dot_add(x, values[panel], dots[row][panel]);
                        }
                    }
                }
            }
            for panel in 0..PANELS {
                let scales = (*weights.add(panel * panels.stride)).scales.as_ptr();
                S::prefetch(scales.cast::<u8>().wrapping_offset(WEIGHT_LOOKAHEAD));
                let scales = S::load_f16(scales);
                for row in 0..ROWS {
                    let scale = S::mul(scales, S::splat((*inputs.add(row * rows.stride)).scale));
                    sums[row][panel] = S::mul_add(S::to_floats(dots[row][panel]), scale, sums[row][panel]);
                }
            }
        }
    }
}

/// Multiply-adds with nothing else to do: the ceiling of prefill.
pub struct Peak;

impl Peak {
    const ROUNDS: usize = 100_000;
    pub const FLOPS: usize = Self::ROUNDS * 12 * LANES * 2;

    #[inline(always)]
    unsafe fn spin<S: Simd, const CHAINS: usize>() {
        // SAFETY: the caller has the instruction set.
        unsafe {
            let factor = S::splat(std::hint::black_box(0.5));
            let mut sums = std::hint::black_box([S::splat(1.0); CHAINS]);
            for _ in 0..Self::ROUNDS * 12 / CHAINS {
                for sum in &mut sums {
                    *sum = S::mul_add(factor, factor, *sum);
                }
            }
            std::hint::black_box(sums);
        }
    }
}

impl Kernel for Peak {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, _task: usize) {
        // SAFETY: as the caller promises.
        unsafe { if S::WIDE { Self::spin::<S, 12>() } else { Self::spin::<S, 6>() } }
    }
}

/// Reads with next to nothing else to do: the ceiling of decode.
pub struct Read<'a>(pub &'a [f32]);

impl Read<'_> {
    pub const TASK_LEN: usize = 1 << 18;
}

impl Kernel for Read<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        const STREAMS: usize = 4;
        let part = &self.0[task * Self::TASK_LEN..][..Self::TASK_LEN];
        // SAFETY: the streams divide `part`.
        unsafe {
            let mut sums = [S::splat(0.0); STREAMS];
            for line in 0..Self::TASK_LEN / STREAMS / LANES {
                for stream in 0..STREAMS {
                    let at = part.as_ptr().add(stream * (Self::TASK_LEN / STREAMS) + line * LANES);
                    S::prefetch(at.cast::<u8>().wrapping_offset(WEIGHT_LOOKAHEAD));
                    sums[stream] = S::mul_add(S::load(at), S::splat(1.0), sums[stream]);
                }
            }
            std::hint::black_box(sums);
        }
    }
}
