//! From a checkpoint's tensors to a matrix on the device, a few rows at a time.

use std::ops::Range;

use pavio_kernels::{Backend, Matrix, Part, Precision, Rows, quantize};

use super::{Encoding, Stored};
use crate::config::Module;

/// One matrix of the modules' weights, one under the other.
pub fn stack(
    backend: &Backend,
    precision: Precision,
    weights: &[(&Module, &Stored)],
) -> candle_core::Result<Matrix> {
    let readers = weights.iter().map(|&(module, stored)| {
        let (format, is_stored_so) = match stored.encoding {
            Encoding::Blocks(format) => (Some(format), true),
            _ => (module.block_format(precision), false),
        };
        let floats = move |rows: Range<usize>| stored.read(rows);
        let blocks = move |rows: Range<usize>| match format {
            Some(format) if !is_stored_so => quantize(format, &stored.read(rows)?),
            _ => stored.read_bytes(rows),
        };
        (stored.shape[0], format, floats, blocks)
    });
    let readers: Vec<_> = readers.collect();
    let parts = readers.iter().map(|(num_rows, format, floats, blocks)| Part {
        num_rows: *num_rows,
        rows: format.map_or(Rows::Floats(floats), |format| Rows::Blocks(format, blocks)),
    });
    Matrix::stack(backend, precision.dtype, weights[0].1.shape[1], &parts.collect::<Vec<_>>())
}
