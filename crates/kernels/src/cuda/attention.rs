//! One layer's KV cache on the card, and the kernels that write and read it.

use std::sync::Arc;

use candle_core::{
    DType, Result, Tensor, bail,
    cuda::{
        WrapErr,
        cudarc::driver::{DeviceRepr, result},
    },
};

use super::{
    DeviceBatch,
    gpu::{Address, Gpu, Grid, WARP, address, operand},
    plan::SPLIT_TOKENS,
};
use crate::{BLOCK_SIZE, Heads, Precision, QkNorm, RmsNorm, Rope, attention::Gaze};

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
    tables: Address,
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
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Rotation {}

pub(crate) struct KvPages {
    gpu: Arc<Gpu>,
    heads: Heads,
    precision: Precision,
    /// Bytes, `[blocks, kv heads, key | value, page]`, so that a head's part of a block is one run of memory.
    /// It starts unset: no kernel reads a slot past a context.
    cache: Tensor,
    /// The prefill and decode kernels, if this head size and format have them.
    tensor_core_kernels: Option<[String; 2]>,
}

/// A page of keys and one of values for each warp.
fn staging_bytes(heads: Heads, dtype: DType) -> usize {
    2 * WARPS * BLOCK_SIZE * (heads.dim + ROW_PADDING) * dtype.size_in_bytes()
}

impl KvPages {
    pub fn new(gpu: &Arc<Gpu>, precision: Precision, heads: Heads, num_blocks: usize) -> Result<Self> {
        let dtype = precision.dtype;
        let names = ["prefill", "decode"].map(|phase| format!("{phase}_{}", heads.dim));
        let tensor_core_kernels = gpu.kernel(&names[0], dtype).is_ok().then_some(names);
        for name in tensor_core_kernels.iter().flatten() {
            gpu.allow_shared_bytes(name, dtype, staging_bytes(heads, dtype))?;
        }
        let cache =
            gpu.uninitialised((num_blocks, heads.num_kv, 2, heads.page_bytes(precision)), DType::U8)?;
        Ok(Self { gpu: gpu.clone(), heads, precision, cache, tensor_core_kernels })
    }

    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        self.gpu.stream.context().bind_to_thread().w()?;
        for run in blocks.chunk_by(|block, next| block + 1 == *next) {
            let run = self.cache.narrow(0, run[0] as usize, run.len())?;
            // SAFETY: that is the size of `run`, which is contiguous.
            unsafe {
                result::memset_d8_async(address(&run)?, 0, run.elem_count(), self.gpu.stream.cu_stream())
            }
            .w()?;
        }
        Ok(())
    }

    pub fn write_and_attend(
        &mut self,
        qkv: &Tensor,
        rope: &Rope,
        qk_norm: Option<&QkNorm>,
        gaze: Gaze,
        batch: &DeviceBatch,
    ) -> Result<Tensor> {
        let (gpu, dtype, num_rows) = (&*self.gpu, self.precision.dtype, batch.layout.rows.len);
        let Heads { num_query, num_kv, dim } = self.heads;
        let (num_positions, width) = rope.table.dims2()?;
        if width > dim {
            bail!("cannot rotate {width} elements of a head of {dim}");
        }
        batch.check_cache(num_positions, self.cache.dim(0)?)?;

        let qkv = operand(qkv, &[num_rows, self.heads.qkv_width()], dtype)?;
        let norm = |norm: Option<&RmsNorm>| {
            norm.map_or(Ok((0, 0.0)), |norm| {
                operand(&norm.weight, &[dim], DType::F32).map(|weight| (weight, norm.eps))
            })
        };
        let (query_weight, query_eps) = norm(qk_norm.map(|norms| &norms.query))?;
        let (key_weight, key_eps) = norm(qk_norm.map(|norms| &norms.key))?;
        let table = operand(&rope.table, &[num_positions, width], DType::F32)?;
        let rotation = Rotation { table, query_weight, key_weight, query_eps, key_eps, width: width as u32 };

        let queries = gpu.uninitialised((num_rows, num_query * dim), dtype)?;
        let output = gpu.uninitialised((num_rows, num_query * dim), dtype)?;
        let layer = Layer {
            cache: address(&self.cache)?,
            queries: address(&queries)?,
            output: address(&output)?,
            tables: batch.address(batch.layout.tables)?,
            num_query: num_query as u32,
            num_kv: num_kv as u32,
            dim: dim as u32,
            scale: gaze.scale * std::f32::consts::LOG2_E,
            window: gaze.window.min(i32::MAX as usize) as u32,
            page_bytes: self.cache.dim(3)? as u32,
            is_int8: u32::from(self.precision.has_int8_cache),
        };
        let rows = batch.address(batch.layout.rows)?;
        let blocks = (num_rows, (num_query + 2 * num_kv).div_ceil(WARPS));
        let grid = Grid { blocks, num_threads: THREADS, shared_bytes: WARPS * dim * size_of::<f32>() };
        // SAFETY: the shapes were checked, and so were the batch's positions and blocks.
        unsafe {
            // A launch of its own, because a sequence may read what another one writes in this step.
            gpu.launch("rotate_and_write", dtype, grid, &[&layer, &rotation, &rows, &qkv])?;
            self.attend(&layer, batch)?;
        }
        Ok(output)
    }

    /// # Safety
    /// `layer` describes this cache and that batch, whose blocks lie in the cache.
    unsafe fn attend(&self, layer: &Layer, batch: &DeviceBatch) -> Result<()> {
        let (gpu, dtype, layout) = (&*self.gpu, self.precision.dtype, &batch.layout);
        let Heads { num_query, num_kv, dim } = self.heads;
        let Some([prefill, decode]) = &self.tensor_core_kernels else {
            let shared_bytes = (2 * dim + THREADS) * size_of::<f32>();
            let grid = Grid { blocks: (layout.rows.len, num_query), num_threads: THREADS, shared_bytes };
            // SAFETY: as the caller promises.
            return unsafe {
                gpu.launch("scalar_attention", dtype, grid, &[layer, &batch.address(layout.rows)?])
            };
        };

        let (tiles, splits) = (batch.address(layout.tiles)?, batch.address(layout.splits)?);
        let merges = batch.address(layout.merges)?;
        let partial_shape = (layout.splits.len, SPLIT_TOKENS, num_query, dim + 2);
        let partial_results =
            (layout.merges.len > 0).then(|| gpu.uninitialised(partial_shape, DType::F32)).transpose()?;
        let partials = partial_results.as_ref().map_or(Ok(0), address)?;
        let staged = |blocks, num_threads| Grid {
            blocks,
            num_threads,
            shared_bytes: staging_bytes(self.heads, dtype),
        };
        let prefill_grid = staged((num_query, layout.tiles.len), layout.tile_len / WARP_ROWS * WARP);
        let blocks_per_split = num_kv * (SPLIT_TOKENS * num_query / num_kv).div_ceil(WARP_ROWS);
        let decode_grid = staged((blocks_per_split, layout.splits.len), THREADS);
        let merge_grid = Grid { blocks: (num_query, layout.merges.len), num_threads: dim, shared_bytes: 0 };
        // SAFETY: as the caller promises. Only the splits of a merge touch `partials`.
        unsafe {
            gpu.launch(prefill, dtype, prefill_grid, &[layer, &tiles])?;
            gpu.launch(decode, dtype, decode_grid, &[layer, &splits, &partials])?;
            gpu.launch("merge_splits", dtype, merge_grid, &[layer, &splits, &merges, &partials])
        }
    }
}
