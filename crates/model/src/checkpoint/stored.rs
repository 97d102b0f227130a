//! A tensor on disk, read a few rows at a time. Files are not mapped: mapped pages would count as resident beside
//! the packed weights, and a file that shrank would kill the process.

use std::{
    io::{Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
    sync::{Arc, Mutex},
};

use candle_core::{DType, Device, Result, Tensor, bail};
use pavio_kernels::{BlockFormat, dequantize};
use safetensors::Dtype;

/// About how many weights are held at once by whoever walks over a whole tensor.
const CHUNK_WEIGHTS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Floats(DType),
    Blocks(BlockFormat),
    /// One that is no weights by itself, such as the integers of a packed matrix.
    Other(Dtype),
}

impl Encoding {
    fn num_bytes(self, num_elements: usize) -> usize {
        match self {
            Self::Floats(dtype) => num_elements * dtype.size_in_bytes(),
            Self::Blocks(format) => num_elements / format.block_size() * format.type_size(),
            Self::Other(dtype) => num_elements * dtype.bitsize() / 8,
        }
    }
}

pub trait Data: Read + Seek + Send {}
impl<T: Read + Seek + Send> Data for T {}

/// Reads a range of bytes.
#[derive(Clone)]
pub struct Source(Arc<dyn Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync>);

impl Source {
    /// An open file, or its bytes.
    pub fn file(path: &Path, file: impl Data + 'static) -> Self {
        let (path, file) = (path.to_owned(), Mutex::new(file));
        Self(Arc::new(move |range| {
            let (mut bytes, mut file) =
                (vec![0; range.len()], file.lock().expect("nothing panics under this lock"));
            let read =
                file.seek(SeekFrom::Start(range.start as u64)).and_then(|_| file.read_exact(&mut bytes));
            read.map_err(|error| candle_core::Error::from(error).with_path(&path))?;
            Ok(bytes)
        }))
    }

    pub fn tensor(&self, offset: u64, shape: Vec<usize>, encoding: Encoding) -> Stored {
        Stored { shape, encoding, source: self.clone(), offset: offset as usize }
    }
}

#[derive(Clone)]
pub struct Stored {
    /// It has at least one dimension.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    pub(super) source: Source,
    pub(super) offset: usize,
}

impl Stored {
    /// A tensor whose rows `read` makes from those of others.
    pub(super) fn derived(
        shape: Vec<usize>,
        encoding: Encoding,
        read: impl Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let row_bytes = encoding.num_bytes(shape[1..].iter().product()).max(1);
        Source(Arc::new(move |bytes| read(bytes.start / row_bytes..bytes.end / row_bytes)))
            .tensor(0, shape, encoding)
    }

    /// [`derived`](Self::derived), where each row needs some of all that `load` gives. That is held until as many rows
    /// have been read as there are.
    pub(super) fn derived_from_whole<T: Send + Sync + 'static>(
        shape: Vec<usize>,
        encoding: Encoding,
        load: impl Fn() -> Result<T> + Send + Sync + 'static,
        read: impl Fn(&T, Range<usize>) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let (num_rows, held) = (shape[0], Mutex::new(None));
        Self::derived(shape, encoding, move |rows| {
            let mut held = held.lock().expect("nothing panics under this lock");
            let (whole, num_unread) =
                held.take().map_or_else(|| Result::Ok((Arc::new(load()?), num_rows)), Ok)?;
            *held = (num_unread > rows.len()).then(|| (whole.clone(), num_unread - rows.len()));
            drop(held);
            read(&whole, rows)
        })
    }

    /// Its rows `order(0..num_rows)`, which lie close together where their numbers do.
    pub(super) fn reordered(
        self,
        num_rows: usize,
        order: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        Self::derived([&[num_rows], &self.shape[1..]].concat(), self.encoding, move |rows| {
            let (rows, row_bytes) = (Vec::from_iter(rows.map(&order)), self.row_bytes());
            let Some((&first, &last)) = rows.iter().min().zip(rows.iter().max()) else {
                return Ok(Vec::new());
            };
            let bytes = self.read_bytes(first..last + 1)?;
            Ok(Vec::from_iter(rows.iter().map(|row| &bytes[(row - first) * row_bytes..][..row_bytes]))
                .concat())
        })
    }

    /// One index of the first dimension, which is dropped. There are at least two.
    pub(super) fn item(&self, index: usize) -> Self {
        Self { shape: self.shape[1..].into(), ..self.rows(index..index + 1) }
    }

    pub fn row_bytes(&self) -> usize {
        self.encoding.num_bytes(self.shape[1..].iter().product())
    }

    /// A range of the first dimension, as a tensor of its own.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (shape, skipped) = ([&[rows.len()], &self.shape[1..]].concat(), rows.start * self.row_bytes());
        Self { shape, offset: self.offset + skipped, ..self.clone() }
    }

    /// Its rows, in runs that are small enough to hold.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (num_rows, row) = (self.shape[0], self.shape[1..].iter().product::<usize>());
        let step = CHUNK_WEIGHTS.div_ceil(row.max(1));
        (0..num_rows).step_by(step).map(move |first| first..num_rows.min(first + step))
    }

    /// A range of the first dimension, as it is encoded.
    pub fn read_bytes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        (self.source.0)(
            self.offset + rows.start * self.row_bytes()..self.offset + rows.end * self.row_bytes(),
        )
    }

    pub(crate) fn read_all_bytes(&self) -> Result<Vec<u8>> {
        self.read_bytes(0..self.shape[0])
    }

    /// A range of the first dimension, as floats on the CPU.
    pub fn read(&self, rows: Range<usize>) -> Result<Tensor> {
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        let bytes = &self.read_bytes(rows)?;
        match &self.encoding {
            Encoding::Floats(dtype) => Tensor::from_raw_buffer(bytes, *dtype, &shape, &Device::Cpu),
            Encoding::Blocks(format) => dequantize(*format, bytes, shape[shape.len() - 1])?.reshape(shape),
            Encoding::Other(name) => bail!("a tensor is stored as {name}"),
        }
    }

    /// All of it, as `f32`.
    pub fn read_all(&self) -> Result<Tensor> {
        self.read(0..self.shape[0])?.to_dtype(DType::F32)
    }

    /// Whether both hold the same numbers.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        if self.shape != other.shape {
            return Ok(false);
        }
        for rows in self.chunks() {
            let values =
                |it: &Self| it.read(rows.clone())?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
            let is_same = match self.encoding == other.encoding {
                true => self.read_bytes(rows.clone())? == other.read_bytes(rows.clone())?,
                false => values(self)? == values(other)?,
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether a tensor has neither a NaN nor an infinity.
pub fn is_finite(tensor: &Tensor) -> Result<bool> {
    // Zero times either is NaN, which a sum keeps.
    Ok(tensor.to_dtype(DType::F32)?.affine(0.0, 0.0)?.sum_all()?.to_scalar::<f32>()? == 0.0)
}
