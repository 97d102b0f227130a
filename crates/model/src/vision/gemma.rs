//! Gemma 4: one view of a fixed area, whose patches are pooled into tokens.

use candle_core::{Device, Tensor};
use pavio_kernels::{Activation, Array, Heads, RmsNorm, Rope, StepLimits};
use serde::Deserialize;
use serde_json::json;

use super::{
    Ends, Family, Files, Geometry, Habits, Layout, Patches, RopeParameters, Size, Tower, axial_frequencies,
};
use crate::{
    ModelError,
    config::{self, MAX_COUNT, MAX_WIDTH},
    stack::{
        AttentionWeights, Block, Dense, Mlp, Nonlinearity, Norm, Norms, Pass, Projection, Stack, Weights,
    },
};

const MARKER: &str = "<|image|>";
/// The least that it was trained with.
const COARSE_TOKENS: usize = 70;

#[derive(Deserialize)]
struct TowerConfig {
    hidden_size: config::Size<MAX_WIDTH>,
    intermediate_size: config::Size<MAX_WIDTH>,
    num_hidden_layers: config::Size<MAX_COUNT>,
    num_attention_heads: config::Size<MAX_COUNT>,
    num_key_value_heads: config::Size<MAX_COUNT>,
    head_dim: config::Size<MAX_COUNT>,
    patch_size: config::Size<MAX_COUNT>,
    pooling_kernel_size: config::Size<MAX_COUNT>,
    position_embedding_size: config::Size<MAX_WIDTH>,
    hidden_activation: String,
    rms_norm_eps: f32,
    rope_parameters: RopeParameters,
    use_clipped_linears: bool,
    standardize: bool,
}

#[derive(Deserialize)]
struct ModelConfig {
    image_token_id: u32,
    text_config: TextConfig,
}

#[derive(Deserialize)]
struct TextConfig {
    pad_token_id: Option<u32>,
    use_bidirectional_attention: Option<String>,
}

#[derive(Deserialize)]
struct Sizes {
    max_soft_tokens: config::Size<MAX_COUNT>,
}

struct Gemma {
    tower: TowerConfig,
    model: ModelConfig,
    max_tokens: usize,
}

pub(super) fn read(files: &Files) -> Result<Box<dyn Family>, ModelError> {
    let tower: TowerConfig = files.tower(json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16, "pooling_kernel_size": 3,
        "position_embedding_size": 10_240, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 100.0}, "use_clipped_linears": false, "standardize": false,
    }))?;
    let has_groups = tower.num_attention_heads.0.is_multiple_of(tower.num_key_value_heads.0);
    if tower.hidden_activation != "gelu_pytorch_tanh" || !has_groups {
        return Err(ModelError::Unsupported(
            "its tower has another activation or other heads than Gemma 4's".into(),
        ));
    }
    let sizes: Sizes = files.processor(json!({"max_soft_tokens": 280}))?;
    Ok(Box::new(Gemma {
        tower,
        model: files.model(json!({"image_token_id": 258_880}))?,
        max_tokens: sizes.max_soft_tokens.0,
    }))
}

impl Family for Gemma {
    fn habits(&self) -> Habits {
        let ModelConfig { image_token_id, text_config } = &self.model;
        Habits {
            marker: MARKER,
            placeholder: *image_token_id,
            // An image's tokens take its embeddings for each layer.
            filler: text_config.pad_token_id.unwrap_or(0),
            has_coordinates: false,
            see_each_other: text_config.use_bidirectional_attention.as_deref() == Some("vision"),
        }
    }

    fn geometry(&self) -> Geometry {
        let merge = self.tower.pooling_kernel_size.0;
        Geometry { patch_size: self.tower.patch_size.0, merge, max_patches: self.max_tokens * merge * merge }
    }

