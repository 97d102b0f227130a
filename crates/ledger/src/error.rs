use std::io;
use std::path::{Path, PathBuf};

/// No message quotes content or a subject, so all may be logged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no ledger in {}; give --data-dir as the server has it", .0.display())]
    NoLedger(PathBuf),
    #[error(
        "the signing key {} is missing; restore it from a backup. If it is lost, write 32 random bytes there, and \
         verify earlier checkpoints with --public-key",
        .0.display()
    )]
    NoSigningKey(PathBuf),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("the ledger was written by a newer Pavio (migration {0}); upgrade this one")]
    TooNew(i64),
    #[error("the ledger failed: {0}")]
    Database(String),
    #[error("the ledger holds a damaged value ({0}); run `pavio audit verify`")]
    Damaged(String),
    #[error("{0}")]
    Invalid(String),
    #[error("a key named `{0}` exists or existed, and the trail knows keys by name; choose another")]
    KeyExists(String),
    #[error("there is no key named `{0:.64}`; `pavio keys list` shows them")]
    UnknownKey(String),
    #[error("no record has the id `{0:.100}`; `pavio audit list` shows them")]
    UnknownRecord(String),
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }

    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) => Self::Database(error.message().to_owned()),
            other => Self::Database(other.to_string()),
        }
    }
}
