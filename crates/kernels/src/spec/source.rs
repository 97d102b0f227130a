//! What a matrix is loaded from: runs of rows, as floats or as GGML blocks.

use std::ops::Range;

use candle_core::{
    DType, Device, Result, Tensor, bail,
    quantized::{GgmlDType, QTensor, ggml_file::qtensor_from_ggml},
};

use super::{
    BlockFormat,
    ggml::{Format, with_format},
};

/// candle's name for a format that it has.
fn in_candle(format: BlockFormat) -> Option<GgmlDType> {
    Some(match format {
        BlockFormat::Q8_0 => GgmlDType::Q8_0,
        BlockFormat::Q4_0 => GgmlDType::Q4_0,
        BlockFormat::Q4_1 => GgmlDType::Q4_1,
        BlockFormat::Q5_0 => GgmlDType::Q5_0,
        BlockFormat::Q5_1 => GgmlDType::Q5_1,
        BlockFormat::Q2K => GgmlDType::Q2K,
        BlockFormat::Q3K => GgmlDType::Q3K,
        BlockFormat::Q4K => GgmlDType::Q4K,
        BlockFormat::Q5K => GgmlDType::Q5K,
        BlockFormat::Q6K => GgmlDType::Q6K,
        _ => return None,
    })
}

/// Converts a CPU tensor of floats, `[rows, columns]`, to blocks of a format without a table.
pub fn quantize(format: BlockFormat, rows: &Tensor) -> Result<Vec<u8>> {
    let Some(format) = in_candle(format) else { bail!("{format} can only be read") };
    // candle quantizes a tensor's whole storage, even if the tensor is only a view of it.
    Ok(QTensor::quantize(&rows.force_contiguous()?, format)?.data()?.into_owned())
}

/// Converts blocks to an `f32` CPU tensor, `[rows, columns]`.
pub fn dequantize(format: BlockFormat, bytes: &[u8], num_columns: usize) -> Result<Tensor> {
    let shape = vec![bytes.len() / format.type_size() * format.block_size() / num_columns, num_columns];
    let Some(format) = in_candle(format) else {
        let weights: Vec<_> =
            with_format!(format, F => bytes.chunks_exact(F::BYTES).flat_map(F::dequantize).collect());
        return Tensor::from_vec(weights, shape, &Device::Cpu);
    };
    // A copy, since candle reads blocks in place and needs them aligned.
    let mut words = vec![0_u32; bytes.len().div_ceil(4)];
    let aligned = &mut bytemuck::cast_slice_mut(&mut words)[..bytes.len()];
    aligned.copy_from_slice(bytes);
    qtensor_from_ggml(format, aligned, shape, &Device::Cpu)?.dequantize(&Device::Cpu)
}

/// Reads a range of a part's rows. It may be called from several threads.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    /// As a CPU tensor of any float type.
    Floats(&'a (dyn Fn(Range<usize>) -> Result<Tensor> + Sync)),
    /// As the bytes of their blocks.
    Blocks(BlockFormat, &'a (dyn Fn(Range<usize>) -> Result<Vec<u8>> + Sync)),
}

/// Consecutive rows of a matrix.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub num_rows: usize,
    pub rows: Rows<'a>,
}

impl Part<'_> {
    fn format(&self) -> Option<BlockFormat> {
        match self.rows {
            Rows::Floats(_) => None,
            Rows::Blocks(format, _) => Some(format),
        }
    }
}

/// Neighbouring parts of one format, read as one.
#[derive(Clone, Copy)]
pub(crate) struct Segment<'a> {
    parts: &'a [Part<'a>],
    pub num_columns: usize,
}

impl<'a> Segment<'a> {
    pub fn split(parts: &'a [Part<'a>], num_columns: usize) -> Result<Vec<Self>> {
        for format in parts.iter().filter_map(Part::format) {
            if !num_columns.is_multiple_of(format.block_size()) {
                bail!("a matrix of {num_columns} columns cannot be held as {format:?}");
            }
        }
        Ok(parts.chunk_by(|a, b| a.format() == b.format()).map(|parts| Self { parts, num_columns }).collect())
    }

    /// `None` for floats.
    pub fn format(self) -> Option<BlockFormat> {
        self.parts[0].format()
    }

    pub fn num_rows(self) -> usize {
        self.parts.iter().map(|part| part.num_rows).sum()
    }

    /// The parts that hold some of `rows`, each with its own numbers for them.
    fn pieces(self, rows: Range<usize>) -> impl Iterator<Item = (Rows<'a>, Range<usize>)> {
        let pieces = self.parts.iter().scan(0, move |first, part| {
            let within = |row: usize| row.saturating_sub(*first).min(part.num_rows);
            let piece = (part.rows, within(rows.start)..within(rows.end));
            *first += part.num_rows;
            Some(piece)
        });
        pieces.filter(|piece| !piece.1.is_empty())
    }

    /// Rows of a segment of floats, as a CPU tensor.
    pub fn floats(self, rows: Range<usize>, dtype: DType) -> Result<Tensor> {
        let pieces = self.pieces(rows).map(|(source, rows)| {
            let Rows::Floats(read) = source else { bail!("blocks were read as floats") };
            read(rows.clone())?.to_dtype(dtype)?.reshape((rows.len(), self.num_columns))
        });
        Tensor::cat(&pieces.collect::<Result<Vec<_>>>()?, 0)
    }

    /// Rows of a segment of blocks.
    pub fn blocks(self, rows: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for (source, rows) in self.pieces(rows) {
            let Rows::Blocks(format, read) = source else { bail!("floats were read as blocks") };
            let piece = read(rows.clone())?;
            if piece.len() != rows.len() * self.num_columns / format.block_size() * format.type_size() {
                bail!("{} bytes are not {} rows of {format:?}", piece.len(), rows.len());
            }
            bytes.extend(piece);
        }
        Ok(bytes)
    }
}
