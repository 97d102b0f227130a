//! From a checkpoint's tensors to matrices on the device, a few rows at a time.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pavio_kernels::{
    Backend, BlockFormat, ExpertParts, Experts, Matrix, Mixture, Part, Precision, Rows, quantize,
};

use super::{Encoding, Stored};
use crate::config::Module;

/// Modules that are stacked into one matrix, each with its weight.
pub type Stacked<'a> = Vec<(&'a Module, &'a Stored)>;

type Read<'a, T> = Box<dyn Fn(Range<usize>) -> Result<T> + Sync + 'a>;

/// Reads a module's rows in the format that they are held in.
enum Reader<'a> {
    Floats(Read<'a, Tensor>),
    Blocks(BlockFormat, Read<'a, Vec<u8>>),
}

/// The readers of stacked modules, each with its number of rows.
struct Readers<'a>(Vec<(usize, Reader<'a>)>);

impl<'a> Readers<'a> {
    fn new(precision: Precision, weights: &[(&Module, &'a Stored)]) -> Self {
        let reader =
            |module: &Module, stored: &'a Stored| match (&stored.encoding, module.block_format(precision)) {
                (Encoding::Blocks(format), _) => {
                    Reader::Blocks(*format, Box::new(|rows| stored.read_bytes(rows)))
                }
                (_, Some(format)) => {
                    Reader::Blocks(format, Box::new(move |rows| quantize(format, &stored.read(rows)?)))
                }
                (_, None) => Reader::Floats(Box::new(|rows| stored.read(rows))),
            };
        Self(weights.iter().map(|&(module, stored)| (stored.shape[0], reader(module, stored))).collect())
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let parts = self.0.iter().map(|(num_rows, reader)| {
            let rows = match reader {
                Reader::Floats(read) => Rows::Floats(read),
                Reader::Blocks(format, read) => Rows::Blocks(*format, read),
            };
            Part { num_rows: *num_rows, rows }
        });
        parts.collect()
    }
}

/// One matrix of the modules' weights, one under the other.
pub fn stack(backend: &Backend, precision: Precision, weights: &[(&Module, &Stored)]) -> Result<Matrix> {
    Matrix::stack(backend, precision.dtype, weights[0].1.shape[1], &Readers::new(precision, weights).parts())
}

/// Takes each expert's `gate | up` and its `down`.
pub fn stack_experts(
    backend: &Backend,
    precision: Precision,
    mixture: Mixture,
    hidden_size: usize,
    experts: &[[Stacked; 2]],
) -> Result<Experts> {
    let readers = experts.iter().map(|both| both.each_ref().map(|weights| Readers::new(precision, weights)));
    let readers: Vec<_> = readers.collect();
    let parts =
        readers.iter().map(|[gate_up, down]| ExpertParts { gate_up: gate_up.parts(), down: down.parts() });
    Experts::load(backend, precision.dtype, mixture, hidden_size, &parts.collect::<Vec<_>>())
}
