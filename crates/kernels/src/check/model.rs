//! A decoder of random weights, which uses every operation of a step.

use candle_core::{Error, Result, Tensor};

use super::{random, rope};
use crate::{
    Activation, Backend, Batch, Heads, KvLayer, Matrix, Precision, RmsNorm, Rope, Runner, StagedBatch,
};

/// The sizes of a Llama.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub num_layers: usize,
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: Heads,
}

impl Shape {
    /// A layer's matrices, as `(outputs, inputs)`: QKV, the attention's output, gate and up, and down.
    pub fn matrices(self) -> [(usize, usize); 4] {
        let Self { width, mlp_width, heads, .. } = self;
        [
            (heads.qkv_width(), width),
            (width, heads.num_query * heads.dim),
            (2 * mlp_width, width),
            (width, mlp_width),
        ]
    }
}

pub(super) struct Model {
    backend: Backend,
    /// Also the head.
    embedding: Matrix,
    norm: RmsNorm,
    rope: Rope,
    /// The matrices are those of [`Shape::matrices`].
    pub layers: Vec<([Matrix; 4], KvLayer)>,
}

impl Model {
    pub fn new(backend: &Backend, precision: Precision, shape: Shape, num_blocks: usize) -> Result<Self> {
        let matrix = |seed: usize, (num_outputs, num_inputs): (usize, usize)| {
            Matrix::load(backend, precision, (num_outputs, num_inputs), &|rows| {
                random((seed << 32 | rows.start) as u64, &[rows.len(), num_inputs])?
                    / (num_inputs as f64).sqrt()
            })
        };
        let layer = |index: usize| {
            let [qkv, output, gate_up, down] =
                std::array::from_fn(|at| matrix(1 + 4 * index + at, shape.matrices()[at]));
            Ok(([qkv?, output?, gate_up?, down?], KvLayer::new(backend, precision, shape.heads, num_blocks)?))
        };
        Ok(Self {
            backend: backend.clone(),
            embedding: matrix(0, (shape.vocabulary, shape.width))?,
            norm: RmsNorm::new(backend, precision, &random(0, &[shape.width])?, 1e-6)?,
            rope: rope(backend, shape.heads.dim, num_blocks * crate::BLOCK_SIZE)?,
            layers: (0..shape.num_layers).map(layer).collect::<Result<_>>()?,
        })
    }

    pub fn run(&mut self, runner: &mut Runner, batch: &Batch) -> Result<Tensor> {
        logits(runner.run(batch, &mut |batch| self.forward(batch).map(Some))?)
    }

    fn forward(&mut self, batch: &StagedBatch) -> Result<Tensor> {
        let (mut hidden, mut delta) = (self.embedding.embed(batch)?, None);
        for ([qkv, output, gate_up, down], cache) in &mut self.layers {
            let qkv = qkv.project(&self.norm.add_and_apply(&mut hidden, delta.as_ref())?)?;
            let attended = output.project(&cache.write_and_attend(&qkv, &self.rope, None, batch)?)?;
            let normed = self.norm.add_and_apply(&mut hidden, Some(&attended))?;
            delta = Some(down.project(&gate_up.project_gated(
                &self.backend,
                Activation::Silu,
                &normed,
                &[],
            )?)?);
        }
        let normed = self.norm.add_and_apply(&mut hidden, delta.as_ref())?;
        self.embedding.project_to_f32(&batch.keep_logit_rows(&normed)?)
    }
}

/// The result of a step that asked for logits.
pub(super) fn logits(result: Option<Tensor>) -> Result<Tensor> {
    result.ok_or_else(|| Error::msg("a step gave no logits"))
}
