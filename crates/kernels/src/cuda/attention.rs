//! A KV store on the card, and the kernels that write and read it.

use std::sync::Arc;

use candle_core::{DType, Result, bail};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, DeviceBatch,
    batch::CacheBounds,
    gpu::{Address, Gpu, Grid, WARP},
    memory::{Buffer, Purpose},
    plan::SPLIT_TOKENS,
};
use crate::spec::{self, Attention, BLOCK_SIZE, Heads, Norm, Precision};

// As in the kernels.
const _: () = assert!(BLOCK_SIZE == 16);
const WARPS: usize = 4;
const WARP_ROWS: usize = 16;
const ROW_PADDING: usize = 8;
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
    num_cache_groups: u32,
    num_query: u32,
    num_kv: u32,
    dim: u32,
    scale: f32,
    window: u32,
    page_bytes: u32,
    is_int8: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Layer {}

/// `Rotation` in `kernels/rope.cu`.
#[repr(C)]
struct Rotation {
    table: Address,
    query_weight: Address,
    key_weight: Address,
    query_eps: f32,
    key_eps: f32,
    width: u32,
    has_gates: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Rotation {}

pub(crate) struct KvPages {
    heads: Heads,
    precision: Precision,
    num_blocks: usize,
    /// `[blocks, kv heads, key | value, page]`, so that a head's part of a block is one run of memory.
    /// It starts unset: no kernel reads a slot past a context.
    cache: Buffer,
    /// The kernels for tiles and for splits, if this head size and format have them.
    tensor_core_kernels: Option<[String; 2]>,
}

/// A page of keys and one of values for each warp.
fn staging_bytes(heads: Heads, dtype: DType) -> usize {
    2 * WARPS * BLOCK_SIZE * (heads.dim + ROW_PADDING) * dtype.size_in_bytes()
}

impl KvPages {
    pub fn new(gpu: &Arc<Gpu>, precision: Precision, heads: Heads, num_blocks: usize) -> Result<Self> {
        let dtype = precision.dtype;
        let names = ["tiles", "splits"].map(|pieces| format!("attend_{pieces}_{}", heads.dim));
        let tensor_core_kernels = gpu.has_kernel(&names[0], dtype).then_some(names);
        for name in tensor_core_kernels.iter().flatten() {
            gpu.allow_shared_bytes(name, dtype, staging_bytes(heads, dtype))?;
        }
        let cache = Buffer::new(gpu, num_blocks * heads.block_bytes(precision) as usize)?;
        Ok(Self { heads, precision, num_blocks, cache, tensor_core_kernels })
    }

    fn block_bytes(&self) -> usize {
        self.heads.block_bytes(self.precision) as usize
    }

    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        blocks.chunk_by(|block, next| block + 1 == *next).try_for_each(|run| {
            let start = run[0] as usize * self.block_bytes();
            self.cache.zero(start..start + run.len() * self.block_bytes())
        })
    }

    pub fn write_and_attend(
        &mut self,
        qkv: &CardArray,
        rotation: spec::Rotation<CardArray>,
        attention: Attention,
        batch: &DeviceBatch,
    ) -> Result<CardArray> {
        let (gpu, dtype, num_rows) = (&self.cache.gpu, self.precision.dtype, batch.layout.rows.len);
        let Heads { num_query, num_kv, dim } = self.heads;
        let (num_positions, width) = (rotation.table.num_rows, rotation.table.width);
        if width > dim {
            bail!("cannot rotate {width} elements of a head of {dim}");
        }
        batch.check_cache(CacheBounds { attention, num_positions, num_blocks: self.num_blocks })?;
        batch.page_bytes.update(|sum| sum + self.block_bytes());

        let qkv = qkv.operand((num_rows, attention.input_width(self.heads)), dtype)?;
        let operands =
            |norm: Norm<CardArray>| Result::Ok((norm.weight.operand((1, dim), DType::F32)?, norm.eps));
        let [(query_weight, query_eps), (key_weight, key_eps)] = match rotation.norms {
            Some([query, key]) => [operands(query)?, operands(key)?],
            None => [(0, 0.0); 2],
        };
        let table = rotation.table.operand((num_positions, width), DType::F32)?;
        let (width, has_gates) = (width as u32, attention.has_gates.into());
        let rotation = Rotation { table, query_weight, key_weight, query_eps, key_eps, width, has_gates };

        let (queries, output) =
            (batch.new_rows(num_query * dim, dtype)?, batch.new_rows(num_query * dim, dtype)?);
        let num_partials = if self.tensor_core_kernels.is_some() { batch.layout.max_partials } else { 0 };
        let partials =
            output.temporary(Purpose::Scratch, (num_partials, num_query * (dim + 2)), DType::F32)?;
        let layer = Layer {
            cache: self.cache.address,
            queries: queries.address(),
            output: output.address(),
            partials: partials.address(),
            rows: batch.address(batch.layout.rows),
            tables: batch.address(batch.layout.tables)
                + (attention.cache_group * size_of::<u32>()) as Address,
            num_cache_groups: batch.num_cache_groups as u32,
            num_query: num_query as u32,
            num_kv: num_kv as u32,
            dim: dim as u32,
            scale: attention.scale * std::f32::consts::LOG2_E,
            window: attention.window.unwrap_or(usize::MAX).clamp(1, i32::MAX as usize) as u32,
            page_bytes: self.heads.page_bytes(self.precision) as u32,
            is_int8: u32::from(self.precision.has_int8_cache),
        };
        let blocks = (num_rows, (num_query + 2 * num_kv).div_ceil(WARPS));
        let grid = Grid { blocks, num_threads: THREADS, shared_bytes: WARPS * dim * size_of::<f32>() };
        // SAFETY: the shapes were checked, and so were the batch's positions and blocks.
        unsafe {
            // A launch of its own, because a sequence may read what another one writes in this step.
            gpu.launch("rotate_and_write", dtype, grid, &[&layer, &rotation, &qkv])?;
            self.attend(&layer, batch)?;
        }
        Ok(output)
    }

    /// # Safety
    /// `layer` describes this cache and that batch, whose blocks lie in the cache.
    unsafe fn attend(&self, layer: &Layer, batch: &DeviceBatch) -> Result<()> {
        let (gpu, dtype, layout) = (&self.cache.gpu, self.precision.dtype, &batch.layout);
        let Heads { num_query, num_kv, dim } = self.heads;
        let Some([attend_tiles, attend_splits]) = &self.tensor_core_kernels else {
            let shared_bytes = (2 * dim + THREADS) * size_of::<f32>();
            let grid = Grid { blocks: (layout.rows.len, num_query), num_threads: THREADS, shared_bytes };
            // SAFETY: as the caller promises.
            return unsafe { gpu.launch("scalar_attention", dtype, grid, &[layer]) };
        };

        let [tiles, members, splits, merges] = [layout.tiles, layout.members, layout.splits, layout.merges]
            .map(|section| batch.address(section));
        let staged = |blocks, num_threads| Grid {
            blocks,
            num_threads,
            shared_bytes: staging_bytes(self.heads, dtype),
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
