//! The paged KV cache, and the two operations on it.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::{
    Array, Backend, RmsNorm, StagedBatch, apply_gates, cpu, reference,
    spec::{Attention, Heads, Precision, Rotation},
};

/// A pair that turns more slowly stays where it is, in any context.
const STILL: f32 = 1e-20;

/// Rotary position embedding. With `n` frequencies it pairs element `i` of a head with element `i + n`, and leaves
/// the elements from `2 n` on as they are.
pub struct Rope {
    /// `f32` `[positions, cos | sin]`, without the last pairs if they never turn.
    table: Array,
    axes: Option<Array>,
    num_pairs: usize,
}

impl Rope {
    /// The rotation also multiplies by `magnitude`, which is 1 but for YaRN and longrope.
    pub fn scaled(
        backend: &Backend,
        inverse_frequencies: &[f32],
        magnitude: f32,
        num_positions: usize,
    ) -> Result<Self> {
        let (num_pairs, turns) =
            (inverse_frequencies.len(), |&frequency: &f32| frequency > STILL || magnitude != 1.0);
        let inverse_frequencies =
            &inverse_frequencies[..inverse_frequencies.iter().rposition(turns).unwrap_or(0) + 1];
        let mut table = Vec::with_capacity(num_positions * 2 * inverse_frequencies.len());
        for position in 0..num_positions {
            // The angle is rounded to f32, as it is in training.
            let angles = inverse_frequencies.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|x| x * magnitude));
        }
        let table = Tensor::from_vec(table, (num_positions, 2 * inverse_frequencies.len()), &Device::Cpu)?;
        Ok(Self { table: Array::upload(backend, &table, DType::F32)?, axes: None, num_pairs })
    }

    /// Lets each pair turn by the [coordinate](crate::Coordinates) that `axis_of` gives for it, as images need.
    pub fn with_axes(self, backend: &Backend, axis_of: impl Fn(usize) -> u32) -> Result<Self> {
        let axes = Vec::from_iter((0..self.table.dims().1 / 2).map(axis_of));
        if axes.iter().any(|&axis| axis >= 3) {
            bail!("a token has three coordinates, and these axes are {axes:?}");
        }
        Ok(Self {
            axes: Some(Array::upload(backend, &Tensor::new(axes, &Device::Cpu)?, DType::U32)?),
            ..self
        })
    }

    /// As the kernels of the device read it whose arrays `place` gives.
    fn on<'a, A>(
        &'a self,
        place: impl Fn(&Array) -> Result<&A>,
        qk_norm: QkNorm<'a>,
    ) -> Result<Rotation<'a, A>> {
        let [query, key] =
            [qk_norm.query, qk_norm.key].map(|norm| norm.map(|norm| norm.on(&place)).transpose());
        let norms = [query?, key?];
        let axes = self.axes.as_ref().map(&place).transpose()?;
        Ok(Rotation { table: place(&self.table)?, axes, distance: self.num_pairs, norms })
    }
}

/// Normalises each query and key head before it is rotated, as Qwen3 does.
#[derive(Clone, Copy, Default)]
pub struct QkNorm<'a> {
    pub query: Option<&'a RmsNorm>,
    pub key: Option<&'a RmsNorm>,
}

/// A copy between a block on the card and one in the host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockMove {
    Offload {
        block: u32,
        host_block: u32,
    },
    Restore {
        host_block: u32,
        block: u32,
    },
    /// Overwrites the host's first blocks with zeros.
    WipeHost {
        num_blocks: u32,
    },
}

/// Keys and values, in blocks. Layers of different cache groups may share one, since a block serves one group at a time.
pub struct KvStore {
    backend: Backend,
    shapes: Vec<Heads>,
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
    pub fn new(backend: &Backend, precision: Precision, heads: Heads, num_blocks: usize) -> Result<Self> {
        Self::shared(backend, precision, &[heads], num_blocks)
    }

