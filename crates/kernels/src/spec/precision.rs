//! The number formats of a model.

use std::fmt;

use candle_core::DType;

use super::BlockFormat;

/// A block format that weight matrices are converted to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// Blocks of 32 signed bytes with one `f16` scale, as in GGUF.
    Q8_0,
    /// Blocks of 256 weights of 4 bits, as in GGUF.
    Q4K,
}

/// How a model's numbers are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// `F32`, `BF16` or `F16`.
    pub dtype: DType,
    pub quantization: Option<Quantization>,
    /// Whether keys and values are cached in 8 bits, which only a GPU can.
    pub has_int8_cache: bool,
}

impl Precision {
    /// The block format of a matrix of this width. One that blocks do not divide stays in `dtype`.
    pub fn block_format(self, num_columns: usize) -> Option<BlockFormat> {
        let formats: &[BlockFormat] = match self.quantization? {
            Quantization::Q8_0 => &[BlockFormat::Q8_0],
            // Of the formats with short blocks, this is the smallest that loses no more than Q4_K.
            Quantization::Q4K => &[BlockFormat::Q4K, BlockFormat::Q5_0],
        };
        formats.iter().copied().find(|format| num_columns.is_multiple_of(format.block_size()))
    }

    /// The memory that a weight matrix takes.
    pub fn matrix_bytes(self, num_rows: usize, num_columns: usize) -> u64 {
        let row_bytes = match self.block_format(num_columns) {
            Some(format) => num_columns / format.block_size() * format.type_size(),
            None => num_columns * self.dtype.size_in_bytes(),
        };
        num_rows as u64 * row_bytes as u64
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.quantization {
            Some(Quantization::Q8_0) => "q8_0",
            Some(Quantization::Q4K) => "q4_k",
            None => self.dtype.as_str(),
        })
    }
}
