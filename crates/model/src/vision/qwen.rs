//! Qwen3.5: one view at about the image's own size, whose tokens keep their rows and columns in the decoder.

use candle_core::{Device, Tensor};
use pavio_kernels::{Array, LayerNorm, Rope, StepLimits, Unary};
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
        activation,
    },
};

const MARKER: &str = "<|vision_start|><|image_pad|><|vision_end|>";
const EPS: f32 = 1e-6;
/// The published processor allows eight times as many, for which a tower would hold gigabytes. A full HD screen fits.
const MAX_TOKENS: usize = 2048;
const MAX_COARSE_TOKENS: usize = 256;

#[derive(Deserialize)]
struct TowerConfig {
    hidden_size: config::Size<MAX_WIDTH>,
    intermediate_size: config::Size<MAX_WIDTH>,
    depth: config::Size<MAX_COUNT>,
    num_heads: config::Size<MAX_COUNT>,
    patch_size: config::Size<MAX_COUNT>,
    temporal_patch_size: config::Size<MAX_COUNT>,
    spatial_merge_size: config::Size<MAX_COUNT>,
    num_position_embeddings: config::Size<MAX_WIDTH>,
    hidden_act: String,
    rope_parameters: RopeParameters,
}

#[derive(Deserialize)]
struct ModelConfig {
    image_token_id: u32,
}

/// All count pixels, whatever their names say. The last two are older, and come first.
#[derive(Deserialize)]
struct Sizes {
    size: Edges,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
}

#[derive(Deserialize)]
struct Edges {
    shortest_edge: usize,
    longest_edge: usize,
}

struct Qwen {
    tower: TowerConfig,
    placeholder: u32,
    min_pixels: usize,
    max_pixels: usize,
}

