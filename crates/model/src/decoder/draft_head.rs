//! Multi-token prediction: one more layer, which guesses the token after next.
//!
//! Its row at a position takes the decoder's hidden state there and the token that follows. To guess further, it takes
//! its own hidden state and its last guess. Its keys and values lie in the sequence's blocks, like any layer's.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use pavio_kernels::{Array, Batch, Caches, Matrix, Runner, StagedBatch, StepLimits, Updates};

use super::{Decoder, layer::Layer, modules, modules::Norm, pass::Pass, residual::Residual};
use crate::{KvCache, cache::HiddenStates};

/// Those of one pass of the head. A longer step takes several, so that the head needs little memory of its own.
pub const DRAFT_LIMITS: StepLimits = StepLimits { max_tokens: 128, max_sequences: 32, max_context: 0 };

pub struct DraftHead {
    pub embedding_norm: Norm,
    pub hidden_norm: Norm,
    pub projection: Matrix,
    pub layer: Layer,
    pub norm: Norm,
    /// The most rows of one of the decoder's steps.
    pub max_step_rows: usize,
}

/// Where the rows of a pass of the head take their hidden states from, in order.
pub enum Hidden {
    /// Rows of the decoder's last step.
    OfStep(Vec<Range<usize>>),
    /// Logit rows of the head's last pass.
    OfGuesses(Vec<Range<usize>>),
}

impl Decoder {
    pub(super) fn new_hidden_states(&self, head: &DraftHead) -> Result<HiddenStates> {
        let dtype = self.backend.activation_dtype(self.precision);
        let zeros = |num_rows| {
            let zeros = Tensor::zeros((num_rows, self.config.hidden_size), DType::F32, &Device::Cpu)?;
            Array::upload(&self.backend, &zeros, dtype)
        };
        let of_head = DRAFT_LIMITS.max_tokens;
        Ok(HiddenStates {
            of_step: zeros(head.max_step_rows.max(of_head))?,
            given: zeros(of_head)?,
            of_guesses: zeros(of_head)?,
        })
    }

    /// A runner for [`draft`](Self::draft), or `None` without a head.
    pub fn warm_up_draft_head(&self, max_context: usize, cache: &mut KvCache) -> Result<Option<Runner>> {
        let Some(head) = &self.draft_head else { return Ok(None) };
        let caches = Caches { has_state: false, ..self.config.cache.caches() };
        let mut runner =
            Runner::with_caches(&self.backend, StepLimits { max_context, ..DRAFT_LIMITS }, caches)?;
        runner.warm_up(&mut |batch| self.forward_head(head, batch, cache))?;
        Ok(Some(runner))
    }

    /// Runs the head on a batch within [`DRAFT_LIMITS`], whose tokens are those that follow its positions.
    pub fn draft(
        &self,
        runner: &mut Runner,
        batch: &Batch,
        hidden: &Hidden,
        cache: &mut KvCache,
    ) -> Result<Option<Array>> {
        let Some(head) = &self.draft_head else { candle_core::bail!("the model has no draft head") };
        let states = cache.hidden_states()?;
        let (source, ranges) = match hidden {
            Hidden::OfStep(ranges) => (&states.of_step, ranges),
            Hidden::OfGuesses(ranges) => (&states.of_guesses, ranges),
        };
        let mut next_row = 0;
        for run in ranges.chunk_by(|rows, next| rows.end == next.start) {
            let rows = run[0].start..run[run.len() - 1].end;
            states.given.rows(next_row..next_row + rows.len())?.copy_from(&source.rows(rows.clone())?)?;
            next_row += rows.len();
        }
        runner.run(batch, &mut |batch| self.forward_head(head, batch, cache))
    }

    fn forward_head(
        &self,
        head: &DraftHead,
        batch: &StagedBatch,
        cache: &mut KvCache,
    ) -> Result<Option<Array>> {
        let (pass, width) =
            (Pass::of_all_rows(&self.backend, &self.config, batch, &[]), self.config.hidden_size);
        let embedded = modules::embed(&pass, &self.embedding)?;
        let hidden = cache.hidden_states()?.given.rows(0..embedded.dims().0)?;
        let joined = embedded.to_dtype(hidden.dtype())?.beside(&hidden)?;
        head.embedding_norm.apply_in_place(&pass, &joined, 0..width)?;
        head.hidden_norm.apply_in_place(&pass, &joined, width..2 * width)?;
        let mut residual = Residual::new(head.projection.project_as(&joined, Updates::None, DType::F32)?);
        let mixed = head.layer.mix(&pass, &mut residual, cache)?;
        if !batch.wants_logits() {
            return Ok(None);
        }

        let (pass, mut residual) = (pass.of_logit_rows(&[]), residual.keep_logit_rows(batch)?);
        head.layer.finish(&pass, &mut residual, &batch.keep_logit_rows(&mixed)?, None)?;
        let normed = residual.normed(&pass, &head.norm)?;
        cache.hidden_states()?.of_guesses.rows(0..normed.dims().0)?.copy_from(&normed)?;
        self.logits(&pass, &normed).map(Some)
    }
}
