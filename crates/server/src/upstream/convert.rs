//! Runs a job at an upstream, whatever the dialect that it came in.

use std::collections::VecDeque;

use axum::http::HeaderMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use pavio_api::Usage;
use pavio_client::Provider;
use pavio_runtime::{Event, Input, Portion, SamplingParams};
use serde_json::json;

use super::exchange::Exchange;
use super::request::Outgoing;
use super::{Hosted, Wire, write};
use crate::app::App;
use crate::error::ApiError;
use crate::governance::{Call, Metered, Order, Source};
use crate::images;

/// Returns once the upstream has begun to answer.
pub async fn generate(
    app: &App,
    call: &Call,
    Order { mut job, body_memory, num_kept_bytes, .. }: Order,
    hosted: &Hosted,
    is_streamed: bool,
) -> Result<Metered, ApiError> {
    let dialect_memory = app.memory.kept.take_now(call.scope(), num_kept_bytes)?;
    let Input::Chat(conversation) = &mut job.input else { return Err(write::unsupported("prompt", hosted)) };
    let _image_memory = images::read_files(app, call, conversation).await?;
    // Reasoning models refuse the settings of sampling, and the others refuse an effort.
    let (wire, mut body, mut optional) = match hosted.upstream.provider {
        Provider::OpenAi => (
            Wire::Chat,
            write::chat::request(&job, hosted)?,
            vec!["reasoning_effort", "temperature", "top_p"],
        ),
        Provider::Anthropic => {
            (Wire::Messages, write::messages::request(&job, hosted)?, vec!["temperature", "top_p", "top_k"])
        }
    };
    if is_streamed {
        body["stream"] = true.into();
        if wire == Wire::Chat {
            body["stream_options"] = json!({"include_usage": true});
            optional.push("stream_options");
        }
    }
    let (tuning, neutral) = (job.sampling.tuning, SamplingParams::default());
    let (temperature, top_p) =
        (tuning.temperature.unwrap_or(neutral.temperature), tuning.top_p.unwrap_or(neutral.top_p));
    drop(job);
    let outgoing = Outgoing {
        wire,
        body,
        headers: HeaderMap::new(),
        optional,
        has_own_limit_field: true,
        _memory: body_memory,
    };
    let exchange = Exchange::begin(app, call, hosted, outgoing).await?;
    Ok(Metered {
        call: call.clone(),
        sampling: SamplingParams { temperature, top_p, ..neutral },
        is_large: false,
        memory: [dialect_memory, Portion::default()],
        source: Box::new(Converted { exchange, unread: VecDeque::new(), has_ended: false }),
    })
}

struct Converted {
    exchange: Exchange,
    unread: VecDeque<Event>,
    has_ended: bool,
}

impl Source for Converted {
    fn next(&mut self) -> BoxFuture<'_, Result<Option<Event>, ApiError>> {
        async {
            // The last event is given only once the counts that follow it have come.
            while !self.has_ended && (self.unread.is_empty() || self.exchange.is_finished()) {
                match self.exchange.next().await? {
                    Some(part) => self.unread.extend(part.failure.map_or(Ok(part.events), Err)?),
                    None => self.has_ended = true,
                }
            }
            Ok(self.unread.pop_front())
        }
        .boxed()
    }

    fn is_over(&self) -> bool {
        self.has_ended && self.unread.is_empty()
    }

    fn usage(&self) -> Usage {
        self.exchange.usage()
    }
}
