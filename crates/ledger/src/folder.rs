//! The ledger's folder: private to its owner, with the signing key and the locks beside the database.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ed25519_dalek::SigningKey;

use crate::files::private_file;
use crate::spare::Spare;
use crate::{Error, Place};

const MOVED: &str = "moved";

#[derive(Clone)]
pub(crate) struct Folder {
    data_dir: PathBuf,
    path: PathBuf,
    /// Pavio makes no key in a place that the user chose: it would hide a secret that was not mounted.
    given_key: Option<PathBuf>,
}

impl Folder {
    pub fn new(Place { data_dir, signing_key, .. }: &Place) -> Self {
        Self { data_dir: data_dir.clone(), path: data_dir.join("ledger"), given_key: signing_key.clone() }
    }

    pub fn database(&self) -> PathBuf {
        self.path.join("ledger.db")
    }

    pub fn key_file(&self) -> PathBuf {
        self.given_key.clone().unwrap_or_else(|| self.path.join("signing.key"))
    }

    pub fn spare(&self) -> Spare {
        Spare(self.path.join("reserve"))
    }

    pub fn is_key_given(&self) -> bool {
        self.given_key.is_some()
    }

    pub fn no_ledger(&self) -> Error {
        Error::NoLedger(self.data_dir.display().to_string())
    }

    /// With its write-ahead log, and the space that was reserved for it.
    pub fn delete_database(&self) -> Result<(), Error> {
        // SQLite follows a symbolic link, and keeps its other files beside the target.
        let link = self.database();
        let target = link.canonicalize().map_err(Error::file(&link))?;
        let files = ["-wal", "-shm", ""].map(|suffix| {
            let mut path = target.clone();
            path.as_mut_os_string().push(suffix);
            path
        });
        for path in files.into_iter().chain([link, self.spare().0]) {
            if_found(fs::remove_file(&path)).map_err(Error::file(&path))?;
        }
        Ok(())
    }

    /// Or a server that lacks `--ledger` would fork the chain.
    pub fn mark_moved(&self, place: &str) -> Result<(), Error> {
        let path = self.path.join(MOVED);
        let file = private_file().create(true).truncate(true).open(&path);
        file.and_then(|mut file| file.write_all(place.as_bytes()).and_then(|()| file.sync_all()))
            .map_err(Error::file(&path))
    }

    pub fn check_not_moved(&self) -> Result<(), Error> {
        let path = self.path.join(MOVED);
        if_found(fs::read_to_string(&path))
            .map_err(Error::file(&path))?
            .map_or(Ok(()), |to| Err(Error::Moved(to)))
    }

    /// Makes the files of a new ledger. The returned lock keeps two processes from migrating at once.
    pub fn prepare(&self) -> Result<File, Error> {
        create_private_folder(&self.path).map_err(Error::file(&self.path))?;
        let path = self.path.join("lock");
        let lock = private_file().create(true).open(&path).and_then(locked).map_err(Error::file(&path))?;
        self.check_not_moved()?;

        // SQLite gives its other files this one's mode. One that exists must not be opened: closing it would drop
        // the locks that SQLite holds for this process.
        let path = self.database();
        if !path.exists() {
            private_file().create_new(true).open(&path).map_err(Error::file(&path))?;
        }
        if self.read_key()?.is_none() {
            // A new key would disown every checkpoint that the lost one signed.
            if self.has_database()? {
                return Err(Error::NoSigningKey(self.key_file()));
            }
            self.create_key()?;
        }
        self.spare().create();
        Ok(lock)
    }

    /// Makes nothing, so it has no lock to give for a copy of the database alone.
    pub fn enter(&self) -> Result<Option<File>, Error> {
        let path = self.path.join("lock");
        let lock = if_found(File::open(&path).and_then(locked)).map_err(Error::file(&path))?;
        self.check_not_moved()?;
        if self.has_database()? { Ok(lock) } else { Err(self.no_ledger()) }
    }

    /// Whether nothing can be written there, as on an auditor's disk.
    pub fn is_read_only(&self) -> bool {
        let is_refusal = |error: io::Error| {
            matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)
        };
        tempfile::tempfile_in(&self.path).is_err_and(is_refusal)
            || self.database().metadata().is_ok_and(|database| database.permissions().readonly())
    }

    fn has_database(&self) -> Result<bool, Error> {
        let path = self.database();
        Ok(if_found(path.metadata()).map_err(Error::file(&path))?.is_some_and(|file| file.len() > 0))
    }

    pub fn create_key(&self) -> Result<SigningKey, Error> {
        let bytes = rand::random();
        self.write_key(&bytes).map_err(Error::file(&self.key_file()))?;
        Ok(SigningKey::from_bytes(&bytes))
    }

    fn write_key(&self, bytes: &[u8; 32]) -> io::Result<()> {
        create_private_folder(&self.path)?;
        let draft = self.key_file().with_extension("draft");
        let mut file = private_file().create(true).truncate(true).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(draft, self.key_file())?;
        if cfg!(unix) {
            File::open(&self.path)?.sync_all()?;
        }
        Ok(())
    }

    pub fn read_key(&self) -> Result<Option<SigningKey>, Error> {
        let path = self.key_file();
        let key = fs::read(&path).and_then(|bytes| {
            bytes
                .try_into()
                .map_err(|_| io::Error::other("it does not hold 32 bytes; restore it from a backup, or for a new ledger write 32 random ones"))
        });
        let key = if_found(key).map_err(Error::file(&path))?;
        if key.is_none() && self.is_key_given() {
            let remedy = "give that of this ledger, or for a new one write 32 random bytes there";
            return Err(Error::Invalid(format!(
                "--signing-key: there is no file {}; {remedy}",
                path.display()
            )));
        }
        Ok(key.as_ref().map(SigningKey::from_bytes))
    }

    fn server_file(&self, id: &str) -> PathBuf {
        self.path.join(format!("server-{id}.lock"))
    }

    /// The system holds this lock until the process ends, so it tells a paused server from a dead one.
    pub fn hold_server(&self, id: &str) -> Result<File, Error> {
        let path = self.server_file(id);
        private_file().create_new(true).open(&path).and_then(locked).map_err(Error::file(&path))
    }

    pub fn server_lives(&self, id: &str) -> Result<bool, Error> {
        let path = self.server_file(id);
        let Some(file) = if_found(File::open(&path)).map_err(Error::file(&path))? else { return Ok(false) };
        match file.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(cause)) => Err(Error::File { path, cause }),
        }
    }

    pub fn forget_server(&self, id: &str) -> Result<(), Error> {
        let path = self.server_file(id);
        if_found(fs::remove_file(&path)).map(drop).map_err(Error::file(&path))
    }
}

fn locked(file: File) -> io::Result<File> {
    file.lock().map(|()| file)
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn create_private_folder(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    // A restored backup may have lost its mode.
    #[cfg(unix)]
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

pub(crate) fn public_half(key: &SigningKey) -> String {
    hex::encode(key.verifying_key().as_bytes())
}
