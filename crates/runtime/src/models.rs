//! The models that are served, by the names that requests give.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use pavio_chat::{Chat, Conversation};
use pavio_engine::Adapter;
use pavio_model::encoder::{Embedder, Reranker};
use wildmatch::WildMatch;

use crate::images::Vision;

/// Of a name that a pattern matches. Every chunk of a stream repeats it.
pub const MAX_MATCHED_NAME_BYTES: usize = 256;

/// A model that makes embeddings, or that reranks.
pub struct ServedEncoder<T> {
    /// A repository id or a folder. It also answers to its last component.
    pub name: String,
    pub aliases: Vec<String>,
    pub encoder: T,
    pub precision: &'static str,
    pub fingerprint: String,
}

impl<T> ServedEncoder<T> {
    fn listed_names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.aliases).map(String::as_str)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.listed_names().chain(Path::new(&self.name).file_name().and_then(|last| last.to_str()))
    }
}

/// What reads a model's images, or why nothing does.
pub(crate) type Sight = Result<Arc<Vision>, String>;

/// All that a name decides about a request for text. A request resolves its name once, and keeps this to its end.
pub struct ServedModel {
    pub chat: Arc<Chat>,
    pub adapter: Option<Arc<Adapter>>,
    /// Of the base's weights.
    pub weights_fingerprint: String,
    pub template_fingerprint: Option<String>,
    /// How the base's weights are held, such as `bf16`.
    pub precision: String,
    pub(crate) vision: Sight,
}

impl ServedModel {
    pub(crate) fn new(
        chat: Arc<Chat>,
        weights_fingerprint: String,
        precision: String,
        vision: Sight,
    ) -> Self {
        Self {
            template_fingerprint: chat.template_fingerprint(),
            chat,
            adapter: None,
            weights_fingerprint,
            precision,
            vision,
        }
    }

    /// An adapter on this base. Without a `chat` of its own, the base's serves.
    pub(crate) fn adapted(&self, adapter: Arc<Adapter>, chat: Option<Chat>) -> Self {
        let chat = chat.map_or_else(|| self.chat.clone(), Arc::new);
        Self {
            adapter: Some(adapter),
            ..Self::new(chat, self.weights_fingerprint.clone(), self.precision.clone(), self.vision.clone())
        }
    }

    /// Only the base gets help with tools: an adapter is prompted as it was trained.
    pub(crate) fn apply_tool_aid(&self, request: &mut Conversation) {
        if self.adapter.is_none() {
            self.chat.apply_tool_aid(request);
        }
    }

    pub fn adapter_fingerprint(&self) -> Option<String> {
        self.adapter.as_ref().map(|adapter| hex::encode(adapter.hash()))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.adapter_fingerprint() == other.adapter_fingerprint()
            && self.template_fingerprint == other.template_fingerprint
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
    /// The first name of what was asked for, which may be an adapter.
    pub default_name: Option<String>,
    base_names: Vec<String>,
    base: Option<Arc<ServedModel>>,
    adapters: RwLock<Adapters>,
    given: Vec<Given>,
    pub embedding: Option<Arc<ServedEncoder<Embedder>>>,
    pub reranking: Option<Arc<ServedEncoder<Reranker>>>,
}

impl Models {
    pub(crate) fn new(
        embedding: Option<ServedEncoder<Embedder>>,
        reranking: Option<ServedEncoder<Reranker>>,
    ) -> Self {
        Self {
            default_name: None,
            base_names: Vec::new(),
            base: None,
            adapters: RwLock::default(),
            given: Vec::new(),
            embedding: embedding.map(Arc::new),
            reranking: reranking.map(Arc::new),
        }
    }

    pub(crate) fn with_base(
        self,
        default_name: String,
        base_names: Vec<String>,
        base: Arc<ServedModel>,
    ) -> Self {
        Self { default_name: Some(default_name), base_names, base: Some(base), ..self }
    }

    pub(crate) fn base(&self) -> Option<&ServedModel> {
        self.base.as_deref()
    }

