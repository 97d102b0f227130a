//! GGML's block formats, each read into one plain form.

mod integers;
mod tables;

use std::{array::from_fn, fmt};

use half::f16;

pub(crate) use {integers::*, tables::*};

/// Inputs in a block of the plain form. A K-quant's block is a stretch of eight of them.
pub const BLOCK: usize = 32;

/// A weight is `UNIT * scale * factors[g] * level + shift * shift_factors[g]`, where `g` is its group in the block, and
/// its level is `value - ZERO` or `TABLE[value]`.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub values: [u8; BLOCK],
    pub scale: f16,
    pub shift: f16,
    /// Only in a format with stretches. Otherwise both are 1.
    pub factors: [i8; 2],
    pub shift_factors: [i8; 2],
}

pub trait Format: Sync {
    /// Of a stretch in a file.
    const BYTES: usize;
    /// Of a value in the plain form.
    const BITS: usize;
    /// What makes every level an unsigned byte.
    const ZERO: i32;
    const TABLE: Option<[i8; 16]> = None;
    /// A power of two. In `scale` it could leave the range of `f16`.
    const UNIT: f32 = 1.0;
    /// The blocks that share `scale` and `shift`.
    const STRETCH: usize = 1;
    /// The groups in a block: 1 or 2.
    const GROUPS: usize = 1;
    const HAS_SHIFT: bool = false;

    /// Block `index` of the stretch in `bytes`.
    fn read(bytes: &[u8], index: usize) -> Block;

    fn level(value: u8) -> i32 {
        Self::TABLE.map_or(i32::from(value) - Self::ZERO, |table| table[usize::from(value)].into())
    }

    /// The weights of a stretch.
    fn dequantize(bytes: &[u8]) -> impl Iterator<Item = f32> {
        (0..Self::STRETCH).map(|index| Self::read(bytes, index)).flat_map(|block| {
            let factor = |factors: [i8; 2], at: usize| {
                if Self::STRETCH > 1 { factors[at * Self::GROUPS / BLOCK].into() } else { 1.0 }
            };
            (0..BLOCK).map(move |at| {
                let scale = Self::UNIT * block.scale.to_f32() * factor(block.factors, at);
                scale * Self::level(block.values[at]) as f32
                    + block.shift.to_f32() * factor(block.shift_factors, at)
            })
        })
    }
}

/// The block formats that a matrix can hold, under GGML's names.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockFormat {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    MXFP4,
    IQ4_NL,
    IQ4_XS,
    IQ3_S,
    IQ3_XXS,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ1_M,
    IQ1_S,
}

pub const BLOCK_FORMATS: [BlockFormat; 20] = {
    use BlockFormat::*;
    [
        Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, MXFP4, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S,
        IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S,
    ]
};

/// Evaluates `$body` with `$format` as the [`Format`] of the [`BlockFormat`] `$dtype`.
macro_rules! with_format {
    ($dtype:expr, $format:ident => $body:expr) => {
        with_format!($dtype, $format, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K
            MXFP4 IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S)
    };
    ($dtype:expr, $format:ident, $body:expr, $($name:ident)*) => {
        match $dtype {
            $(crate::BlockFormat::$name => {
                type $format = crate::spec::ggml::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_format;

impl BlockFormat {
    /// The weights that a file stores together.
    pub fn block_size(self) -> usize {
        with_format!(self, F => F::STRETCH * BLOCK)
    }

    /// Their bytes there.
    pub fn type_size(self) -> usize {
        with_format!(self, F => F::BYTES)
    }

    /// The memory that whole blocks of weights take on a GPU, and about what they take on a CPU. The plain form is
    /// quicker to multiply than some files' own, and larger.
    pub fn held_bytes(self, num_weights: usize) -> usize {
        let (bits, stretch, has_shift) = with_format!(self, F => (F::BITS, F::STRETCH, F::HAS_SHIFT));
        let scale_bytes = match stretch {
            1 => 2 + 2 * usize::from(has_shift),
            _ => 4 + 2 * stretch,
        };
        num_weights * bits / 8 + num_weights / self.block_size() * scale_bytes
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").replace('K', "_K").to_lowercase())
    }
}

fn half(bytes: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// The low halves of 16 bytes, then their high halves.
fn nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    let bytes = &bytes[..BLOCK / 2];
    from_fn(|at| bytes[at % 16] >> (at / 16 * 4) & 15)
}
