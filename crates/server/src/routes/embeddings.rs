//! `POST /v1/embeddings`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use pavio_chat::Cancellation;
use pavio_ledger::Fingerprints;
use pavio_runtime::{Embedder, Embedding, EmbeddingError, Encoded};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::app::App;
use crate::body::{self, Body, read_at};
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::{MAX_EMBEDDING_INPUT_BYTES, MAX_EMBEDDING_INPUTS};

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

pub async fn create(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    let request: EmbeddingRequest = body.read()?;
    let model = model(&app, &call, &request)?;
    let inputs = app.text_workers.run_for(call.scope(), {
        let model = model.clone();
        move |cancellation| encode(&model.embedder, &body, cancellation)
    });
    let inputs = inputs.await?;
    let lengths: Vec<_> = inputs.iter().map(|input| input.num_tokens() as u64).collect();
    let num_tokens: u64 = lengths.iter().sum();
    let num_bytes = size_of::<u32>() * num_tokens as usize
        + BYTES_PER_DIMENSION * model.embedder.dimensions() * inputs.len();
    let memory = app.memory.kept.take_now(call.scope(), num_bytes)?;
    call.reserve(&request.model, num_tokens, Vec::new(), false).await?;

    // One batch at a time, so that other keys take turns with a large one, and a client that leaves stops it.
    let mut data = Vec::with_capacity(inputs.len());
    for batch in Embedder::batches(inputs) {
        let model = model.clone();
        let work =
            move |_: &_| model.embedder.embed(&batch).map_err(|error| ApiError::internal(error.to_string()));
        for (index, vector) in app.embedding_workers.run_for(call.scope(), work).await? {
            call.note(|record| record.tokens.input += lengths[index]);
            let embedding = match request.encoding_format {
                Encoding::Float => Vector::Floats(vector),
                Encoding::Base64 => {
                    let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                    Vector::Base64(BASE64_STANDARD.encode(bytes))
                }
            };
            data.push(Item { index, embedding });
        }
    }
    data.sort_by_key(|item| item.index);
    let usage = json!({"prompt_tokens": num_tokens, "total_tokens": num_tokens});
    let reply = Reply { data, model: request.model, usage };
    app.text_workers.run_for(call.scope(), move |_| Ok(body::reply(&reply, memory))).await
}

/// The server's `--name`s reach the embedding model too, so that one of them can be a hosted embedding model's.
fn model(app: &App, call: &Call, request: &EmbeddingRequest) -> Result<Arc<Embedding>, ApiError> {
    let Some(model) = app.runtime.models.embedding.clone() else {
        let message = "this server has no embedding model; restart it with --embedding-model MODEL";
        return Err(ApiError::not_found("model_not_found", message).with_param("model"));
    };
    if !app.runtime.models.has(&request.model) {
        return Err(call.unknown_model(&request.model));
    }
    let (weights, precision) = (model.fingerprint.clone(), "f32".to_owned());
    call.allow(&request.model, Fingerprints { weights, precision, ..Fingerprints::default() })?;
    let embedder = &model.embedder;
    if request.dimensions.is_some_and(|dimensions| dimensions != embedder.dimensions()) {
        let reason = format!("this model's vectors have {} dimensions; leave it out", embedder.dimensions());
        return Err(ApiError::unsupported("dimensions", reason));
    }
    Ok(model)
}

fn encode(embedder: &Embedder, body: &Body, cancellation: &Cancellation) -> Result<Vec<Encoded>, ApiError> {
    let input = body.get("input").ok_or_else(|| ApiError::missing("input"))?;
    // Clients make these ids with OpenAI's tokenizer. Read with this model's, they would give vectors of nonsense.
    if input[0].is_number() || input[0].is_array() {
        let reason = "send text, not token ids; in LangChain, set check_embedding_ctx_length=False";
        return Err(ApiError::unsupported("input", reason));
    }
    let texts: Vec<&str> = input.as_str().map_or_else(|| read_at("input", input), |text| Ok(vec![text]))?;
    if !(1..=MAX_EMBEDDING_INPUTS).contains(&texts.len()) {
        let reason = format!("expected from 1 to {MAX_EMBEDDING_INPUTS} texts, got {}", texts.len());
        return Err(ApiError::invalid("input", reason));
    }
    let one = |(index, text): (usize, &str)| {
        let param = if input.is_string() { "input".to_owned() } else { format!("input[{index}]") };
        cancellation.check()?;
        if text.is_empty() {
            return Err(ApiError::invalid(param, "the text is empty"));
        }
        if text.len() > MAX_EMBEDDING_INPUT_BYTES {
            let message = format!(
                "the text has {} bytes, but the embedding model reads {} tokens; split it",
                text.len(),
                embedder.max_tokens()
            );
            return Err(ApiError::bad_request("context_length_exceeded", param, message));
        }
        embedder.encode(text).map_err(|error| match error {
            EmbeddingError::TooLong { .. } => {
                ApiError::bad_request("context_length_exceeded", param, error.to_string())
            }
            _ => ApiError::invalid(param, error),
        })
    };
    texts.into_iter().enumerate().map(one).collect()
}
