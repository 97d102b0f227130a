//! Where a ledger is kept.

mod url;

use std::fmt;
use std::path::{Path, PathBuf};

pub use self::url::PostgresUrl;

/// Where a ledger is.
#[derive(Clone, Default)]
pub struct Place {
    pub data_dir: PathBuf,
    /// Without one, the database is a SQLite file in `data_dir`.
    pub postgres: Option<PostgresUrl>,
    /// By default it is in `data_dir`.
    pub signing_key: Option<PathBuf>,
}

impl From<&Path> for Place {
    fn from(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.to_owned(), ..Self::default() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.postgres {
            Some(url) => url.fmt(f),
            None => self.data_dir.display().fmt(f),
        }
    }
}
