//! An encoder's tensors, from its files to the device.

use std::{collections::BTreeMap, path::Path};

use candle_core::{DType, Tensor};
use pavio_kernels::{Attention, Backend, Heads, LayerNorm, Matrix, Precision, RmsNorm, Unary};

use super::{Projection, SelfAttention};
use crate::{
    ModelError,
    checkpoint::{Encoding, Shard, Stored, file_names, uncompiled},
};

type Result<T> = std::result::Result<T, ModelError>;

/// Those that a model with a head, or with a decoder, puts before its encoder's names.
const PREFIXES: [&str; 3] = ["bert.", "roberta.", "model."];

/// Where an encoder runs. A GPU's backend serves one thread at a time, so the decoder has another.
#[derive(Clone)]
pub struct Device {
    pub backend: Backend,
    /// Of its matrices.
    pub dtype: DType,
}

impl Device {
    fn precision(&self) -> Precision {
        Precision { dtype: self.dtype, quantization: None, has_int8_cache: false }
    }

    pub(crate) fn activation_dtype(&self) -> DType {
        self.backend.activation_dtype(self.precision())
    }

    /// Of matrices with the same inputs.
    pub(crate) fn projection(&self, parts: &[Dense]) -> Result<Projection> {
        if parts.len() > 1 && parts.iter().all(|part| part.bounds.is_none()) {
            let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.as_ref()).collect();
            let weight = Tensor::cat(&Vec::from_iter(parts.iter().map(|part| &part.weight)), 0)?;
            let bias = biases.map(|biases| Tensor::cat(&biases, 0)).transpose()?;
            return self.projection(&[Dense { weight, bias, bounds: None }]);
        }
        let load = |Dense { weight, bias, bounds }: &Dense| {
            let read = |rows: std::ops::Range<usize>| weight.narrow(0, rows.start, rows.len())?.contiguous();
            let matrix = Matrix::load(&self.backend, self.precision(), weight.dims2()?, &read)?;
            let matrix =
                bias.iter().try_fold(matrix, |matrix, bias| matrix.with_bias(&self.backend, bias))?;
            Ok((matrix, bounds.map(|bounds| bounds.map(|[least, most]| Unary::Clamp(least, most)))))
        };
        parts.iter().map(load).collect::<Result<_>>().map(Projection)
    }

    pub(crate) fn rms_norm(&self, weight: &Tensor, eps: f32) -> Result<RmsNorm> {
        Ok(RmsNorm::new(&self.backend, self.precision(), weight, eps)?)
    }

    /// Pads each head with zeros to a size that has fast kernels, which changes no result.
    pub(crate) fn attention(&self, weights: AttentionWeights) -> Result<SelfAttention> {
        let AttentionWeights { heads, qkv, output, scale, norms } = weights;
        let (dim, padded) = (heads.dim, self.backend.fast_head_size(heads.dim));
        let pad = |tensor: &Tensor| {
            let by_head = tensor.reshape((tensor.dim(0)? / dim, dim, ()))?;
            by_head.pad_with_zeros(1, 0, padded - dim)?.flatten_to(1)
        };
        let pad_outputs = |Dense { weight, bias, bounds }: &Dense| {
            Result::Ok(Dense {
                weight: pad(weight)?,
                bias: bias.as_ref().map(pad).transpose()?,
                bounds: *bounds,
            })
        };
        // A mean over the padded head is smaller by this share, so its norm's result is larger by the root's inverse.
        let share = if norms.is_some() { dim as f32 / padded as f32 } else { 1.0 };
        let head_norm = |weight: &Tensor, eps: f32| {
            self.rms_norm(&(pad(weight)?.flatten_all()? * f64::from(share.sqrt()))?, eps * share)
        };
        let output = Dense {
            weight: (pad(&output.weight.t()?)?.t()? * f64::from(share.sqrt()))?,
            bounds: output.bounds.map(|[before, after]| [before.map(|bound| bound / share.sqrt()), after]),
            bias: output.bias,
        };
        let value_eps = norms.as_ref().map(|(_, eps)| eps * share);
        Ok(SelfAttention {
            qkv: self.projection(&qkv.iter().map(pad_outputs).collect::<Result<Vec<_>>>()?)?,
            head_norms: match &norms {
                Some(([query, key], eps)) => Some([head_norm(query, *eps)?, head_norm(key, *eps)?]),
                None => None,
            },
            settings: Attention {
                scale,
                value_eps,
                sees_ahead: true,
                ..Attention::full(Heads { dim: padded, ..heads })
            },
            output: self.projection(&[output])?,
        })
    }
}

