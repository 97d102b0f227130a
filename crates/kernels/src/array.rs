//! Numbers on the device: activations, logits, and the small constants of a model.

use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor};

use crate::Backend;
#[cfg(feature = "cuda")]
use crate::cuda::{self, CardArray};

/// A matrix, or a vector, which counts as one row. Clones and [`rows`](Self::rows) share its memory, and the methods
/// that change an array change it for all of them.
#[derive(Clone)]
pub struct Array(Place);

#[derive(Clone)]
enum Place {
    Host(Tensor),
    #[cfg(feature = "cuda")]
    Card(CardArray),
}

/// A tensor on the CPU, as an array of the CPU backend.
impl From<Tensor> for Array {
    fn from(tensor: Tensor) -> Self {
        Self(Place::Host(tensor))
    }
}

#[cfg(feature = "cuda")]
impl From<CardArray> for Array {
    fn from(array: CardArray) -> Self {
        Self(Place::Card(array))
    }
}

impl Array {
    /// Copies a CPU tensor to the device.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn upload(backend: &Backend, tensor: &Tensor, dtype: DType) -> Result<Self> {
        let tensor = tensor.to_dtype(dtype)?.force_contiguous()?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            return CardArray::upload(gpu, &tensor).map(Self::from);
        }
        Ok(tensor.into())
    }

    /// Memory that holds nothing yet.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn unset(backend: &Backend, num_bytes: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            return CardArray::uninitialised(gpu, (1, num_bytes), DType::U8).map(Self::from);
        }
        Tensor::zeros(num_bytes, DType::U8, &Device::Cpu).map(Self::from)
    }

    /// The columns of both, in one array.
    pub fn beside(&self, other: &Self) -> Result<Self> {
        match &self.0 {
            Place::Host(tensor) => Tensor::cat(&[tensor, other.on_host()?], 1).map(Self::from),
            #[cfg(feature = "cuda")]
            Place::Card(array) => cuda::side_by_side(array, other.on_card()?).map(Self::from),
        }
    }

    /// Takes the numbers of an array of the same shape and type.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        match &self.0 {
            Place::Host(tensor) => tensor.slice_set(source.on_host()?, 0, 0),
            #[cfg(feature = "cuda")]
            Place::Card(array) => array.copy_from(source.on_card()?),
        }
    }

    /// Takes the numbers of a CPU tensor of the same shape and type.
    pub(crate) fn write(&self, source: &Tensor) -> Result<()> {
        match &self.0 {
            Place::Host(tensor) => tensor.slice_set(&source.contiguous()?, 0, 0),
            #[cfg(feature = "cuda")]
            Place::Card(array) => array.write(source),
        }
    }

    /// Joins each `count` neighbouring rows into one.
    pub fn join_rows(&self, count: usize) -> Result<Self> {
        let (num_rows, width) = self.dims();
        match &self.0 {
            Place::Host(tensor) => tensor.reshape((num_rows / count, count * width)).map(Self::from),
            #[cfg(feature = "cuda")]
            Place::Card(array) => array.clone().reshaped(num_rows / count, count * width).map(Self::from),
        }
    }

    /// As a CPU tensor. On a GPU this waits for all the work that is queued.
    pub fn download(&self) -> Result<Tensor> {
        match &self.0 {
            Place::Host(tensor) => Ok(tensor.clone()),
            #[cfg(feature = "cuda")]
            Place::Card(array) => array.download(),
        }
    }

    pub(crate) fn on_host(&self) -> Result<&Tensor> {
        match &self.0 {
            Place::Host(tensor) => Ok(tensor),
            #[cfg(feature = "cuda")]
            Place::Card(_) => Err(Error::msg("a CPU kernel got an array that is on a GPU")),
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_card(&self) -> Result<&CardArray> {
        match &self.0 {
            Place::Host(_) => Err(Error::msg("a CUDA kernel got an array that is on the CPU")),
            Place::Card(array) => Ok(array),
        }
    }

    /// The number of rows, and their width.
    pub fn dims(&self) -> (usize, usize) {
        match &self.0 {
            Place::Host(tensor) => match *tensor.dims() {
                [num_rows, width] => (num_rows, width),
                _ => (1, tensor.elem_count()),
            },
            #[cfg(feature = "cuda")]
            Place::Card(array) => (array.num_rows, array.width),
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.0 {
            Place::Host(tensor) => tensor.dtype(),
            #[cfg(feature = "cuda")]
            Place::Card(array) => array.dtype,
        }
    }

    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        match &self.0 {
            Place::Host(tensor) => tensor.narrow(0, rows.start, rows.len()).map(Self::from),
            #[cfg(feature = "cuda")]
            Place::Card(array) => array.rows(rows).map(Self::from),
        }
    }

    /// Converts from `f32`, or to it.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        match &self.0 {
            Place::Host(tensor) => tensor.to_dtype(dtype).map(Self::from),
            #[cfg(feature = "cuda")]
            Place::Card(array) => cuda::convert(array, dtype).map(Self::from),
        }
    }

    pub fn scale(&self, factor: f32) -> Result<()> {
        match &self.0 {
            _ if factor == 1.0 => Ok(()),
            Place::Host(tensor) => tensor.slice_set(&tensor.affine(factor.into(), 0.0)?, 0, 0),
            #[cfg(feature = "cuda")]
            Place::Card(array) => cuda::scale(array, factor),
        }
    }

    /// Adds the `f32` vector `shift` to each row, from `first_column`.
    pub fn shift(&self, first_column: usize, shift: &Self) -> Result<()> {
        let width = shift.dims().1;
        match &self.0 {
            Place::Host(tensor) => {
                let columns = tensor.narrow(1, first_column, width)?;
                tensor.slice_set(&columns.broadcast_add(shift.on_host()?)?, 1, first_column)
            }
            #[cfg(feature = "cuda")]
            Place::Card(array) => cuda::add_to_columns(
                array.view().columns(first_column..first_column + width)?,
                shift.on_card()?,
            ),
        }
    }

    /// Adds an array of the same shape.
    pub fn add(&self, other: &Self) -> Result<()> {
        match &self.0 {
            Place::Host(tensor) => tensor.slice_set(&(tensor + other.on_host()?)?, 0, 0),
            #[cfg(feature = "cuda")]
            Place::Card(array) if other.dtype() == DType::F32 => {
                cuda::add_to_columns(array.view(), other.on_card()?)
            }
            #[cfg(feature = "cuda")]
            Place::Card(_) => self.add(&other.to_dtype(DType::F32)?),
        }
    }

    /// `self * gains + offsets`, element by element, all `f32`. The terms are CPU tensors, which a CUDA graph cannot hold.
    pub fn multiply_add(&self, gains: &Tensor, offsets: &Tensor) -> Result<()> {
        match &self.0 {
            Place::Host(tensor) => tensor.slice_set(&((tensor * gains)? + offsets)?, 0, 0),
            #[cfg(feature = "cuda")]
            Place::Card(array) => cuda::multiply_add(array, gains, offsets),
        }
    }

    /// Sets the logits of the tokens from `first_token` on to -inf.
    pub fn forbid_from(&self, first_token: usize) -> Result<()> {
        let (num_rows, width) = self.dims();
        match &self.0 {
            _ if first_token >= width => Ok(()),
            Place::Host(tensor) => {
                let never = Tensor::full(f32::NEG_INFINITY, (num_rows, width - first_token), &Device::Cpu)?;
                tensor.slice_set(&never.contiguous()?, 1, first_token)
            }
            #[cfg(feature = "cuda")]
            Place::Card(array) => cuda::forbid_from(array, first_token),
        }
    }

    /// Sets those columns to the `f32` `[rows, columns]` `values`.
    pub fn set_columns(&self, columns: &Columns, values: &Self) -> Result<()> {
        if columns.end > self.dims().1 {
            return Err(Error::msg(format!("{} columns have no column {}", self.dims().1, columns.end - 1)));
        }
        match &self.0 {
            Place::Host(tensor) => {
                let indices = columns.indices.on_host()?.broadcast_as(values.dims())?.contiguous()?;
                tensor.scatter_set(&indices, values.on_host()?, 1)
            }
            // SAFETY: the columns were checked.
            #[cfg(feature = "cuda")]
            Place::Card(array) => unsafe {
                cuda::set_columns(array, columns.indices.on_card()?, values.on_card()?)
            },
        }
    }
}

/// Indices of columns, on the device.
pub struct Columns {
    indices: Array,
    /// Past the highest.
    end: usize,
}

impl Columns {
    pub fn new(backend: &Backend, indices: &[u32]) -> Result<Self> {
        Ok(Self {
            indices: Array::upload(backend, &Tensor::new(indices, &Device::Cpu)?, DType::U32)?,
            end: indices.iter().max().map_or(0, |&highest| highest as usize + 1),
        })
    }
}