    pub fn adapters(&self) -> RwLockReadGuard<'_, Adapters> {
        self.adapters.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an adapter of the command line.
    pub(crate) fn insert_adapter(&mut self, names: Vec<String>, model: ServedModel) {
        let name = names[0].clone();
        self.given.push(Given { names, fingerprint: model.adapter_fingerprint().unwrap_or_default() });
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
        self.given.iter().find(|given| given.names.iter().any(|own| own == name)).cloned()
    }

    pub fn was_given(&self, name: &str) -> bool {
        self.given_adapter(name).is_some()
    }

    pub fn given(&self, name: &str) -> Given {
        self.given_adapter(name).unwrap_or_else(|| Given {
            names: vec![name.to_owned()],
            fingerprint: self.base().map(|base| base.weights_fingerprint.clone()).unwrap_or_default(),
        })
    }

    pub fn is_base(&self, name: &str) -> bool {
        self.base_names.iter().any(|own| own == name)
    }

    /// `name` if a model has it, and else the longest of the command line's patterns that matches it. Records, keys
    /// and metrics go by this, as the rest of a matched name is the client's own text.
    pub fn served_name<'a>(&'a self, name: &'a str) -> &'a str {
        if name.len() > MAX_MATCHED_NAME_BYTES || self.adapters().contains_key(name) {
            return name;
        }
        let of_adapters = self.given.iter().flat_map(|given| &given.names);
        let own = self
            .base_names
            .iter()
            .chain(of_adapters)
            .map(String::as_str)
            .chain(self.encoder_names().into_iter().flatten());
        let matches =
            own.filter(|own| *own == name || own.contains('*') && WildMatch::new(own).matches(name));
        matches.max_by_key(|own| (*own == name, own.len())).unwrap_or(name)
    }

    pub fn text(&self, name: &str) -> Option<Arc<ServedModel>> {
        let name = self.served_name(name);
        if self.is_base(name) { self.base.clone() } else { self.adapters().get(name).cloned() }
    }

    /// As `/v1/models` lists them.
    pub fn names(&self) -> Vec<String> {
        let embedding = self.embedding.iter().flat_map(|it| it.listed_names());
        let encoders =
            embedding.chain(self.reranking.iter().flat_map(|it| it.listed_names())).map(str::to_owned);
        self.base_names.iter().chain(self.adapters().keys()).cloned().chain(encoders).collect()
    }

    /// Those of the embedding model, and those of the reranker.
    fn encoder_names(&self) -> [Vec<&str>; 2] {
        [
            self.embedding.iter().flat_map(|it| it.names()).collect(),
            self.reranking.iter().flat_map(|it| it.names()).collect(),
        ]
    }

    /// All the names of the encoder that has this one.
    pub fn encoder(&self, name: &str) -> Option<Vec<&str>> {
        let name = self.served_name(name);
        self.encoder_names().into_iter().find(|names| names.contains(&name))
    }

    pub fn is_reranker(&self, name: &str) -> bool {
        self.encoder_names()[1].contains(&self.served_name(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.text(name).is_some() || self.encoder(name).is_some()
    }

    /// `name`, then the other names of its model, then for an adapter those of the base.
    pub fn aliases(&self, name: &str) -> Vec<String> {
        let mut aliases = vec![name.to_owned()];
        let name = self.served_name(name);
        aliases.push(name.to_owned());
        if let Some(names) = self.encoder(name) {
            aliases.extend(names.into_iter().map(str::to_owned));
            return aliases;
        }
        let adapters = self.adapters();
        if let Some(own) = adapters.get(name) {
            let same = adapters.iter().filter(|(_, other)| other.is_same(own));
            aliases.extend(same.map(|(name, _)| name.clone()));
        }
        [aliases, self.base_names.clone()].concat()
    }

    /// Compiled grammars hold requests' schemas.
    pub(crate) fn clear_caches(&self) {
        self.adapters().values().chain(&self.base).for_each(|model| model.chat.clear_cache());
        self.base.iter().flat_map(|base| &base.vision).for_each(|vision| vision.clear_cache());
    }
}
