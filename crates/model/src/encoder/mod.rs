//! Encoders of the BERT and RoBERTa families. `embedder` makes a text a vector, and `reranker` scores a pair.

mod bert;
mod embedder;
mod reranker;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use candle_core::Tensor;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::{EncodeInput, Tokenizer};

use self::bert::Bert;
pub use self::embedder::Embedder;
pub use self::reranker::Reranker;
pub use crate::stack::Device;
use crate::stack::Weights;

/// They bound a batch's memory, and how long other requests wait for their turn. A longer input goes alone.
const MAX_BATCH_TOKENS: usize = 1024;
const MAX_BATCH_INPUTS: usize = 64;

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

/// Inputs that run together, each with its index among all.
pub struct Batch(Vec<(usize, Encoded)>);

impl Batch {
    pub fn group(inputs: Vec<Encoded>) -> Vec<Self> {
        let (mut batches, mut num_tokens) = (Vec::<Batch>::new(), 0);
        for (index, input) in inputs.into_iter().enumerate() {
            num_tokens += input.num_tokens();
            match batches.last_mut() {
                Some(Batch(last)) if num_tokens <= MAX_BATCH_TOKENS && last.len() < MAX_BATCH_INPUTS => {
                    last.push((index, input))
                }
                _ => {
                    num_tokens = input.num_tokens();
                    batches.push(Batch(vec![(index, input)]));
                }
            }
        }
        batches
    }
}

struct Encoder {
    model: Bert,
    tokenizer: Tokenizer,
}

impl Encoder {
    /// Also gives the weights, for a head to load.
    fn load(folder: &Path, device: Device) -> Result<(Self, Weights), EncoderError> {
        let config_path = folder.join("config.json");
        let (config, weights) =
            (read_json(&config_path)?, Weights::open(folder, device).map_err(in_file(folder))?);
        let model =
            Bert::load(&config_path, &config, &weights, stated_length(folder)?).map_err(in_file(folder))?;

        // The file may ask for a cut and for padding to a fixed length, which sentence-transformers overrides too.
        let tokenizer_path = folder.join("tokenizer.json");
        let mut tokenizer = Tokenizer::from_file(&tokenizer_path).map_err(in_file(&tokenizer_path))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(in_file(&tokenizer_path))?;
        Ok((Self { model, tokenizer }, weights))
    }

    /// An input that is too long is an error: the result of its beginning would pass for the whole's.
    fn encode<'a>(&self, input: impl Into<EncodeInput<'a>>) -> Result<Encoded, EncoderError> {
        let encoding = self
            .tokenizer
            .encode_fast(input, true)
            .map_err(|error| EncoderError::Tokenizer(error.to_string()))?;
        match encoding.len() {
            0 => Err(EncoderError::Tokenizer("it has no tokens".to_owned())),
            num_tokens if num_tokens > self.model.longest_input() => {
                Err(EncoderError::TooLong { num_tokens, max_tokens: self.model.longest_input() })
            }
            _ => Ok(Encoded { ids: encoding.get_ids().to_vec(), segments: encoding.get_type_ids().to_vec() }),
        }
    }

    /// Each input's index, and what `head` makes of its states: `[tokens, hidden]`. Blocking.
    fn run<T>(
        &self,
        Batch(inputs): &Batch,
        head: impl Fn(&Tensor) -> candle_core::Result<T>,
    ) -> Result<Vec<(usize, T)>, EncoderError> {
        let states = self.model.forward(&Vec::from_iter(inputs.iter().map(|(_, input)| input)))?;
        let (mut results, mut start) = (Vec::new(), 0);
        for (index, input) in inputs {
            results.push((*index, head(&states.narrow(0, start, input.num_tokens())?)?));
            start += input.num_tokens();
        }
        Ok(results)
    }
}

/// sentence-transformers 6 moved the length from its own file to the tokenizer's.
fn stated_length(folder: &Path) -> Result<usize, EncoderError> {
    let own = read_optional_json(&folder.join("sentence_bert_config.json"))?["max_seq_length"].as_u64();
    let tokenizers = read_optional_json(&folder.join("tokenizer_config.json"))?["model_max_length"].as_u64();
    Ok(own.or(tokenizers).map_or(usize::MAX, |length| length as usize))
}
