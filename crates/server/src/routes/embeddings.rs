//! `POST /v1/embeddings`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use pavio_model::embedding::{Embedder, EmbeddingError, Encoded};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::app::App;
use crate::body::{Body, read_at};
use crate::error::ApiError;
use crate::limits::{MAX_EMBEDDING_INPUT_BYTES, MAX_EMBEDDING_INPUTS};

#[derive(Deserialize)]
struct Request {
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

pub async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let request: Request = body.read()?;
    let embedder = embedder(&app, &request)?;
    let inputs = app.text_workers.run({
        let embedder = embedder.clone();
        move || encode(&embedder, &body)
    });
    let inputs = inputs.await?;
    let num_tokens: usize = inputs.iter().map(Encoded::num_tokens).sum();

    // One batch at a time, so that other requests take turns with a large one, and a client that leaves stops it.
    let mut data = Vec::with_capacity(inputs.len());
    for batch in Embedder::batches(inputs) {
        let embedder = embedder.clone();
        let work = move || embedder.embed(&batch).map_err(|error| ApiError::internal(error.to_string()));
        for (index, vector) in app.embedding_workers.run(work).await? {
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
    tracing::info!(model = %request.model, inputs = data.len(), prompt_tokens = num_tokens, "embeddings finished");
    let usage = json!({"prompt_tokens": num_tokens, "total_tokens": num_tokens});
    app.text_workers.run(move || Ok(Json(Reply { data, model: request.model, usage }).into_response())).await
}

/// The server's `--name`s reach the embedding model too, so that one of them can be a hosted embedding model's.
fn embedder(app: &App, request: &Request) -> Result<Arc<Embedder>, ApiError> {
    let Some(embedder) = app.embedder.clone() else {
        let message = "this server has no embedding model; restart it with --embedding-model MODEL";
        return Err(ApiError::not_found("model_not_found", message).with_param("model"));
    };
    if !app.is_embedding_model(&request.model) {
        app.check_model(&request.model)?;
    }
    if request.dimensions.is_some_and(|dimensions| dimensions != embedder.dimensions()) {
        let reason = format!("this model's vectors have {} dimensions; leave it out", embedder.dimensions());
        return Err(ApiError::unsupported("dimensions", reason));
    }
    Ok(embedder)
}

fn encode(embedder: &Embedder, body: &Body) -> Result<Vec<Encoded>, ApiError> {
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
