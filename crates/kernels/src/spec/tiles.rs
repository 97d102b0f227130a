//! The sizes in which the CUDA kernels divide their work. Which are fastest depends on the card.

use std::{fmt, str::FromStr};

/// Every size is one that the kernels have. As text it is `name=size,name=size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiles {
    /// Products of floats and up to this many rows use our own kernel, and larger ones cuBLAS.
    pub(crate) gemv_rows: usize,
    /// The matrix rows of one block of that kernel.
    pub(crate) gemv_outputs: usize,
    /// The warps that divide a block's inputs.
    pub(crate) gemv_warps: usize,
    /// Quantized matrices multiply up to this many rows as they are. For more they are dequantized for cuBLAS.
    pub(crate) quantized_rows: usize,
    /// The query rows of one block of prefill attention.
    pub(crate) prefill_rows: usize,
    /// The blocks for each multiprocessor that a short prefill's long context is cut into, with the usual 32 heads.
    pub(crate) prefill_blocks: usize,
    /// The blocks of decode attention for each multiprocessor, if a model has the usual 8 KV heads.
    pub(crate) decode_blocks: usize,
}

impl Default for Tiles {
    fn default() -> Self {
        Self {
            gemv_rows: 8,
            gemv_outputs: 16,
            gemv_warps: 8,
            quantized_rows: 128,
            prefill_rows: 64,
            prefill_blocks: 4,
            decode_blocks: 4,
        }
    }
}

impl Tiles {
    const CHOICES: [(&str, &[usize]); 7] = [
        ("gemv-rows", &[0, 8, 16]),
        ("gemv-outputs", &[16, 32]),
        ("gemv-warps", &[4, 8]),
        ("quantized-rows", &[32, 128, 256]),
        ("prefill-rows", &[64, 128]),
        ("prefill-blocks", &[2, 4, 8]),
        ("decode-blocks", &[1, 2, 4, 8]),
    ];

    /// In the order of [`CHOICES`](Self::CHOICES).
    fn sizes(&mut self) -> [&mut usize; 7] {
        let Self {
            gemv_rows,
            gemv_outputs,
            gemv_warps,
            quantized_rows,
            prefill_rows,
            prefill_blocks,
            decode_blocks,
        } = self;
        [gemv_rows, gemv_outputs, gemv_warps, quantized_rows, prefill_rows, prefill_blocks, decode_blocks]
    }

    /// Each way to change one of the default sizes, with its text.
    pub(crate) fn variations() -> impl Iterator<Item = (String, Self)> {
        let all = Self::CHOICES.into_iter().enumerate().flat_map(|(index, (name, sizes))| {
            sizes.iter().map(move |size| {
                let mut tiles = Self::default();
                *tiles.sizes()[index] = *size;
                (format!("{name}={size}"), tiles)
            })
        });
        all.filter(|(_, tiles)| *tiles != Self::default())
    }
}

/// Sizes that are not named keep their defaults.
impl FromStr for Tiles {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut tiles = Self::default();
        for setting in text.split(',') {
            let (name, size) = setting.split_once('=').unwrap_or((setting, ""));
            let name = name.trim();
            let Some(index) = Self::CHOICES.iter().position(|(known, _)| name.eq_ignore_ascii_case(known))
            else {
                let names = Self::CHOICES.map(|(name, _)| name).join(", ");
                return Err(format!("there is no tile size {name:?}; write NAME=SIZE with one of {names}"));
            };
            let choices = Self::CHOICES[index].1;
            let size = size.trim().parse().ok().filter(|size| choices.contains(size));
            *tiles.sizes()[index] = size.ok_or_else(|| format!("{name} must be one of {choices:?}"))?;
        }
        Ok(tiles)
    }
}

impl fmt::Display for Tiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tiles = *self;
        let settings =
            Self::CHOICES.iter().zip(tiles.sizes()).map(|((name, _), size)| format!("{name}={size}"));
        f.write_str(&settings.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_are_read_as_they_are_printed_and_bad_ones_are_refused() {
        let tiles: Tiles = "Prefill-Rows = 128, gemv-rows=0".parse().unwrap();
        assert_eq!(tiles, Tiles { prefill_rows: 128, gemv_rows: 0, ..Tiles::default() });
        assert_eq!(tiles.to_string().parse(), Ok(tiles));
        for (text, cause) in
            [("gemv-warps=3", "[4, 8]"), ("gemv-warps", "[4, 8]"), ("rows=8", "decode-blocks")]
        {
            assert!(text.parse::<Tiles>().unwrap_err().contains(cause), "{text}");
        }
    }
}
