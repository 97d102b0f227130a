//! The shape and the settings of one layer's attention.

use super::{BLOCK_SIZE, GateKind, Gates, Norm, Precision};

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

/// Layers with heads of several shapes can share blocks. A block then holds one layer of the largest, or several
/// smaller ones, each in a part of its own.
impl Heads {
    /// How many layers of this shape a block holds.
    pub fn num_parts(self, shapes: &[Self]) -> usize {
        let size = |heads: &Self| heads.num_kv * heads.dim;
        shapes.iter().map(size).fold(size(&self), usize::max) / size(&self)
    }

    pub fn shared_block_bytes(shapes: &[Self], precision: Precision) -> u64 {
        shapes
            .iter()
            .map(|heads| heads.num_parts(shapes) as u64 * heads.block_bytes(precision))
            .max()
            .unwrap_or(0)
    }
}

/// What a row of a layer's input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    /// `queries | keys | values`
    Qkv,
    /// The same, with the gates of its output after each query head.
    GatedQkv,
    /// The keys are the values too, until each is normalised and the keys are rotated.
    Qk,
    /// The keys and values are those that an earlier layer has written.
    Q,
}

/// Which keys a layer's queries score, and how.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: Heads,
    pub projections: Projections,
    /// A token sees this many of the last, itself included. Without one it sees all.
    pub window: Option<usize>,
    /// Whether tokens that a batch [puts together](crate::Batch::see_together) also see the later ones among them.
    pub sees_ahead: bool,
    /// Multiplies the scores.
    pub scale: f32,
    /// The epsilon of a norm without weights, which each value head passes.
    pub value_eps: Option<f32>,
    /// Which of each sequence's block tables holds this layer's keys and values, and which part of each block.
    pub cache_group: usize,
    pub part: usize,
}

impl Projections {
    /// The heads that it gives: queries, then keys, then values.
    pub(crate) fn num_heads(self, heads: Heads) -> usize {
        heads.num_query + if self == Self::Q { 0 } else { 2 * heads.num_kv }
    }

    /// Where one of those starts in a row.
    pub fn first_column(self, Heads { num_query, num_kv, dim }: Heads, head: usize) -> usize {
        dim * match self {
            Self::GatedQkv => head + head.min(num_query),
            Self::Qk if head >= num_query + num_kv => head - num_kv,
            _ => head,
        }
    }

    pub fn width(self, heads: Heads) -> usize {
        self.first_column(heads, self.num_heads(heads))
    }
}

impl Attention {
    /// Over the whole context, with the usual scale.
    pub fn full(heads: Heads) -> Self {
        let scale = 1.0 / (heads.dim as f32).sqrt();
        Self {
            heads,
            projections: Projections::Qkv,
            window: None,
            sees_ahead: false,
            scale,
            value_eps: None,
            cache_group: 0,
            part: 0,
        }
    }

    pub fn first_column(self, head: usize) -> usize {
        self.projections.first_column(self.heads, head)
    }

    pub fn input_width(self) -> usize {
        self.projections.width(self.heads)
    }

    pub(crate) fn gates(self) -> Option<Gates> {
        let dim = self.heads.dim;
        let gates = Gates { first_column: dim, run_len: dim, stride: 2 * dim, kind: GateKind::Sigmoid };
        (self.projections == Projections::GatedQkv).then_some(gates)
    }

    /// The first position that the token at `position` sees.
    pub(crate) fn first_key(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window.max(1)))
    }
}

/// What is done to queries and keys before they meet. `A` is a device's array.
pub(crate) struct Rotation<'a, A> {
    /// `f32` `[positions, cos | sin]`, of the first pairs. The others do not turn.
    pub table: &'a A,
    /// `u32` `[pairs]`: the coordinate that each of those turns by. Without it, all turn by the first.
    pub axes: Option<&'a A>,
    /// From one element of a pair to the other.
    pub distance: usize,
    /// Of each query head, then of each key head.
    pub norms: [Option<Norm<'a, A>>; 2],
}
