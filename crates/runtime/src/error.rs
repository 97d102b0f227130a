//! Why a model cannot be started, and why a job cannot be run.

use std::fmt::Display;

use pavio_chat::RequestError;
use pavio_engine::{AdapterError, SubmitError};
use pavio_kernels::BackendError;
use pavio_model::{ModelError, PlanError};

/// Its message is whole: it has the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Invalid(String),
    #[error("{what}: {cause}")]
    Within { what: String, cause: Box<Self> },
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Chat(#[from] pavio_chat::LoadError),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Adapter(#[from] AdapterError),
    #[error(transparent)]
    Device(#[from] candle_core::Error),
    #[error(transparent)]
    Encoder(#[from] pavio_model::encoder::EncoderError),
}

/// Says what was being loaded.
pub(crate) trait Within<T> {
    fn within(self, what: impl Display) -> Result<T, LoadError>;
}

impl<T, E: Into<LoadError>> Within<T> for Result<T, E> {
    fn within(self, what: impl Display) -> Result<T, LoadError> {
        self.map_err(|cause| LoadError::Within { what: what.to_string(), cause: Box::new(cause.into()) })
    }
}

/// A message may quote the request.
#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Request(#[from] RequestError),
    /// `prompt_param` is the field that holds the prompt.
    #[error("{error}")]
    NotQueued { error: SubmitError, prompt_param: &'static str },
    /// The fault is not the request's.
    #[error("{0}")]
    Failed(String),
    #[error("{}", SubmitError::Stopped)]
    Stopped,
}