    fn layout(&self, size: Size, is_coarse: bool) -> Layout {
        let token_side = self.tower.patch_size.0 * self.tower.pooling_kernel_size.0;
        let max_tokens = if is_coarse { self.max_tokens.min(COARSE_TOKENS) } else { self.max_tokens };
        let factor = ((max_tokens * token_side.pow(2)) as f64 / size.area() as f64).sqrt();
        let grid = match size.map(|side| (factor * side as f64 / token_side as f64) as usize) {
            Size { height: 0, .. } => Size { height: 1, width: (size.width / size.height).min(max_tokens) },
            Size { width: 0, .. } => Size { height: (size.height / size.width).min(max_tokens), width: 1 },
            grid => grid,
        };
        Layout {
            text: format!("<|image>{MARKER}<image|>"),
            sizes: vec![grid.map(|side| side * token_side)],
            tile: None,
        }
    }

    fn prefixes(&self) -> &'static [&'static str] {
        &["vision_tower.", "embed_vision."]
    }

    fn widths(&self) -> [usize; 2] {
        [self.tower.hidden_size.0, self.tower.intermediate_size.0]
    }

    fn load(&self, weights: &Weights, text_width: usize, limits: StepLimits) -> Result<Tower, ModelError> {
        let (Geometry { patch_size, merge, max_patches }, [hidden, _]) = (self.geometry(), self.widths());
        let (config, device) = (&self.tower, &weights.device);
        let tensor = |name: &str, shape: &[usize]| weights.tensor(&format!("vision_tower.{name}"), shape);
        let positions = tensor(
            "patch_embedder.position_embedding_table",
            &[2, config.position_embedding_size.0, hidden],
        )?;
        let ends = GemmaEnds {
            patches: device.projection(&[weights
                .unbiased("vision_tower.patch_embedder.input_proj", [hidden, 3 * patch_size.pow(2)])?])?,
            of_columns: positions.get(0)?,
            of_rows: positions.get(1)?,
            merge,
            standard: match config.standardize {
                true => Some([tensor("std_bias", &[hidden])?, tensor("std_scale", &[hidden])?]),
                false => None,
            },
            norm: device.rms_norm(
                &Tensor::from_vec(vec![1.0_f32; hidden], hidden, &Device::Cpu)?,
                config.rms_norm_eps,
            )?,
            projection: device.projection(&[
                weights.unbiased("embed_vision.embedding_projection", [text_width, hidden])?
            ])?,
        };
        let frequencies = axial_frequencies(config.head_dim.0, config.rope_parameters.rope_theta)?;
        let columns_then_rows = |pair| u32::from(2 * pair < frequencies.len());
        let rope = Rope::scaled(&device.backend, &frequencies, 1.0, max_patches)?
            .with_axes(&device.backend, columns_then_rows)?;
        let blocks = (0..config.num_hidden_layers.0).map(|index| self.block(weights, index));
        Ok(Tower {
            stack: Stack::new(device, blocks.collect::<Result<_, _>>()?, rope, limits)?,
            ends: Box::new(ends),
        })
    }
}

impl Gemma {
    fn clipped(&self, weights: &Weights, module: &str, shape: [usize; 2]) -> Result<Dense, ModelError> {
        let bound = |name| {
            Ok::<_, ModelError>(weights.tensor(&format!("{module}.{name}"), &[1])?.get(0)?.to_scalar()?)
        };
        let bounds = match self.tower.use_clipped_linears {
            true => Some([
                [bound("input_min")?, bound("input_max")?],
                [bound("output_min")?, bound("output_max")?],
            ]),
            false => None,
        };
        Ok(Dense { bounds, ..weights.unbiased(&format!("{module}.linear"), shape)? })
    }

