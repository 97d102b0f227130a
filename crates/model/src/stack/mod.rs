//! The layers of an encoder, in which every token sees every other. BERT and the vision towers are all such stacks.
//!
//! They run on the decoder's kernels, with one layer's keys and values at a time in a cache of their own. `weights` loads
//! them.

mod weights;

use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Error, Result, Tensor};
use pavio_kernels::{
    Activation, Array, Attention, BLOCK_SIZE, Batch, Coordinates, KvStore, LayerNorm, Matrix, Precision,
    QkNorm, RmsNorm, Rope, Runner, StagedBatch, StepLimits, Unary, Updates, gated, map,
};

pub use self::weights::{AttentionWeights, Dense, Device, Weights, activation};

pub enum Norm {
    Layer(LayerNorm),
    Rms(RmsNorm),
}

/// Those around one part of a block.
#[derive(Default)]
pub struct Norms {
    pub input: Option<Norm>,
    pub output: Option<RmsNorm>,
    /// BERT's, of the stream once the part has been added.
    pub sum: Option<LayerNorm>,
}

/// Matrices whose results lie side by side. Gemma 4 clamps what goes into each, and what comes out.
pub struct Projection(Vec<(Matrix, Option<[Unary; 2]>)>);

pub struct SelfAttention {
    qkv: Projection,
    /// Of each query head and each key head.
    head_norms: Option<[RmsNorm; 2]>,
    settings: Attention,
    output: Projection,
}

pub enum Nonlinearity {
    Plain(Unary),
    /// Of `gate | up`.
    Gated(Activation),
}

pub struct Mlp {
    pub up: Projection,
    pub nonlinearity: Nonlinearity,
    pub down: Projection,
}

pub struct Block {
    pub attention_norms: Norms,
    pub attention: SelfAttention,
    pub mlp_norms: Norms,
    pub mlp: Mlp,
}

pub struct Stack {
    device: Device,
    blocks: Vec<Block>,
    rope: Rope,
    pub limits: StepLimits,
    scratch: Mutex<(Runner, KvStore)>,
}

impl Stack {
    /// `blocks` are not empty, and have heads of one shape.
    pub fn new(device: &Device, blocks: Vec<Block>, rope: Rope, limits: StepLimits) -> Result<Self> {
        let precision = Precision { dtype: device.dtype, quantization: None, has_int8_cache: false };
        let num_blocks = limits.max_tokens / BLOCK_SIZE + limits.max_sequences;
        let cache = KvStore::new(&device.backend, precision, blocks[0].attention.settings.heads, num_blocks)?;
        let scratch = Mutex::new((Runner::new(&device.backend, limits)?, cache));
        Ok(Self { device: device.clone(), blocks, rope, limits, scratch })
    }

    /// Runs `forward` on inputs that lie end to end, each given as its tokens' coordinates. Blocking.
    pub fn run(
        &self,
        inputs: &[Vec<Coordinates>],
        forward: impl Fn(&mut Pass) -> Result<Array>,
    ) -> Result<Tensor> {
        let (mut batch, mut num_blocks) = (Batch::default(), 0);
        for input in inputs {
            let table = Vec::from_iter((num_blocks..).take(input.len().div_ceil(BLOCK_SIZE)));
            num_blocks += table.len() as u32;
            batch.push(&vec![0; input.len()], 0, &[table], 0);
            batch.place(|position| input[position]);
            batch.see_together(0..input.len());
        }
        batch.forbid_graph();
        let (runner, cache) = &mut *self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let mut output = None;
        runner.run(&batch, &mut |batch| {
            output = Some(forward(&mut Pass { stack: self, batch, cache })?.download()?);
            Ok(None)
        })?;
        // No erasure reaches this cache.
        cache.wipe(&Vec::from_iter(0..num_blocks))?;
        output.ok_or_else(|| Error::msg("the encoder did not run"))?.to_dtype(DType::F32)
    }
}

/// One run of a stack, and of what comes before and after it.
pub struct Pass<'a> {
    stack: &'a Stack,
    batch: &'a StagedBatch<'a>,
    cache: &'a mut KvStore,
}

impl Pass<'_> {
    /// As a residual stream, which is `f32`.
    pub fn upload_stream(&self, tensor: &Tensor) -> Result<Array> {
        self.batch.upload(tensor, DType::F32)
    }

    pub fn upload_activations(&self, tensor: &Tensor) -> Result<Array> {
        self.batch.upload(tensor, self.stack.device.activation_dtype())
    }

    /// From a residual stream to the next.
    pub fn blocks(&mut self, mut hidden: Array) -> Result<Array> {
        for block in &self.stack.blocks {
            let attended = self.attend(&block.attention, &self.input(&block.attention_norms, &hidden)?)?;
            hidden = add(&block.attention_norms, hidden, attended)?;
            let transformed = self.mlp(&block.mlp, &self.input(&block.mlp_norms, &hidden)?)?;
            hidden = add(&block.mlp_norms, hidden, transformed)?;
        }
        Ok(hidden)
    }

    fn input(&self, norms: &Norms, hidden: &Array) -> Result<Array> {
        match &norms.input {
            Some(Norm::Layer(norm)) => self.layer_norm(norm, hidden),
            Some(Norm::Rms(norm)) => norm.apply(hidden),
            None => hidden.to_dtype(self.stack.device.activation_dtype()),
        }
    }

    /// From a residual stream to activations.
    pub fn layer_norm(&self, norm: &LayerNorm, hidden: &Array) -> Result<Array> {
        norm.apply(hidden, self.stack.device.activation_dtype())
    }

    fn attend(&mut self, attention: &SelfAttention, x: &Array) -> Result<Array> {
        let (qkv, norms) = (self.project(&attention.qkv, x)?, attention.head_norms.as_ref());
        let qk_norm = QkNorm { query: norms.map(|[query, _]| query), key: norms.map(|[_, key]| key) };
        let heads = self.cache.write_and_attend(
            &qkv,
            &self.stack.rope,
            qk_norm,
            None,
            attention.settings,
            self.batch,
        )?;
        self.project(&attention.output, &heads)
    }

    pub fn mlp(&self, mlp: &Mlp, x: &Array) -> Result<Array> {
        let (backend, up) = (&self.stack.device.backend, self.project(&mlp.up, x)?);
        let inner = match mlp.nonlinearity {
            Nonlinearity::Plain(function) => map(backend, function, &up)?,
            Nonlinearity::Gated(activation) => gated(backend, activation, &up)?,
        };
        self.project(&mlp.down, &inner)
    }

    pub fn project(&self, Projection(parts): &Projection, x: &Array) -> Result<Array> {
        let backend = &self.stack.device.backend;
        let mut results = parts.iter().map(|(matrix, clamps)| match *clamps {
            Some([before, after]) => {
                map(backend, after, &matrix.project(&map(backend, before, x)?, Updates::None)?)
            }
            None => matrix.project(x, Updates::None),
        });
        let first = results.next().expect("a projection has a matrix")?;
        results.try_fold(first, |joined, next| joined.beside(&next?))
    }
}

fn add(norms: &Norms, hidden: Array, output: Array) -> Result<Array> {
    hidden.add(&norms.output.as_ref().map_or(Ok(output.clone()), |norm| norm.apply(&output))?)?;
    norms.sum.as_ref().map_or(Ok(hidden.clone()), |norm| norm.apply(&hidden, DType::F32))
}
