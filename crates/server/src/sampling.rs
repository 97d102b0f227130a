//! The fields that steer sampling, which every dialect names alike.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use pavio_chat::SamplingDefaults;
use pavio_engine::SamplingParams;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::body::Body;
use crate::error::ApiError;
use crate::limits::{MAX_CHOICES, MAX_LOGIT_BIASES};

/// Other servers' extensions that change what a reply may be, so that ignoring them would mislead.
const REFUSED: &[(&str, &str)] = &[
    ("guided_json", "use response_format with a JSON Schema"),
    ("guided_regex", "use response_format with a JSON Schema that has a pattern"),
    ("guided_choice", "use response_format with a JSON Schema that has an enum"),
    ("guided_grammar", "use response_format with a JSON Schema"),
    ("structured_outputs", "use response_format with a JSON Schema"),
    ("stop_token_ids", "use stop with the tokens' text"),
    ("use_beam_search", "this server only samples"),
];

#[derive(Deserialize)]
struct Fields {
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    #[serde(default)]
    logit_bias: BTreeMap<String, f32>,
    seed: Option<i64>,
    n: Option<usize>,
    #[serde(default)]
    ignore_eos: bool,
}

/// The fields that the model's own settings stand in for.
#[derive(Default, Deserialize)]
struct Given {
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

/// How to draw a request's choices, checked.
pub struct Sampling {
    given: Given,
    defaults: SamplingDefaults,
    /// Has the other fields.
    params: SamplingParams,
    seed: Option<u64>,
    pub n: usize,
    pub ignore_eos: bool,
}

impl Sampling {
    pub fn read(body: &Body) -> Result<Self, ApiError> {
        body.refuse(REFUSED)?;
        let (given, fields): (Given, Fields) = (body.read()?, body.read()?);
        let check = |param, value: Option<f32>, range| value.map(|it| within(param, it, range)).transpose();
        check("temperature", given.temperature, 0.0..=2.0)?;
        check("top_p", given.top_p, 0.0..=1.0)?;
        // vLLM's clients turn it off with -1.
        within("top_k", given.top_k.unwrap_or(0), -1..=i32::MAX.into())?;
        check("min_p", given.min_p, 0.0..=1.0)?;
        check("repetition_penalty", given.repetition_penalty, 0.01..=10.0)?;
        let params = SamplingParams {
            frequency_penalty: check("frequency_penalty", fields.frequency_penalty, -2.0..=2.0)?
                .unwrap_or(0.0),
            presence_penalty: check("presence_penalty", fields.presence_penalty, -2.0..=2.0)?.unwrap_or(0.0),
            logit_bias: logit_bias(&fields.logit_bias)?,
            ..SamplingParams::default()
        };
        Ok(Self {
            given,
            defaults: SamplingDefaults::default(),
            params,
            seed: fields.seed.map(i64::cast_unsigned),
            n: within("n", fields.n.unwrap_or(1), 1..=MAX_CHOICES)?,
            ignore_eos: fields.ignore_eos,
        })
    }

    pub fn fall_back_on(&mut self, defaults: SamplingDefaults) {
        self.defaults = defaults;
    }

    /// Samples as an audit record's `parameters` say, whatever the model's own settings are now.
    pub fn repeat(&mut self, parameters: &Map<String, Value>) {
        let logged = Given::deserialize(parameters).unwrap_or_default();
        let neutral = SamplingParams::default();
        self.given = Given {
            temperature: logged.temperature.or(Some(neutral.temperature)),
            top_p: logged.top_p.or(Some(neutral.top_p)),
            top_k: logged.top_k.or(Some(0)),
            min_p: logged.min_p.or(Some(neutral.min_p)),
            repetition_penalty: logged.repetition_penalty.or(Some(neutral.repetition_penalty)),
        };
    }

    /// For one prompt. Without a seed in the request, each call draws its own.
    pub fn params(&self) -> SamplingParams {
        let (given, defaults, rest) = (&self.given, &self.defaults, self.params.clone());
        let repetition_penalty = given.repetition_penalty.or(defaults.repetition_penalty);
        SamplingParams {
            temperature: given.temperature.or(defaults.temperature()).unwrap_or(rest.temperature),
            top_p: given.top_p.or(defaults.top_p).unwrap_or(rest.top_p),
            top_k: given.top_k.map(|count| count.max(0) as usize).or(defaults.top_k).unwrap_or(rest.top_k),
            min_p: given.min_p.or(defaults.min_p).unwrap_or(rest.min_p),
            repetition_penalty: repetition_penalty.unwrap_or(rest.repetition_penalty),
            seed: self.seed.unwrap_or_else(rand::random),
            ..rest
        }
    }
}

/// As JSON should show it. Widening alone would turn 0.7 into 0.699999988.
pub fn decimal(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}

fn logit_bias(biases: &BTreeMap<String, f32>) -> Result<Vec<(u32, f32)>, ApiError> {
    if biases.len() > MAX_LOGIT_BIASES {
        let reason = format!("it has {} entries, and the limit is {MAX_LOGIT_BIASES}", biases.len());
        return Err(ApiError::invalid("logit_bias", reason));
    }
    let entry = |(id, bias): (&String, &f32)| {
        let not_an_id =
            |_| ApiError::invalid("logit_bias", "its keys must be token ids, which /tokenize gives");
        Ok((id.parse().map_err(not_an_id)?, within("logit_bias", *bias, -100.0..=100.0)?))
    };
    biases.iter().map(entry).collect()
}

pub fn within<T: PartialOrd + Display>(
    param: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, ApiError> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(ApiError::invalid(
        param,
        format!("expected a value from {} to {}, got {value}", range.start(), range.end()),
    ))
}

/// A limit on a reply's length. One past the context is not an error: the engine clamps it.
pub fn token_limit(param: &str, limit: Option<u64>) -> Result<Option<usize>, ApiError> {
    match limit {
        Some(0) => Err(ApiError::invalid(param, "expected 1 or more")),
        _ => Ok(limit.map(|limit| usize::try_from(limit).unwrap_or(usize::MAX))),
    }
}
