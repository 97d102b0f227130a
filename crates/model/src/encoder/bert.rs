//! BERT's layers, which are RoBERTa's too.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use pavio_kernels::{LayerNorm, Rope, StepLimits};
use serde::Deserialize;
use serde_json::Value;

use super::{Encoded, MAX_BATCH_INPUTS, MAX_BATCH_TOKENS};
use crate::{
    ModelError,
    config::{MAX_COUNT, MAX_WIDTH, Size, settings},
    stack::{AttentionWeights, Block, Mlp, Nonlinearity, Norms, Stack, Weights, activation},
};

#[derive(Deserialize)]
struct Config {
    vocab_size: Size<MAX_WIDTH>,
    hidden_size: Size<MAX_WIDTH>,
    intermediate_size: Size<MAX_WIDTH>,
    num_hidden_layers: Size<MAX_COUNT>,
    num_attention_heads: Size<MAX_COUNT>,
    max_position_embeddings: Size<MAX_WIDTH>,
    type_vocab_size: Size<MAX_COUNT>,
    hidden_act: String,
    layer_norm_eps: f32,
    pad_token_id: Option<u16>,
}

pub struct Bert {
    pub hidden_size: usize,
    /// These three stay on the host. A multilingual vocabulary is most of a model.
    words: Tensor,
    positions: Tensor,
    segments: Tensor,
    norm: LayerNorm,
    stack: Stack,
}

impl Bert {
    /// No input is longer than `max_tokens`. `path` is that of `json`, for messages.
    pub fn load(path: &Path, json: &Value, weights: &Weights, max_tokens: usize) -> Result<Self, ModelError> {
        let has_absolute_positions =
            json["position_embedding_type"].as_str().is_none_or(|kind| kind == "absolute");
        let is_roberta = match json["model_type"].as_str().filter(|_| has_absolute_positions) {
            Some("bert") => false,
            Some("roberta" | "xlm-roberta") => true,
            _ => {
                let kind = &json["model_type"];
                let reason = format!(
                    "its model_type is {kind}; only bert, roberta and xlm-roberta run, with absolute positions"
                );
                return Err(ModelError::Unsupported(reason));
            }
        };
        let config: Config = settings(path, json)?;
        let hidden_size = config.hidden_size.0;
        let table =
            |name, len| weights.tensor(&format!("embeddings.{name}_embeddings.weight"), &[len, hidden_size]);
        // RoBERTa's count from past the padding token's id.
        let first_position = if is_roberta { usize::from(config.pad_token_id.unwrap_or(1)) + 1 } else { 0 };
        let max_context = config.max_position_embeddings.0.saturating_sub(first_position).min(max_tokens);
        let limits = StepLimits {
            max_tokens: max_context.max(MAX_BATCH_TOKENS),
            max_sequences: MAX_BATCH_INPUTS,
            max_context,
        };
        let blocks = (0..config.num_hidden_layers.0).map(|index| block(&config, weights, index));
        let no_rope = Rope::scaled(&weights.device.backend, &[0.0], 1.0, max_context)?;
        let bert = Self {
            hidden_size,
            words: table("word", config.vocab_size.0)?,
            positions: table("position", config.max_position_embeddings.0)?.narrow(
                0,
                first_position,
                max_context,
            )?,
            segments: table("token_type", config.type_vocab_size.0)?,
            norm: weights.layer_norm("embeddings.LayerNorm", hidden_size, config.layer_norm_eps)?,
            stack: Stack::new(&weights.device, blocks.collect::<Result<_, _>>()?, no_rope, limits)?,
        };
        if weights.device.backend.is_gpu() {
            bert.take_memory()?;
        }
        Ok(bert)
    }

    /// Runs the largest batch, before the KV cache takes what is left of the card.
    fn take_memory(&self) -> candle_core::Result<()> {
        let StepLimits { max_tokens, max_context, .. } = self.stack.limits;
        let input = |ids: &[u32]| Encoded { ids: ids.to_vec(), segments: ids.to_vec() };
        let inputs =
            Vec::from_iter(vec![0; max_tokens].chunks(max_context).take(MAX_BATCH_INPUTS).map(input));
        self.forward(&Vec::from_iter(&inputs)).map(drop)
    }

    pub fn longest_input(&self) -> usize {
        self.stack.limits.max_context
    }

    /// The states of all the inputs' tokens, end to end. Blocking.
    pub fn forward(&self, inputs: &[&Encoded]) -> candle_core::Result<Tensor> {
        let look_up = |table: &Tensor, ids: fn(&Encoded) -> Vec<u32>| {
            table.index_select(
                &Tensor::from_iter(inputs.iter().flat_map(|input| ids(input)), &Device::Cpu)?,
                0,
            )
        };
        let words = look_up(&self.words, |input| input.ids.clone())?;
        let segments = look_up(&self.segments, |input| input.segments.clone())?;
        let positions = look_up(&self.positions, |input| (0..input.num_tokens() as u32).collect())?;
        let embedded = ((words + segments)? + positions)?;
        let coordinates = Vec::from_iter(inputs.iter().map(|input| vec![[0; 3]; input.num_tokens()]));
        self.stack.run(&coordinates, |pass| {
            pass.blocks(self.norm.apply(&pass.upload_stream(&embedded)?, DType::F32)?)
        })
    }
}

fn block(config: &Config, weights: &Weights, index: usize) -> Result<Block, ModelError> {
    let (hidden, inner) = (config.hidden_size.0, config.intermediate_size.0);
    let name = |module: &str| format!("encoder.layer.{index}.{module}");
    let square = |module| weights.dense(&name(module), [hidden, hidden]);
    let norms = |module| {
        let sum = Some(weights.layer_norm(&name(module), hidden, config.layer_norm_eps)?);
        Ok::<_, ModelError>(Norms { sum, ..Norms::default() })
    };
    let qkv =
        vec![square("attention.self.query")?, square("attention.self.key")?, square("attention.self.value")?];
    let attention =
        AttentionWeights::plain(config.num_attention_heads.0, qkv, square("attention.output.dense")?)?;
    Ok(Block {
        attention: weights.device.attention(attention)?,
        attention_norms: norms("attention.output.LayerNorm")?,
        mlp: Mlp {
            up: weights.projection(&name("intermediate.dense"), [inner, hidden])?,
            nonlinearity: Nonlinearity::Plain(activation(&config.hidden_act)?),
            down: weights.projection(&name("output.dense"), [hidden, inner])?,
        },
        mlp_norms: norms("output.LayerNorm")?,
    })
}
