//! The shape and the settings of one layer's attention.

use super::{BLOCK_SIZE, Gates, Norm, Precision};

/// The shape of one layer's attention. `num_query` is a multiple of `num_kv`, and `dim` is even.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub num_query: usize,
    pub num_kv: usize,
    pub dim: usize,
}

impl Heads {
    /// The width of a row of `query | key | value`.
    pub fn qkv_width(self) -> usize {
        (self.num_query + 2 * self.num_kv) * self.dim
    }

    /// The memory of one block of one layer.
    pub fn block_bytes(self, precision: Precision) -> u64 {
        (2 * self.num_kv * self.page_bytes(precision)) as u64
    }

    /// The memory of one head's keys in a block, or of its values. In 8 bits each token also has a scale.
    pub(crate) fn page_bytes(self, precision: Precision) -> usize {
        match precision.has_int8_cache {
            true => BLOCK_SIZE * (self.dim + size_of::<f32>()),
            false => BLOCK_SIZE * self.dim * precision.dtype.size_in_bytes(),
        }
    }
}

/// Which keys a layer's queries score, and how.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// A token sees this many of the last, itself included. Without one it sees all.
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// Which of each sequence's block tables holds this layer's keys and values.
    pub cache_group: usize,
    /// Whether each query head is followed by the gates of its output.
    pub has_gates: bool,
}

impl Attention {
    /// Over the whole context, with the usual scale.
    pub fn full(heads: Heads) -> Self {
        Self { window: None, scale: 1.0 / (heads.dim as f32).sqrt(), cache_group: 0, has_gates: false }
    }

    /// Where a head starts in a row of the input. Queries, keys and values are counted through.
    pub fn first_column(self, heads: Heads, head: usize) -> usize {
        (head + if self.has_gates { head.min(heads.num_query) } else { 0 }) * heads.dim
    }

    pub fn input_width(self, heads: Heads) -> usize {
        self.first_column(heads, heads.num_query + 2 * heads.num_kv)
    }

    pub(crate) fn gates(self, Heads { dim, .. }: Heads) -> Option<Gates> {
        self.has_gates.then_some(Gates { first_column: dim, run_len: dim, stride: 2 * dim, is_silu: false })
    }

    /// The first position that the token at `position` sees.
    pub(crate) fn first_key(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window.max(1)))
    }
}

/// What is done to queries and keys before they meet. `A` is a device's array.
pub(crate) struct Rotation<'a, A> {
    /// `f32` `[positions, cos | sin]`.
    pub table: &'a A,
    /// Of each query head, then of each key head.
    pub norms: Option<[Norm<'a, A>; 2]>,
}
