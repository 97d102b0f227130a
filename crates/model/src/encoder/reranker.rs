//! A cross-encoder, which reads a query and a document together and scores how well the one answers the other.

use std::path::Path;

use candle_core::{IndexOp, Tensor};
use candle_nn::{Linear, Module};

use super::{Batch, Encoded, Encoder, EncoderError, in_file};

/// The names of the head's two layers, in BERT and in RoBERTa.
const HEADS: [[&str; 2]; 2] = [["pooler.dense", "classifier"], ["classifier.dense", "classifier.out_proj"]];

pub struct Reranker {
    encoder: Encoder,
    dense: Linear,
    classifier: Linear,
}

impl Reranker {
    pub fn load(folder: &Path, num_threads: Option<usize>) -> Result<Self, EncoderError> {
        let (mut encoder, weights) = Encoder::load(folder, num_threads)?;
        // A document cannot end its query.
        encoder.tokenizer.set_encode_special_tokens(true);
        let layer =
            |name, num_outputs| candle_nn::linear(encoder.hidden_size, num_outputs, weights.pp(name)).ok();
        let head =
            HEADS.iter().find_map(|[dense, last]| layer(dense, encoder.hidden_size).zip(layer(last, 1)));
        let no_head = || in_file(folder)("it has no head that gives one score; use a cross-encoder");
        let (dense, classifier) = head.ok_or_else(no_head)?;
        Ok(Self { encoder, dense, classifier })
    }

    /// Of a query and a document together, special tokens included.
    pub fn max_tokens(&self) -> usize {
        self.encoder.max_tokens
    }

    pub fn encode(&self, query: &str, document: &str) -> Result<Encoded, EncoderError> {
        self.encoder.encode((query, document))
    }

    /// Each pair's index, and its score from 0 to 1. Blocking.
    pub fn score(&self, batch: &Batch) -> Result<Vec<(usize, f64)>, EncoderError> {
        self.encoder.run(batch, |states: &Tensor| {
            let pooled = self.dense.forward(&states.i(..1)?)?.tanh()?;
            let logit = self.classifier.forward(&pooled)?.i((0, 0))?.to_scalar::<f32>()?;
            Ok(1.0 / (1.0 + f64::from(-logit).exp()))
        })
    }
}
