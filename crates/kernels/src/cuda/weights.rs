//! Loads the parts of a matrix onto the card, a piece at a time.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use candle_core::{
    CpuStorage, DType, Result, Storage, Tensor, bail,
    quantized::{GgmlDType, QMatMul, ggml_file::qtensor_from_ggml},
};

use super::Gpu;
use crate::source::Segment;

/// The elements read at a time.
const PIECE_LEN: usize = 1 << 20;

pub(super) enum Weight {
    Floats(Tensor),
    /// With a row of zeros added to an odd number of rows, because candle's kernels read rows in pairs.
    Blocks(QMatMul),
}

impl Weight {
    pub fn load(gpu: &Gpu, dtype: DType, segment: Segment) -> Result<Self> {
        match segment.format() {
            None => load_floats(gpu, dtype, segment).map(Self::Floats),
            Some(format) => load_blocks(gpu, format, segment).map(Self::Blocks),
        }
    }
}

/// Gives `load` the rows of each piece. It runs on every processor, since reading may convert or quantize.
fn for_each_piece(segment: Segment, load: impl Fn(Range<usize>) -> Result<()> + Sync) -> Result<()> {
    let (num_rows, piece_rows) = (segment.num_rows(), PIECE_LEN.div_ceil(segment.num_columns));
    let pieces = (0..num_rows).step_by(piece_rows).map(|start| start..num_rows.min(start + piece_rows));
    let num_threads = thread::available_parallelism().map_or(1, usize::from).min(pieces.len());
    let pieces = Mutex::new(pieces);
    let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next).try_for_each(&load);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..num_threads).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn load_floats(gpu: &Gpu, dtype: DType, segment: Segment) -> Result<Tensor> {
    let weight = gpu.uninitialised((segment.num_rows(), segment.num_columns), dtype)?;
    for_each_piece(segment, |rows| {
        let (start, piece) = (rows.start * segment.num_columns, segment.floats(rows, dtype)?.contiguous()?);
        let (storage, layout) = piece.storage_and_layout();
        let elements = layout.start_offset()..layout.start_offset() + piece.elem_count();
        match &*storage {
            Storage::Cpu(CpuStorage::BF16(data)) => gpu.upload(&data[elements], &weight, start),
            Storage::Cpu(CpuStorage::F16(data)) => gpu.upload(&data[elements], &weight, start),
            Storage::Cpu(CpuStorage::F32(data)) => gpu.upload(&data[elements], &weight, start),
            _ => bail!("cannot load a matrix as {dtype:?} from {:?}", piece.device()),
        }
    })?;
    Ok(weight)
}

fn load_blocks(gpu: &Gpu, format: GgmlDType, segment: Segment) -> Result<QMatMul> {
    let padded_rows = segment.num_rows().next_multiple_of(2);
    let row_bytes = segment.num_columns / format.block_size() * format.type_size();
    // Words, since candle reads the blocks in place and needs them aligned.
    let mut words = vec![0_u32; padded_rows * row_bytes / 4];
    let all = Mutex::new(bytemuck::cast_slice_mut::<_, u8>(&mut words));
    for_each_piece(segment, |rows| {
        let (first, piece) = (rows.start, segment.blocks(rows)?);
        all.lock().unwrap_or_else(PoisonError::into_inner)[first * row_bytes..][..piece.len()]
            .copy_from_slice(&piece);
        Ok(())
    })?;
    // Unlike candle's other ways to the card, this zeroes the padding that its kernels read.
    let weight = qtensor_from_ggml(
        format,
        bytemuck::cast_slice(&words),
        vec![padded_rows, segment.num_columns],
        &gpu.device,
    )?;
    // The first lookup has the driver compile all of candle's quantized PTX, which no request should wait for.
    weight.embedding(&Tensor::zeros(1, DType::U32, &gpu.device)?)?;
    Ok(QMatMul::QTensor(Arc::new(weight)))
}
