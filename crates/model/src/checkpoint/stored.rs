//! A tensor on disk, read a few rows at a time. Files are not mapped: mapped pages would count as resident beside
//! the packed weights, and a file that shrank would kill the process.

use std::{
    io::{Read, Seek, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use candle_core::{DType, Device, Result, Tensor, bail};
use pavio_kernels::{GgmlDType, dequantize};

/// About how many weights are held at once by whoever walks over a whole tensor.
const CHUNK_WEIGHTS: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Encoding {
    Floats(DType),
    Blocks(GgmlDType),
    /// One that Pavio cannot read, by its name.
    Other(String),
}

pub trait Data: Read + Seek + Send {}
impl<T: Read + Seek + Send> Data for T {}

/// An open file, or its bytes.
pub struct DataFile {
    path: PathBuf,
    file: Mutex<Box<dyn Data>>,
}

impl DataFile {
    pub fn new(path: &Path, file: impl Data + 'static) -> Arc<Self> {
        Arc::new(Self { path: path.to_owned(), file: Mutex::new(Box::new(file)) })
    }
}

#[derive(Clone)]
pub struct Stored {
    /// It has at least one dimension.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    pub(super) file: Arc<DataFile>,
    pub(super) offset: u64,
    /// The head size, if the file interleaves the two halves of each head's rows. Reading undoes it.
    pub(super) interleaved: Option<usize>,
}

impl Stored {
    pub fn row_bytes(&self) -> usize {
        let row = self.shape[1..].iter().product::<usize>();
        match self.encoding {
            Encoding::Floats(dtype) => row * dtype.size_in_bytes(),
            Encoding::Blocks(format) => row / format.block_size() * format.type_size(),
            Encoding::Other(_) => 0,
        }
    }

    /// A range of the first dimension, as a tensor of its own.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (shape, skipped) = ([&[rows.len()], &self.shape[1..]].concat(), rows.start * self.row_bytes());
        Self { shape, offset: self.offset + skipped as u64, ..self.clone() }
    }

    /// Its rows, in runs that are small enough to hold.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (num_rows, row) = (self.shape[0], self.shape[1..].iter().product::<usize>());
        let step = CHUNK_WEIGHTS.div_ceil(row.max(1));
        (0..num_rows).step_by(step).map(move |first| first..num_rows.min(first + step))
    }

    /// A range of the first dimension, as it is encoded.
    pub fn read_bytes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let Some(head) = self.interleaved else { return self.read_in_order(rows) };
        let first = rows.start / head * head;
        let (whole_heads, row_bytes) =
            (self.read_in_order(first..rows.end.next_multiple_of(head))?, self.row_bytes());
        let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
        for row in rows {
            let (within, half) = (row % head, head / 2);
            let stored = row - within + 2 * (within % half) + within / half;
            bytes.extend_from_slice(&whole_heads[(stored - first) * row_bytes..][..row_bytes]);
        }
        Ok(bytes)
    }

    fn read_in_order(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; rows.len() * self.row_bytes()];
        let start = SeekFrom::Start(self.offset + (rows.start * self.row_bytes()) as u64);
        let mut file = self.file.file.lock().expect("nothing panics under this lock");
        let read = file.seek(start).and_then(|_| file.read_exact(&mut bytes));
        read.map_err(|error| candle_core::Error::from(error).with_path(&self.file.path))?;
        Ok(bytes)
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
