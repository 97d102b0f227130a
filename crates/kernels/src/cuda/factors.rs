//! Adapters' low-rank factors on the card.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Result, Tensor, bail};

use super::{Gpu, gpu::Address, memory::Buffer};
use crate::spec::{LowRankPart, LowRankShapes};

/// The stacked parts of a matrix. The input of the gated delta rule has the most.
pub(super) const MAX_PARTS: usize = 4;
pub(super) const MAX_RANK: usize = 1024;
/// A block of `low_rank_reduce` takes this many ranks, and ranks are padded to it.
const RANK_STEP: usize = 8;

/// `Factors` in the kernels: an adapter's change to one matrix, or all zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Factors {
    /// `[parts, rank, inputs]`
    a: Address,
    /// `[outputs, rank]`, with zeros for the outputs between parts.
    b: Address,
    /// `f32` `[outputs]`, or 0.
    scale: Address,
    rank: u32,
    num_ranks: u32,
    /// The outputs at which they start. Past every output if there is none.
    later_parts: [u32; MAX_PARTS - 1],
    num_outputs: u32,
}

/// One allocation: the [`Factors`] for each matrix by its number, and then the numbers that they point to.
pub(crate) struct FactorTable {
    buffer: Buffer,
    dtype: DType,
    shapes: LowRankShapes,
}

/// A matrix's parts as [`Factors`] lays them out: `a`, `b`, and the scale if there is one.
fn dense_factors(parts: &[LowRankPart], rank: usize, dtype: DType) -> Result<Vec<Tensor>> {
    let (mut a, mut b, mut scales, mut num_outputs) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let ones = |len: usize| Tensor::ones(len, DType::F32, &Device::Cpu);
    for part in parts {
        let ((width, own_rank), gap) = (part.b.dims2()?, part.first_output - num_outputs);
        a.push(part.a.to_dtype(dtype)?.pad_with_zeros(0, 0, rank - own_rank)?);
        b.push(part.b.to_dtype(dtype)?.pad_with_zeros(1, 0, rank - own_rank)?.pad_with_zeros(0, gap, 0)?);
        scales.push(ones(gap)?);
        scales.push(part.scale.as_ref().map_or_else(|| ones(width), |scale| scale.to_dtype(DType::F32))?);
        num_outputs += gap + width;
    }
    let mut tensors = vec![Tensor::cat(&a, 0)?, Tensor::cat(&b, 0)?];
    if parts.iter().any(|part| part.scale.is_some()) {
        tensors.push(Tensor::cat(&scales, 0)?);
    }
    Ok(tensors)
}

impl FactorTable {
    /// Each matrix's parts ascend, and have those shapes.
    pub fn new(
        gpu: &Arc<Gpu>,
        dtype: DType,
        matrices: &[Vec<LowRankPart>],
        shapes: LowRankShapes,
    ) -> Result<Self> {
        let mut table = vec![Factors::zeroed(); matrices.len()];
        let (mut placed, mut len) = (Vec::new(), size_of_val(&table[..]));
        for (parts, factors) in matrices.iter().zip(&mut table).filter(|(parts, _)| !parts.is_empty()) {
            let rank = parts.iter().fold(0, |most, part| part.a.dims()[0].max(most));
            if rank > MAX_RANK || parts.len() > MAX_PARTS {
                bail!(
                    "a GPU takes adapters of rank {MAX_RANK} at most, in {MAX_PARTS} parts of a matrix, and this has \
                     rank {rank} in {}; merge it into its base with merge_and_unload",
                    parts.len()
                );
            }
            let rank = rank.next_multiple_of(RANK_STEP);
            let tensors = dense_factors(parts, rank, dtype)?;
            (factors.rank, factors.num_ranks) = (rank as u32, (parts.len() * rank) as u32);
            factors.num_outputs = tensors[1].dim(0)? as u32;
            factors.later_parts =
                [1, 2, 3].map(|at| parts.get(at).map_or(u32::MAX, |it| it.first_output as u32));
            for (tensor, place) in
                tensors.into_iter().zip([&mut factors.a, &mut factors.b, &mut factors.scale])
            {
                let offset = len.next_multiple_of(256);
                (*place, len) =
                    (offset as Address, offset + tensor.elem_count() * tensor.dtype().size_in_bytes());
                placed.push((offset, tensor));
            }
        }

        let buffer = Buffer::new(gpu, len)?;
        placed.iter().try_for_each(|(offset, tensor)| buffer.write_tensor(*offset, tensor))?;
        let offsets = table.iter_mut().flat_map(|it| [&mut it.a, &mut it.b, &mut it.scale]);
        offsets.filter(|offset| **offset != 0).for_each(|offset| *offset += buffer.address);
        buffer.write(0, bytemuck::cast_slice(&table))?;
        Ok(Self { buffer, dtype, shapes })
    }

    pub(super) fn address(&self) -> Address {
        self.buffer.address
    }

    pub(super) fn num_bytes(&self) -> usize {
        self.buffer.len
    }
}

/// A matrix that adapters may change, as its products found it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Adaptable {
    pub number: usize,
    /// More than 1 for experts, whose matrices have the numbers that follow.
    pub num_matrices: usize,
    pub shape: (usize, usize),
    pub dtype: DType,
}

impl Adaptable {
    /// Whether the kernels may read this adapter's factors for it.
    pub fn check(self, table: &FactorTable) -> Result<()> {
        (self.number..self.number + self.num_matrices)
            .try_for_each(|number| table.shapes.check(number, self.shape))?;
        match table.dtype {
            dtype if dtype == self.dtype => Ok(()),
            dtype => bail!("an adapter in {dtype:?} does not fit a matrix in {:?}", self.dtype),
        }
    }
}
