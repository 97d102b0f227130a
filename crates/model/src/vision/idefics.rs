//! Idefics3, which SmolVLM is: square tiles, each through SigLIP.

use candle_core::Tensor;
use pavio_kernels::{Array, LayerNorm, Rope, StepLimits};
use serde::Deserialize;
use serde_json::json;

use super::{Ends, Family, Files, Geometry, Habits, Layout, Patches, Size, Tower};
use crate::{
    ModelError,
    config::{self, MAX_COUNT, MAX_WIDTH},
    stack::{
        AttentionWeights, Block, Dense, Mlp, Nonlinearity, Norm, Norms, Pass, Projection, Stack, Weights,
        activation,
    },
};

const BORDER: &str = "<fake_token_around_image>";
const PLACEHOLDER: &str = "<image>";

#[derive(Deserialize)]
struct TowerConfig {
    hidden_size: config::Size<MAX_WIDTH>,
    intermediate_size: config::Size<MAX_WIDTH>,
    num_hidden_layers: config::Size<MAX_COUNT>,
    num_attention_heads: config::Size<MAX_COUNT>,
    image_size: config::Size<MAX_COUNT>,
    patch_size: config::Size<MAX_COUNT>,
    hidden_act: String,
    layer_norm_eps: f32,
}

#[derive(Deserialize)]
struct ModelConfig {
    image_token_id: u32,
    scale_factor: config::Size<MAX_COUNT>,
}

#[derive(Deserialize)]
struct Sizes {
    size: Edge,
    max_image_size: Edge,
    do_image_splitting: bool,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: config::Size<MAX_COUNT>,
}

struct Idefics {
    tower: TowerConfig,
    model: ModelConfig,
    sizes: Sizes,
}

pub(super) fn read(files: &Files) -> Result<Box<dyn Family>, ModelError> {
    let tower: TowerConfig = files.tower(json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
        "image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
    }))?;
    let model: ModelConfig = files.model(json!({"scale_factor": 2}))?;
    let sizes: Sizes = files.processor(json!({"do_image_splitting": true}))?;
    let tile = sizes.max_image_size.longest_edge.0;
    if tile != tower.image_size.0 || !tile.is_multiple_of(tower.patch_size.0 * model.scale_factor.0) {
        let message = format!("its processor cuts tiles of {tile} pixels, which its tower does not take");
        return Err(ModelError::Unsupported(message));
    }
    Ok(Box::new(Idefics { tower, model, sizes }))
}

/// With that longer side, and the shorter one as `round` makes it.
fn with_longer_side(size: Size, longer: usize, round: impl Fn(usize) -> usize) -> Size {
    let aspect_ratio = size.width as f64 / size.height as f64;
    match size.width >= size.height {
        true => Size { width: longer, height: round((longer as f64 / aspect_ratio) as usize).max(1) },
        false => Size { height: longer, width: round((longer as f64 * aspect_ratio) as usize).max(1) },
    }
}

impl Family for Idefics {
    fn habits(&self) -> Habits {
        let placeholder = self.model.image_token_id;
        Habits {
            marker: PLACEHOLDER,
            placeholder,
            filler: placeholder,
            has_coordinates: false,
            see_each_other: false,
        }
    }

    fn geometry(&self) -> Geometry {
        let patch_size = self.tower.patch_size.0;
        Geometry {
            patch_size,
            merge: self.model.scale_factor.0,
            max_patches: (self.tower.image_size.0 / patch_size).pow(2),
        }
    }

    fn layout(&self, size: Size, is_coarse: bool) -> Layout {
        let (side, longer) = (self.tower.image_size.0, self.sizes.size.longest_edge.0);
        let scaled = with_longer_side(size, longer, |shorter| shorter.next_multiple_of(2));
        let whole = format!("{BORDER}<global-img>{PLACEHOLDER}{BORDER}");
        if is_coarse || !self.sizes.do_image_splitting || longer <= side {
            return Layout { text: whole, sizes: vec![scaled, Size::square(side)], tile: None };
        }
        let tiled = with_longer_side(scaled, longer.next_multiple_of(side), |shorter| {
            shorter.max(1).next_multiple_of(side)
        });
        let row = |row| {
            String::from_iter(
                (1..=tiled.width / side)
                    .map(|column| format!("{BORDER}<row_{row}_col_{column}>{PLACEHOLDER}")),
            ) + "\n"
        };
        let text = String::from_iter((1..=tiled.height / side).map(row)) + "\n" + &whole;
        Layout { text, sizes: vec![scaled, tiled], tile: Some(Size::square(side)) }
    }

