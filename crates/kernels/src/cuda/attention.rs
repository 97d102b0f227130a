//! A KV store on the card, and the kernels that write and read it.

use std::sync::Arc;

use candle_core::{DType, Result, bail};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, DeviceBatch,
    batch::CacheBounds,
    gpu::{Address, Gpu, Grid, WARP},
    memory::{Buffer, Purpose},
    offload::HostBlocks,
    plan::SPLIT_TOKENS,
};
use crate::BlockMove;
use crate::spec::{self, Attention, BLOCK_SIZE, Heads, Norm, Precision};

// As in the kernels.
const _: () = assert!(BLOCK_SIZE == 16);
const WARPS: usize = 4;
const WARP_ROWS: usize = 16;
const ROW_PADDING: usize = 8;
const MAX_VALUES: usize = 256;
const THREADS: usize = WARPS * WARP;

/// `Layer` in `kernels/common.cuh`.
#[repr(C)]
struct Layer {
    cache: Address,
    queries: Address,
    output: Address,
    partials: Address,
    rows: Address,
    tables: Address,
    sinks: Address,
    block_bytes: u64,
    num_cache_groups: u32,
    num_query: u32,
    num_kv: u32,
    dim: u32,
    scale: f32,
    window: u32,
    page_bytes: u32,
    is_int8: u32,
    sees_ahead: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Layer {}

/// `Rotation` in `kernels/rope.cu`.
#[repr(C)]
struct Rotation {
    table: Address,
    axes: Address,
    query_weight: Address,
    key_weight: Address,
    query_eps: f32,
    key_eps: f32,
    value_eps: f32,
    has_value_norm: u32,
    width: u32,
    distance: u32,
    num_heads: u32,
    first_key: u32,
    first_value: u32,
    query_stride: u32,
    input_width: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Rotation {}

pub(crate) struct KvPages {
    precision: Precision,
    num_blocks: usize,
    block_bytes: usize,
    /// `[blocks, parts, kv heads, key | value, page]`, so that a head's part of a block is one run of memory.
    /// It starts unset: no kernel reads a slot past a context.
    cache: Buffer,
    /// Dropped after `cache`, which waits for the copies that use it.
    host: Option<HostBlocks>,
}

/// A page of keys and one of values for each warp.
fn staging_bytes(dim: usize, dtype: DType) -> usize {
    WARPS * BLOCK_SIZE * (dim + dim.min(MAX_VALUES) + 2 * ROW_PADDING) * dtype.size_in_bytes()
}

/// The kernels for tiles and for splits, if this head size and format have them.
fn tensor_core_kernels(gpu: &Gpu, dim: usize, dtype: DType) -> Option<[String; 2]> {
    let names = ["tiles", "splits"].map(|pieces| format!("attend_{pieces}_{dim}"));
    gpu.has_kernel(&names[0], dtype).then_some(names)
}

impl Rotation {
    fn new(rotation: spec::Rotation<CardArray>, attention: Attention) -> Result<Self> {
        let (heads @ Heads { num_query, num_kv, dim }, table) = (attention.heads, rotation.table);
        let operands =
            |norm: Norm<CardArray>| Result::Ok((norm.weight.operand((1, dim), DType::F32)?, norm.eps));
        let [of_queries, of_keys] = rotation.norms.map(|norm| norm.map_or(Ok((0, 0.0)), operands));
        let ((query_weight, query_eps), (key_weight, key_eps)) = (of_queries?, of_keys?);
        Ok(Self {
            table: table.operand((table.num_rows, table.width), DType::F32)?,
            axes: rotation.axes.map_or(Ok(0), |axes| axes.operand((1, table.width / 2), DType::U32))?,
            query_weight,
            key_weight,
            query_eps,
            key_eps,
            value_eps: attention.value_eps.unwrap_or(0.0),
            has_value_norm: attention.value_eps.is_some().into(),
            width: table.width as u32,
            distance: rotation.distance as u32,
            num_heads: attention.projections.num_heads(heads) as u32,
            first_key: attention.first_column(num_query) as u32,
            first_value: attention.first_column(num_query + num_kv) as u32,
            query_stride: attention.first_column(1) as u32,
            input_width: attention.input_width() as u32,
        })
    }
}

impl KvPages {
    pub fn new(gpu: &Arc<Gpu>, precision: Precision, shapes: &[Heads], num_blocks: usize) -> Result<Self> {
        let (dtype, block_bytes) = (precision.dtype, Heads::shared_block_bytes(shapes, precision) as usize);
        for &Heads { dim, .. } in shapes {
            for name in tensor_core_kernels(gpu, dim, dtype).iter().flatten() {
                gpu.allow_shared_bytes(name, dtype, staging_bytes(dim, dtype))?;
            }
        }
        Ok(Self {
            precision,
            num_blocks,
            block_bytes,
            cache: Buffer::new(gpu, num_blocks * block_bytes)?,
            host: None,
        })
    }

    pub fn reserve_host_blocks(&mut self, num_blocks: usize) -> Result<()> {
        self.cache.gpu.synchronize()?;
        self.host = Some(HostBlocks::new(&self.cache, self.block_bytes, num_blocks)?);
        Ok(())
    }