pub(super) fn read(files: &Files) -> Result<Box<dyn Family>, ModelError> {
    let tower: TowerConfig = files.tower(json!({
        "hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16,
        "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304,
        "hidden_act": "gelu_pytorch_tanh", "rope_parameters": {"rope_theta": 10_000.0},
    }))?;
    let model: ModelConfig = files.model(json!({"image_token_id": 248_056}))?;
    let Sizes { size, min_pixels, max_pixels } =
        files.processor(json!({"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}}))?;
    let token_pixels = (tower.patch_size.0 * tower.spatial_merge_size.0).pow(2);
    Ok(Box::new(Qwen {
        tower,
        placeholder: model.image_token_id,
        min_pixels: min_pixels.unwrap_or(size.shortest_edge),
        max_pixels: max_pixels.unwrap_or(size.longest_edge).min(MAX_TOKENS * token_pixels),
    }))
}

impl Family for Qwen {
    fn habits(&self) -> Habits {
        let placeholder = self.placeholder;
        Habits {
            marker: MARKER,
            placeholder,
            filler: placeholder,
            has_coordinates: true,
            see_each_other: false,
        }
    }

    fn geometry(&self) -> Geometry {
        let patch_size = self.tower.patch_size.0;
        Geometry {
            patch_size,
            merge: self.tower.spatial_merge_size.0,
            max_patches: self.max_pixels / patch_size.pow(2),
        }
    }

    fn layout(&self, size: Size, is_coarse: bool) -> Layout {
        let token_side = self.tower.patch_size.0 * self.tower.spatial_merge_size.0;
        let max_pixels =
            self.max_pixels.min(if is_coarse { MAX_COARSE_TOKENS * token_side.pow(2) } else { usize::MAX });
        let scaled = |scale: &dyn Fn(f64) -> f64, round: fn(f64) -> f64| {
            size.map(|side| round(scale(side as f64) / token_side as f64) as usize * token_side)
        };
        let (nearest, area) = (scaled(&|side| side, f64::round_ties_even), size.area() as f64);
        let fitted = if nearest.area() > max_pixels {
            scaled(&|side| side / (area / max_pixels as f64).sqrt(), f64::floor)
                .map(|side| side.max(token_side))
        } else if nearest.area() < self.min_pixels {
            scaled(&|side| side * (self.min_pixels as f64 / area).sqrt(), f64::ceil)
        } else {
            nearest
        };
        Layout { text: MARKER.to_owned(), sizes: vec![fitted], tile: None }
    }

    fn prefixes(&self) -> &'static [&'static str] {
        &["visual."]
    }

    fn widths(&self) -> [usize; 2] {
        [self.tower.hidden_size.0, self.tower.intermediate_size.0]
    }

    fn load(&self, weights: &Weights, text_width: usize, limits: StepLimits) -> Result<Tower, ModelError> {
        let (Geometry { patch_size, merge, max_patches }, [hidden, _]) = (self.geometry(), self.widths());
        let (config, backend, merged) = (&self.tower, &weights.device.backend, hidden * merge * merge);
        let kernel = [hidden, 3, config.temporal_patch_size.0, patch_size, patch_size];
        let patches = Dense {
            // An image is a video whose frames are all the same.
            weight: weights
                .tensor("visual.patch_embed.proj.weight", &kernel)?
                .sum(2)?
                .permute((0, 2, 3, 1))?
                .flatten_from(1)?,
            bias: Some(weights.tensor("visual.patch_embed.proj.bias", &[hidden])?),
            bounds: None,
        };
        let ends = QwenEnds {
            patches: weights.device.projection(&[patches])?,
            positions: weights
                .tensor("visual.pos_embed.weight", &[config.num_position_embeddings.0, hidden])?,
            norm: weights.layer_norm("visual.merger.norm", hidden, EPS)?,
            merge,
            merger: Mlp {
                up: weights.projection("visual.merger.linear_fc1", [merged, merged])?,
                nonlinearity: Nonlinearity::Plain(Unary::Gelu),
                down: weights.projection("visual.merger.linear_fc2", [text_width, merged])?,
            },
        };
        let frequencies = axial_frequencies(hidden / config.num_heads.0, config.rope_parameters.rope_theta)?;
        let rows_then_columns = |pair| u32::from(2 * pair >= frequencies.len());
        let rope =
            Rope::scaled(backend, &frequencies, 1.0, max_patches)?.with_axes(backend, rows_then_columns)?;
        let blocks = (0..config.depth.0).map(|index| self.block(weights, index));
        Ok(Tower {
            stack: Stack::new(&weights.device, blocks.collect::<Result<_, _>>()?, rope, limits)?,
            ends: Box::new(ends),
        })
    }
}

impl Qwen {
    fn block(&self, weights: &Weights, index: usize) -> Result<Block, ModelError> {
        let ([hidden, inner], name) =
            (self.widths(), |module: &str| format!("visual.blocks.{index}.{module}"));
        let norms = |module| {
            let input = Some(Norm::Layer(weights.layer_norm(&name(module), hidden, EPS)?));
            Ok::<_, ModelError>(Norms { input, ..Norms::default() })
        };
        let qkv = vec![weights.dense(&name("attn.qkv"), [3 * hidden, hidden])?];
        let output = weights.dense(&name("attn.proj"), [hidden, hidden])?;
        Ok(Block {
            attention_norms: norms("norm1")?,
            attention: weights.device.attention(AttentionWeights::plain(
                self.tower.num_heads.0,
                qkv,
                output,
            )?)?,
            mlp_norms: norms("norm2")?,
            mlp: Mlp {
                up: weights.projection(&name("mlp.linear_fc1"), [inner, hidden])?,
                nonlinearity: Nonlinearity::Plain(activation(&self.tower.hidden_act)?),
                down: weights.projection(&name("mlp.linear_fc2"), [hidden, inner])?,
            },
        })
    }
}

struct QwenEnds {
    patches: Projection,
    /// A square, row by row.
    positions: Tensor,
    norm: LayerNorm,
    merge: usize,
    merger: Mlp,
}

/// `[len, side]`: the weights that stretch `side` points to `len` by straight lines, with their ends in place.
fn stretch(side: usize, len: usize) -> candle_core::Result<Tensor> {
    let weights = (0..len).flat_map(|to| {
        let at = (to * (side - 1)) as f32 / (len - 1).max(1) as f32;
        (0..side).map(move |from| (1.0 - (at - from as f32).abs()).max(0.0))
    });
    Tensor::from_iter(weights, &Device::Cpu)?.reshape((len, side))
}

impl Ends for QwenEnds {
    fn embed(&self, pass: &Pass, patches: &Patches) -> candle_core::Result<Array> {
        let (side, Size { height, width }) = (self.positions.dim(0)?.isqrt(), patches.grid);
        let rows = stretch(side, height)?.matmul(&self.positions.reshape((side, ()))?)?.reshape((
            height,
            side,
            (),
        ))?;
        let positions = stretch(side, width)?.broadcast_matmul(&rows)?.flatten_to(1)?;
        let hidden = pass.upload_stream(&patches.look_up(&positions, |row, column| row * width + column)?)?;
        hidden.add(&pass.project(&self.patches, &pass.upload_activations(&patches.values()?)?)?)?;
        Ok(hidden)
    }

    fn merge(&self, pass: &Pass, hidden: &Array) -> candle_core::Result<Array> {
        pass.mlp(&self.merger, &pass.layer_norm(&self.norm, hidden)?.join_rows(self.merge * self.merge)?)
    }
}
