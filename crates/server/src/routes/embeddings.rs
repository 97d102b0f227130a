//! `POST /v1/embeddings`

use std::sync::Arc;

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use pavio_chat::Cancellation;
use pavio_runtime::{Embedder, Encoded, ServedEncoder};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::encoding;
use crate::app::App;
use crate::body::{self, Body, list_at, read_at, within};
use crate::error::ApiError;
use crate::governance::Call;

/// About what a number of a vector takes, as a float and then as text.
const BYTES_PER_DIMENSION: usize = 20;

#[derive(Deserialize)]
struct EmbeddingRequest {
    model: String,
    #[serde(default)]
    encoding_format: Encoding,
    dimensions: Option<usize>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct Reply {
    data: Vec<Item>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
struct Item {
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Of the little-endian floats.
    Base64(String),
}

/// `name` is that of the model to use. The reply repeats the one that was asked for.
pub async fn create(app: &App, call: &Call, body: Body, name: &str) -> Result<Response, ApiError> {
    let request: EmbeddingRequest = body.read()?;
    let model = model(app, call, name, request.dimensions)?;
    let inputs = app.text_workers.run_for(call.scope(), {
        let model = model.clone();
        move |cancellation| encode(&model.encoder, &body, cancellation)
    });
    let inputs = inputs.await?;
    let num_tokens = encoding::num_tokens(&inputs);
    let num_bytes = BYTES_PER_DIMENSION * model.encoder.dimensions() * inputs.len();
    let memory = app.memory.kept.take_now(call.scope(), num_bytes)?;
    let embed = move |batch: &_| model.encoder.embed(batch, request.dimensions);
    let vectors = encoding::run(app, call, name, inputs, embed).await?;

    let write = move |_: &_| {
        let item = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match request.encoding_format {
                Encoding::Float => Vector::Floats(vector),
                Encoding::Base64 => {
                    let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                    Vector::Base64(BASE64_STANDARD.encode(bytes))
                }
            };
            Item { index, embedding }
        };
        let data = vectors.into_iter().enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": num_tokens, "total_tokens": num_tokens});
        Ok(body::reply(&Reply { data, model: request.model, usage }, memory))
    };
    app.text_workers.run_for(call.scope(), write).await
}

/// The server's `--name`s reach the embedding model too.
fn model(
    app: &App,
    call: &Call,
    name: &str,
    dimensions: Option<usize>,
) -> Result<Arc<ServedEncoder<Embedder>>, ApiError> {
    let Some(model) = app.runtime.models.embedding.clone() else {
        let message = "this server has no embedding model; restart it with --embedding-model MODEL";
        return Err(ApiError::not_found("model_not_found", message).with_param("model"));
    };
    if !app.runtime.models.has(name) || app.runtime.models.is_reranker(name) {
        return Err(call.unknown_model(name));
    }
    encoding::allow(call, name, &model)?;
    let embedder = &model.encoder;
    within("dimensions", dimensions.unwrap_or(1), 1..=embedder.dimensions())?;
    Ok(model)
}

fn encode(embedder: &Embedder, body: &Body, cancellation: &Cancellation) -> Result<Vec<Encoded>, ApiError> {
    let input = body.get("input").ok_or_else(|| ApiError::missing("input"))?;
    let is_one = input.is_string() || input[0].is_number();
    let texts = if is_one { std::slice::from_ref(input) } else { list_at("input", Some(input))? };
    encoding::check_count("input", texts.len())?;
    let one = |(index, text): (usize, &Value)| {
        let param = if is_one { "input".to_owned() } else { format!("input[{index}]") };
        cancellation.check()?;
        let text = if text.is_array() { decode(&param, text)? } else { read_at(&param, text)? };
        if text.is_empty() {
            return Err(ApiError::invalid(param, "the text is empty"));
        }
        encoding::tokenize(&param, &text, |text| embedder.encode(text))
    };
    texts.iter().enumerate().map(one).collect()
}

/// Clients make these ids with the tokenizer of OpenAI's embedding models. They may cut a text inside a character.
fn decode(param: &str, ids: &Value) -> Result<String, ApiError> {
    let bytes = tiktoken_rs::cl100k_base_singleton().decode_bytes(&read_at::<Vec<u32>>(param, ids)?);
    let bytes = bytes
        .map_err(|_| ApiError::invalid(param, "token ids must be those of cl100k_base; or send text"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