    /// For layers of any of these shapes. On the CPU, a block's memory is first touched when it is written.
    pub fn shared(
        backend: &Backend,
        precision: Precision,
        shapes: &[Heads],
        num_blocks: usize,
    ) -> Result<Self> {
        let with = |store| Self { backend: backend.clone(), shapes: shapes.into(), num_blocks, store };
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            return Ok(with(Store::Cuda(crate::cuda::KvPages::new(gpu, precision, shapes, num_blocks)?)));
        }
        match shapes {
            _ if precision.has_int8_cache => bail!("only a GPU can hold the KV cache in 8 bits"),
            _ if shapes.iter().all(cpu::KvBlocks::covers) => {
                Ok(with(Store::Cpu(cpu::KvBlocks::new(&backend.cpu, precision, shapes, num_blocks)?)))
            }
            &[heads] => Self::plain(backend, precision.dtype, heads, num_blocks),
            _ => bail!("heads of several sizes must each be a multiple of 16, and these are {shapes:?}"),
        }
    }

    /// A store on the CPU that runs the reference code whatever its shape.
    pub fn plain(cpu: &Backend, dtype: DType, heads: Heads, num_blocks: usize) -> Result<Self> {
        let store = Store::Plain(reference::KvSlots::new(dtype, heads, num_blocks)?);
        Ok(Self { backend: cpu.clone(), shapes: vec![heads], num_blocks, store })
    }

    /// Gives a store on a GPU room for that many blocks in the host's memory.
    pub fn reserve_host_blocks(&mut self, num_blocks: usize) -> Result<()> {
        match &mut self.store {
            _ if num_blocks == 0 => Ok(()),
            #[cfg(feature = "cuda")]
            Store::Cuda(pages) => pages.reserve_host_blocks(num_blocks),
            _ => bail!("only a GPU offloads blocks to the host"),
        }
    }

    /// Queues the moves in order.
    pub fn move_blocks(&mut self, moves: &[BlockMove]) -> Result<()> {
        match &mut self.store {
            _ if moves.is_empty() => Ok(()),
            #[cfg(feature = "cuda")]
            Store::Cuda(pages) => moves.iter().try_for_each(|&it| pages.move_block(it)),
            _ => bail!("only a GPU offloads blocks to the host"),
        }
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

    /// Rotates the queries and keys of `qkv`, writes the keys and values to their slots, and lets each row attend to
    /// its sequence up to itself, or [further](Attention::sees_ahead). Gives `[rows, query heads * dim]`, gated if `qkv` has gates. Both are activations.
    ///
    /// `sinks` are `f32`: for each query head, the score of one more key, whose value is 0.
    pub fn write_and_attend(
        &mut self,
        qkv: &Array,
        rope: &Rope,
        qk_norm: QkNorm,
        sinks: Option<&Array>,
        attention: Attention,
        batch: &StagedBatch,
    ) -> Result<Array> {
        let (heads, sequences) = (attention.heads, &batch.host.sequences);
        let has_place = self.shapes.contains(&heads) && attention.part < heads.num_parts(&self.shapes);
        if !has_place
            || 2 * rope.num_pairs > heads.dim
            || sinks.is_some_and(|sinks| sinks.dims() != (1, heads.num_query))
        {
            bail!(
                "{attention:?} does not suit a cache of {:?}, its {} pairs to rotate or its sinks",
                self.shapes,
                rope.num_pairs
            );
        }
        let on_host = || {
            sequences.check_cache(attention, rope.table.dims().0, self.num_blocks)?;
            Result::Ok((rope.on(Array::on_host, qk_norm)?, sinks.map(Array::on_host).transpose()?))
        };
        let output = match &mut self.store {
            Store::Cpu(blocks) => {
                let (rotation, sinks) = on_host()?;
                let queries = blocks.rotate_and_write(qkv.on_host()?, rotation, attention, sequences)?;
                blocks.attend(&queries, sinks, attention, sequences)?.into()
            }
            #[cfg(feature = "cuda")]
            Store::Cuda(pages) => {
                let (rotation, sinks) =
                    (rope.on(Array::on_card, qk_norm)?, sinks.map(Array::on_card).transpose()?);
                pages.write_and_attend(qkv.on_card()?, rotation, sinks, attention, batch.on_gpu()?)?.into()
            }
            Store::Plain(slots) => {
                let (rotation, sinks) = on_host()?;
                let queries = slots.rotate_and_write(qkv.on_host()?, rotation, attention, sequences)?;
                slots.attend(&queries, sinks, attention, sequences)?.to_dtype(qkv.dtype())?.into()
            }
        };
        match attention.gates() {
            Some(gates) => apply_gates(&self.backend, &output, qkv, gates),
            None => Ok(output),
        }
    }
}
