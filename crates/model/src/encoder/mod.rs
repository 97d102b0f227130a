//! Encoders of the BERT and RoBERTa families, on the CPU. `embedder` makes a text a vector, and `reranker` scores a pair.

mod embedder;
mod reranker;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, IndexOp, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::{EncodeInput, Tokenizer};

pub use self::embedder::Embedder;
pub use self::reranker::Reranker;
use crate::checkpoint::uncompiled;

/// Padding included. It bounds a batch's memory, and how long other requests wait for their turn.
const MAX_BATCH_TOKENS: usize = 1024;
const POSITIONS: &str = "embeddings.position_embeddings.weight";

#[derive(Debug, thiserror::Error)]
pub enum EncoderError {
    #[error("cannot use {}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error("the text has {num_tokens} tokens, but the model reads at most {max_tokens}; split it")]
    TooLong { num_tokens: usize, max_tokens: usize },
    #[error("the text cannot be tokenized: {0}")]
    Tokenizer(String),
    #[error("the model failed: {0}")]
    Compute(#[from] candle_core::Error),
}

fn in_file<E: Display>(path: &Path) -> impl FnOnce(E) -> EncoderError {
    move |reason| EncoderError::File { path: path.to_owned(), reason: reason.to_string() }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, EncoderError> {
    let text = std::fs::read_to_string(path).map_err(in_file(path))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(in_file(path))
}

fn read_optional_json(path: &Path) -> Result<Value, EncoderError> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}

/// The tokens of a text or of a pair, which are within the model's length.
pub struct Encoded {
    ids: Vec<u32>,
    /// Which text of a pair each belongs to.
    segments: Vec<u32>,
}

impl Encoded {
    pub fn num_tokens(&self) -> usize {
        self.ids.len()
    }
}

/// Inputs of similar lengths, each with its index among all.
pub struct Batch(Vec<(usize, Encoded)>);

impl Batch {
    /// Groups them by length, so that little work goes to padding.
    pub fn group(inputs: Vec<Encoded>) -> Vec<Self> {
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
}

struct Encoder {
    model: BertModel,
    tokenizer: Tokenizer,
    /// Of one input, special tokens included.
    max_tokens: usize,
    hidden_size: usize,
    threads: ThreadPool,
}

impl Encoder {
    /// Also gives the weights, for a head to load. Without `num_threads` it takes every core.
    fn load(folder: &Path, num_threads: Option<usize>) -> Result<(Self, VarBuilder<'static>), EncoderError> {
        let config_path = folder.join("config.json");
        let settings: Value = read_json(&config_path)?;
        let config = Config::deserialize(&settings);
        // RoBERTa is BERT, but for positions that count from past the padding token's id.
        let first_position = match (settings["model_type"].as_str(), &config) {
            (Some("bert"), _) => 0,
            (Some("roberta" | "xlm-roberta"), config) => {
                config.as_ref().map_or(0, |config| config.pad_token_id + 1)
            }
            _ => {
                let reason = format!(
                    "its model_type is {}; only bert, roberta and xlm-roberta run",
                    settings["model_type"]
                );
                return Err(in_file(&config_path)(reason));
            }
        };
        let mut config = config.map_err(in_file(&config_path))?;
        config.max_position_embeddings = config.max_position_embeddings.saturating_sub(first_position);

        let weights_path = folder.join("model.safetensors");
        let mut tensors = read_tensors(&weights_path)?;
        if let Some(positions) = tensors.get_mut(POSITIONS) {
            *positions = positions.i(first_position..).map_err(in_file(&weights_path))?;
        }
        let weights = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        let model = BertModel::load(weights.clone(), &config).map_err(in_file(&weights_path))?;

        // The file may ask for a cut and for padding to a fixed length, which sentence-transformers overrides too.
        let tokenizer_path = folder.join("tokenizer.json");
        let mut tokenizer = Tokenizer::from_file(&tokenizer_path).map_err(in_file(&tokenizer_path))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(in_file(&tokenizer_path))?;

        let threads =
            ThreadPoolBuilder::new().num_threads(num_threads.unwrap_or(0)).thread_name(|_| "encoder".into());
        let encoder = Self {
            model,
            tokenizer,
            max_tokens: stated_length(folder)?.min(config.max_position_embeddings),
            hidden_size: config.hidden_size,
            threads: threads.build().map_err(in_file(folder))?,
        };
        Ok((encoder, weights))
    }

    /// An input that is too long is an error: the result of its beginning would pass for the whole's.
    fn encode<'a>(&self, input: impl Into<EncodeInput<'a>>) -> Result<Encoded, EncoderError> {
        let encoding = self
            .tokenizer
            .encode_fast(input, true)
            .map_err(|error| EncoderError::Tokenizer(error.to_string()))?;
        match encoding.len() {
            0 => Err(EncoderError::Tokenizer("it has no tokens".to_owned())),
            num_tokens if num_tokens > self.max_tokens => {
                Err(EncoderError::TooLong { num_tokens, max_tokens: self.max_tokens })
            }
            _ => Ok(Encoded { ids: encoding.get_ids().to_vec(), segments: encoding.get_type_ids().to_vec() }),
        }
    }

    /// Each input's index, and what `head` makes of its states: `[tokens, hidden]`, without padding. Blocking.
    fn run<T: Send>(
        &self,
        Batch(inputs): &Batch,
        head: impl Fn(&Tensor) -> candle_core::Result<T> + Sync,
    ) -> Result<Vec<(usize, T)>, EncoderError> {
        let width = inputs.iter().map(|(_, input)| input.num_tokens()).max().unwrap_or_default();
        let padded = |value: fn(&Encoded, usize) -> u32| {
            let rows = inputs.iter().flat_map(|(_, input)| {
                (0..width).map(move |at| if at < input.num_tokens() { value(input, at) } else { 0 })
            });
            Tensor::from_vec(rows.collect(), (inputs.len(), width), &Device::Cpu)
        };
        let (ids, segments) = (padded(|input, at| input.ids[at])?, padded(|input, at| input.segments[at])?);
        let mask = padded(|_, _| 1)?;
        self.threads.install(|| {
            let states = self.model.forward(&ids, &segments, Some(&mask))?;
            let result = |(row, (index, input)): (usize, &(usize, Encoded))| {
                Ok((*index, head(&states.i((row, ..input.num_tokens()))?)?))
            };
            inputs.iter().enumerate().map(result).collect()
        })
    }
}

/// Without the prefix that a model with a head gives its encoder's.
fn read_tensors(path: &Path) -> Result<HashMap<String, Tensor>, EncoderError> {
    let saved = safetensors::load(path, &Device::Cpu).map_err(in_file(path))?;
    let bare =
        |name: &str| name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name).to_owned();
    let tensors = uncompiled(saved).map_err(in_file(path))?;
    Ok(tensors.into_iter().map(|(name, tensor)| (bare(&name), tensor)).collect())
}

/// sentence-transformers 6 moved the length from its own file to the tokenizer's.
fn stated_length(folder: &Path) -> Result<usize, EncoderError> {
    let own = read_optional_json(&folder.join("sentence_bert_config.json"))?["max_seq_length"].as_u64();
    let tokenizers = read_optional_json(&folder.join("tokenizer_config.json"))?["model_max_length"].as_u64();
    Ok(own.or(tokenizers).map_or(usize::MAX, |length| length as usize))
}
