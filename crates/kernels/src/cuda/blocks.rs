//! Quantized matrices on the card, and the kernels of `kernels/blocks.cuh`.
//!
//! A matrix keeps its GGML values and scales exactly, reordered so that a lane reads a block of 32 with one aligned
//! load. A row holds these, each for all its blocks:
//!
//! 1. The values' low 8, 4 or 2 bits. A word has those of even inputs in its low half, and of the next odd ones above.
//! 2. Their other 1 or 2 bits, if any, in the same way.
//! 3. Headers of an `f16` scale and shift: one for each block, or for each eight in a K-quant, or none.
//! 4. A 16-bit word for each block: its `f16` scale if there are no headers, and in a K-quant its factors.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Result, bail};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, Gpu,
    array::View,
    gpu::{Address, Grid, WARP},
    memory::Buffer,
    product::{BlockShape, Epilogue, Outputs},
};
use crate::BlockFormat;
use crate::spec::ggml::{BLOCK, Block, Format, with_format};

/// `Scaling` in the kernels.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
enum Scaling {
    Scale,
    ScaleAndShift,
    Factors,
}

/// `Blocks` in the kernels. `headers` and `words` are offsets in a row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Layout {
    rows: Address,
    num_blocks: u32,
    row_bytes: u32,
    headers: u32,
    words: u32,
    scaling: Scaling,
    /// These two are for a format with a table, whose levels each have 128 added.
    unit: f32,
    table: [u8; 16],
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Layout {}

impl Layout {
    fn of<F: Format>(num_blocks: usize) -> Self {
        let (scaling, num_headers, num_words) = match (F::STRETCH, F::HAS_SHIFT) {
            (1, false) => (Scaling::Scale, 0, num_blocks),
            (1, true) => (Scaling::ScaleAndShift, num_blocks, 0),
            (stretch, _) => (Scaling::Factors, num_blocks / stretch, num_blocks),
        };
        let headers = num_blocks * BLOCK * F::BITS / 8;
        let words = headers + 4 * num_headers;
        let row_bytes = (words + 2 * num_words).next_multiple_of(16);
        let [num_blocks, row_bytes, headers, words] =
            [num_blocks, row_bytes, headers, words].map(|it| it as u32);
        let table = F::TABLE.unwrap_or_default().map(|level| level as u8 ^ 128);
        Self { rows: 0, num_blocks, row_bytes, headers, words, scaling, unit: F::UNIT, table }
    }

    /// Writes block `index` of a row.
    fn pack<F: Format>(&self, block: &Block, index: usize, row: &mut [u8]) {
        let low_bits = 1 << F::BITS.ilog2();
        let high_bits = F::BITS - low_bits;
        let (low_plane, high_plane) = row.split_at_mut(4 * low_bits * self.num_blocks as usize);
        pack_plane(&block.values, 0, &mut low_plane[4 * low_bits * index..][..4 * low_bits]);
        pack_plane(&block.values, low_bits, &mut high_plane[4 * high_bits * index..][..4 * high_bits]);

        let [factors, shift_factors] =
            [block.factors, block.shift_factors].map(|pair| pair.map(|it| it as u8));
        let word = match (self.scaling, F::GROUPS, F::HAS_SHIFT) {
            (Scaling::Scale, ..) => Some(block.scale.to_le_bytes()),
            (Scaling::ScaleAndShift, ..) => None,
            (Scaling::Factors, 1, _) => Some([factors[0], shift_factors[0]]),
            (Scaling::Factors, _, false) => Some(factors),
            (Scaling::Factors, _, true) => Some([0, 1].map(|half| factors[half] | shift_factors[half] << 4)),
        };
        if let Some(word) = word {
            row[self.words as usize + 2 * index..][..2].copy_from_slice(&word);
        }
        if self.scaling != Scaling::Scale {
            let header = [block.scale.to_le_bytes(), block.shift.to_le_bytes()];
            row[self.headers as usize + 4 * (index / F::STRETCH)..][..4]
                .copy_from_slice(header.as_flattened());
        }
    }
}

/// Fills `plane` with as many bits of each value, from `first_bit`, as it has words.
#[inline(always)]
fn pack_plane(values: &[u8; BLOCK], first_bit: usize, plane: &mut [u8]) {
    let width = plane.len() / 4;
    for (index, word) in plane.chunks_exact_mut(4).enumerate() {
        let own = &values[index * BLOCK / width..][..BLOCK / width];
        let bits = own.iter().enumerate().fold(0_u32, |bits, (at, &value)| {
            let field = u32::from(value) >> first_bit & ((1 << width) - 1);
            bits | field << (at % 2 * 16 + at / 2 * width)
        });
        word.copy_from_slice(&bits.to_le_bytes());
    }
}

pub(super) struct BlockMatrix {
    buffer: Buffer,
    format: BlockFormat,
    /// In its kernels' names: the bits of a value, after `table` if the format has one.
    pub family: String,
    shape: (usize, usize),
    layout: Layout,
}

impl BlockMatrix {
    /// The format's blocks divide the columns.
    pub fn uninitialised(gpu: &Arc<Gpu>, format: BlockFormat, shape: (usize, usize)) -> Result<Self> {
        let (layout, bits, table) =
            with_format!(format, F => (Layout::of::<F>(shape.1 / BLOCK), F::BITS, F::TABLE));
        let family = format!("{}{bits}", table.map_or("", |_| "table"));
        let buffer = Buffer::new(gpu, shape.0 * layout.row_bytes as usize)?;
        Ok(Self { layout: Layout { rows: buffer.address, ..layout }, buffer, format, family, shape })
    }

