//! What a server checks before it listens: a few cases of each kernel that its model uses, with its own tile sizes.

use std::cell::Cell;

use candle_core::{Error, Result};

use super::{Trial, attention, delta, experts, pointwise, products, sampling, steps};
use crate::{Backend, BlockFormat, DeltaHeads, Heads, Precision, Routing};

/// What decides which kernels a model runs.
pub struct Served {
    pub precision: Precision,
    /// Those of its layers of attention.
    pub shapes: Vec<Heads>,
    /// If it has recurrent layers.
    pub delta_heads: Option<DeltaHeads>,
    /// If it has experts.
    pub routing: Option<Routing>,
    /// Those of its quantized matrices.
    pub formats: Vec<BlockFormat>,
}

/// Gives the number of comparisons. The error names the kernel, and the first case that it got wrong.
pub fn before_serving(gpu: &Backend, served: &Served) -> Result<usize> {
    let trial = Trial { gpu, is_small: true, passed: Cell::default() };
    let check = |kernel: &str, result: Result<()>| {
        result.map_err(|error| Error::Msg(format!("the kernel for {kernel} is wrong on this card: {error}")))
    };
    let Served { precision, shapes, delta_heads, routing, formats } = served;
    // Each relies only on those before it, so the first to fail is the one at fault.
    check("embeddings", products::served_embeddings(&trial, precision.dtype))?;
    check("norms and gates", pointwise::served(&trial, precision.dtype))?;
    check("products of floats", products::served(&trial, precision.dtype, None))?;
    for &format in formats {
        check(
            &format!("products of {format:?} blocks"),
            products::served(&trial, precision.dtype, Some(format)),
        )?;
    }
    check("low-rank updates", products::served_low_rank(&trial, precision.dtype))?;
    if let Some(routing) = routing {
        check("mixtures of experts", experts::served(&trial, precision.dtype, *routing, formats))?;
    }
    shapes.iter().try_for_each(|&heads| check("attention", attention::served(&trial, *precision, heads)))?;
    if let Some(heads) = delta_heads {
        check("the gated delta rule", delta::served(&trial, precision.dtype, *heads))?;
    }
    check("sampling and logprobs", sampling::served(&trial))?;
    check("graph replay", steps::served(&trial, precision.dtype))?;
    Ok(trial.passed.get().num_comparisons)
}
