//! A model's weights on disk, under transformers' names whatever the files' format.

mod experts;
mod fp8;
mod gguf;
mod gguf_file;
mod gpt_oss;
mod integers;
mod quantized;
mod safetensors;
mod stack;
mod stored;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use crate::{
    ModelConfig, ModelError,
    config::{DRAFT_HEAD, Module},
    error::read_json,
    fingerprint::ModelFile,
    packing::Packing,
    progress::progress_bar,
};
pub(crate) use {
    gguf::{Gguf, part_names},
    gguf_file::GgufFile,
    safetensors::{Shard, file_names},
    stack::{Stacked, stack, stack_experts},
    stored::{Encoding, Stored, is_finite},
};

const LFS_POINTER: &str = "it is a Git LFS pointer, which `git lfs pull` replaces";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const BESIDE_TEXT: [&str; 9] = [
    "vision_model.",
    "connector.",
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "vision_embedder.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];
/// In the order in which they are replaced.
const GRANITE_NAMES: [(&str, &str); 3] =
    [(".block_sparse_moe.", ".mlp."), (".mlp.router.layer.", ".mlp.gate."), (".mlp.router.", ".mlp.gate.")];
/// The attribute under which `torch.compile` keeps a module that it wraps: the whole model, or each layer.
pub(crate) const COMPILED: &str = "_orig_mod";

/// Clones share the open files.
#[derive(Clone)]
pub struct Checkpoint {
    /// Those that make the model what it is.
    files: Arc<[ModelFile]>,
    tensors: BTreeMap<String, Stored>,
    /// Whether llama.cpp's converter has added the norms' offsets, and turned each `A_log` into its rate.
    pub(crate) is_converted: bool,
}

/// Tensors under the names that they have without `torch.compile`.
pub(crate) fn uncompiled<T>(
    tensors: impl IntoIterator<Item = (String, T)>,
) -> Result<BTreeMap<String, T>, ModelError> {
    let mut renamed = BTreeMap::new();
    for (saved, tensor) in tensors {
        let name = Vec::from_iter(saved.split('.').filter(|&part| part != COMPILED)).join(".");
        if renamed.insert(name.clone(), tensor).is_some() {
            return Err(ModelError::Unsupported(format!(
                "{name} is saved twice, and nothing says which is meant; save the weights again, into an empty folder"
            )));
        }
    }
    Ok(renamed)
}

/// A tensor's name in a text model, or `None` if it serves only images or sound. transformers has nested the text part of a
/// multimodal model in two ways. Granite's mixture of experts gets the names of Qwen's.
pub(crate) fn text_name(name: &str) -> Option<String> {
    let bare = name.strip_prefix("model.").unwrap_or(name);
    if BESIDE_TEXT.iter().any(|part| bare.starts_with(part)) {
        return None;
    }
    if bare.starts_with(DRAFT_HEAD) {
        return Some(bare.to_owned());
    }
    let name = bare.strip_prefix("language_model.").or(bare.strip_prefix("text_model.")).unwrap_or(name);
    let lacks_prefix =
        ["layers.", "embed_tokens", "per_layer_", "norm."].iter().any(|part| name.starts_with(part));
    let name = GRANITE_NAMES.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
    Some(if lacks_prefix { format!("model.{name}") } else { name })
}

impl Checkpoint {
    /// Opens a folder's safetensors files.
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let paths: Vec<_> = file_names(folder)?.iter().map(|name| folder.join(name)).collect();
        let files =
            [folder.join("config.json")].into_iter().chain(paths.clone()).map(ModelFile::new).collect();
        let has_pickle =
            ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|it| folder.join(it).exists());
        let shards = match paths.iter().map(|path| Shard::open(path)).collect::<Result<Vec<_>, _>>() {
            Err(ModelError::Unreadable { .. }) if has_pickle => {
                return Err(ModelError::Unsupported(format!(
                    "{} holds pickled weights, which can run code when read; load them with transformers and save \
                     them as safetensors with save_pretrained",
                    folder.display()
                )));
            }
            shards => shards?,
        };
        let tensors = uncompiled(shards.into_iter().flat_map(|shard| shard.tensors))?.into_iter();
        let mut tensors: BTreeMap<_, _> =
            tensors.filter_map(|(name, tensor)| Some((text_name(&name)?, tensor))).collect();
        // Of two tied tensors, some trainers save the head.
        if !tensors.contains_key(EMBEDDING)
            && let Some(head) = tensors.remove(HEAD)
        {
            tensors.insert(EMBEDDING.to_owned(), head);
        }
        match Packing::of(&read_json(&folder.join("config.json"))?)? {
            Some(Packing::Integers(settings)) => integers::unpack(settings, &mut tensors)?,
            Some(Packing::Fp8 { block }) => fp8::unpack(block, &mut tensors)?,
            Some(Packing::Mxfp4) | None => {}
        }
        gpt_oss::split(&mut tensors);
        Ok(Self { files, tensors: experts::split(tensors), is_converted: false })
    }

    /// Names the model by the bytes of its `config.json` and its weights, or of its GGUF files. `memo` is a file that
    /// spares the next start from reading them again.
    pub fn fingerprint(&self, memo: &Path) -> Result<String, ModelError> {
        crate::fingerprint::of_files(&self.files, memo)
    }

    /// Once the weights have been read, refuses them if a file was written meanwhile: they may be of two models, and
    /// the fingerprint of either.
    pub fn check_unchanged(&self) -> Result<(), ModelError> {
        self.files.iter().try_for_each(ModelFile::check_unchanged)
    }

    pub fn num_tensors(&self) -> usize {
        self.tensors.len()
    }

    /// Every tensor that is missing, misshapen, unreadable or unused. One that takes no part would make the model
    /// answer differently from how it was trained.
    pub fn mismatches(&self, config: &ModelConfig) -> Vec<String> {
        let mut expected = Vec::new();
        for module in config.modules() {
            expected.push((module.weight(), module.shape.clone()));
            expected.extend(module.bias().map(|name| (name, vec![module.shape[0]])));
        }
        let mut found: Vec<_> =
            expected.iter().filter_map(|(name, shape)| self.mismatch(name, shape)).collect();
        let expected: BTreeSet<_> = expected.iter().map(|(name, _)| name).collect();
        // AutoGPTQ gives every matrix a bias, of zeros if it had none.
        let is_empty_bias = |name: &str| {
            name.ends_with(".bias")
                && self.tensors[name].read_all_bytes().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0))
        };
        let is_redundant = |name: &str| {
            name == HEAD
                || name.starts_with(DRAFT_HEAD)
                || name.ends_with("rotary_emb.inv_freq")
                || is_empty_bias(name)
                || config.is_overshadowed(name)
        };
        let unused = self.tensors.keys().filter(|name| !expected.contains(name) && !is_redundant(name));
        found.extend(unused.map(|name| format!("{name} has no place in this {} model", config.family)));
        found
    }

    fn mismatch(&self, name: &str, shape: &[usize]) -> Option<String> {
        match self.tensors.get(name) {
            None => Some(format!("{name} is missing")),
            Some(Stored { encoding: Encoding::Other(kind), .. }) => {
                Some(format!("{name} is stored as {kind}, not as bf16, f16 or f32"))
            }
            Some(tensor) => (tensor.shape != shape)
                .then(|| format!("{name} has the shape {:?}, not {shape:?}", tensor.shape)),
        }
    }

    /// Refuses weights that have any of the [`mismatches`](Self::mismatches).
    pub(crate) fn verify(&self, config: &ModelConfig) -> Result<(), ModelError> {
        match &self.mismatches(config)[..] {
            [] => Ok(()),
            [only] => Err(ModelError::Mismatch(only.clone())),
            [first, rest @ ..] => {
                Err(ModelError::Mismatch(format!("{first} (`pavio check` lists {} more)", rest.len())))
            }
        }
    }

    /// Reads every weight, and names the tensors that hold a NaN or an infinity.
    pub fn non_finite(&self) -> Result<Vec<String>, ModelError> {
        let readable = || self.tensors.iter().filter(|(_, it)| !matches!(it.encoding, Encoding::Other(_)));
        let num_bytes = readable().map(|(_, it)| (it.shape[0] * it.row_bytes()) as u64).sum();
        let (bar, mut names) = (progress_bar("Reading the weights".to_owned(), num_bytes), Vec::new());
        for (name, tensor) in readable() {
            for rows in tensor.chunks() {
                bar.inc((rows.len() * tensor.row_bytes()) as u64);
                if !is_finite(&tensor.read(rows)?)? {
                    names.push(name.clone());
                    break;
                }
            }
        }
        Ok(names)
    }

    pub(crate) fn has_distinct_head(&self) -> Result<bool, ModelError> {
        match self.tensors.get(HEAD).zip(self.tensors.get(EMBEDDING)) {
            Some((head, embedding)) => Ok(!head.equals(embedding)?),
            None => Ok(false),
        }
    }

    pub(crate) fn tensors(&self) -> &BTreeMap<String, Stored> {
        &self.tensors
    }

    /// A tensor that [`verify`](Self::verify) has seen.
    pub(crate) fn get(&self, name: &str) -> Result<&Stored, ModelError> {
        self.tensors.get(name).ok_or_else(|| ModelError::Mismatch(format!("{name} is missing")))
    }

    pub(crate) fn weight(&self, module: &Module) -> Result<&Stored, ModelError> {
        self.get(&module.weight())
    }
}
