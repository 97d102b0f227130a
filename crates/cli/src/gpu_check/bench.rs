//! What the parts of the check share.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pavio_kernels::{Backend, Tiles, check::Shape};

use super::{
    checkpoint,
    report::Report,
    server::Server,
    size::{FULL, SMALL, Size, layer_weights},
};

/// What a server needs beside its layers: the embedding, the head, its work, and the KV cache of the streams.
const RESERVE_BYTES: u64 = 8_000_000_000;

pub struct Bench {
    pub gpu: Backend,
    pub ordinal: usize,
    pub tiles: Tiles,
    /// It is deleted at the end.
    pub folder: PathBuf,
    /// The large model's.
    pub model_folder: PathBuf,
    pub is_small: bool,
    pub report: Report,
}

impl Bench {
    pub fn size(&self) -> &'static Size {
        if self.is_small { &SMALL } else { &FULL }
    }

    /// Writes the large model, with as many of its layers as the card has room for.
    pub fn write_model(&self) -> Result<Shape> {
        let Size { shape, memory_bytes, .. } = *self.size();
        let room = self.gpu.free_memory()?.min(memory_bytes).saturating_sub(RESERVE_BYTES) as usize;
        let shape =
            Shape { num_layers: (room / (2 * layer_weights(shape))).clamp(1, shape.num_layers), ..shape };
        checkpoint::write(&self.model_folder, shape)?;
        Ok(shape)
    }

    /// Serves a model from the card.
    pub async fn serve(&self, model: &Path, flags: &[String]) -> Result<Server> {
        let card = [format!("--device=cuda:{}", self.ordinal), format!("--cuda-tiles={}", self.tiles)];
        Server::start(model, &self.folder, &[&card, flags].concat()).await
    }
}