    /// Gemma pairs elements within each half of a head, and the kernels across its halves. Swapping the middle quarters
    /// of queries and keys alike changes no score.
    fn pair_across_halves(&self, outputs: &Tensor) -> candle_core::Result<Tensor> {
        let dim = self.tower.head_dim.0;
        outputs.reshape((outputs.dim(0)? / dim, 2, 2, ()))?.transpose(1, 2)?.reshape(outputs.shape())
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Block, ModelError> {
        let ([hidden, inner], config, device) = (self.widths(), &self.tower, &weights.device);
        let name = |module: &str| format!("vision_tower.encoder.layers.{index}.{module}");
        let linear = |module, shape| self.clipped(weights, &name(module), shape);
        let gains = |module: &str, width| weights.tensor(&name(&format!("{module}.weight")), &[width]);
        let norm = |module| device.rms_norm(&gains(module, hidden)?, config.rms_norm_eps);
        let norms = |input, output| {
            Ok::<_, ModelError>(Norms {
                input: Some(Norm::Rms(norm(input)?)),
                output: Some(norm(output)?),
                sum: None,
            })
        };
        let heads @ Heads { num_query, num_kv, dim } = Heads {
            num_query: config.num_attention_heads.0,
            num_kv: config.num_key_value_heads.0,
            dim: config.head_dim.0,
        };
        let turned = |module, num_heads: usize| {
            let dense = linear(module, [num_heads * dim, hidden])?;
            Ok::<_, ModelError>(Dense { weight: self.pair_across_halves(&dense.weight)?, ..dense })
        };
        let head_norm = |module| Ok::<_, ModelError>(self.pair_across_halves(&gains(module, dim)?)?);
        let attention = AttentionWeights {
            heads,
            qkv: vec![
                turned("self_attn.q_proj", num_query)?,
                turned("self_attn.k_proj", num_kv)?,
                linear("self_attn.v_proj", [num_kv * dim, hidden])?,
            ],
            output: linear("self_attn.o_proj", [hidden, num_query * dim])?,
            scale: 1.0,
            norms: Some((
                [head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?],
                config.rms_norm_eps,
            )),
        };
        Ok(Block {
            attention_norms: norms("input_layernorm", "post_attention_layernorm")?,
            attention: device.attention(attention)?,
            mlp_norms: norms("pre_feedforward_layernorm", "post_feedforward_layernorm")?,
            mlp: Mlp {
                up: device.projection(&[
                    linear("mlp.gate_proj", [inner, hidden])?,
                    linear("mlp.up_proj", [inner, hidden])?,
                ])?,
                nonlinearity: Nonlinearity::Gated(Activation::GeluTanh),
                down: device.projection(&[linear("mlp.down_proj", [hidden, inner])?])?,
            },
        })
    }
}

struct GemmaEnds {
    patches: Projection,
    of_columns: Tensor,
    of_rows: Tensor,
    merge: usize,
    /// What is subtracted from a pooled state, and what it is then multiplied by.
    standard: Option<[Tensor; 2]>,
    norm: RmsNorm,
    projection: Projection,
}

impl Ends for GemmaEnds {
    fn embed(&self, pass: &Pass, patches: &Patches) -> candle_core::Result<Array> {
        let positions = patches.look_up(&self.of_columns, |_, column| column)?
            + patches.look_up(&self.of_rows, |row, _| row)?;
        let (hidden, centred) = (pass.upload_stream(&positions?)?, patches.values()?.affine(2.0, -1.0)?);
        hidden.add(&pass.project(&self.patches, &pass.upload_activations(&centred)?)?)?;
        Ok(hidden)
    }

    fn merge(&self, pass: &Pass, hidden: &Array) -> candle_core::Result<Array> {
        let (_, width) = hidden.dims();
        let mut pooled = (hidden.download()?.reshape(((), self.merge * self.merge, width))?.mean(1)?
            * (width as f64).sqrt())?;
        if let Some([bias, scale]) = &self.standard {
            pooled = pooled.broadcast_sub(bias)?.broadcast_mul(scale)?;
        }
        pass.project(&self.projection, &self.norm.apply(&pass.upload_stream(&pooled)?)?)
    }
}
