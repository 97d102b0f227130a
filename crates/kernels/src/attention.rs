//! The paged KV cache, and the two operations on it.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::{
    Array, Backend, RmsNorm, StagedBatch, apply_gates, cpu, reference,
    spec::{Attention, Heads, Precision, Rotation},
};

/// Rotary position embedding. With `n` frequencies it pairs element `i` of a head with element `i + n`, and leaves
/// the elements from `2 n` on as they are.
pub struct Rope {
    /// `f32` `[positions, cos | sin]`, `2 n` wide.
    table: Array,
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

    /// As the kernels of the device read it whose arrays `place` gives.
    fn on<'a, A>(
        &'a self,
        place: impl Fn(&Array) -> Result<&A>,
        qk_norm: Option<&'a QkNorm>,
    ) -> Result<Rotation<'a, A>> {
        let norms = match qk_norm {
            Some(QkNorm { query, key }) => Some([query.on(&place)?, key.on(&place)?]),
            None => None,
        };
        Ok(Rotation { table: place(&self.table)?, norms })
    }
}

/// Normalises each query and key head before it is rotated, as Qwen3 does.
pub struct QkNorm {
    pub query: RmsNorm,
    pub key: RmsNorm,
}

/// Keys and values, in blocks. Layers of different cache groups may share one, since a block serves one group at a time.
pub struct KvStore {
    backend: Backend,
    heads: Heads,
    num_blocks: usize,
    store: Store,
}

enum Store {
    Cpu(cpu::KvBlocks),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::KvPages),
    Plain(reference::KvSlots),
}

impl KvStore {
    /// On the CPU, a block's memory is first touched when it is written.
    pub fn new(backend: &Backend, precision: Precision, heads: Heads, num_blocks: usize) -> Result<Self> {
        let with = |store| Self { backend: backend.clone(), heads, num_blocks, store };
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            let pages = crate::cuda::KvPages::new(gpu, precision, heads, num_blocks)?;
            return Ok(with(Store::Cuda(pages)));
        }
        if precision.has_int8_cache {
            bail!("only a GPU can hold the KV cache in 8 bits");
        }
        if cpu::KvBlocks::covers(heads) {
            let blocks = cpu::KvBlocks::new(&backend.cpu, precision.dtype, heads, num_blocks)?;
            return Ok(with(Store::Cpu(blocks)));
        }
        Self::plain(backend, precision.dtype, heads, num_blocks)
    }

    /// A store on the CPU that runs the reference code whatever its shape.
    pub fn plain(cpu: &Backend, dtype: DType, heads: Heads, num_blocks: usize) -> Result<Self> {
        let store = Store::Plain(reference::KvSlots::new(dtype, heads, num_blocks)?);
        Ok(Self { backend: cpu.clone(), heads, num_blocks, store })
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
    /// their slots, and lets each row attend to its sequence up to itself. Gives `[rows, query heads * dim]`,
    /// gated if `attention` has gates. Both are activations.
    pub fn write_and_attend(
        &mut self,
        qkv: &Array,
        rope: &Rope,
        qk_norm: Option<&QkNorm>,
        attention: Attention,
        batch: &StagedBatch,
    ) -> Result<Array> {
        let sequences = &batch.host.sequences;
        let host_rotation = || {
            sequences.check_cache(attention, rope.table.dims().0, self.num_blocks)?;
            rope.on(Array::on_host, qk_norm)
        };
        let output = match &mut self.store {
            Store::Cpu(blocks) => {
                let queries =
                    blocks.rotate_and_write(qkv.on_host()?, host_rotation()?, attention, sequences)?;
                blocks.attend(&queries, attention, sequences).map(Array::from)
            }
            #[cfg(feature = "cuda")]
            Store::Cuda(pages) => {
                let rotation = rope.on(Array::on_card, qk_norm)?;
                pages.write_and_attend(qkv.on_card()?, rotation, attention, batch.on_gpu()?).map(Array::from)
            }
            Store::Plain(slots) => {
                let queries =
                    slots.rotate_and_write(qkv.on_host()?, host_rotation()?, attention, sequences)?;
                slots.attend(&queries, attention, sequences)?.to_dtype(qkv.dtype()).map(Array::from)
            }
        }?;
        match attention.gates(self.heads) {
            Some(gates) => apply_gates(&self.backend, &output, qkv, gates),
            None => Ok(output),
        }
    }
}
