//! Passes a request to an upstream of its own dialect, and the reply back, with every field that this server does not know.

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::exchange::{Exchange, Part};
use super::request::Outgoing;
use super::{Hosted, Wire, tools};
use crate::app::App;
use crate::body::{self, Body};
use crate::dialects::hosted::Omitted;
use crate::dialects::messages;
use crate::dialects::responses::relayed::Keeper;
use crate::error::ApiError;
use crate::governance::Call;
use crate::sse::{self, Frame};

const STREAM_OPTIONS: &str = "stream_options";

pub async fn answer(
    app: &Arc<App>,
    call: &Call,
    mut body: Body,
    wire: Wire,
    hosted: &Hosted,
) -> Result<Response, ApiError> {
    let omitted_tools =
        if call.key().budget.is_some() { tools::bound(&mut body)? } else { Omitted::default() };
    let mut writer = Writer {
        call: call.clone(),
        wire,
        asked: body.fields()["model"].clone(),
        keeper: None,
        hides_usage: false,
    };
    let (is_streamed, mut optional) = (body.is_streamed(), Vec::new());
    match wire {
        Wire::Responses => {
            let keeper;
            (body, keeper) = Keeper::detach(app, call, body).await?;
            writer.keeper = Some(keeper);
        }
        Wire::Messages => drop_own_thinking(&mut body),
        Wire::Chat | Wire::Completions
            if is_streamed && body.fields()[STREAM_OPTIONS]["include_usage"] != true =>
        {
            let mut options = body.remove(STREAM_OPTIONS).filter(Value::is_object).unwrap_or(json!({}));
            options["include_usage"] = true.into();
            body.set(STREAM_OPTIONS, options);
            writer.hides_usage = true;
            optional.push(STREAM_OPTIONS);
        }
        _ => {}
    }
    let (body, _memory) = body.into_parts();
    let outgoing = Outgoing {
        wire,
        body,
        headers: call.dialect_headers(),
        optional,
        has_own_limit_field: false,
        _memory,
    };
    let mut exchange = Exchange::begin(app, call, hosted, outgoing).await?;
    let mut response = match (is_streamed, exchange.is_streamed) {
        (true, true) => stream(exchange, writer),
        (false, false) => {
            let mut reply = exchange.next().await?.map(|part| part.data).unwrap_or_default();
            writer.adopt(&mut reply);
            body::reply(&reply, ())
        }
        (true, false) => return Err(hosted.upstream.broke_off("it is whole, and a stream was asked for")),
        (false, true) => return Err(hosted.upstream.broke_off("it is a stream, and none was asked for")),
    };
    omitted_tools.report(response.headers_mut());
    Ok(response)
}

/// Anthropic refuses thinking that it did not sign, such as a local model's in an earlier turn.
fn drop_own_thinking(body: &mut Body) {
    for turn in body.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::Array(blocks)) = turn.get_mut("content") {
            blocks.retain(|block| block["signature"] != messages::SIGNATURE);
        }
    }
}

/// Changes in a reply only what makes it this server's.
struct Writer {
    call: Call,
    wire: Wire,
    /// The model's name: clients look prices up by it.
    asked: Value,
    keeper: Option<Keeper>,
    /// Whether this server asked for the counts of tokens, and its client did not.
    hides_usage: bool,
}

impl Writer {
    /// Gives a reply the id of its record, and the name that was asked for.
    fn adopt(&mut self, reply: &mut Value) {
        reply["model"] = self.asked.clone();
        match &mut self.keeper {
            Some(keeper) => keeper.adopt_response(reply),
            None if self.wire == Wire::Embeddings => {}
            None => reply["id"] = self.call.id().into(),
        }
    }

    fn frame(&mut self, Part { name, mut data, failure, .. }: Part) -> Option<Frame> {
        let inner = match self.wire {
            _ if failure.is_some() && data["response"].is_null() => None,
            Wire::Responses => data.get_mut("response"),
            Wire::Messages => data.get_mut("message"),
            _ => Some(&mut data),
        };
        if let Some(reply) = inner.filter(|reply| reply.is_object()) {
            self.adopt(reply);
        }
        self.keeper.iter().for_each(|keeper| keeper.adopt_item(&mut data));
        let is_only_usage = data["usage"].is_object() && data["choices"][0].is_null();
        match name {
            _ if data.is_null() || self.hides_usage && is_only_usage => None,
            Some(name) if !name.contains(['\r', '\n']) => Some(sse::named_json(&name, &data)),
            _ => Some(sse::json(&data)),
        }
    }

    fn ending(&self, error: Option<ApiError>) -> Vec<Frame> {
        match (self.wire, error) {
            (Wire::Messages, Some(error)) => {
                vec![sse::named_json("error", &messages::error::body(&error, self.call.id()))]
            }
            (Wire::Responses, Some(error)) => {
                let error = error.into_body().error;
                let event =
                    json!({"type": "error", "code": error.code, "message": error.message, "error": error});
                vec![sse::named_json("error", &event)]
            }
            (Wire::Messages | Wire::Responses, None) => Vec::new(),
            (_, error) => sse::done(error.map_or(Ok(None::<()>), Err)),
        }
    }
}

/// The response's body owns the exchange, so a client that leaves ends it.
fn stream(exchange: Exchange, writer: Writer) -> Response {
    writer.call.begin_stream();
    let keep_alive = match writer.wire {
        Wire::Messages => messages::ping(),
        _ => Frame::DEFAULT_KEEP_ALIVE,
    };
    let frames = stream::unfold(Some((exchange, writer)), |state| async move {
        let (mut exchange, mut writer) = state?;
        // Some clients stop reading at the last `finish_reason`, so all from there on waits for the record.
        let mut held = Vec::new();
        let (code, unsent_error) = loop {
            match exchange.next().await {
                Ok(Some(part)) => {
                    let code = part.failure.as_ref().map(|failure| failure.code);
                    held.extend(writer.frame(part));
                    if code.is_some() {
                        break (code, None);
                    } else if !exchange.is_finished() {
                        return Some((held, Some((exchange, writer))));
                    }
                }
                Ok(None) => break (None, None),
                Err(error) => break (Some(error.code), Some(error)),
            }
        };
        drop(exchange);
        let last = match writer.call.settle(200, code).await {
            Ok(()) => [held, writer.ending(unsent_error)].into_iter().flatten().collect(),
            Err(unrecorded) => writer.ending(Some(unrecorded)),
        };
        Some((last, None))
    });
    let frames = frames.flat_map(stream::iter).map(Ok::<_, Infallible>);
    (sse::HEADERS, Sse::new(frames).keep_alive(KeepAlive::new().event(keep_alive))).into_response()
}
