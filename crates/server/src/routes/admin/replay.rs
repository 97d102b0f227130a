//! `POST /admin/audit/records/{id}/replay`: runs a logged request again, and compares.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use pavio_ledger::{LogContent, Record, RequestRecord};
use pavio_runtime::Event;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Name;
use crate::app::App;
use crate::body::Body;
use crate::dialects::{self, Sender};
use crate::error::ApiError;
use crate::governance::{Call, Transcript, parameters};
use crate::recorded::Content;

/// What the server chose for the request, and so its body does not say.
#[derive(Deserialize)]
struct Chosen {
    seed: i64,
    seeds: Option<Vec<i64>>,
    max_tokens: usize,
}

pub(super) async fn run(
    State(app): State<Arc<App>>,
    call: Call,
    Name(id): Name,
) -> Result<Json<Value>, ApiError> {
    let record = app.governance.ledger.read(&id, "replay", call.scope()).await?;
    let (request, content, chosen) = logged(&record).map_err(|reason| {
        ApiError::new(StatusCode::CONFLICT, "not_replayable", format!("`{id}` cannot be replayed: {reason}"))
    })?;
    // An erasure of theirs that comes during the replay must reach it too.
    call.note_subjects(&record.subjects()?);

    let body = Body::parse(content.request.get().as_bytes())?;
    let route = request.route.trim_start_matches("POST ");
    let dialect = dialects::at(route)
        .ok_or_else(|| ApiError::internal(format!("this server cannot replay requests to {route}")))?;
    let sender = Sender::Replay { key: record.key.as_deref().unwrap_or_default() };
    let mut order = (dialect.read)(&app, &call, sender, body).await?.order;
    if request.alias.is_some() {
        order.job.model = request.model.clone().unwrap_or_default();
    }
    order.job.max_tokens = Some(chosen.max_tokens);
    order.job.sampling.tuning = parameters::tuning(&request.parameters);
    order.seeds = chosen.seeds.unwrap_or(vec![chosen.seed]).into_iter().map(i64::cast_unsigned).collect();
    let mut generation = call.generate(order).await?.source;

    let mut replayed = vec![Transcript::default(); content.output.len()];
    while !replayed.iter().zip(&content.output).all(|(new, old)| new.has_reached(old))
        && let Some(Event { choice, piece }) = generation.next().await?
    {
        replayed.get_mut(choice).into_iter().for_each(|transcript| transcript.add(&piece));
    }
    let difference = replayed.iter().zip(&content.output).enumerate().find_map(|(choice, (new, old))| {
        let mut difference = json!(new.difference(old)?);
        difference["choice"] = choice.into();
        Some(difference)
    });
    let fingerprints = call.note(|record| record.fingerprints.clone());
    Ok(Json(json!({
        "id": id,
        "fingerprints_match": request.fingerprints == fingerprints,
        "fingerprints": {"logged": request.fingerprints, "replayed": fingerprints},
        "output_matches": difference.is_none(),
        "first_difference": difference,
    })))
}

fn logged(record: &Record) -> Result<(RequestRecord, Content<'_>, Chosen), &'static str> {
    const NO_OUTPUT: &str = "it is not a request that generated text";
    let request = record.request().ok_or(NO_OUTPUT)?;
    if request.destination.as_ref().is_some_and(|destination| destination != RequestRecord::LOCAL) {
        return Err("an upstream answered it; `pavio compare` runs such requests on a local model");
    }
    let chosen = Chosen::deserialize(&request.parameters).map_err(|_| NO_OUTPUT)?;
    let content = match (&record.content, request.log_content) {
        (Some(content), LogContent::Full) => content,
        (None, LogContent::Full) => return Err("its content was erased"),
        _ => return Err("its content was not logged in full; that takes --log-content full"),
    };
    Ok((request, serde_json::from_str(content.get()).map_err(|_| NO_OUTPUT)?, chosen))
}
