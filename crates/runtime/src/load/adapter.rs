//! An adapter, from its folder to the engine.

use std::path::Path;

use pavio_chat::{Chat, Level};
use pavio_engine::Engine;
use pavio_model::{AdapterConfig, AdapterWeights, Checkpoint, ModelConfig, ModelError, Source};

use crate::{LoadError, ServedModel, Settings};

/// An adapter, of which only the settings have been read.
pub struct FoundAdapter {
    pub source: Source,
    pub config: AdapterConfig,
}

/// An adapter that fits its base.
pub struct ReadAdapter {
    pub weights: AdapterWeights,
    /// `None` if the base's serves.
    pub chat: Option<Chat>,
}

/// What an adapter is read against.
pub struct AdapterBase {
    pub config: ModelConfig,
    pub checkpoint: Checkpoint,
    pub settings: Settings,
}

impl FoundAdapter {
    /// `place` is a folder or a Hugging Face id.
    pub fn find(place: &str, settings: &Settings) -> Result<Self, LoadError> {
        let source = match settings.find(place, None) {
            Err(ModelError::NotFound { .. }) => {
                return Err(LoadError::Invalid(format!("there is no folder {place}")));
            }
            source => source?,
        };
        let Some(config) = source.adapter()? else {
            return Err(LoadError::Invalid(format!(
                "{place} holds no adapter; pass the folder with adapter_config.json that PEFT's save_pretrained wrote, \
                 which in a trainer's output is checkpoint-N"
            )));
        };
        Ok(Self { source, config })
    }

    pub fn has_tokenizer(&self) -> bool {
        self.source.folder().join("tokenizer.json").exists()
    }

    pub fn read(&self, base: &AdapterBase, base_chat: &Chat) -> Result<ReadAdapter, LoadError> {
        self.source.fetch_adapter()?;
        let weights = AdapterWeights::read(&self.config, &base.config, &base.checkpoint)?;
        let chat = base_chat.for_adapter(self.source.folder(), &base.settings.chat)?;
        let mut findings = chat.iter().flat_map(|chat| chat.check(weights.vocab_size()));
        if let Some(finding) = findings.find(|it| it.topic == "tokenizer" && it.level == Level::Mismatch) {
            let message = format!("the adapter's tokenizer does not fit its weights: {}", finding.text);
            return Err(LoadError::Invalid(message));
        }
        Ok(ReadAdapter { weights, chat })
    }
}

impl ReadAdapter {
    pub fn attach(self, engine: &Engine, base: &ServedModel) -> Result<ServedModel, LoadError> {
        let vision = match self.weights.changes_vision {
            true => {
                Err("this adapter also trained the vision tower; merge it into its base to serve images"
                    .into())
            }
            false => base.vision.clone(),
        };
        Ok(ServedModel { vision, ..base.adapted(engine.load_adapter(self.weights)?, self.chat) })
    }
}

impl AdapterBase {
    pub fn read(&self, folder: &Path, base: &ServedModel) -> Result<ReadAdapter, LoadError> {
        // An absolute path is never taken for a Hugging Face id.
        let folder = std::path::absolute(folder).map_err(|error| LoadError::Invalid(error.to_string()))?;
        FoundAdapter::find(&folder.to_string_lossy(), &self.settings)?.read(self, &base.chat)
    }
}
