//! An open ledger, to which the modules above this one add their queries.

use std::sync::Arc;

use ed25519_dalek::SigningKey;
use sqlx::ConnectOptions;

use crate::database::{Connection, LOCK_TIMEOUT, RESPONSE_IS_HELD, Readers, postgres, sqlite, within};
use crate::folder::Folder;
use crate::spare::{Room, Spare};
use crate::{Error, Place};

/// In bytes, for each key.
pub const DEFAULT_RESPONSE_STORAGE: u64 = 16 << 30;

/// An open ledger. Clones share it.
#[derive(Clone)]
pub struct Ledger {
    /// After a failed write sqlx may be wrong about whether a transaction is open, so each writer has a connection of
    /// its own, which it can drop.
    pub(crate) readers: Readers,
    pub(crate) folder: Folder,
    /// Only SQLite has any.
    pub(crate) spare: Option<Spare>,
    /// In bytes.
    pub(crate) response_storage: u64,
    /// Whether it is in SQLite, and so all its servers are on this machine.
    pub(crate) is_local: bool,
    is_read_only: bool,
    /// An auditor's copy has none.
    signing_key: Option<Arc<SigningKey>>,
}

impl Ledger {
    /// Opens a ledger, and makes it if there is none.
    pub async fn open(place: &Place) -> Result<Self, Error> {
        Self::start(place, true).await
    }

    /// Makes nothing. For commands that would mislead if a mistyped place gave them an empty ledger.
    pub async fn open_existing(place: &Place) -> Result<Self, Error> {
        Self::start(place, false).await
    }

    async fn start(place: &Place, may_create: bool) -> Result<Self, Error> {
        sqlx::any::install_default_drivers();
        let folder = Folder::new(place);
        let is_local = place.postgres.is_none();
        let is_read_only = is_local && !may_create && folder.is_read_only();
        let (pool, signing_key) = match &place.postgres {
            Some(url) => postgres::open(url, &folder, may_create).await?,
            None if is_read_only => (sqlite::open_read_only(&folder).await?, folder.read_key()?),
            None => (sqlite::open(&folder, may_create).await?, folder.read_key()?),
        };
        let ledger = Self {
            readers: Readers::new(pool, is_local),
            spare: (is_local && !is_read_only).then(|| folder.spare()),
            folder,
            response_storage: DEFAULT_RESPONSE_STORAGE,
            is_local,
            is_read_only,
            signing_key: signing_key.map(Arc::new),
        };
        if !is_read_only {
            ledger.separate_currencies().await?;
        }
        Ok(ledger)
    }

    pub(crate) fn signing_key(&self) -> Result<&SigningKey, Error> {
        self.signing_key.as_deref().ok_or_else(|| match self.is_local {
            true => Error::NoSigningKey(self.folder.key_file()),
            false => Error::NoSharedKey(self.folder.key_file()),
        })
    }

    /// Fails if the signing key is missing, which a server needs.
    pub fn check_signing_key(&self) -> Result<(), Error> {
        self.signing_key().map(drop)
    }

    /// The last process to close folds SQLite's write-ahead log into the database.
    pub async fn close(self) {
        let _room = self.make_room();
        let _ = tokio::time::timeout(LOCK_TIMEOUT, self.readers.pool.close()).await;
    }

    pub(crate) async fn connect(&self) -> Result<Connection, Error> {
        if self.is_read_only {
            return Err(Error::ReadOnly(self.folder.database()));
        }
        let pool = &self.readers.pool;
        let mut connection =
            within(pool.options().get_acquire_timeout(), pool.connect_options().connect()).await?;
        if self.is_local {
            sqlite::configure(&mut connection).await?;
        }
        Ok(connection)
    }

    /// Drops the earlier versions of emptied rows. False if a reader is in the way.
    pub(crate) async fn scrub(&self) -> Result<bool, Error> {
        let _room = self.make_room();
        let mut connection = self.connect().await?;
        match self.is_local {
            true => sqlite::scrub(&mut connection).await,
            false => postgres::scrub(&mut connection).await.map(|()| true),
        }
    }

    /// Frees the space of emptied rows.
    pub(crate) async fn reclaim(&self) -> Result<(), Error> {
        let mut connection = self.connect().await?;
        for (table, held) in [
            ("personal", "(salt IS NOT NULL)"),
            ("responses", RESPONSE_IS_HELD),
            ("running_subjects", "(subjects IS NOT NULL)"),
        ] {
            match self.is_local {
                true => sqlite::reclaim(&mut connection, table, held).await?,
                false => postgres::reclaim(&mut connection, table, held).await?,
            }
        }
        Ok(())
    }

    /// For work that must succeed on a full disk, to hold until it ends.
    pub(crate) fn make_room(&self) -> Option<Room> {
        self.spare.as_ref()?.release()
    }

    /// Whether SQLite's disk is full, or nearly.
    pub fn is_short_of_space(&self) -> bool {
        self.spare.as_ref().is_some_and(|spare| spare.is_needed() || spare.is_short())
    }
}
