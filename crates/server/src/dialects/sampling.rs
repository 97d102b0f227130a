//! The fields that steer sampling, which every dialect names alike.

use std::collections::BTreeMap;

use pavio_runtime::{Sampling, Tuning};
use serde::Deserialize;

use crate::body::{Body, within};
use crate::error::ApiError;
use crate::limits::{MAX_CHOICES, MAX_LOGIT_BIASES, MAX_STOP_TOKENS};

#[derive(Deserialize)]
struct Fields {
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    #[serde(default)]
    logit_bias: BTreeMap<String, f32>,
    seed: Option<i64>,
    n: Option<usize>,
    #[serde(default)]
    ignore_eos: bool,
    #[serde(default)]
    stop_token_ids: Vec<u32>,
}

pub fn read(body: &Body) -> Result<Sampling, ApiError> {
    body.refuse(&[("use_beam_search", "this server only samples")])?;
    let fields: Fields = body.read()?;
    if fields.stop_token_ids.len() > MAX_STOP_TOKENS {
        return Err(ApiError::invalid(
            "stop_token_ids",
            format!("it may have {MAX_STOP_TOKENS} entries at most"),
        ));
    }
    let check = |param, value: Option<f32>, range| value.map(|it| within(param, it, range)).transpose();
    // vLLM's clients turn it off with -1.
    let top_k = |count| within("top_k", count, -1..=i32::MAX.into()).map(|count: i64| count.max(0) as usize);
    Ok(Sampling {
        tuning: Tuning {
            temperature: check("temperature", fields.temperature, 0.0..=2.0)?,
            top_p: check("top_p", fields.top_p, 0.0..=1.0)?,
            top_k: fields.top_k.map(top_k).transpose()?,
            min_p: check("min_p", fields.min_p, 0.0..=1.0)?,
            repetition_penalty: check("repetition_penalty", fields.repetition_penalty, 0.01..=10.0)?,
        },
        frequency_penalty: check("frequency_penalty", fields.frequency_penalty, -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: check("presence_penalty", fields.presence_penalty, -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: logit_bias(&fields.logit_bias)?,
        seed: fields.seed.map(i64::cast_unsigned),
        n: within("n", fields.n.unwrap_or(1), 1..=MAX_CHOICES)?,
        ignore_eos: fields.ignore_eos,
        stop_tokens: fields.stop_token_ids,
    })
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

/// A limit on a reply's length. One past the context is not an error: the engine clamps it.
pub fn token_limit(param: &str, limit: Option<u64>) -> Result<Option<usize>, ApiError> {
    match limit {
        Some(0) => Err(ApiError::invalid(param, "expected 1 or more")),
        _ => Ok(limit.map(|limit| usize::try_from(limit).unwrap_or(usize::MAX))),
    }
}
