//! The innermost loops: a few rows of activations times a few panels, summed in registers.
//!
//! A panel holds 16 outputs, input by input, so that one load serves 16 outputs and no sum crosses lanes.
//! Weight matrices, keys and values are all stored as panels.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use half::{bf16, f16};

use super::simd::{LANES, Simd};

/// The most rows in a tile: their sums fill 12 of AVX2's 16 registers.
pub const MAX_ROWS: usize = 6;

/// How far ahead of its reads a stream of weights is requested, in bytes.
pub const WEIGHT_LOOKAHEAD: isize = 1024;

pub type Sums<S, const ROWS: usize, const PANELS: usize> = [[<S as Simd>::Floats; PANELS]; ROWS];

/// Calls `method::<S, ROWS, PANELS>` for a tile of `height` rows, or of [`MAX_ROWS`] if there are more, and of the
/// most panels whose sums fit in registers: 1, 2 or 4.
macro_rules! with_tile {
    ($simd:ident, $height:expr, $this:ident.$method:ident $arguments:tt) => {
        if $simd::WIDE {
            with_tile!(@ $simd, $height, $this.$method $arguments, 1 4, 2 4, 3 4, 4 4, 5 4; 4)
        } else {
            with_tile!(@ $simd, $height, $this.$method $arguments, 1 4, 2 2, 3 1, 4 1, 5 1; 1)
        }
    };
    (@ $simd:ident, $height:expr, $this:ident.$method:ident $arguments:tt, $($rows:literal $panels:literal),*; $last:literal) => {
        match $height {
            $($rows => $this.$method::<$simd, $rows, $panels> $arguments,)*
            _ => $this.$method::<$simd, 6, $last> $arguments,
        }
    };
}
pub(super) use with_tile;

/// A float type that panels can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The inputs whose elements are mingled.
    const STEP: usize = 1;

    fn from_f32(x: f32) -> Self;
    fn to_f32(self) -> f32;

    /// [`from_f32`](Self::from_f32) of a vector.
    ///
    /// # Safety
    /// The processor has `S`'s instruction set.
    #[inline(always)]
    unsafe fn narrow<S: Simd>(floats: [f32; LANES]) -> [Self; LANES] {
        floats.map(Self::from_f32)
    }

    /// Where a lane's value for an input lies in its panel.
    #[inline(always)]
    fn index(input: usize, lane: usize) -> usize {
        (input / Self::STEP * LANES + lane) * Self::STEP + input % Self::STEP
    }

    /// Loads one of the inputs of a step.
    ///
    /// # Safety
    /// As for [`Simd`].
    unsafe fn load<S: Simd>(step: *const Self, input: usize) -> S::Floats;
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
    unsafe fn load<S: Simd>(step: *const Self, _: usize) -> S::Floats {
        // SAFETY: as the caller promises.
        unsafe { S::load(step) }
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
    unsafe fn narrow<S: Simd>(mut floats: [f32; LANES]) -> [Self; LANES] {
        for x in &mut floats {
            *x = x.clamp(-65_504.0, 65_504.0);
        }
        // SAFETY: as the caller promises.
        unsafe { S::to_f16(S::load(floats.as_ptr())) }
    }
    #[inline(always)]
    unsafe fn load<S: Simd>(step: *const Self, _: usize) -> S::Floats {
        // SAFETY: as the caller promises.
        unsafe { S::load_f16(step) }
    }
}

/// A lane's two inputs share a word, so that widening either is one shift or one mask.
impl Element for bf16 {
    const STEP: usize = 2;

    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        Self::from_f32(x)
    }
    fn to_f32(self) -> f32 {
        self.to_f32()
    }
    #[inline(always)]
    unsafe fn load<S: Simd>(step: *const Self, input: usize) -> S::Floats {
        // SAFETY: as the caller promises.
        unsafe { S::load_bf16(step.cast(), input == 1) }
    }
}

/// Rows that lie at even distances.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *const f32,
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
    rows: Strided,
    panels: [*const E; PANELS],
    num_inputs: usize,
    lookahead: isize,
) {
    // SAFETY: as the caller promises.
    unsafe {
        // Hidden from the compiler, which would unroll the loop, hoist its loads and run out of registers.
        for step in 0..std::hint::black_box(num_inputs / E::STEP) {
            for input in 0..E::STEP {
                let mut weights = [S::splat(0.0); PANELS];
                for panel in 0..PANELS {
                    let at = panels[panel].add(step * E::STEP * LANES);
                    weights[panel] = E::load::<S>(at, input);
                    if input == 0 {
                        S::prefetch(at.cast::<u8>().wrapping_offset(lookahead));
                    }
                }
                for row in 0..ROWS {
                    let x = S::splat(*rows.start.add(row * rows.stride + step * E::STEP + input));
                    for panel in 0..PANELS {
                        sums[row][panel] = S::mul_add(x, weights[panel], sums[row][panel]);
                    }
                }
            }
        }
    }
}

/// [`accumulate`] for `bf16` panels and rows whose words each hold two `bf16`.
///
/// # Safety
/// As for [`Simd::dot_bf16`]; each row and each panel holds `num_pairs`.
#[inline(always)]
pub unsafe fn accumulate_pairs<S: Simd, const ROWS: usize, const PANELS: usize>(
    sums: &mut Sums<S, ROWS, PANELS>,
    rows: Strided,
    panels: [*const bf16; PANELS],
    num_pairs: usize,
) {
    // SAFETY: as the caller promises.
    unsafe {
        for pair in 0..num_pairs {
            let mut weights = [S::splat_int(0); PANELS];
            for panel in 0..PANELS {
                let at = panels[panel].add(pair * 2 * LANES).cast::<u8>();
                weights[panel] = S::load_words(at);
                S::prefetch(at.wrapping_offset(WEIGHT_LOOKAHEAD));
            }
            for row in 0..ROWS {
                let x = S::splat_int(*rows.start.add(row * rows.stride + pair).cast());
                for panel in 0..PANELS {
                    sums[row][panel] = S::dot_bf16(weights[panel], x, sums[row][panel]);
                }
            }
        }
    }
}
