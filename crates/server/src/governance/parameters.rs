//! How a job was run, for the part of its record that is never erased: numbers, and words of our own.

use pavio_chat::{ResponseFormat, ToolChoice};
use pavio_runtime::{Input, SamplingParams, TokenizedJob, Tuning};
use serde_json::{Map, Value, json};

pub fn of(tokenized: &TokenizedJob) -> Map<String, Value> {
    let TokenizedJob { job, params, prompts, .. } = tokenized;
    let seeds = prompts.iter().map(|prompt| prompt.seed.cast_signed());
    let (format, stop, chat) = match &job.input {
        Input::Chat(chat) => (&chat.response_format, &chat.stop, Some(chat)),
        Input::Raw { format, stop, .. } => (format, stop, None),
    };
    let with_tools = chat.filter(|chat| !chat.tools.is_empty());
    let count = |count: usize| (count > 0).then_some(count);
    let Value::Object(mut fields) = json!({
        "seed": seeds.clone().next(),
        "seeds": (prompts.len() > 1).then(|| Vec::from_iter(seeds)),
        "max_tokens": prompts.iter().map(|prompt| prompt.max_tokens).max(),
        "n": job.sampling.n,
        "temperature": decimal(params.temperature),
        "top_p": decimal(params.top_p),
        "top_k": count(params.top_k),
        "min_p": decimal(params.min_p).filter(|&value| value != 0.0),
        "frequency_penalty": decimal(params.frequency_penalty).filter(|&value| value != 0.0),
        "presence_penalty": decimal(params.presence_penalty).filter(|&value| value != 0.0),
        "repetition_penalty": decimal(params.repetition_penalty).filter(|&value| value != 1.0),
        "ignore_eos": job.sampling.ignore_eos.then_some(true),
        "logprobs": job.logprobs,
        "num_logit_biases": count(params.logit_bias.len()),
        "num_stop_strings": count(stop.len()),
        "num_stop_tokens": count(job.sampling.stop_tokens.len()),
        "num_tools": with_tools.map(|chat| chat.tools.len()),
        "tool_choice": with_tools.map(|chat| match chat.tool_choice {
            ToolChoice::None => "none",
            ToolChoice::Auto | ToolChoice::Allowed { required: false, .. } => "auto",
            _ => "required",
        }),
        "response_format": match format {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some("json_object"),
            ResponseFormat::JsonSchema { .. } => Some("json_schema"),
            ResponseFormat::Grammar(_) => Some("grammar"),
        },
    }) else {
        unreachable!("it is written as an object")
    };
    fields.retain(|_, value| !value.is_null());
    fields
}

/// Samples as a record's parameters say, whatever the model's own settings are now.
pub fn tuning(parameters: &Map<String, Value>) -> Tuning {
    let neutral = SamplingParams::default();
    let logged = |name: &str| parameters.get(name).and_then(Value::as_f64);
    let float = |name: &str, neutral: f32| Some(logged(name).map_or(neutral, |value| value as f32));
    Tuning {
        temperature: float("temperature", neutral.temperature),
        top_p: float("top_p", neutral.top_p),
        top_k: Some(logged("top_k").map_or(neutral.top_k, |count| count as usize)),
        min_p: float("min_p", neutral.min_p),
        repetition_penalty: float("repetition_penalty", neutral.repetition_penalty),
    }
}

/// As JSON should show it. Widening alone would turn 0.7 into 0.699999988.
pub fn decimal(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}
