//! `GET /admin/live`: the metrics once a second, as events. One stream stays on one replica behind a balancer, and
//! leaves one audit record where polling would leave hundreds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::response::sse::{Event, Sse};
use futures::{StreamExt, stream};

use crate::app::App;
use crate::{metrics, sse};

/// The client then asks again, and so shows its key again.
const NUM_EVENTS: u32 = 300;

pub(super) async fn watch(State(app): State<Arc<App>>) -> impl IntoResponse {
    let stopping = app.stopping();
    let events = stream::iter(0..NUM_EVENTS).then(move |index| {
        let app = app.clone();
        async move {
            tokio::time::sleep(Duration::from_secs(index.min(1).into())).await;
            Ok::<_, Infallible>(Event::default().data(metrics::render(&app)))
        }
    });
    let events = events.take_until(stopping);
    (sse::HEADERS, Sse::new(events))
}
