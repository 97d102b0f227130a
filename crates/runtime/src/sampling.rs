//! How a job's choices are drawn.

use pavio_chat::SamplingDefaults;
use pavio_engine::SamplingParams;

/// The settings that a model's own stand in for, where a job has none.
#[derive(Clone, Copy, Default)]
pub struct Tuning {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<usize>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

#[derive(Clone)]
pub struct Sampling {
    pub tuning: Tuning,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// Without one, each prompt draws its own.
    pub seed: Option<u64>,
    /// The choices for each prompt, at least 1.
    pub n: usize,
    pub ignore_eos: bool,
    /// Beside the model's own.
    pub stop_tokens: Vec<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            tuning: Tuning::default(),
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            n: 1,
            ignore_eos: false,
            stop_tokens: Vec::new(),
        }
    }
}

impl Sampling {
    /// All but the seed, which is each prompt's.
    pub(crate) fn params(&self, model: SamplingDefaults) -> SamplingParams {
        let (Tuning { temperature, top_p, top_k, min_p, repetition_penalty }, neutral) =
            (self.tuning, SamplingParams::default());
        SamplingParams {
            temperature: temperature.or(model.temperature()).unwrap_or(neutral.temperature),
            top_p: top_p.or(model.top_p).unwrap_or(neutral.top_p),
            top_k: top_k.or(model.top_k).unwrap_or(neutral.top_k),
            min_p: min_p.or(model.min_p).unwrap_or(neutral.min_p),
            repetition_penalty: repetition_penalty
                .or(model.repetition_penalty)
                .unwrap_or(neutral.repetition_penalty),
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            logit_bias: self.logit_bias.clone(),
            seed: neutral.seed,
        }
    }
}
