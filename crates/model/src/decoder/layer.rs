//! A layer: a mixer and then a feed-forward part, each of which reads the residual stream and adds to it.

use candle_core::Result;
use pavio_kernels::Array;

use super::{
    attention::SelfAttention, delta::GatedDelta, feed_forward::FeedForward, layer_inputs::LayerInput,
    modules::Norm, pass::Pass, residual::Residual,
};
use crate::KvCache;

pub struct Layer {
    pub mixer_norms: Norms,
    pub mixer: Mixer,
    pub feed_forward_norms: Norms,
    pub feed_forward: FeedForward,
    /// These two are Gemma 4's: a third part, and what the stream is then multiplied by.
    pub input: Option<LayerInput>,
    pub scalar: f32,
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
    pub fn finish(
        &self,
        pass: &Pass,
        residual: &mut Residual,
        mixed: &Array,
        inputs: Option<&Array>,
    ) -> Result<()> {
        let output = match &self.mixer {
            Mixer::Attention(attention) => attention.output.forward(pass, mixed)?,
            Mixer::Delta(delta) => delta.output.forward(pass, mixed)?,
        };
        residual.add(self.mixer_norms.of_output(pass, output)?);

        let normed = residual.normed(pass, &self.feed_forward_norms.input)?;
        let output = self.feed_forward.forward(pass, &normed, residual)?;
        residual.add(self.feed_forward_norms.of_output(pass, output)?);

        if let Some((part, inputs)) = self.input.as_ref().zip(inputs) {
            let output = part.forward(pass, &residual.read(inputs.dtype())?, inputs)?;
            residual.add(output);
        }
        residual.scale(self.scalar);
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
