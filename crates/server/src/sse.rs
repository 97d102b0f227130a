//! Sends a generation as server-sent events.

use std::convert::Infallible;

use axum::http::StatusCode;
pub use axum::response::sse::Event as Frame;
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use pavio_api::Usage;
use pavio_chat::json::restore_integers;
use pavio_runtime::{Event, Piece};
use serde::Serialize;

use crate::error::ApiError;
use crate::governance::Metered;

/// Without a charset, Python's `requests` reads a stream as Latin-1. The second keeps nginx from buffering.
pub const HEADERS: [(&str, &str); 2] =
    [("content-type", "text/event-stream; charset=utf-8"), ("x-accel-buffering", "no")];

/// JSON leaves these bare, but a client that splits on every line break of Unicode would cut a frame at them.
const LINE_BREAKS: [(char, &str); 3] =
    [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")];

/// How a dialect writes a stream.
pub trait Framing: Send + 'static {
    fn open(&mut self) -> Vec<Frame> {
        Vec::new()
    }

    fn write(&mut self, event: Event) -> Vec<Frame>;

    fn close(self, outcome: Result<Usage, ApiError>) -> Vec<Frame>;

    /// Keeps a proxy from timing out during a long prefill.
    fn keep_alive() -> Frame {
        Frame::DEFAULT_KEEP_ALIVE
    }

    /// The end of a stream whose record could not be written. OpenAI's clients raise on any frame that has `error`.
    fn unrecorded(error: ApiError, _request_id: &str) -> Vec<Frame> {
        done(Err::<Option<()>, _>(error))
    }
}

/// The response's body owns the generation, so a client that leaves cancels it.
pub fn respond<F: Framing>(generation: Metered, mut framing: F) -> Response {
    generation.call.begin_stream();
    let is_large = generation.is_large;
    let opening = aside(is_large, || framing.open());
    let rest = stream::unfold(Some((generation, framing)), move |state| async move {
        let (mut generation, mut framing) = state?;
        let (mut frames, outcome) = match generation.source.next().await {
            Ok(Some(event)) if !generation.source.is_over() => {
                let is_echo = matches!(event.piece, Piece::Started { echo: Some(_), .. });
                return Some((
                    aside(is_large && is_echo, || framing.write(event)),
                    Some((generation, framing)),
                ));
            }
            // Some clients stop reading at the last `finish_reason`, so that too waits for the record.
            Ok(last) => {
                (last.map(|event| framing.write(event)).unwrap_or_default(), Ok(generation.source.usage()))
            }
            Err(error) => (Vec::new(), Err(error)),
        };
        let (call, error) = (generation.call.clone(), outcome.as_ref().err().map(|error| error.code));
        drop(generation);
        frames.extend(aside(is_large, || framing.close(outcome)));
        let recorded = call.settle(StatusCode::OK.as_u16(), error).await;
        Some((recorded.map_or_else(|error| F::unrecorded(error, call.id()), |()| frames), None))
    });
    let frames = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(Ok::<_, Infallible>);
    (HEADERS, Sse::new(frames).keep_alive(KeepAlive::new().event(F::keep_alive()))).into_response()
}

/// Lets other streams go on while a frame of megabytes is written.
fn aside<T>(is_large: bool, work: impl FnOnce() -> T) -> T {
    if is_large { tokio::task::block_in_place(work) } else { work() }
}

fn one_line(data: &impl Serialize) -> String {
    let text = restore_integers(serde_json::to_string(data).expect("replies are plain data"));
    LINE_BREAKS.into_iter().fold(text, |text, (line_break, escape)| {
        if text.contains(line_break) { text.replace(line_break, escape) } else { text }
    })
}

pub fn json(data: &impl Serialize) -> Frame {
    Frame::default().data(one_line(data))
}

pub fn named_json(name: &str, data: &impl Serialize) -> Frame {
    Frame::default().event(name).data(one_line(data))
}

/// The end of a stream of either kind of completion: the usage or the error if there is one, then `[DONE]`.
pub fn done(last: Result<Option<impl Serialize>, ApiError>) -> Vec<Frame> {
    let last = match last {
        Ok(chunk) => chunk.as_ref().map(json),
        Err(error) => Some(json(&error.into_body())),
    };
    last.into_iter().chain([Frame::default().data("[DONE]")]).collect()
}
