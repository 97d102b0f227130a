//! Sentence embeddings, pooled as the model's sentence-transformers files say.

use std::path::Path;

use candle_core::{IndexOp, Tensor};
use serde::Deserialize;
use serde_json::Value;

use super::{Batch, Device, Encoded, Encoder, EncoderError, in_file, read_json, read_optional_json};

/// How the vectors of a text's tokens become one. The names are those of sentence-transformers 6.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Pooling {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    WeightedMean,
    LastToken,
}

impl Pooling {
    /// Earlier versions write a flag for each mode, and join the modes' results in this order.
    const FLAGS: [(&str, Self); 6] = [
        ("pooling_mode_cls_token", Self::Cls),
        ("pooling_mode_max_tokens", Self::Max),
        ("pooling_mode_mean_tokens", Self::Mean),
        ("pooling_mode_mean_sqrt_len_tokens", Self::MeanSqrtLen),
        ("pooling_mode_weightedmean_tokens", Self::WeightedMean),
        ("pooling_mode_lasttoken", Self::LastToken),
    ];

    fn read(path: &Path) -> Result<Vec<Self>, EncoderError> {
        let config: Value = read_json(path)?;
        match &config["pooling_mode"] {
            Value::Null => {
                Ok(Self::FLAGS.iter().filter(|(flag, _)| config[flag] == true).map(|f| f.1).collect())
            }
            modes @ Value::Array(_) => Vec::deserialize(modes).map_err(in_file(path)),
            mode => Ok(vec![Self::deserialize(mode).map_err(in_file(path))?]),
        }
    }

    /// From `[tokens, hidden]`, without padding, to `[hidden]`.
    fn apply(self, states: &Tensor) -> candle_core::Result<Tensor> {
        let num_tokens = states.dim(0)?;
        let count = num_tokens as f64;
        match self {
            Self::Cls => states.i(0),
            Self::Max => states.max(0),
            Self::Mean => states.mean(0),
            Self::MeanSqrtLen => states.sum(0)? / count.sqrt(),
            Self::WeightedMean => {
                let weights = Tensor::arange(1.0, count as f32 + 1.0, states.device())?.unsqueeze(1)?;
                states.broadcast_mul(&weights)?.sum(0)? / (count * (count + 1.0) / 2.0)
            }
            Self::LastToken => states.i(num_tokens - 1),
        }
    }
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

pub struct Embedder {
    encoder: Encoder,
    lowercase: bool,
    pooling: Vec<Pooling>,
    normalize: bool,
}

impl Embedder {
    /// Loads a sentence-transformers folder. A bare encoder gets mean pooling, as it does there.
    pub fn load(folder: &Path, device: Device) -> Result<Self, EncoderError> {
        let (encoder, _) = Encoder::load(folder, device)?;
        let (mut pooling, mut normalize) = (Vec::new(), false);
        let modules_path = folder.join("modules.json");
        let modules = Option::<Vec<Module>>::deserialize(read_optional_json(&modules_path)?);
        for module in modules.map_err(in_file(&modules_path))?.unwrap_or_default() {
            match module.class.rsplit('.').next() {
                Some("Transformer") => {}
                Some("Pooling") => pooling = Pooling::read(&folder.join(module.path).join("config.json"))?,
                Some("Normalize") => normalize = true,
                _ => {
                    let reason =
                        format!("it has a {}; only Transformer, Pooling and Normalize run", module.class);
                    return Err(in_file(&modules_path)(reason));
                }
            }
        }
        if pooling.is_empty() {
            pooling.push(Pooling::Mean);
        }

        let lowercase =
            read_optional_json(&folder.join("sentence_bert_config.json"))?["do_lower_case"] == true;
        Ok(Self { encoder, lowercase, pooling, normalize })
    }

    pub fn dimensions(&self) -> usize {
        self.encoder.model.hidden_size * self.pooling.len()
    }

    /// Of one text, special tokens included.
    pub fn max_tokens(&self) -> usize {
        self.encoder.model.longest_input()
    }

    pub fn encode(&self, text: &str) -> Result<Encoded, EncoderError> {
        self.encoder.encode(if self.lowercase { text.to_lowercase() } else { text.to_owned() })
    }

    /// Each text's index and vector, cut to its first `dimensions` before it is normalised. Blocking.
    pub fn embed(
        &self,
        batch: &Batch,
        dimensions: Option<usize>,
    ) -> Result<Vec<(usize, Vec<f32>)>, EncoderError> {
        self.encoder.run(batch, |states| {
            let mut vector = Vec::with_capacity(self.dimensions());
            for pooling in &self.pooling {
                vector.extend(pooling.apply(states)?.to_vec1::<f32>()?);
            }
            vector.truncate(dimensions.unwrap_or(usize::MAX));
            if self.normalize {
                let norm = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
                vector.iter_mut().for_each(|x| *x /= norm);
            }
            Ok(vector)
        })
    }
}
