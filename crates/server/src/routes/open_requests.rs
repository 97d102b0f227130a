//! Keeps one key's requests from taking every connection.
//!
//! The listener cannot close a connection that the server is working for, and requests may line up for a worker
//! without limit. So a key may have only as many open as it leaves free: half of all, if it is alone.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;

use crate::body;
use crate::error::ApiError;
use crate::governance::Call;

#[derive(Clone)]
pub struct OpenRequests {
    num_connections: usize,
    /// No count is 0.
    by_key: Arc<Mutex<HashMap<String, usize>>>,
}

/// Counts as one of a key's open requests, until it is dropped.
struct Place {
    all: OpenRequests,
    key: String,
}

impl OpenRequests {
    pub fn new(num_connections: usize) -> Self {
        Self { num_connections, by_key: Arc::default() }
    }

    fn enter(&self, key: &str) -> Result<Place, ApiError> {
        let mut by_key = self.by_key.lock().unwrap_or_else(PoisonError::into_inner);
        let num_own = by_key.get(key).copied().unwrap_or(0);
        let num_free = self.num_connections.saturating_sub(by_key.values().sum());
        if num_own > 0 && num_own >= num_free {
            let message = format!(
                "this key has {num_own} requests open, which is its share of the server's connections; try again \
                 when some have ended"
            );
            return Err(ApiError::retry_later("too_many_open_requests", 1, message));
        }
        by_key.insert(key.to_owned(), num_own + 1);
        Ok(Place { all: self.clone(), key: key.to_owned() })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut by_key = self.all.by_key.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((key, num_own @ 2..)) = by_key.remove_entry(&self.key) {
            by_key.insert(key, num_own - 1);
        }
    }
}

/// The middleware. It stands behind the gate, which has identified the key and will record a refusal.
pub async fn limit(State(open): State<OpenRequests>, request: Request, next: Next) -> Response {
    let place = match open.enter(Call::of(request.extensions()).scope()) {
        Ok(place) => place,
        Err(refusal) => {
            let _ = body::receive(request, 0).await;
            return refusal.into_response();
        }
    };
    next.run(request).await.map(|reply| match reply.size_hint().exact() {
        // Only the client is waited for now, so the listener may close its connection.
        Some(_) => reply,
        None => Body::from_stream(reply.into_data_stream().inspect(move |_| _ = &place)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_takes_half_of_what_the_others_leave() {
        let open = OpenRequests::new(16);
        let fill = |key| Vec::from_iter(std::iter::from_fn(|| open.enter(key).ok()));
        let places = ["a", "b", "c", "a"].map(fill);
        assert_eq!(places.each_ref().map(Vec::len), [8, 4, 2, 0]);
        drop(places);
        assert_eq!(fill("c").len(), 8);
    }
}
