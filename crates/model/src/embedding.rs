//! Sentence embeddings from a BERT encoder on the CPU, pooled as the model's sentence-transformers files say.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, IndexOp, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::checkpoint::uncompiled;

/// Padding included. It bounds a batch's memory, and how long other requests wait for their turn.
const MAX_BATCH_TOKENS: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum EmbeddingError {
    #[error("cannot use {} for embeddings: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error("the text has {num_tokens} tokens, but the embedding model reads at most {max_tokens}; split it")]
    TooLong { num_tokens: usize, max_tokens: usize },
    #[error("the text cannot be tokenized: {0}")]
    Tokenizer(String),
    #[error("the embedding model failed: {0}")]
    Compute(#[from] candle_core::Error),
}

fn in_file<E: Display>(path: &Path) -> impl FnOnce(E) -> EmbeddingError {
    move |reason| EmbeddingError::File { path: path.to_owned(), reason: reason.to_string() }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, EmbeddingError> {
    let text = std::fs::read_to_string(path).map_err(in_file(path))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(in_file(path))
}

fn read_optional_json(path: &Path) -> Result<Value, EmbeddingError> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}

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

    fn read(path: &Path) -> Result<Vec<Self>, EmbeddingError> {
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

/// A text's tokens, which are within the model's length.
pub struct Encoded(Vec<u32>);

impl Encoded {
    pub fn num_tokens(&self) -> usize {
        self.0.len()
    }
}

/// Texts of similar lengths, each with its index among the inputs.
pub struct Batch(Vec<(usize, Encoded)>);

pub struct Embedder {
    model: BertModel,
    tokenizer: Tokenizer,
    lowercase: bool,
    max_tokens: usize,
    hidden_size: usize,
    pooling: Vec<Pooling>,
    normalize: bool,
}

impl Embedder {
    /// Loads a sentence-transformers folder. A bare encoder gets mean pooling, as it does there.
    pub fn load(folder: &Path) -> Result<Self, EmbeddingError> {
        let config_path = folder.join("config.json");
        let config: Value = read_json(&config_path)?;
        if config["model_type"] != "bert" {
            let reason = format!(
                "its model_type is {}, and only \"bert\" is supported, as in sentence-transformers/all-MiniLM-L6-v2",
                config["model_type"]
            );
            return Err(in_file(&config_path)(reason));
        }
        let config = Config::deserialize(config).map_err(in_file(&config_path))?;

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

        // sentence-transformers 6 moved the length from its own file to the tokenizer's.
        let settings = read_optional_json(&folder.join("sentence_bert_config.json"))?;
        let tokenizer_settings = read_optional_json(&folder.join("tokenizer_config.json"))?;
        let max_tokens =
            settings["max_seq_length"].as_u64().or(tokenizer_settings["model_max_length"].as_u64());

        // The file may ask for a cut and for padding to a fixed length, which sentence-transformers overrides too.
        let tokenizer_path = folder.join("tokenizer.json");
        let mut tokenizer = Tokenizer::from_file(&tokenizer_path).map_err(in_file(&tokenizer_path))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(in_file(&tokenizer_path))?;

        let weights_path = folder.join("model.safetensors");
        let saved = safetensors::load(&weights_path, &Device::Cpu).map_err(in_file(&weights_path))?;
        let tensors = uncompiled(saved).map_err(in_file(&weights_path))?;
        let weights = VarBuilder::from_tensors(tensors.into_iter().collect(), DType::F32, &Device::Cpu);
        let model = BertModel::load(weights, &config).map_err(in_file(&weights_path))?;
        Ok(Self {
            model,
            tokenizer,
            lowercase: settings["do_lower_case"] == true,
            max_tokens: max_tokens.map_or(usize::MAX, |n| n as usize).min(config.max_position_embeddings),
            hidden_size: config.hidden_size,
            pooling,
            normalize,
        })
    }

    pub fn dimensions(&self) -> usize {
        self.hidden_size * self.pooling.len()
    }

    /// Of one text, special tokens included.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// A text that is too long is an error: the vector of its beginning would pass for the whole's.
    pub fn encode(&self, text: &str) -> Result<Encoded, EmbeddingError> {
        let text = if self.lowercase { &text.to_lowercase() } else { text };
        let encoding =
            self.tokenizer.encode_fast(text, true).map_err(|e| EmbeddingError::Tokenizer(e.to_string()))?;
        match encoding.len() {
            0 => Err(EmbeddingError::Tokenizer("it has no tokens".to_owned())),
            num_tokens if num_tokens > self.max_tokens => {
                Err(EmbeddingError::TooLong { num_tokens, max_tokens: self.max_tokens })
            }
            _ => Ok(Encoded(encoding.get_ids().to_vec())),
        }
    }

    /// Groups texts by length, so that little work goes to padding.
    pub fn batches(inputs: Vec<Encoded>) -> Vec<Batch> {
        let mut inputs: Vec<_> = inputs.into_iter().enumerate().collect();
        inputs.sort_by_key(|(_, input)| input.num_tokens());
        let mut batches: Vec<Batch> = Vec::new();
        for (index, input) in inputs {
            match batches.last_mut() {
                Some(batch) if (batch.0.len() + 1) * input.num_tokens() <= MAX_BATCH_TOKENS => {
                    batch.0.push((index, input));
                }
                _ => batches.push(Batch(vec![(index, input)])),
            }
        }
        batches
    }

    /// Each text's index and vector. Blocking.
    pub fn embed(&self, batch: &Batch) -> Result<Vec<(usize, Vec<f32>)>, EmbeddingError> {
        let width = batch.0.iter().map(|(_, input)| input.num_tokens()).max().unwrap_or_default();
        let (mut ids, mut mask) = (vec![0; batch.0.len() * width], vec![0u8; batch.0.len() * width]);
        for (row, (_, Encoded(tokens))) in batch.0.iter().enumerate() {
            ids[row * width..][..tokens.len()].copy_from_slice(tokens);
            mask[row * width..][..tokens.len()].fill(1);
        }
        let ids = Tensor::from_vec(ids, (batch.0.len(), width), &Device::Cpu)?;
        let mask = Tensor::from_vec(mask, ids.shape(), &Device::Cpu)?;
        let states = self.model.forward(&ids, &ids.zeros_like()?, Some(&mask))?;

        let vector = |(row, (index, input)): (usize, &(usize, Encoded))| {
            let states = states.i((row, ..input.num_tokens()))?;
            let mut vector = Vec::with_capacity(self.dimensions());
            for pooling in &self.pooling {
                vector.extend(pooling.apply(&states)?.to_vec1::<f32>()?);
            }
            if self.normalize {
                let norm = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
                vector.iter_mut().for_each(|x| *x /= norm);
            }
            Ok((*index, vector))
        };
        batch.0.iter().enumerate().map(vector).collect()
    }
}
