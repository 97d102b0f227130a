//! The models that a server has, by the names that requests give.

use std::path::Path;
use std::sync::Arc;

use pavio_chat::Chat;
use pavio_ledger::Fingerprints;

use crate::Embedding;

/// All that a name decides about a request for text. A request resolves its name once, and keeps this to its end.
pub struct ServedModel {
    pub chat: Arc<Chat>,
    pub fingerprints: Fingerprints,
}

pub struct Models {
    base_names: Vec<String>,
    base: Arc<ServedModel>,
    pub embedding: Option<Arc<Embedding>>,
}

impl Models {
    pub fn new(
        base_names: Vec<String>,
        chat: Arc<Chat>,
        weights: String,
        precision: String,
        embedding: Option<Embedding>,
    ) -> Self {
        let fingerprints =
            Fingerprints { weights, adapter: None, template: chat.template_fingerprint(), precision };
        let base = Arc::new(ServedModel { chat, fingerprints });
        Self { base_names, base, embedding: embedding.map(Arc::new) }
    }

    pub fn text(&self, name: &str) -> Option<Arc<ServedModel>> {
        self.base_names.iter().any(|own| own == name).then(|| self.base.clone())
    }

    pub fn text_names(&self) -> Vec<String> {
        self.base_names.clone()
    }

    /// As `/v1/models` lists them.
    pub fn names(&self) -> Vec<String> {
        self.text_names().into_iter().chain(self.embedding_names().take(1).map(str::to_owned)).collect()
    }

    /// Its whole name, then its last component.
    fn embedding_names(&self) -> impl Iterator<Item = &str> {
        let names = self.embedding.iter().map(|embedding| embedding.name.as_str());
        names
            .flat_map(|name| [Some(name), Path::new(name).file_name().and_then(|last| last.to_str())])
            .flatten()
    }

    pub fn is_embedding(&self, name: &str) -> bool {
        self.embedding_names().any(|own| own == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.text(name).is_some() || self.is_embedding(name)
    }

    /// `name`, then the other names of the weights that it runs on.
    pub fn kin<'a>(&'a self, name: &'a str) -> Vec<&'a str> {
        let others: Vec<_> = match self.is_embedding(name) {
            true => self.embedding_names().collect(),
            false => self.base_names.iter().map(String::as_str).collect(),
        };
        [vec![name], others].concat()
    }

    /// Compiled grammars hold requests' schemas.
    pub fn clear_caches(&self) {
        self.base.chat.clear_cache();
    }
}
