//! Sends a generation as server-sent events.

use std::convert::Infallible;

use axum::http::StatusCode;
pub use axum::response::sse::Event as Frame;
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use pavio_api::Usage;
use serde::Serialize;

use crate::error::ApiError;
use crate::generation::{Event, Generation};

/// How a dialect writes a stream.
pub trait Framing: Send + 'static {
    fn open(&mut self) -> Vec<Frame> {
        Vec::new()
    }

    fn write(&mut self, event: Event) -> Vec<Frame>;

    fn close(self, outcome: Result<Usage, ApiError>) -> Vec<Frame>;
}

/// The response's body owns the generation, so a client that leaves cancels it.
pub fn respond(generation: Generation, mut framing: impl Framing) -> Response {
    generation.call.begin_stream();
    let opening = framing.open();
    let rest = stream::unfold(Some((generation, framing)), async |state| {
        let (mut generation, mut framing) = state?;
        let (mut frames, outcome) = match generation.next().await {
            Ok(Some(event)) if !generation.is_over() => {
                return Some((framing.write(event), Some((generation, framing))));
            }
            // Some clients stop reading at the last `finish_reason`, so that too waits for the record.
            Ok(last) => (last.map(|event| framing.write(event)).unwrap_or_default(), Ok(generation.usage())),
            Err(error) => (Vec::new(), Err(error)),
        };
        let (call, error) = (generation.call.clone(), outcome.as_ref().err().map(|error| error.code));
        drop(generation);
        frames.extend(framing.close(outcome));
        // In every dialect, OpenAI's clients raise on a frame that has `error`.
        let recorded = call.finish(StatusCode::OK, error).await;
        Some((recorded.map_or_else(|error| done(Err::<Option<()>, _>(error)), |()| frames), None))
    });
    let frames = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(Ok::<_, Infallible>);
    // Comments keep a proxy from timing out during a long prefill, and the header keeps nginx from buffering.
    ([("x-accel-buffering", "no")], Sse::new(frames).keep_alive(KeepAlive::default())).into_response()
}

pub fn json(data: &impl Serialize) -> Frame {
    Frame::default().json_data(data).expect("replies are plain data")
}

pub fn named_json(name: &str, data: &impl Serialize) -> Frame {
    Frame::default().event(name).json_data(data).expect("replies are plain data")
}

/// The end of a stream of either kind of completion: the usage or the error if there is one, then `[DONE]`.
pub fn done(last: Result<Option<impl Serialize>, ApiError>) -> Vec<Frame> {
    let last = match last {
        Ok(chunk) => chunk.as_ref().map(json),
        Err(error) => Some(json(&error.into_body())),
    };
    last.into_iter().chain([Frame::default().data("[DONE]")]).collect()
}
