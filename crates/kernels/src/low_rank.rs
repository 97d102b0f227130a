//! An adapter's low-rank changes to a model's matrices.

use std::fmt;

use candle_core::{DType, Result, Tensor, bail};

use crate::{
    Backend, cpu,
    spec::{LowRankPart, LowRankShapes},
};

/// The changes of one adapter. The model gives each of its matrices a number, the same for every adapter.
pub struct LowRankSet {
    shapes: LowRankShapes,
    place: Place,
}

enum Place {
    Host(Vec<Option<LowRank>>),
    #[cfg(feature = "cuda")]
    Card(crate::cuda::FactorTable),
}

/// The change to one matrix on the CPU.
pub(crate) enum LowRank {
    Packed(cpu::PackedLowRank),
    Plain(Vec<LowRankPart>),
}

impl LowRankSet {
    /// Takes the parts for every matrix by its number, as CPU tensors of any float type, and holds them as `dtype`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(backend: &Backend, dtype: DType, mut matrices: Vec<Vec<LowRankPart>>) -> Result<Self> {
        matrices.iter_mut().for_each(|parts| parts.sort_by_key(|part| part.first_output));
        let shapes = LowRankShapes::of(&matrices)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            let table = crate::cuda::FactorTable::new(gpu, dtype, &matrices, shapes.clone())?;
            return Ok(Self { shapes, place: Place::Card(table) });
        }
        let change = |parts: &Vec<_>| (!parts.is_empty()).then(|| LowRank::new(dtype, parts)).transpose();
        let changes = matrices.iter().map(change).collect::<Result<_>>()?;
        Ok(Self { shapes, place: Place::Host(changes) })
    }

    /// The change to the matrix of that number and shape, if there is one.
    pub(crate) fn on_host(&self, matrix: usize, shape: (usize, usize)) -> Result<Option<&LowRank>> {
        self.shapes.check(matrix, shape)?;
        #[cfg_attr(not(feature = "cuda"), expect(irrefutable_let_patterns))]
        let Place::Host(changes) = &self.place else {
            bail!("a matrix on the CPU needs its adapter there too")
        };
        Ok(changes[matrix].as_ref())
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_card(&self) -> Result<&crate::cuda::FactorTable> {
        let Place::Card(table) = &self.place else { bail!("a matrix on a GPU needs its adapter there too") };
        Ok(table)
    }
}

impl fmt::Debug for LowRankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "changes to {} matrices", self.shapes.num_changed())
    }
}

impl LowRank {
    /// There are parts, and they ascend.
    fn new(dtype: DType, parts: &[LowRankPart]) -> Result<Self> {
        if parts[0].a.dim(1)?.is_multiple_of(2) {
            return cpu::PackedLowRank::new(dtype, parts).map(Self::Packed);
        }
        let exact = |tensor: &Tensor| tensor.to_dtype(DType::F32);
        let exact_part = |part: &LowRankPart| {
            let scale = part.scale.as_ref().map(exact).transpose()?;
            Ok(LowRankPart { first_output: part.first_output, a: exact(&part.a)?, b: exact(&part.b)?, scale })
        };
        parts.iter().map(exact_part).collect::<Result<_>>().map(Self::Plain)
    }
}
