//! The sampling settings that a model comes with.

use serde_json::{Map, Value};

/// For the fields that a request leaves out. `None` where the model's files are silent too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<usize>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    pub fn temperature(&self) -> Option<f32> {
        if self.do_sample == Some(false) { Some(0.0) } else { self.temperature }
    }

    pub(crate) fn of_generation_config(config: &Value) -> Result<Self, String> {
        let names = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];
        Ok(Self { do_sample: config["do_sample"].as_bool(), ..Self::read(names, |name| config.get(name))? })
    }

    /// llama.cpp's converter copies these from the generation configuration.
    pub(crate) fn of_gguf(metadata: &Map<String, Value>) -> Result<Self, String> {
        let names = ["temp", "top_p", "top_k", "min_p", "penalty_repeat"];
        Self::read(names, |name| metadata.get(&format!("general.sampling.{name}")))
    }

    fn read<'a>(names: [&str; 5], find: impl Fn(&str) -> Option<&'a Value>) -> Result<Self, String> {
        let number = |name: &str, least: f64, most: f64| {
            let Some(value) = find(name).filter(|value| !value.is_null()) else { return Ok(None) };
            match value.as_f64().filter(|number| (least..=most).contains(number)) {
                Some(number) => Ok(Some(number as f32)),
                None => Err(format!("its `{name}` is {value}; make it a number from {least} to {most}")),
            }
        };
        let [temperature, top_p, top_k, min_p, repetition_penalty] = names;
        Ok(Self {
            do_sample: None,
            temperature: number(temperature, 0.0, 100.0)?,
            top_p: number(top_p, 0.0, 1.0)?,
            top_k: number(top_k, -1.0, u32::MAX.into())?.map(|count| count.max(0.0) as usize),
            min_p: number(min_p, 0.0, 1.0)?,
            repetition_penalty: number(repetition_penalty, 0.01, 10.0)?,
        })
    }

    /// Fills what an adapter leaves out from its base.
    pub(crate) fn or(self, base: Self) -> Self {
        Self {
            do_sample: self.do_sample.or(base.do_sample.filter(|_| self.temperature.is_none())),
            temperature: self.temperature.or(base.temperature),
            top_p: self.top_p.or(base.top_p),
            top_k: self.top_k.or(base.top_k),
            min_p: self.min_p.or(base.min_p),
            repetition_penalty: self.repetition_penalty.or(base.repetition_penalty),
        }
    }
}
