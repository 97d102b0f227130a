//! The paged KV cache, and the two operations on it.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::{Array, BLOCK_SIZE, Backend, Precision, RmsNorm, StagedBatch, cpu, reference};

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

/// Rotary position embedding. With `n` frequencies it pairs element `i` of a head with element `i + n`, and leaves
/// the elements from `2 n` on as they are.
pub struct Rope {
    /// `f32` `[positions, cos | sin]`, `2 n` wide.
    pub(crate) table: Array,
}

impl Rope {
    /// The rotation also multiplies by `magnitude`, which is 1 but for YaRN and longrope.
    pub fn scaled(
        backend: &Backend,
        inverse_frequencies: &[f32],
        magnitude: f32,
        num_positions: usize,
    ) -> Result<Self> {
        let mut table = Vec::with_capacity(num_positions * 2 * inverse_frequencies.len());
        for position in 0..num_positions {
            // The angle is rounded to f32, as it is in training.
            let angles = inverse_frequencies.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|x| x * magnitude));
        }
        let table = Tensor::from_vec(table, (num_positions, 2 * inverse_frequencies.len()), &Device::Cpu)?;
        Ok(Self { table: Array::upload(backend, &table, DType::F32)? })
    }
}

/// Normalises each query and key head before it is rotated, as Qwen3 does.
pub struct QkNorm {
    pub query: RmsNorm,
    pub key: RmsNorm,
}

/// Which keys a query scores, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scoring {
    /// The tokens that a query sees, its own being the last.
    pub window: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

impl Scoring {
    fn usual(heads: Heads) -> Self {
        Self { window: usize::MAX, scale: 1.0 / (heads.dim as f32).sqrt() }
    }
}

/// One layer's keys and values.
pub struct KvLayer {
    num_blocks: usize,
    scoring: Scoring,
    store: Store,
}

enum Store {
    Cpu(cpu::KvBlocks),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::KvPages),
    Plain(reference::KvSlots),
}

impl KvLayer {
    /// On the CPU, a block's memory is first touched when it is written.
    pub fn new(backend: &Backend, precision: Precision, heads: Heads, num_blocks: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            let pages = crate::cuda::KvPages::new(gpu, precision, heads, num_blocks)?;
            return Ok(Self { num_blocks, scoring: Scoring::usual(heads), store: Store::Cuda(pages) });
        }
        if precision.has_int8_cache {
            bail!("only a GPU can hold the KV cache in 8 bits");
        }
        if cpu::KvBlocks::covers(heads) {
            let blocks = cpu::KvBlocks::new(&backend.cpu, precision.dtype, heads, num_blocks)?;
            return Ok(Self { num_blocks, scoring: Scoring::usual(heads), store: Store::Cpu(blocks) });
        }
        Self::plain(precision.dtype, heads, num_blocks)
    }

    /// A layer on the CPU that runs the reference code whatever its shape.
    pub fn plain(dtype: DType, heads: Heads, num_blocks: usize) -> Result<Self> {
        Ok(Self {
            num_blocks,
            scoring: Scoring::usual(heads),
            store: Store::Plain(reference::KvSlots::new(dtype, heads, num_blocks)?),
        })
    }

    /// Lets a token see only the last `window` tokens, itself included.
    pub fn with_window(mut self, window: Option<usize>) -> Self {
        self.scoring.window = window.unwrap_or(usize::MAX).max(1);
        self
    }

    /// Replaces the scores' factor, `1 / sqrt(dim)`.
    pub fn with_scale(mut self, scale: f32) -> Self {
        self.scoring.scale = scale;
        self
    }

    /// Overwrites blocks with zeros.
    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        if blocks.is_empty() {
            return Ok(());
        }
        if let Some(block) = blocks.iter().find(|&&block| block as usize >= self.num_blocks) {
            bail!("block {block} lies outside the {} blocks", self.num_blocks);
        }
        match &mut self.store {
            Store::Cpu(store) => blocks.iter().for_each(|&block| store.wipe(block)),
            #[cfg(feature = "cuda")]
            Store::Cuda(pages) => pages.wipe(blocks)?,
            Store::Plain(slots) => blocks.iter().try_for_each(|&block| slots.wipe(block))?,
        }
        Ok(())
    }

    /// Rotates the queries and keys of `qkv` (`[rows, query | key | value]`), writes the keys and values to
    /// their slots, and lets each row attend to its sequence up to itself. Gives `[rows, query heads * dim]`.
    /// Both are activations.
    pub fn write_and_attend(
        &mut self,
        qkv: &Array,
        rope: &Rope,
        qk_norm: Option<&QkNorm>,
        batch: &StagedBatch,
    ) -> Result<Array> {
        match &mut self.store {
            Store::Cpu(blocks) => {
                batch.host.check_cache(rope.table.dims().0, self.num_blocks)?;
                let queries =
                    blocks.rotate_and_write(qkv.on_host()?, rope, qk_norm, self.scoring.scale, batch.host)?;
                blocks.attend(&queries, self.scoring.window, batch.host).map(Array::from)
            }
            #[cfg(feature = "cuda")]
            Store::Cuda(pages) => pages
                .write_and_attend(qkv.on_card()?, rope, qk_norm, self.scoring, batch.on_gpu()?)
                .map(Array::from),
            Store::Plain(slots) => {
                batch.host.check_cache(rope.table.dims().0, self.num_blocks)?;
                let queries = slots.rotate_and_write(qkv.on_host()?, rope, qk_norm, batch.host)?;
                slots.attend(&queries, self.scoring, batch.host)?.to_dtype(qkv.dtype()).map(Array::from)
            }
        }
    }
}
