//! The models that a server has, by the names that requests give.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use pavio_chat::{Chat, Conversation};
use pavio_ledger::Fingerprints;

use crate::{Adapter, Embedding};

/// All that a name decides about a request for text. A request resolves its name once, and keeps this to its end.
pub struct ServedModel {
    pub chat: Arc<Chat>,
    pub adapter: Option<Arc<pavio_engine::Adapter>>,
    pub fingerprints: Fingerprints,
}

impl ServedModel {
    /// Only the base gets help with tools: an adapter is prompted as it was trained.
    pub fn apply_tool_aid(&self, request: &mut Conversation) {
        if self.adapter.is_none() {
            self.chat.apply_tool_aid(request);
        }
    }

    /// Empty for the base.
    pub fn adapter_fingerprint(&self) -> &str {
        self.fingerprints.adapter.as_deref().unwrap_or_default()
    }
}

/// What the command line gave under a name.
#[derive(Clone)]
pub struct Given {
    /// All its names, which always serve the same weights.
    pub names: Vec<String>,
    /// The adapter's, or the base model's if it gave no adapter this name.
    pub fingerprint: String,
}

type Adapters = BTreeMap<String, Arc<ServedModel>>;

pub struct Models {
    base_names: Vec<String>,
    base: Arc<ServedModel>,
    adapters: RwLock<Adapters>,
    given: RwLock<Vec<Given>>,
    /// Held through a change of adapters, so that the ledger has the changes in the order in which they were made.
    pub changing: tokio::sync::Mutex<()>,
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
        let base = Arc::new(ServedModel { chat, adapter: None, fingerprints });
        Self {
            base_names,
            base,
            adapters: RwLock::default(),
            given: RwLock::default(),
            changing: tokio::sync::Mutex::default(),
            embedding: embedding.map(Arc::new),
        }
    }

    pub fn adapters(&self) -> RwLockReadGuard<'_, Adapters> {
        self.adapters.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn on_base(&self, Adapter { weights, chat }: Adapter) -> ServedModel {
        let chat = chat.unwrap_or_else(|| self.base.chat.clone());
        let fingerprints = Fingerprints {
            adapter: Some(hex::encode(weights.hash())),
            template: chat.template_fingerprint(),
            ..self.base.fingerprints.clone()
        };
        ServedModel { chat, adapter: Some(weights), fingerprints }
    }

    /// Adds an adapter of the command line.
    pub fn insert_adapter(&self, names: Vec<String>, model: ServedModel) {
        let (name, fingerprint) = (names[0].clone(), model.adapter_fingerprint().to_owned());
        self.given.write().unwrap_or_else(PoisonError::into_inner).push(Given { names, fingerprint });
        self.set_adapter(&name, Some(model));
    }

    /// Replaces or removes the adapter of this name, under all its names at once.
    pub fn set_adapter(&self, name: &str, model: Option<ServedModel>) {
        let (names, model) = (self.given(name).names, model.map(Arc::new));
        let mut adapters = self.adapters.write().unwrap_or_else(PoisonError::into_inner);
        for name in names {
            match &model {
                Some(model) => adapters.insert(name, model.clone()),
                None => adapters.remove(&name),
            };
        }
    }

    fn given_adapter(&self, name: &str) -> Option<Given> {
        let given = self.given.read().unwrap_or_else(PoisonError::into_inner);
        given.iter().find(|given| given.names.iter().any(|own| own == name)).cloned()
    }

    pub fn was_given(&self, name: &str) -> bool {
        self.given_adapter(name).is_some()
    }

    pub fn given(&self, name: &str) -> Given {
        let base =
            || Given { names: vec![name.to_owned()], fingerprint: self.base.fingerprints.weights.clone() };
        self.given_adapter(name).unwrap_or_else(base)
    }

    pub fn is_base(&self, name: &str) -> bool {
        self.base_names.iter().any(|own| own == name)
    }

    pub fn text(&self, name: &str) -> Option<Arc<ServedModel>> {
        if self.is_base(name) { Some(self.base.clone()) } else { self.adapters().get(name).cloned() }
    }

    /// As `/v1/models` lists them.
    pub fn names(&self) -> Vec<String> {
        let embedding = self.embedding_names().take(1).map(str::to_owned);
        self.base_names.iter().chain(self.adapters().keys()).cloned().chain(embedding).collect()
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

    /// `name`, then the other names of its model, then for an adapter those of the base.
    pub fn kin(&self, name: &str) -> Vec<String> {
        let mut kin = vec![name.to_owned()];
        if self.is_embedding(name) {
            kin.extend(self.embedding_names().map(str::to_owned));
            return kin;
        }
        let adapters = self.adapters();
        if let Some(own) = adapters.get(name) {
            let same = adapters.iter().filter(|(_, other)| other.fingerprints == own.fingerprints);
            kin.extend(same.map(|(name, _)| name.clone()));
        }
        [kin, self.base_names.clone()].concat()
    }

    /// Compiled grammars hold requests' schemas.
    pub fn clear_caches(&self) {
        self.adapters().values().chain([&self.base]).for_each(|model| model.chat.clear_cache());
    }
}
