//! A decoder of random weights, which uses every operation of a step.

use std::sync::Arc;

use candle_core::{Error, Result};

use super::{random, rope};
use crate::{
    Activation, Array, Attention, Backend, Batch, Heads, KvStore, LowRankPart, LowRankSet, Matrix, Precision,
    QkNorm, RmsNorm, Rope, Runner, StagedBatch, StepLimits, Updates,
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
    precision: Precision,
    shape: Shape,
    /// Also the head.
    embedding: Matrix,
    norm: RmsNorm,
    rope: Rope,
    /// The matrices are those of [`Shape::matrices`].
    pub layers: Vec<([Matrix; 4], KvStore)>,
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
            Ok(([qkv?, output?, gate_up?, down?], KvStore::new(backend, precision, shape.heads, num_blocks)?))
        };
        Ok(Self {
            backend: backend.clone(),
            precision,
            shape,
            embedding: matrix(0, (shape.vocabulary, shape.width))?,
            norm: RmsNorm::new(backend, precision, &random(0, &[shape.width])?, 1e-6)?,
            rope: rope(backend, shape.heads.dim, num_blocks * crate::BLOCK_SIZE)?,
            layers: (0..shape.num_layers).map(layer).collect::<Result<_>>()?,
        })
    }

    /// One that changes every matrix of the layers.
    pub fn adapter(&self, seed: u64, rank: usize) -> Result<Arc<LowRankSet>> {
        let shapes = std::iter::repeat_n(self.shape.matrices(), self.shape.num_layers).flatten();
        let parts = shapes.map(|(num_outputs, num_inputs)| {
            let a = (random(seed, &[rank, num_inputs])? / (num_inputs as f64).sqrt())?;
            let b = (random(seed + 1, &[num_outputs, rank])? / rank as f64)?;
            Ok(vec![LowRankPart { first_output: 0, a, b, scale: None }])
        });
        LowRankSet::new(&self.backend, self.precision.dtype, parts.collect::<Result<_>>()?).map(Arc::new)
    }

    /// A runner with its graphs.
    pub fn warmed_up(&mut self, limits: StepLimits) -> Result<Runner> {
        let mut runner = Runner::new(&self.backend, limits)?;
        runner.warm_up(&mut |batch| self.forward(batch).map(Some))?;
        Ok(runner)
    }

    pub fn run(&mut self, runner: &mut Runner, batch: &Batch) -> Result<Array> {
        logits(runner.run(batch, &mut |batch| self.forward(batch).map(Some))?)
    }

    fn forward(&mut self, batch: &StagedBatch) -> Result<Array> {
        let (mut hidden, mut delta) = (self.embedding.embed(batch, self.shape.vocabulary)?, None);
        for (index, ([qkv, output, gate_up, down], cache)) in self.layers.iter_mut().enumerate() {
            let updates = |at: usize| Updates::OfRows(batch, 4 * index + at);
            let qkv = qkv.project(&self.norm.add_and_apply(&mut hidden, delta.as_ref())?, updates(0))?;
            let attention = Attention::full(self.shape.heads);
            let attended =
                cache.write_and_attend(&qkv, &self.rope, QkNorm::default(), None, attention, batch)?;
            let attended = output.project(&attended, updates(1))?;
            let normed = self.norm.add_and_apply(&mut hidden, Some(&attended))?;
            let inner = gate_up.project_gated(&self.backend, Activation::Silu, &normed, updates(2))?;
            delta = Some(down.project(&inner, updates(3))?);
        }
        let normed = self.norm.add_and_apply(&mut hidden, delta.as_ref())?;
        self.embedding.project_to_logits(
            &batch.keep_logit_rows(&normed)?,
            Updates::None,
            self.shape.vocabulary,
        )
    }
}

/// The result of a step that asked for logits.
pub(super) fn logits(result: Option<Array>) -> Result<Array> {
    result.ok_or_else(|| Error::msg("a step gave no logits"))
}
