//! The residual stream. An addition waits for the norm that follows it, since one kernel does both.

use candle_core::Result;
use pavio_kernels::{Array, DType, StagedBatch};

use super::{modules::Norm, pass::Pass};

pub struct Residual {
    /// `f32` `[rows, hidden size]`.
    sum: Array,
    pending: Option<Array>,
    /// Multiplies the sum once that has been added.
    factor: f32,
}

impl Residual {
    pub fn new(embedded: Array) -> Self {
        Self { sum: embedded, pending: None, factor: 1.0 }
    }

    pub fn add(&mut self, delta: Array) {
        assert!(self.pending.replace(delta).is_none(), "the stream is read between two additions");
    }

    /// It follows an addition.
    pub fn scale(&mut self, factor: f32) {
        self.factor *= factor;
    }

    pub fn normed(&mut self, pass: &Pass, norm: &Norm) -> Result<Array> {
        norm.add_and_forward(
            pass,
            &mut self.sum,
            self.pending.take().as_ref(),
            std::mem::replace(&mut self.factor, 1.0),
        )
    }

    /// The stream as it is.
    pub fn read(&mut self, dtype: DType) -> Result<Array> {
        self.pending.take().iter().try_for_each(|delta| self.sum.add(delta))?;
        self.sum.scale(std::mem::replace(&mut self.factor, 1.0))?;
        self.sum.to_dtype(dtype)
    }

    pub fn keep_logit_rows(self, batch: &StagedBatch) -> Result<Self> {
        let pending = self.pending.map(|delta| batch.keep_logit_rows(&delta)).transpose()?;
        Ok(Self { sum: batch.keep_logit_rows(&self.sum)?, pending, ..self })
    }
}
