//! `POST /v1/rerank`, in the shape that Cohere, Jina and vLLM share.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use pavio_chat::Cancellation;
use pavio_runtime::{Encoded, Reranker};
use serde::Deserialize;
use serde_json::{Value, json};

use super::encoding;
use crate::app::App;
use crate::body::{self, Body, list_at, read_at, within};
use crate::error::ApiError;
use crate::governance::Call;

#[derive(Deserialize)]
struct RerankRequest {
    model: String,
    top_n: Option<usize>,
    return_documents: Option<bool>,
}

#[derive(Deserialize)]
struct Query<'a> {
    query: &'a str,
}

pub async fn create(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    let request: RerankRequest = body.read()?;
    let top_n = within("top_n", request.top_n.unwrap_or(usize::MAX), 1..=usize::MAX)?;
    let Some(model) = app.runtime.models.reranking.clone() else {
        let message = "this server has no reranker; restart it with --rerank-model MODEL";
        return Err(ApiError::not_found("model_not_found", message).with_param("model"));
    };
    if !app.runtime.models.is_reranker(&request.model) {
        return Err(ApiError::not_found("model_not_found", format!("the reranker here is {}", model.name))
            .with_param("model"));
    }
    encoding::allow(&call, &request.model, &model)?;
    let reading = app.text_workers.run_for(call.scope(), {
        let model = model.clone();
        move |cancellation| encode(&model.encoder, &body, cancellation)
    });
    let (documents, inputs) = reading.await?;
    let memory =
        app.memory.kept.take_now(call.scope(), 2 * documents.iter().map(String::len).sum::<usize>())?;
    let num_tokens = encoding::num_tokens(&inputs);
    let scores =
        encoding::run(&app, &call, &request.model, inputs, move |batch| model.encoder.score(batch)).await?;

    let mut ranking = Vec::from_iter(scores.into_iter().enumerate());
    ranking.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let result = |(index, score): (usize, f64)| {
        let mut result = json!({"index": index, "relevance_score": score});
        if request.return_documents != Some(false) {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    let results = Vec::from_iter(ranking.into_iter().take(top_n).map(result));
    let reply = json!({"id": call.id(), "model": request.model, "results": results, "usage": {"total_tokens": num_tokens}});
    app.text_workers.run_for(call.scope(), move |_| Ok(body::reply(&reply, memory))).await
}

/// Each document's text, and its tokens with the query's.
fn encode(
    reranker: &Reranker,
    body: &Body,
    cancellation: &Cancellation,
) -> Result<(Vec<String>, Vec<Encoded>), ApiError> {
    let Query { query } = body.read()?;
    encoding::tokenize("query", query, |query| reranker.encode(query, ""))?;
    let documents = list_at("documents", body.get("documents"))?;
    encoding::check_count("documents", documents.len())?;
    let one = |(index, document): (usize, &Value)| {
        cancellation.check()?;
        let param = format!("documents[{index}]");
        let text: String = read_at(&param, document.get("text").unwrap_or(document))?;
        let encoded = encoding::tokenize(&param, &text, |text| reranker.encode(query, text))?;
        Ok((text, encoded))
    };
    documents.iter().enumerate().map(one).collect()
}
