//! The threads that requests' slow work runs on.

use pavio_chat::Cancellation;

use crate::error::ApiError;

/// [`pavio_runtime::Workers`], for work that may refuse its request.
#[derive(Clone)]
pub struct Workers(pub pavio_runtime::Workers);

impl Workers {
    pub async fn run_for<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Cancellation) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.0.run_for(key, work).await?
    }

    /// For the operator's own work.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.run_for("", |_| work()).await
    }
}
