//! A layer: a mixer and then a feed-forward part, each of which reads the residual stream and adds to it.

use candle_core::Result;
use pavio_kernels::{Array, StagedBatch};

use super::{
    attention::SelfAttention, delta::GatedDelta, feed_forward::FeedForward, modules::Norm, pass::Pass,
};
use crate::KvCache;

pub struct Layer {
    pub mixer_norms: Norms,
    pub mixer: Mixer,
    pub feed_forward_norms: Norms,
    pub feed_forward: FeedForward,
}

/// Those around one part of a layer.
pub struct Norms {
    pub input: Norm,
    /// Gemma has one.
    pub output: Option<Norm>,
}

/// The part in which a token learns of those before it.
pub enum Mixer {
    Attention(SelfAttention),
    Delta(GatedDelta),
}

impl Layer {
    /// All that needs the other tokens, and so the cache.
    pub fn mix(&self, pass: &Pass, residual: &mut Residual, cache: &mut KvCache) -> Result<Array> {
        let normed = residual.normed(pass, &self.mixer_norms.input)?;
        match &self.mixer {
            Mixer::Attention(attention) => attention.attend(pass, &normed, cache),
            Mixer::Delta(delta) => delta.advance(pass, &normed, cache),
        }
    }

    /// The rest, which treats each row of what [`mix`](Self::mix) gave by itself.
    pub fn finish(&self, pass: &Pass, residual: &mut Residual, mixed: &Array) -> Result<()> {
        let output = match &self.mixer {
            Mixer::Attention(attention) => attention.output.forward(pass, mixed)?,
            Mixer::Delta(delta) => delta.output.forward(pass, mixed)?,
        };
        residual.add(self.mixer_norms.of_output(pass, output)?);

        let normed = residual.normed(pass, &self.feed_forward_norms.input)?;
        let output = self.feed_forward.forward(pass, &normed)?;
        residual.add(self.feed_forward_norms.of_output(pass, output)?);
        Ok(())
    }
}

impl Norms {
    fn of_output(&self, pass: &Pass, output: Array) -> Result<Array> {
        match &self.output {
            Some(norm) => norm.forward(pass, &output),
            None => Ok(output),
        }
    }
}

/// The residual stream. An addition waits for the norm that follows it, since one kernel does both.
pub struct Residual {
    /// `f32` `[rows, hidden size]`.
    sum: Array,
    pending: Option<Array>,
}

impl Residual {
    pub fn new(embedded: Array) -> Self {
        Self { sum: embedded, pending: None }
    }

    fn add(&mut self, delta: Array) {
        assert!(self.pending.replace(delta).is_none(), "a norm comes between two additions");
    }

    pub fn normed(&mut self, pass: &Pass, norm: &Norm) -> Result<Array> {
        norm.add_and_forward(pass, &mut self.sum, self.pending.take().as_ref())
    }

    pub fn keep_logit_rows(self, batch: &StagedBatch) -> Result<Self> {
        let pending = self.pending.map(|delta| batch.keep_logit_rows(&delta)).transpose()?;
        Ok(Self { sum: batch.keep_logit_rows(&self.sum)?, pending })
    }
}
