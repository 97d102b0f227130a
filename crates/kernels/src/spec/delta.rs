//! The gated delta rule: a mixer that keeps a state of fixed size in place of every token's keys and values.
//!
//! Each value head has a state `S`, `[key size, value size]`. A token's query, key and value first pass a convolution
//! over the last few tokens and SiLU, and the query and the key are scaled to length 1. Then, with a decay `a` and a
//! strength `b` that are both between 0 and 1:
//!
//! ```text
//! S = a S + k (b (v - a Sᵀk))ᵀ        output = Sᵀq / sqrt(key size)
//! ```
//!
//! A state cannot be cut back, as a rejected draft would need. So the stored one is *settled* at the border of a block,
//! and the few tokens since then are kept beside it in a journal, where a later step may overwrite them.

use candle_core::{DType, Result, bail};

use super::{BLOCK_SIZE, Norm};

/// The tokens that the convolution reads, the current one last.
pub const CONVOLUTION_WIDTH: usize = 4;
/// Those before the settled position that it still needs.
pub(crate) const TAIL_LEN: usize = CONVOLUTION_WIDTH - 1;
/// The tokens that a journal holds: the rest of a block, and a draft.
pub const MAX_UNSETTLED: usize = 2 * BLOCK_SIZE;
/// Added to a query's or a key's sum of squares.
pub(crate) const LENGTH_EPS: f32 = 1e-6;

/// A GPU holds a column of the state in one thread's registers.
const MAX_DIM: usize = 128;
/// The CPU's lanes.
const DIM_STEP: usize = 16;

/// The shape of one layer. A row of its input is `gate | queries | keys | values | strengths | steps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// Each has a query too.
    pub num_key: usize,
    pub num_value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether the value heads take turns with the key heads, as in GGUF files. Otherwise those of one are neighbours.
    pub is_tiled: bool,
}

impl DeltaHeads {
    pub fn check(self) -> Result<()> {
        let Self { num_key, num_value, key_dim, value_dim, .. } = self;
        if num_key == 0 || num_value == 0 || !num_value.is_multiple_of(num_key) {
            bail!("{num_value} value heads of linear attention cannot share {num_key} key heads");
        }
        if [key_dim, value_dim]
            .iter()
            .any(|dim| !dim.is_multiple_of(DIM_STEP) || !(1..=MAX_DIM).contains(dim))
        {
            bail!(
                "the heads of linear attention have the sizes {key_dim} and {value_dim}; Pavio runs multiples of \
                 {DIM_STEP} up to {MAX_DIM}"
            );
        }
        Ok(())
    }

    /// The value heads that share a key head.
    pub fn group_size(self) -> usize {
        self.num_value / self.num_key
    }

    pub fn value_head(self, key_head: usize, member: usize) -> usize {
        if self.is_tiled { member * self.num_key + key_head } else { key_head * self.group_size() + member }
    }

    /// That of the gate and of the values too.
    pub fn output_width(self) -> usize {
        self.num_value * self.value_dim
    }

    /// The width of `queries | keys | values`, which the convolution takes.
    pub fn num_channels(self) -> usize {
        2 * self.num_key * self.key_dim + self.output_width()
    }

    pub fn input_width(self) -> usize {
        self.output_width() + self.num_channels() + 2 * self.num_value
    }

    /// The memory of one layer's settled state, which is all that a snapshot holds. `dtype` is the activations'.
    pub fn state_bytes(self, dtype: DType) -> usize {
        self.key_dim * self.output_width() * size_of::<f32>()
            + TAIL_LEN * self.num_channels() * dtype.size_in_bytes()
    }

    /// The memory of one layer's journal. A GPU keeps the inputs, and a CPU also what it has made of them.
    pub fn journal_bytes(self, dtype: DType, is_gpu: bool) -> usize {
        let results = self.num_key * self.key_dim + self.output_width() + self.num_value;
        let rest = if is_gpu { 2 * self.num_value } else { results };
        MAX_UNSETTLED * (self.num_channels() + rest) * dtype.size_in_bytes()
    }
}

/// A layer's small weights, all `f32`. `A` is a device's array.
pub(crate) struct DeltaWeights<'a, A> {
    /// `[CONVOLUTION_WIDTH, channels]`
    pub convolution: &'a A,
    /// `[rate | bias, value heads]`. The decay is `exp(rate * softplus(step + bias))`.
    pub decay: &'a A,
    /// With it, each head's output is normalised and multiplied by SiLU of its gate.
    pub norm: Option<Norm<'a, A>>,
}

/// What a step does to a sequence's state. Both positions are multiples of [`BLOCK_SIZE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateStep {
    pub slot: u32,
    /// The tokens that are settled before the step. With 0 the slot may hold anything.
    pub num_settled: usize,
    /// Those that are settled after it. No later step may start before them.
    pub settles: usize,
}

/// A change to stored states between two steps. It takes all layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateChange {
    /// Copies what is settled in a slot.
    Save {
        slot: u32,
        snapshot: u32,
    },
    Restore {
        snapshot: u32,
        slot: u32,
    },
    /// These two overwrite with zeros.
    WipeSlot(u32),
    WipeSnapshot(u32),
}

/// How many states there is room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateCounts {
    /// On the device, one for each running sequence.
    pub num_slots: usize,
    /// In the host's memory, for the prefix cache.
    pub num_snapshots: usize,
}
