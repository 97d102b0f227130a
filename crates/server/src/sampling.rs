//! The fields that steer sampling, which every dialect names alike.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use pavio_engine::SamplingParams;
use serde::Deserialize;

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
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    #[serde(default)]
    logit_bias: BTreeMap<String, f32>,
    seed: Option<i64>,
    n: Option<usize>,
    #[serde(default)]
    ignore_eos: bool,
}

/// How to draw a request's choices, checked.
pub struct Sampling {
    params: SamplingParams,
    seed: Option<u64>,
    pub n: usize,
    pub ignore_eos: bool,
}

impl Sampling {
    pub fn read(body: &Body) -> Result<Self, ApiError> {
        body.refuse(REFUSED)?;
        let fields: Fields = body.read()?;
        let params = SamplingParams {
            temperature: within("temperature", fields.temperature.unwrap_or(1.0), 0.0..=2.0)?,
            top_p: within("top_p", fields.top_p.unwrap_or(1.0), 0.0..=1.0)?,
            // vLLM's clients turn it off with -1.
            top_k: within("top_k", fields.top_k.unwrap_or(0), -1..=i32::MAX.into())?.max(0) as usize,
            min_p: within("min_p", fields.min_p.unwrap_or(0.0), 0.0..=1.0)?,
            frequency_penalty: within(
                "frequency_penalty",
                fields.frequency_penalty.unwrap_or(0.0),
                -2.0..=2.0,
            )?,
            presence_penalty: within("presence_penalty", fields.presence_penalty.unwrap_or(0.0), -2.0..=2.0)?,
            repetition_penalty: within(
                "repetition_penalty",
                fields.repetition_penalty.unwrap_or(1.0),
                0.01..=10.0,
            )?,
            logit_bias: logit_bias(&fields.logit_bias)?,
            ..SamplingParams::default()
        };
        Ok(Self {
            params,
            seed: fields.seed.map(i64::cast_unsigned),
            n: within("n", fields.n.unwrap_or(1), 1..=MAX_CHOICES)?,
            ignore_eos: fields.ignore_eos,
        })
    }

    /// For one prompt. Without a seed in the request, each call draws its own.
    pub fn params(&self) -> SamplingParams {
        SamplingParams { seed: self.seed.unwrap_or_else(rand::random), ..self.params.clone() }
    }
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
