//! Why a download failed, and what the user can do about it.

use std::{error::Error, io, path::Path, time::Duration};

use reqwest::StatusCode;

use crate::ModelError;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it is not whole in the cache")]
    Offline,
    #[error("{0}")]
    Network(String),
    #[error("the hub answered {status}")]
    Status {
        status: StatusCode,
        /// The hub's own name for the error.
        code: String,
        retry_after: Option<Duration>,
    },
    #[error("what arrived does not have the size and the digest that the hub gave")]
    Garbled,
    #[error("the answer is not the hub's: {0}")]
    Foreign(String),
    #[error("{0}")]
    Setting(String),
    #[error("no branch or tag can have that name")]
    BadRevision,
    #[error(transparent)]
    Cache(#[from] io::Error),
    #[error(transparent)]
    Update(Box<Failure>),
}

impl Failure {
    /// The last cause is the one that a person can act on, such as a name that does not resolve. The others quote the
    /// URL, which may hold a signature.
    pub fn network(error: &(dyn Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        Self::Network(cause.to_string())
    }

    pub fn during_update(self) -> Self {
        Self::Update(Box::new(self))
    }

    /// Whether the same request may succeed in a moment.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Status { status, .. } => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            _ => matches!(self, Self::Network(_) | Self::Garbled),
        }
    }

    /// `subject` is the file or the revision that was wanted.
    pub fn explain(self, id: &str, subject: &str) -> ModelError {
        let cause = match &self {
            Self::Update(failure) if matches!(**failure, Self::Offline) => "HF_HUB_OFFLINE is set".to_owned(),
            _ => self.to_string(),
        };
        ModelError::Download { what: format!("{id} ({subject})"), cause, remedy: self.remedy(id) }
    }

    fn remedy(&self, id: &str) -> String {
        let get_access = format!(
            "accept its terms at https://huggingface.co/{id}, wait until access is granted, and set HF_TOKEN to a \
             token of that account that may read gated repositories"
        );
        let remedy = match self {
            Self::Update(failure) => {
                &format!("{}; without --update, what was downloaded before is served", failure.remedy(id))
            }
            Self::Status { code, .. } if code == "GatedRepo" => &format!("the model is gated: {get_access}"),
            _ if id.split_once('/').is_some_and(|(owner, _)| Path::new(owner).is_dir()) => {
                "if you meant a folder, there is none of that name"
            }
            Self::Status { code, .. } if code == "EntryNotFound" => {
                "Pavio reads safetensors weights, never pickled ones, or a GGUF file named as OWNER/NAME/FILE.gguf; \
                 for a file that is newer than the last download, pass --update"
            }
            Self::Status { code, .. } if code == "RevisionNotFound" => {
                "check the --revision or what follows @; if the cached commit is gone from the hub, pass --update"
            }
            Self::Status { status, .. } => match status.as_u16() {
                401 | 403 => &format!(
                    "check the name; for a private model set HF_TOKEN to a token that may read it, and for a gated \
                     one {get_access}"
                ),
                404 => "check the name and any --revision, and for a private model set HF_TOKEN",
                429 => "wait a few minutes and try again; HF_TOKEN raises the hub's limit",
                _ => "try again later, or pass a folder",
            },
            Self::Offline => "unset HF_HUB_OFFLINE, or pass a folder",
            Self::Network(_) | Self::Garbled => "check the network and try again, or pass a folder",
            Self::Foreign(_) => "check HF_ENDPOINT and any proxy",
            Self::Setting(_) => "correct it or unset it",
            Self::BadRevision => "check the --revision or what follows @",
            Self::Cache(_) => "check that the cache (HF_HOME) is writable and has room",
        };
        remedy.to_owned()
    }
}
