//! Weight matrices on the card. Floats go through our own kernel for a few rows and cuBLAS for more, and blocks
//! through candle's quantized matmul.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use candle_core::{
    DType, Module, Result, Tensor, bail,
    quantized::{QMatMul, cuda::MATRIX_ROW_PADDING},
};

use super::{
    DeviceBatch, DeviceLowRank, blas, gemv,
    gpu::{Gpu, address},
    low_rank,
    pointwise::{gather, scale_and_shift},
    view::View,
    weights::Weight,
};
use crate::{Activation, source::Segment};

pub(crate) struct DeviceMatrix {
    gpu: Arc<Gpu>,
    num_rows: usize,
    /// Each with its outputs.
    weights: Vec<(Range<usize>, Weight)>,
}

impl DeviceMatrix {
    pub fn load(gpu: &Arc<Gpu>, dtype: DType, segments: &[Segment]) -> Result<Self> {
        let (mut weights, mut num_rows) = (Vec::new(), 0);
        for &segment in segments {
            weights.push((num_rows..num_rows + segment.num_rows(), Weight::load(gpu, dtype, segment)?));
            num_rows += segment.num_rows();
        }
        Ok(Self { gpu: gpu.clone(), num_rows, weights })
    }

    /// `dtype` is that of `x`, or `f32`.
    pub fn project(
        &self,
        x: &Tensor,
        bias: Option<&Tensor>,
        updates: &[(Range<usize>, &DeviceLowRank)],
        dtype: DType,
    ) -> Result<Tensor> {
        let bias = bias.map(View::of).transpose()?;
        if updates.is_empty() {
            return self.multiply(x, bias, dtype);
        }
        // An update's scale leaves the bias alone.
        let output = self.multiply(x, None, dtype)?;
        low_rank::apply(&self.gpu, updates, x, &output)?;
        if bias.is_some() {
            scale_and_shift(&self.gpu, View::of(&output)?, None, bias, View::of(&output)?)?;
        }
        Ok(output)
    }

    /// The product and its gate, if one kernel can do both.
    pub fn try_project_gated(
        &self,
        activation: Activation,
        x: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let [(_, Weight::Floats(weight))] = &self.weights[..] else { return Ok(None) };
        let (x, weight, bias) = (View::of(x)?, View::of(weight)?, bias.map(View::of).transpose()?);
        if !gemv::suits(&self.gpu, x, weight) {
            return Ok(None);
        }
        let output = self.gpu.uninitialised((x.num_rows, self.num_rows / 2), x.dtype)?;
        gemv::multiply(&self.gpu, x, weight, bias, Some(activation), View::of(&output)?)?;
        Ok(Some(output))
    }

    fn multiply(&self, x: &Tensor, bias: Option<View>, dtype: DType) -> Result<Tensor> {
        let gpu = &*self.gpu;
        if let ([(_, Weight::Blocks(weight))], None) = (&self.weights[..], bias)
            && self.num_rows.is_multiple_of(2)
        {
            return self.multiply_blocks(x, weight, dtype);
        }
        let whole = gpu.uninitialised((x.dim(0)?, self.num_rows), dtype)?;
        for (outputs, weight) in &self.weights {
            let output = View::of(&whole)?.columns(outputs.clone())?;
            let bias = bias.map(|bias| bias.columns(outputs.clone())).transpose()?;
            match weight {
                Weight::Floats(weight) => {
                    let (x, weight) = (View::of(x)?, View::of(weight)?);
                    if gemv::suits(gpu, x, weight) {
                        gemv::multiply(gpu, x, weight, bias, None, output)?;
                        continue;
                    }
                    blas::multiply(gpu, x, weight, 0.0, output)?;
                    if bias.is_some() {
                        scale_and_shift(gpu, output, None, bias, output)?;
                    }
                }
                Weight::Blocks(weight) => {
                    let product = self.multiply_blocks(x, weight, dtype)?;
                    scale_and_shift(gpu, View::of(&product)?.columns(0..outputs.len())?, None, bias, output)?;
                }
            }
        }
        Ok(whole)
    }

    fn multiply_blocks(&self, x: &Tensor, weight: &QMatMul, dtype: DType) -> Result<Tensor> {
        self.gpu.quantized_scratch.note_use(x.dim(0)?, x.dim(1)?);
        self.gpu.activity().kernel_launches += 1;
        self.gpu.activity().allocations += 1;
        weight.forward(&x.to_dtype(dtype)?)
    }

    pub fn embed(&self, batch: &DeviceBatch) -> Result<Tensor> {
        // SAFETY: the batch checks its tokens.
        unsafe { self.rows(&batch.tokens_below(self.num_rows)?) }
    }

    pub fn embed_tokens(&self, tokens: &[u32]) -> Result<Tensor> {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.num_rows) {
            bail!("token {token} lies outside the vocabulary of {}", self.num_rows);
        }
        let on_card = self.gpu.uninitialised(tokens.len(), DType::U32)?;
        self.gpu.upload(tokens, &on_card, 0)?;
        // SAFETY: they were checked.
        unsafe { self.rows(&on_card) }
    }

    /// # Safety
    /// Every token names a row.
    unsafe fn rows(&self, tokens: &Tensor) -> Result<Tensor> {
        let [(_, weight)] = &self.weights[..] else {
            bail!("the rows of an embedding must share one format")
        };
        match weight {
            // SAFETY: as the caller promises.
            Weight::Floats(weight) => unsafe {
                gather(&self.gpu, weight, address(tokens)?, tokens.elem_count(), DType::F32)
            },
            Weight::Blocks(weight) => {
                self.gpu.activity().kernel_launches += 1;
                self.gpu.activity().allocations += 1;
                weight.embedding(tokens)?.to_dtype(DType::F32)
            }
        }
    }
}

/// Follows the two scratch buffers of candle's quantized matmuls. Each moves when it grows, and a graph captured
/// before that would write to freed memory.
#[derive(Default)]
pub(super) struct QuantizedScratch {
    /// The largest input so far of up to 8 rows, and of more.
    largest: [AtomicUsize; 2],
    num_moves: AtomicUsize,
}

impl QuantizedScratch {
    fn note_use(&self, num_rows: usize, width: usize) {
        let len = num_rows * width.next_multiple_of(MATRIX_ROW_PADDING);
        if self.largest[usize::from(num_rows > 8)].fetch_max(len, Relaxed) < len {
            self.num_moves.fetch_add(1, Relaxed);
        }
    }

    pub fn num_moves(&self) -> usize {
        self.num_moves.load(Relaxed)
    }
}