    pub fn move_block(&mut self, change: BlockMove) -> Result<()> {
        let Some(host) = &mut self.host else { bail!("the cache has no blocks in the host's memory") };
        host.apply(change, &self.cache)
    }

    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        blocks.chunk_by(|block, next| block + 1 == *next).try_for_each(|run| {
            let start = run[0] as usize * self.block_bytes;
            self.cache.zero(start..start + run.len() * self.block_bytes)
        })
    }

    /// A block has the layer's part, and a head has the pairs to rotate.
    pub fn write_and_attend(
        &mut self,
        qkv: &CardArray,
        rotation: spec::Rotation<CardArray>,
        sinks: Option<&CardArray>,
        attention: Attention,
        batch: &DeviceBatch,
    ) -> Result<CardArray> {
        let (gpu, dtype, num_rows) = (&self.cache.gpu, self.precision.dtype, batch.layout.rows.len);
        let heads @ Heads { num_query, num_kv, dim } = attention.heads;
        let (num_positions, part_bytes) =
            (rotation.table.num_rows, heads.block_bytes(self.precision) as usize);
        batch.check_cache(CacheBounds { attention, num_positions, num_blocks: self.num_blocks })?;
        batch.page_bytes.update(|sum| sum + part_bytes);

        let qkv = qkv.operand((num_rows, attention.input_width()), dtype)?;
        let (rotation, kernels) = (Rotation::new(rotation, attention)?, tensor_core_kernels(gpu, dim, dtype));
        let (queries, output) =
            (batch.new_rows(num_query * dim, dtype)?, batch.new_rows(num_query * dim, dtype)?);
        let num_partials = if kernels.is_some() { batch.layout.max_partials } else { 0 };
        let partials =
            output.temporary(Purpose::Scratch, (num_partials, num_query * (dim + 2)), DType::F32)?;
        let layer = Layer {
            cache: self.cache.address + (attention.part * part_bytes) as Address,
            queries: queries.address(),
            output: output.address(),
            partials: partials.address(),
            rows: batch.address(batch.layout.rows),
            tables: batch.address(batch.layout.tables)
                + (attention.cache_group * size_of::<u32>()) as Address,
            sinks: sinks.map_or(Ok(0), |sinks| sinks.operand((1, num_query), DType::F32))?,
            block_bytes: self.block_bytes as u64,
            num_cache_groups: batch.num_cache_groups as u32,
            num_query: num_query as u32,
            num_kv: num_kv as u32,
            dim: dim as u32,
            scale: attention.scale * std::f32::consts::LOG2_E,
            window: attention.window.unwrap_or(usize::MAX).clamp(1, i32::MAX as usize) as u32,
            page_bytes: heads.page_bytes(self.precision) as u32,
            is_int8: u32::from(self.precision.has_int8_cache),
            sees_ahead: u32::from(attention.sees_ahead),
        };
        let blocks = (num_rows, (rotation.num_heads as usize).div_ceil(WARPS));
        let grid = Grid { blocks, num_threads: THREADS, shared_bytes: WARPS * dim * size_of::<f32>() };
        // SAFETY: the shapes were checked, and so were the batch's positions and blocks.
        unsafe {
            // A launch of its own, because a sequence may read what another one writes in this step.
            gpu.launch("rotate_and_write", dtype, grid, &[&layer, &rotation, &qkv])?;
            self.attend(&layer, heads, kernels, batch)?;
        }
        Ok(output)
    }

    /// # Safety
    /// `layer` describes this cache and that batch, whose blocks lie in the cache.
    unsafe fn attend(
        &self,
        layer: &Layer,
        heads: Heads,
        kernels: Option<[String; 2]>,
        batch: &DeviceBatch,
    ) -> Result<()> {
        let (gpu, dtype, layout) = (&self.cache.gpu, self.precision.dtype, &batch.layout);
        let Heads { num_query, num_kv, dim } = heads;
        let Some([attend_tiles, attend_splits]) = &kernels else {
            let shared_bytes = (2 * dim + THREADS) * size_of::<f32>();
            let grid = Grid { blocks: (layout.rows.len, num_query), num_threads: THREADS, shared_bytes };
            // SAFETY: as the caller promises.
            return unsafe { gpu.launch("scalar_attention", dtype, grid, &[layer]) };
        };

        let [tiles, members, splits, merges] = [layout.tiles, layout.members, layout.splits, layout.merges]
            .map(|section| batch.address(section));
        let staged = |(per_slice, num_pieces), num_threads| Grid {
            blocks: (per_slice * dim.div_ceil(MAX_VALUES), num_pieces),
            num_threads,
            shared_bytes: staging_bytes(dim, dtype),
        };
        let tile_grid = staged((num_query, layout.tiles.len), layout.tile_len / WARP_ROWS * WARP);
        let blocks_per_split = num_kv * (SPLIT_TOKENS * num_query / num_kv).div_ceil(WARP_ROWS);
        let split_grid = staged((blocks_per_split, layout.splits.len), THREADS);
        let merge_grid = Grid { blocks: (num_query, layout.merges.len), num_threads: dim, shared_bytes: 0 };
        // SAFETY: as the caller promises.
        unsafe {
            gpu.launch(attend_tiles, dtype, tile_grid, &[layer, &tiles, &members])?;
            gpu.launch(attend_splits, dtype, split_grid, &[layer, &splits])?;
            gpu.launch("merge_partials", dtype, merge_grid, &[layer, &merges])
        }
    }
}
