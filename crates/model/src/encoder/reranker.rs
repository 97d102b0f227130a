//! A cross-encoder, which reads a query and a document together and scores how well the one answers the other.

use std::path::Path;

use candle_core::{IndexOp, Tensor};

use super::{Batch, Device, Encoded, Encoder, EncoderError, in_file};
use crate::stack::Dense;

/// The names of the head's two layers, in BERT and in RoBERTa.
const HEADS: [[&str; 2]; 2] = [["pooler.dense", "classifier"], ["classifier.dense", "classifier.out_proj"]];

pub struct Reranker {
    encoder: Encoder,
    dense: Dense,
    classifier: Dense,
}

impl Reranker {
    pub fn load(folder: &Path, device: Device) -> Result<Self, EncoderError> {
        let (mut encoder, weights) = Encoder::load(folder, device)?;
        // A document cannot end its query.
        encoder.tokenizer.set_encode_special_tokens(true);
        let layer = |name, num_outputs| weights.dense(name, [num_outputs, encoder.model.hidden_size]).ok();
        let head = HEADS
            .iter()
            .find_map(|[dense, last]| layer(dense, encoder.model.hidden_size).zip(layer(last, 1)));
        let no_head = || in_file(folder)("it has no head that gives one score; use a cross-encoder");
        let (dense, classifier) = head.ok_or_else(no_head)?;
        Ok(Self { encoder, dense, classifier })
    }

    /// Of a query and a document together, special tokens included.
    pub fn max_tokens(&self) -> usize {
        self.encoder.model.longest_input()
    }

    pub fn encode(&self, query: &str, document: &str) -> Result<Encoded, EncoderError> {
        self.encoder.encode((query, document))
    }

    /// Each pair's index, and its score from 0 to 1. Blocking.
    pub fn score(&self, batch: &Batch) -> Result<Vec<(usize, f64)>, EncoderError> {
        self.encoder.run(batch, |states: &Tensor| {
            let pooled = apply(&self.dense, &states.i(..1)?)?.tanh()?;
            let logit = apply(&self.classifier, &pooled)?.i((0, 0))?.to_scalar::<f32>()?;
            Ok(1.0 / (1.0 + f64::from(-logit).exp()))
        })
    }
}

/// To one row, on the host.
fn apply(layer: &Dense, x: &Tensor) -> candle_core::Result<Tensor> {
    let product = layer.weight.broadcast_mul(x)?.sum(1)?;
    layer.bias.iter().try_fold(product, |sum, bias| sum + bias)?.unsqueeze(0)
}
