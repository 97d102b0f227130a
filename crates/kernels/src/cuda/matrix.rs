//! Weight matrices on the card. A few rows go through our own kernels, which also apply the adapters, the bias and the
//! gate. More go through cuBLAS, and a second kernel applies those.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Result, bail};

use super::{
    CardArray, DeviceBatch, Gpu, Updates,
    array::View,
    blas, low_rank,
    memory::Purpose,
    pointwise::{self, gather},
    product::{BlockShape, Epilogue, Outputs},
    weights::Weight,
};
use crate::spec::{Activation, Segment};

/// The most elements that are dequantized at a time. Fewer would leave cuBLAS too few outputs to fill the card.
const SLAB_LEN: usize = 64 << 20;

pub(crate) struct DeviceMatrix {
    shape: (usize, usize),
    /// Each with its outputs.
    weights: Vec<(Range<usize>, Weight)>,
}

impl DeviceMatrix {
    pub fn load(gpu: &Arc<Gpu>, dtype: DType, segments: &[Segment]) -> Result<Self> {
        let (mut weights, mut num_rows) = (Vec::new(), 0);
        for &segment in segments {
            let weight = Weight::load(gpu, dtype, &[segment])?;
            match &weight {
                Weight::Floats(_) => gpu.load_kernels(&["gemv"], dtype)?,
                Weight::Blocks(blocks) => blocks.load_kernels(dtype)?,
            }
            weights.push((num_rows..num_rows + segment.num_rows(), weight));
            num_rows += segment.num_rows();
        }
        Ok(Self { shape: (num_rows, segments[0].num_columns), weights })
    }

    /// `output` has the format of `x`, or without a gate `f32`.
    pub fn project(
        &self,
        x: &CardArray,
        bias: Option<&CardArray>,
        updates: Updates,
        gate: Option<Activation>,
        output: View,
    ) -> Result<()> {
        x.operand((output.num_rows, self.shape.1), x.dtype)?;
        let reduced = low_rank::reduce(updates, self.shape, x)?;
        let epilogue = Epilogue {
            updates: reduced.as_ref().map(|reduced| reduced.updates),
            bias: bias.map_or(Ok(0), |bias| bias.operand((1, self.shape.0), DType::F32))?,
            gate,
        };
        // A gate needs both halves of the product in one kernel.
        let is_fused = self.weights.iter().all(|(_, weight)| suits_own_kernel(x, weight))
            && (gate.is_none() || self.weights.len() == 1);
        if is_fused {
            return self.weights.iter().try_for_each(|(outputs, weight)| {
                let to = if gate.is_some() { output } else { output.columns(outputs.clone())? };
                // SAFETY: the bias and the updates were checked against this matrix.
                unsafe { multiply_in_own_kernel(x, weight, outputs.start, epilogue, to) }
            });
        }

        let ungated = gate.map(|_| x.sibling(x.num_rows, self.shape.0, output.dtype)).transpose()?;
        let products = ungated.as_ref().map_or(output, CardArray::view);
        for (outputs, weight) in &self.weights {
            multiply(x, weight, products.columns(outputs.clone())?)?;
        }
        if let Some(reduced) = reduced {
            // SAFETY: as above.
            return unsafe {
                reduced.finish(x, products, &Outputs::new(x.view(), self.shape, 0, epilogue, output)?)
            };
        }
        if let Some(bias) = bias {
            pointwise::add_to_columns(products, bias)?;
        }
        match gate.zip(ungated.as_ref()) {
            Some((gate, ungated)) => pointwise::gate_into(gate, ungated, output),
            None => Ok(()),
        }
    }

    pub fn embed(&self, batch: &DeviceBatch, num_tokens: usize) -> Result<CardArray> {
        let [(_, weight)] = &self.weights[..] else {
            bail!("the rows of an embedding must share one format")
        };
        let (tokens, output) = (batch.tokens_below(num_tokens)?, batch.new_rows(self.shape.1, DType::F32)?);
        // SAFETY: the batch has a token for each of its rows.
        unsafe {
            match weight {
                Weight::Floats(weight) => gather(weight, tokens, &output)?,
                Weight::Blocks(weight) => weight.gather(tokens, &output)?,
            }
        }
        Ok(output)
    }
}

fn suits_own_kernel(x: &CardArray, weight: &Weight) -> bool {
    match weight {
        Weight::Floats(_) => {
            x.dtype != DType::F32 && x.width.is_multiple_of(8) && x.num_rows <= x.gpu().tiles().gemv_rows
        }
        Weight::Blocks(blocks) => blocks.suits(x.view()),
    }
}

/// `to = x * weightᵀ`, by whatever suits them.
fn multiply(x: &CardArray, weight: &Weight, to: View) -> Result<()> {
    match weight {
        // SAFETY: an empty epilogue fits every matrix.
        _ if suits_own_kernel(x, weight) => unsafe {
            multiply_in_own_kernel(x, weight, 0, Epilogue::default(), to)
        },
        Weight::Floats(weight) => blas::multiply(x.gpu(), x.view(), weight.view(), to),
        Weight::Blocks(blocks) => {
            let num_slabs = (to.width * x.width).div_ceil(SLAB_LEN);
            // Whole tiles of cuBLAS, which also keeps each slab's outputs aligned.
            let slab_rows = to.width.div_ceil(num_slabs).next_multiple_of(256);
            (0..to.width).step_by(slab_rows).try_for_each(|first| {
                let rows = first..to.width.min(first + slab_rows);
                let slab = x.temporary(Purpose::Scratch, (rows.len(), x.width), x.dtype)?;
                blocks.dequantize(rows.clone(), &slab)?;
                blas::multiply(x.gpu(), x.view(), slab.view(), to.columns(rows)?)
            })
        }
    }
}

/// # Safety
/// The kernel [suits](suits_own_kernel) them, and the epilogue fits the matrix in which `weight` starts at `first_output`.
unsafe fn multiply_in_own_kernel(
    x: &CardArray,
    weight: &Weight,
    first_output: usize,
    epilogue: Epilogue,
    to: View,
) -> Result<()> {
    let weight = match weight {
        // SAFETY: as the caller promises.
        Weight::Blocks(blocks) => return unsafe { blocks.multiply(x.view(), first_output, epilogue, to) },
        Weight::Floats(weight) => weight,
    };
    let (gpu, tiles, shape) = (x.gpu(), x.gpu().tiles(), (weight.num_rows, weight.width));
    let (from, outputs) =
        (weight.operand(shape, x.dtype)?, Outputs::new(x.view(), shape, first_output, epilogue, to)?);
    let block = BlockShape { matrix_rows: tiles.gemv_outputs, input_rows: x.num_rows.next_multiple_of(8) };
    let grid = block.grid(x.num_rows, weight.num_rows, tiles.gemv_warps);
    gpu.activity().weight_bytes += weight.num_bytes() as u64;
    // SAFETY: the shapes were checked, and the caller vouches for the rest.
    unsafe {
        gpu.launch(
            &format!("gemv_{}", block.name()),
            x.dtype,
            grid,
            &[&from, &x.address(), &(x.width as u32), &outputs],
        )
    }
}
