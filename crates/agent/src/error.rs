use std::io;
use std::path::{Path, PathBuf};

/// Why an agent could not be set up, or a run could not be stored, found or continued.
///
/// What goes wrong *inside* a run is never an `Error`: a tool's failure goes back to the model, and a
/// server's failure ends the run as [`Outcome::Failed`](crate::Outcome::Failed), with its record intact.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a tool's definition is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The model server or an MCP server could not be used.
    #[error("{0}")]
    Server(String),
    /// No journal has this run id.
    #[error("no run {id:?} is stored in {}", folder.display())]
    #[non_exhaustive]
    UnknownRun {
        /// The id that was given.
        id: String,
        /// Where it was looked for.
        folder: PathBuf,
    },
    /// Another process or task is driving this run.
    #[error("run {0} is in progress elsewhere; wait for it to stop")]
    Busy(String),
    /// A decision names a call that does not wait for one.
    #[error("call {call:?} does not await approval; {}", describe_waiting(waiting))]
    #[non_exhaustive]
    NotPending {
        /// The id that was given.
        call: String,
        /// The ids of the calls that do wait.
        waiting: Vec<String>,
    },
    /// A stored file is damaged, or comes from a later release.
    #[error("cannot read {}: {reason}", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The file system refused an operation.
    #[error("cannot use {}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
}

impl From<crate::InvalidPrice> for Error {
    fn from(error: crate::InvalidPrice) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let path = path.to_owned();
        move |source| Self::Io { path, source }
    }
}

fn describe_waiting(ids: &[String]) -> String {
    if ids.is_empty() { "no call of this run does".into() } else { format!("these do: {}", ids.join(", ")) }
}
