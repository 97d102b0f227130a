//! An adapter's files, kept in the database so that every replica has them, and an undo finds them as they were.

use std::path::Path;

use sha2::{Digest, Sha256};
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::database::{Connection, answered, begin_write, let_writers_in};
use crate::{Error, Ledger};

const CONFIG: &str = "adapter_config.json";
/// All that a server reads of an adapter's folder. A trainer leaves much more there.
const FILES: [&str; 15] = [
    CONFIG,
    "adapter_model.bin",
    "adapter_model.safetensors",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];
/// What one transaction writes. Requests wait for no more than that.
const CHUNK_BYTES: u64 = 1 << 20;
const MAX_BYTES: u64 = 16 << 30;

/// Reads a folder's files in their order, a chunk at a time.
struct Chunks<'a> {
    folder: &'a Path,
    names: std::slice::Iter<'static, &'static str>,
    open: Option<(&'static str, File, i64)>,
}

struct Chunk {
    name: &'static str,
    place: i64,
    bytes: Vec<u8>,
}

impl Chunk {
    fn hash(&self, hasher: &mut Sha256) {
        hasher.update(format!("{} {}\n", self.name, self.bytes.len()));
        hasher.update(&self.bytes);
    }

    /// A file ends with a chunk that is not full.
    fn is_last(&self) -> bool {
        (self.bytes.len() as u64) < CHUNK_BYTES
    }
}

impl<'a> Chunks<'a> {
    fn of(folder: &'a Path) -> Self {
        Self { folder, names: FILES.iter(), open: None }
    }

    async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        let (name, mut file, place) = match self.open.take() {
            Some(open) => open,
            None => {
                let Some(&name) = self.names.find(|name| self.folder.join(name).is_file()) else {
                    return Ok(None);
                };
                let path = self.folder.join(name);
                (name, File::open(&path).await.map_err(Error::file(&path))?, 0)
            }
        };
        let mut chunk = Chunk { name, place, bytes: Vec::with_capacity(CHUNK_BYTES as usize) };
        let read = (&mut file).take(CHUNK_BYTES).read_to_end(&mut chunk.bytes).await;
        read.map_err(Error::file(&self.folder.join(name)))?;
        self.open = (!chunk.is_last()).then_some((name, file, place + 1));
        Ok(Some(chunk))
    }
}

impl Ledger {
    /// Gives the digest that they are kept under. Files that are there already take no more space.
    pub async fn store_adapter_files(&self, folder: &Path) -> Result<String, Error> {
        if !folder.join(CONFIG).is_file() {
            return Err(Error::Invalid(format!(
                "{} holds no adapter; give the folder with {CONFIG} that PEFT's save_pretrained wrote, which in a \
                 trainer's output is checkpoint-N",
                folder.display()
            )));
        }
        let sizes = FILES.iter().filter_map(|name| folder.join(name).metadata().ok()).map(|file| file.len());
        if sizes.sum::<u64>() > MAX_BYTES {
            return Err(Error::Invalid(format!("an adapter may take {} GiB; merge it", MAX_BYTES >> 30)));
        }
        let (mut chunks, mut hasher) = (Chunks::of(folder), Sha256::new());
        while let Some(chunk) = chunks.next().await? {
            chunk.hash(&mut hasher);
        }
        let digest = hex::encode(hasher.finalize());
        let copied = self.copy_in(folder, &digest).await;
        if copied.is_err() {
            // The first failure says more.
            let _ = self.discard_adapter_files(&digest).await;
        }
        copied.map(|()| digest)
    }

    async fn copy_in(&self, folder: &Path, digest: &str) -> Result<(), Error> {
        let (mut chunks, mut hasher, mut connection) =
            (Chunks::of(folder), Sha256::new(), self.connect().await?);
        while let Some(chunk) = chunks.next().await? {
            chunk.hash(&mut hasher);
            answered(insert(&mut connection, digest, chunk)).await?;
            let_writers_in().await;
        }
        match hex::encode(hasher.finalize()) == digest {
            true => Ok(()),
            false => Err(Error::Invalid(
                "the adapter's files changed as they were read; wait for the trainer".into(),
            )),
        }
    }

    /// Writes them into an empty folder.
    pub async fn fetch_adapter_files(&self, digest: &str, folder: &Path) -> Result<(), Error> {
        let mut hasher = Sha256::new();
        for name in FILES {
            let path = folder.join(name);
            for place in 0.. {
                let select = sqlx::query_scalar(
                    "SELECT bytes FROM adapter_files WHERE digest = $1 AND name = $2 AND place = $3",
                );
                let found = select.bind(digest).bind(name).bind(place).fetch_optional(&self.readers).await?;
                let Some(chunk) = found.map(|bytes| Chunk { name, place, bytes }) else { break };
                chunk.hash(&mut hasher);
                append(&path, &chunk.bytes).await.map_err(Error::file(&path))?;
            }
        }
        match hex::encode(hasher.finalize()) == digest {
            true => Ok(()),
            false => Err(gone()),
        }
    }
}

async fn insert(connection: &mut Connection, digest: &str, chunk: Chunk) -> Result<(), Error> {
    let mut transaction = begin_write(connection).await?;
    let insert = sqlx::query(
        "INSERT INTO adapter_files (digest, name, place, bytes) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
    );
    insert
        .bind(digest)
        .bind(chunk.name)
        .bind(chunk.place)
        .bind(chunk.bytes)
        .execute(&mut *transaction)
        .await?;
    Ok(transaction.commit().await?)
}

async fn append(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(path.parent().expect("it is in a folder")).await?;
    let mut file = File::options().create(true).append(true).open(path).await?;
    file.write_all(bytes).await?;
    file.flush().await
}

pub(crate) fn gone() -> Error {
    Error::Invalid("the ledger no longer has the files of that version; add the adapter again".into())
}

pub(crate) async fn exist(connection: &mut Connection, digest: &str) -> Result<bool, Error> {
    let select = sqlx::query("SELECT 1 FROM adapter_files WHERE digest = $1 LIMIT 1").bind(digest);
    Ok(select.fetch_optional(connection).await?.is_some())
}

pub(crate) async fn delete(connection: &mut Connection, digest: &str) -> Result<(), Error> {
    sqlx::query("DELETE FROM adapter_files WHERE digest = $1").bind(digest).execute(connection).await?;
    Ok(())
}