    /// Takes whole rows of GGML blocks.
    pub fn write(&self, first_row: usize, stored: &[u8]) -> Result<()> {
        let packed = with_format!(self.format, F => self.pack::<F>(stored));
        self.buffer.write(first_row * self.layout.row_bytes as usize, &packed)
    }

    fn pack<F: Format>(&self, stored: &[u8]) -> Vec<u8> {
        let (stretch_bytes, row_bytes) = (self.format.type_size(), self.layout.row_bytes as usize);
        let stored_rows = stored.chunks_exact(self.shape.1 / self.format.block_size() * stretch_bytes);
        let mut packed = vec![0; stored_rows.len() * row_bytes];
        for (stored, row) in stored_rows.zip(packed.chunks_exact_mut(row_bytes)) {
            for (stretch, bytes) in stored.chunks_exact(stretch_bytes).enumerate() {
                for index in 0..F::STRETCH {
                    self.layout.pack::<F>(&F::read(bytes, index), stretch * F::STRETCH + index, row);
                }
            }
        }
        packed
    }

    /// A kernel's input, once it is known to have the shape that the kernel expects.
    pub fn operand(&self, shape: (usize, usize)) -> Result<Layout> {
        if shape != self.shape {
            bail!("a CUDA kernel needs blocks of shape {shape:?}, not {:?}", self.shape);
        }
        Ok(self.layout)
    }

    pub fn num_bytes(&self) -> usize {
        self.buffer.len
    }

    /// Loads the kernels that multiply it with activations of `dtype`.
    pub fn load_kernels(&self, dtype: DType) -> Result<()> {
        let families = ["blocks", "dequantize"].map(|kernel| format!("{kernel}_{}", self.family));
        self.buffer.gpu.load_kernels(&[&families[0], &families[1]], dtype)
    }

    /// Whether [`multiply`](Self::multiply) takes these rows, and the tile sizes prefer it to cuBLAS.
    pub fn suits(&self, x: View) -> bool {
        x.dtype != DType::F32 && x.num_rows <= self.buffer.gpu.tiles().quantized_rows
    }

    /// # Safety
    /// The epilogue fits the matrix in which these weights start at `first_output`, and `x`.
    pub unsafe fn multiply(&self, x: View, first_output: usize, epilogue: Epilogue, to: View) -> Result<()> {
        let (gpu, outputs) = (&self.buffer.gpu, Outputs::new(x, self.shape, first_output, epilogue, to)?);
        // With more rows, a block takes more of the matrix, so that the rows are read fewer times.
        let block = match x.num_rows {
            ..=8 => BlockShape { matrix_rows: 16, input_rows: 8 },
            9..=16 => BlockShape { matrix_rows: 32, input_rows: 16 },
            _ => BlockShape { matrix_rows: 32, input_rows: 32 },
        };
        let grid = block.grid(x.num_rows, self.shape.0, gpu.tiles().gemv_warps);
        gpu.activity().weight_bytes += self.buffer.len as u64;
        let name = format!("blocks_{}_{}", self.family, block.name());
        // SAFETY: the shapes were checked, and the caller vouches for the epilogue.
        unsafe { gpu.launch(&name, x.dtype, grid, &[&self.layout, &x.address, &outputs]) }
    }

    /// Converts a range of rows to floats.
    pub fn dequantize(&self, rows: Range<usize>, output: &CardArray) -> Result<()> {
        if rows.end > self.shape.0 || rows.len() != output.num_rows {
            bail!("rows {rows:?} of {} do not fill {}", self.shape.0, output.num_rows);
        }
        let row_bytes = u64::from(self.layout.row_bytes);
        self.buffer.gpu.activity().weight_bytes += rows.len() as u64 * row_bytes;
        let layout = Layout { rows: self.layout.rows + rows.start as u64 * row_bytes, ..self.layout };
        // SAFETY: the rows were checked.
        unsafe { self.launch_dequantize(layout, 0, output) }
    }

    /// Converts the rows that `indices` names. An index past the last row takes that.
    ///
    /// # Safety
    /// There is an index for each row of `output`.
    pub unsafe fn gather(&self, indices: Address, output: &CardArray) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.launch_dequantize(self.layout, indices, output) }
    }

    /// # Safety
    /// `indices` has one for each row of `output`, or is 0 and `layout` has as many rows.
    unsafe fn launch_dequantize(&self, layout: Layout, indices: Address, output: &CardArray) -> Result<()> {
        let to = output.operand((output.num_rows, self.shape.1), output.dtype)?;
        let num_threads = 4 * WARP;
        let blocks = (output.num_rows, (layout.num_blocks as usize).div_ceil(num_threads));
        let (grid, last_row) = (Grid { blocks, num_threads, shared_bytes: 0 }, self.shape.0 as u32 - 1);
        let name = format!("dequantize_{}", self.family);
        // SAFETY: the width was checked, and the caller vouches for the rows.
        unsafe { self.buffer.gpu.launch(&name, output.dtype, grid, &[&layout, &indices, &last_row, &to]) }
    }
}