    fn prefixes(&self) -> &'static [&'static str] {
        &["vision_model.", "connector."]
    }

    fn widths(&self) -> [usize; 2] {
        [self.tower.hidden_size.0, self.tower.intermediate_size.0]
    }

    fn load(&self, weights: &Weights, text_width: usize, limits: StepLimits) -> Result<Tower, ModelError> {
        let (Geometry { patch_size, merge, max_patches }, [hidden, _]) = (self.geometry(), self.widths());
        let embedding =
            |name: &str, shape: &[usize]| weights.tensor(&format!("vision_model.embeddings.{name}"), shape);
        let patches = Dense {
            weight: embedding("patch_embedding.weight", &[hidden, 3, patch_size, patch_size])?
                .permute((0, 2, 3, 1))?
                .flatten_from(1)?,
            bias: Some(embedding("patch_embedding.bias", &[hidden])?),
            bounds: None,
        };
        let connector =
            weights.unbiased("connector.modality_projection.proj", [text_width, hidden * merge * merge])?;
        let ends = IdeficsEnds {
            patches: weights.device.projection(&[patches])?,
            positions: embedding("position_embedding.weight", &[max_patches, hidden])?,
            norm: weights.layer_norm("vision_model.post_layernorm", hidden, self.tower.layer_norm_eps)?,
            merge,
            connector: weights.device.projection(&[connector])?,
        };
        let blocks = (0..self.tower.num_hidden_layers.0).map(|index| self.block(weights, index));
        let no_rope = Rope::scaled(&weights.device.backend, &[0.0], 1.0, max_patches)?;
        Ok(Tower {
            stack: Stack::new(&weights.device, blocks.collect::<Result<_, _>>()?, no_rope, limits)?,
            ends: Box::new(ends),
        })
    }
}

impl Idefics {
    fn block(&self, weights: &Weights, index: usize) -> Result<Block, ModelError> {
        let ([hidden, inner], config) = (self.widths(), &self.tower);
        let name = |module: &str| format!("vision_model.encoder.layers.{index}.{module}");
        let square = |part: &str| weights.dense(&name(&format!("self_attn.{part}_proj")), [hidden, hidden]);
        let norms = |module| {
            let input =
                Some(Norm::Layer(weights.layer_norm(&name(module), hidden, config.layer_norm_eps)?));
            Ok::<_, ModelError>(Norms { input, ..Norms::default() })
        };
        let qkv = vec![square("q")?, square("k")?, square("v")?];
        Ok(Block {
            attention_norms: norms("layer_norm1")?,
            attention: weights.device.attention(AttentionWeights::plain(
                config.num_attention_heads.0,
                qkv,
                square("out")?,
            )?)?,
            mlp_norms: norms("layer_norm2")?,
            mlp: Mlp {
                up: weights.projection(&name("mlp.fc1"), [inner, hidden])?,
                nonlinearity: Nonlinearity::Plain(activation(&config.hidden_act)?),
                down: weights.projection(&name("mlp.fc2"), [hidden, inner])?,
            },
        })
    }
}

struct IdeficsEnds {
    patches: Projection,
    positions: Tensor,
    norm: LayerNorm,
    merge: usize,
    connector: Projection,
}

impl Ends for IdeficsEnds {
    fn embed(&self, pass: &Pass, patches: &Patches) -> candle_core::Result<Array> {
        let side = self.positions.dim(0)?.isqrt();
        let hidden =
            pass.upload_stream(&patches.look_up(&self.positions, |row, column| row * side + column)?)?;
        hidden.add(&pass.project(&self.patches, &pass.upload_activations(&patches.values()?)?)?)?;
        Ok(hidden)
    }

    fn merge(&self, pass: &Pass, hidden: &Array) -> candle_core::Result<Array> {
        pass.project(
            &self.connector,
            &pass.layer_norm(&self.norm, hidden)?.join_rows(self.merge * self.merge)?,
        )
    }
}
