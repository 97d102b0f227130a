//! Lets work on a request end early once its client has left.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::RequestError;

/// Its clones share one flag. Work checks it between steps that are each bounded.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<(), RequestError> {
        match self.0.load(Ordering::Relaxed) {
            true => Err(RequestError::new("cancelled", "", "the client has left")),
            false => Ok(()),
        }
    }
}
