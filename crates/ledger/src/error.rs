use std::io;
use std::path::{Path, PathBuf};

/// No message quotes content or a subject, so all may be logged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no ledger in {0}; give --data-dir or --ledger as the server has it")]
    NoLedger(String),
    #[error("this folder's ledger was moved to {0}; give that as --ledger")]
    Moved(String),
    #[error("cannot connect to {place}: {cause}; check --ledger, and that the database exists")]
    Unreachable { place: String, cause: String },
    #[error(
        "cannot verify {place} over TLS: {cause}; add sslrootcert=FILE to the URL for a private authority, or \
         on a network that you trust, sslmode=require or sslmode=prefer"
    )]
    Unverified { place: String, cause: String },
    #[error(
        "this ledger's signing key is not in {}; copy it from the machine that first used the ledger, and name it \
         with --signing-key",
        .0.display()
    )]
    NoSharedKey(PathBuf),
    #[error(
        "{} is not this ledger's signing key; give --signing-key the file of the machine that first used it",
        .0.display()
    )]
    OtherKey(PathBuf),
    #[error(
        "the signing key {} is missing; restore it from a backup. If it is lost, write 32 random bytes there, and \
         verify earlier checkpoints with --public-key",
        .0.display()
    )]
    NoSigningKey(PathBuf),
    #[error("{} is read-only, and this goes on record; copy it to a folder that you can write", .0.display())]
    ReadOnly(PathBuf),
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
    #[error("there is no {kind} named `{name:.128}`; `{listed_by}` shows them")]
    UnknownName { kind: &'static str, name: String, listed_by: &'static str },
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }

    pub fn no_answer() -> Self {
        Self::Database("it does not answer".into())
    }

    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        /// PostgreSQL's `character_not_in_repertoire`.
        const HAS_NUL: &str = "22021";
        match error.as_database_error().and_then(|error| error.code()) {
            Some(code) if code == HAS_NUL => {
                Self::Invalid("a name or an id cannot hold a NUL character".into())
            }
            _ => Self::Database(cause(error)),
        }
    }
}

/// Without the database's details, which may quote a row.
pub(crate) fn cause(error: sqlx::Error) -> String {
    error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().to_owned())
}