/// A matrix on the host, `f32` `[outputs, inputs]`.
pub struct Dense {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// The least and the most of its inputs, and of its outputs.
    pub bounds: Option<[[f32; 2]; 2]>,
}

pub struct AttentionWeights {
    pub heads: Heads,
    /// One matrix, or three.
    pub qkv: Vec<Dense>,
    pub output: Dense,
    pub scale: f32,
    /// The weights that normalise each query head and each key head, and their epsilon. Values are then normalised too.
    pub norms: Option<([Tensor; 2], f32)>,
}

impl AttentionWeights {
    /// With as many heads for keys as for queries, and the usual scale.
    pub fn plain(num_heads: usize, qkv: Vec<Dense>, output: Dense) -> Result<Self> {
        let width = output.weight.dim(1)?;
        if !width.is_multiple_of(num_heads) {
            return Err(ModelError::Unsupported(format!(
                "{num_heads} heads do not divide a width of {width}"
            )));
        }
        let heads = Heads { num_query: num_heads, num_kv: num_heads, dim: width / num_heads };
        Ok(Self { heads, qkv, output, scale: Attention::full(heads).scale, norms: None })
    }
}

/// As transformers names it.
pub fn activation(name: &str) -> Result<Unary> {
    match name {
        "gelu" => Ok(Unary::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_approximate" => Ok(Unary::GeluTanh),
        "relu" => Ok(Unary::Clamp(0.0, f32::INFINITY)),
        _ => Err(ModelError::Unsupported(format!(
            "its activation is {name}; Pavio has gelu, gelu_pytorch_tanh and relu"
        ))),
    }
}

pub struct Weights {
    pub device: Device,
    tensors: BTreeMap<String, Stored>,
}

impl Weights {
    pub fn open(folder: &Path, device: Device) -> Result<Self> {
        let shards = file_names(folder)?
            .iter()
            .map(|name| Shard::open(&folder.join(name)))
            .collect::<Result<Vec<_>>>()?;
        let bare = |name: &str| {
            let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
            // As BERT was first published.
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        };
        let tensors = uncompiled(shards.into_iter().flat_map(|shard| shard.tensors))?;
        Ok(Self {
            device,
            tensors: tensors.into_iter().map(|(name, tensor)| (bare(&name), tensor)).collect(),
        })
    }

    /// What the tensors whose names start so would take on the device.
    pub fn num_bytes(&self, prefixes: &[&str]) -> u64 {
        let own =
            self.tensors.iter().filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        own.map(|(_, tensor)| {
            (tensor.shape.iter().product::<usize>() * self.device.dtype.size_in_bytes()) as u64
        })
        .sum()
    }

    /// As `f32`, on the host.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let fault = match self.tensors.get(name) {
            Some(tensor @ Stored { encoding: Encoding::Floats(_), .. }) if tensor.shape == shape => {
                return Ok(tensor.read_all()?.reshape(shape)?);
            }
            Some(Stored { encoding: Encoding::Floats(_), shape: own, .. }) => {
                format!("has the shape {own:?}, not {shape:?}")
            }
            Some(_) => "is not stored as bf16, f16 or f32".to_owned(),
            None => "is missing".to_owned(),
        };
        Err(ModelError::Mismatch(format!("{name} {fault}")))
    }

    pub fn unbiased(&self, module: &str, shape: [usize; 2]) -> Result<Dense> {
        Ok(Dense { weight: self.tensor(&format!("{module}.weight"), &shape)?, bias: None, bounds: None })
    }

    pub fn dense(&self, module: &str, shape: [usize; 2]) -> Result<Dense> {
        Ok(Dense {
            bias: Some(self.tensor(&format!("{module}.bias"), &shape[..1])?),
            ..self.unbiased(module, shape)?
        })
    }

    /// Of one matrix with a bias.
    pub fn projection(&self, module: &str, shape: [usize; 2]) -> Result<Projection> {
        self.device.projection(&[self.dense(module, shape)?])
    }

    pub fn layer_norm(&self, module: &str, width: usize, eps: f32) -> Result<LayerNorm> {
        let [weight, bias] =
            ["weight", "bias"].map(|part| self.tensor(&format!("{module}.{part}"), &[width]));
        Ok(LayerNorm::new(&self.device.backend, &weight?, &bias?, eps)?)
    }
}
