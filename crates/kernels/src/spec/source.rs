//! What a matrix is loaded from: runs of rows, as floats or as GGML blocks.

use std::ops::Range;

use candle_core::{
    DType, Device, Result, Tensor, bail,
    quantized::{GgmlDType, QTensor, ggml_file::qtensor_from_ggml},
};

/// The block formats that a matrix can hold.
pub const BLOCK_FORMATS: [GgmlDType; 10] = {
    use GgmlDType::*;
    [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K]
};

/// Converts a CPU tensor of floats, `[rows, columns]`, to blocks.
pub fn quantize(format: GgmlDType, rows: &Tensor) -> Result<Vec<u8>> {
    // candle quantizes a tensor's whole storage, even if the tensor is only a view of it.
    Ok(QTensor::quantize(&rows.force_contiguous()?, format)?.data()?.into_owned())
}

/// Converts blocks to an `f32` CPU tensor, `[rows, columns]`.
pub fn dequantize(format: GgmlDType, bytes: &[u8], num_columns: usize) -> Result<Tensor> {
    let num_rows = bytes.len() / format.type_size() * format.block_size() / num_columns;
    // A copy, since candle reads blocks in place and needs them aligned.
    let mut words = vec![0_u32; bytes.len().div_ceil(4)];
    let aligned = &mut bytemuck::cast_slice_mut(&mut words)[..bytes.len()];
    aligned.copy_from_slice(bytes);
    qtensor_from_ggml(format, aligned, vec![num_rows, num_columns], &Device::Cpu)?.dequantize(&Device::Cpu)
}

/// Reads a range of a part's rows. It may be called from several threads.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    /// As a CPU tensor of any float type.
    Floats(&'a (dyn Fn(Range<usize>) -> Result<Tensor> + Sync)),
    /// As the bytes of their blocks.
    Blocks(GgmlDType, &'a (dyn Fn(Range<usize>) -> Result<Vec<u8>> + Sync)),
}

/// Consecutive rows of a matrix.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub num_rows: usize,
    pub rows: Rows<'a>,
}

impl Part<'_> {
    fn format(&self) -> Option<GgmlDType> {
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
            if !BLOCK_FORMATS.contains(&format) || !num_columns.is_multiple_of(format.block_size()) {
                bail!("a matrix of {num_columns} columns cannot be held as {format:?}");
            }
        }
        Ok(parts.chunk_by(|a, b| a.format() == b.format()).map(|parts| Self { parts, num_columns }).collect())
    }

    /// `None` for floats.
    pub fn format(self) -> Option<GgmlDType> {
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
