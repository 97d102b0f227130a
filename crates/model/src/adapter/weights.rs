//! Reads an adapter's tensors and matches each to a module of the base.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Cursor,
};

use candle_core::Tensor;
use pavio_kernels::Projections;
use sha2::{Digest, Sha256};

use super::{
    AdapterConfig,
    experts::{FUSED, FusedFactors},
    tiling::Tiling,
};
use crate::{
    Checkpoint, ModelConfig, ModelError,
    checkpoint::{Encoding, Shard, Stored, is_finite, text_name, uncompiled},
    config::{DRAFT_HEAD, Module, Role, Slot},
};

/// The weight becomes `(W + b a) * scale`. All are `f32` on the CPU.
pub(super) struct Update {
    /// `[rank, columns]`
    pub a: Tensor,
    /// `[rows, rank]`
    pub b: Tensor,
    /// DoRA's: one for each output, which in an embedding is a column.
    pub scale: Option<Tensor>,
}

/// What an adapter does to one module.
#[derive(Default)]
pub(super) struct Change {
    /// In place of the base's.
    pub weight: Option<Stored>,
    pub update: Option<Update>,
    /// Added to the outputs. With a `weight` of its own, this is the module's whole bias.
    pub shift: Option<Tensor>,
    /// Tokens, and the rows that replace theirs in a table.
    pub tokens: Option<(Vec<u32>, Tensor)>,
}

impl Change {
    fn is_empty(&self) -> bool {
        self.weight.is_none() && self.update.is_none() && self.shift.is_none() && self.tokens.is_none()
    }
}

/// An adapter that fits its base, in the host's memory.
pub struct AdapterWeights {
    pub(super) hash: [u8; 32],
    pub(super) vocab_size: usize,
    pub(super) changes: Vec<(Module, Change)>,
    kind: &'static str,
    /// What the user should know.
    pub notes: Vec<String>,
    /// Whether it also trained what reads images, a part that is not served.
    pub changes_vision: bool,
}

impl AdapterWeights {
    /// `config` has been [fitted](ModelConfig::fitted_to) to `base`. It uses no device, so any thread may call it.
    pub fn read(
        settings: &AdapterConfig,
        config: &ModelConfig,
        base: &Checkpoint,
    ) -> Result<Self, ModelError> {
        let mut reader = Reader::open(settings, config, base)?;
        let mut modules = config.modules();
        modules.retain(|module| module.is_adaptable() && module.slot.1 != Role::Head);
        let (embedding, head) = (modules.remove(0), config.head());
        let (mut fused_updates, mut changes) = (reader.fused_updates()?, Vec::new());
        for module in modules {
            // An expert is never replaced whole. An update of `gate | up` goes to the first of the two.
            let weight = if module.is_expert() { None } else { reader.take(&module, &TRAINED_WEIGHT) };
            let change = match fused_updates.remove(&module.slot) {
                Some(update) => Change { update: Some(update), ..Change::default() },
                None => reader.change(&module, weight)?,
            };
            changes.push((change, module));
        }
        let (vocab_size, tables) = reader.tables(&embedding, &head)?;
        changes.extend(tables.into_iter().zip([embedding, head]));
        let changes: Vec<_> =
            changes.into_iter().filter(|it| !it.0.is_empty()).map(|it| (it.1, it.0)).collect();

        if let Some((_, name)) = reader.unread.values().next() {
            let more = match reader.unread.len() - 1 {
                0 => "matches".to_owned(),
                count => format!("and {count} more tensors match"),
            };
            return Err(ModelError::AdapterMismatch(format!("{name} {more} no module of the base")));
        }
        if let Some(name) = reader.missing {
            return Err(ModelError::AdapterMismatch(format!(
                "it is set to train {name}, but has no tensor for it"
            )));
        }
        if changes.is_empty() {
            return Err(ModelError::AdapterMismatch("none of its tensors changes the text model".to_owned()));
        }
        let mut notes = reader.notes;
        let is_idle = |change: &Change| {
            let is_zero = |it: &Tensor| {
                it.abs().and_then(|it| it.max_all()?.to_scalar::<f32>()).is_ok_and(|it| it == 0.0)
            };
            change.update.as_ref().is_some_and(|update| is_zero(&update.a) || is_zero(&update.b))
        };
        if changes.iter().all(|(_, change)| is_idle(change)) {
            notes
                .push("all its updates are zero, as before training, so it answers like the base".to_owned());
        }
        Ok(Self {
            hash: reader.hash,
            vocab_size,
            changes,
            kind: settings.kind(),
            notes,
            changes_vision: reader.changes_vision,
        })
    }

    /// The tokens that it has rows for, which may be more or fewer than the base's.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Such as `LoRA of rank 16 on 210 modules, 2 modules replaced`.
    pub fn describe(&self) -> String {
        let changes = || self.changes.iter().map(|(_, change)| change);
        let ranks: Vec<_> = changes().filter_map(|it| Some(it.update.as_ref()?.a.dims()[0])).collect();
        let distinct: Vec<_> = BTreeSet::from_iter(&ranks).iter().map(ToString::to_string).collect();
        let num_tokens = changes().filter_map(|it| Some(it.tokens.as_ref()?.0.len())).max().unwrap_or(0);
        let parts = [
            (ranks.len(), format!("{} of rank {}, modules updated", self.kind, distinct.join(" and "))),
            (changes().filter(|it| it.weight.is_some()).count(), "modules replaced".to_owned()),
            (changes().filter(|it| it.shift.is_some()).count(), "biases trained".to_owned()),
            (num_tokens, "tokens trained".to_owned()),
        ];
        let parts = parts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{what}: {count}"));
        parts.collect::<Vec<_>>().join(", ")
    }
}

/// The ends of tensors' names. Of several that are present, the first counts.
const TRAINED_WEIGHT: [&str; 2] = ["weight", "modules_to_save.weight"];
const WRAPPED_WEIGHT: [&str; 3] =
    ["base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight"];
const TRAINED_TOKENS: [&str; 1] = ["token_adapter.trainable_tokens_delta"];
const BIAS: [&str; 4] = ["bias", "modules_to_save.bias", "base_layer.bias", "original_module.bias"];

struct Reader<'a> {
    settings: &'a AdapterConfig,
    config: &'a ModelConfig,
    base: &'a Checkpoint,
    hash: [u8; 32],
    /// By their names in a text model, each with its name in the file.
    unread: BTreeMap<String, (Stored, String)>,
    /// What stands for `model.` in the trainer's model, which may be multimodal.
    prefix: String,
    /// The first module that the settings train and the file lacks.
    missing: Option<String>,
    notes: Vec<String>,
    changes_vision: bool,
}

impl<'a> Reader<'a> {
    fn open(
        settings: &'a AdapterConfig,
        config: &'a ModelConfig,
        base: &'a Checkpoint,
    ) -> Result<Self, ModelError> {
        let path = settings.folder.join(super::WEIGHTS);
        if !path.exists() && settings.folder.join(super::PICKLED_WEIGHTS).exists() {
            return Err(ModelError::Unsupported(format!(
                "{} holds a pickled adapter, which can run code when read; load it with PEFT and save it as \
                 safetensors with save_pretrained",
                settings.folder.display()
            )));
        }
        // Read once, so that the hash is of the weights that are served even while a trainer writes the file.
        let bytes = std::fs::read(&path).map_err(|error| ModelError::unreadable(&path, error))?;
        let hash = Sha256::new_with_prefix(settings.json.to_string()).chain_update(&bytes).finalize().into();
        let file_len = bytes.len() as u64;

        let (mut unread, mut prefix, mut changes_vision) = (BTreeMap::new(), "model.".to_owned(), false);
        for (name, tensor) in uncompiled(Shard::read(&path, Cursor::new(bytes), file_len)?.tensors)? {
            let bare = name.strip_prefix("base_model.model.").unwrap_or(&name);
            let Some(ours) = text_name(bare).filter(|name| !name.starts_with(DRAFT_HEAD)) else {
                // PEFT starts each B at zero, and training on text leaves those of the tower so.
                let is_trained =
                    || tensor.read_all_bytes().is_ok_and(|bytes| bytes.iter().any(|&byte| byte != 0));
                changes_vision |= text_name(bare).is_none() && !name.contains(".lora_A.") && is_trained();
                continue;
            };
            let refuse = |fault: &str| Err(ModelError::Unsupported(format!("the adapter's {name} {fault}")));
            if let Encoding::Other(kind) = &tensor.encoding {
                return refuse(&format!("is stored as {kind}; save it in bf16, f16 or f32"));
            }
            if tensor.shape.contains(&0) {
                return refuse("is empty; under DeepSpeed or FSDP, gather the weights before saving them");
            }
            for rows in tensor.chunks() {
                if !is_finite(&tensor.read(rows)?)? {
                    return refuse(
                        "holds a NaN or an infinity; take a checkpoint from before training diverged",
                    );
                }
            }
            if let Some(theirs) = ours.strip_prefix("model.").and_then(|rest| bare.strip_suffix(rest)) {
                theirs.clone_into(&mut prefix);
            }
            if !config.is_overshadowed(&ours) {
                unread.insert(ours, (tensor, name));
            }
        }
        let notes = Vec::from_iter(
            changes_vision.then(|| "its tensors for images are left out, so it takes only text".to_owned()),
        );
        Ok(Self { settings, config, base, hash, unread, prefix, missing: None, notes, changes_vision })
    }

    /// What the trainer's model calls a module. Granite's names for some are not ours, so the file's counts if it has one.
    fn trainers_name(&self, module: &str) -> String {
        const END: &str = ".lora_A.weight";
        let saved = self.unread.get(&format!("{module}{END}")).and_then(|(_, name)| name.strip_suffix(END));
        match (saved, module.strip_prefix("model.")) {
            (Some(saved), _) => saved.strip_prefix("base_model.model.").unwrap_or(saved).to_owned(),
            (None, Some(rest)) => format!("{}{rest}", self.prefix),
            (None, None) => module.to_owned(),
        }
    }

    /// The updates of the experts whose fused tensors `target_parameters` names.
    fn fused_updates(&mut self) -> Result<HashMap<Slot, Update>, ModelError> {
        let (config, mut updates) = (self.config, HashMap::new());
        for (layer, settings) in config.layers.iter().enumerate() {
            let Some(mixture) = settings.feed_forward.mixture() else { continue };
            let mut module = format!("model.layers.{layer}.{}", config.experts_name());
            let name = self.trainers_name(&module);
            let shapes = [[2 * mixture.width, config.hidden_size], [config.hidden_size, mixture.width]];
            let roles = [Role::ExpertGateUp, Role::ExpertDown];
            // The outermost wrapper comes first.
            for ((tensor, shape), role) in FUSED.into_iter().zip(shapes).zip(roles).rev() {
                let name = format!("{name}.{tensor}");
                if self.settings.targets_parameter(&name) {
                    let own = self.updates_of_experts(&module, name, mixture.routing.num_experts, shape)?;
                    updates.extend((0..).map(|expert| (layer, role(expert))).zip(own));
                    module += ".base_layer";
                }
            }
        }
        Ok(updates)
    }

    /// `wrapper` has the factors for the fused tensor `name`, in which each expert's matrix has that shape.
    fn updates_of_experts(
        &mut self,
        wrapper: &str,
        name: String,
        num_experts: usize,
        shape: [usize; 2],
    ) -> Result<Vec<Update>, ModelError> {
        let (rank, factor) = self.settings.rank_and_scale(&name);
        // gpt-oss holds its experts as older PEFT expected, and its gates and ups take turns.
        let is_gpt_oss = self.config.kind.is_gpt_oss;
        let (is_transposed, is_interleaved) =
            (self.settings.transposes_experts() && !is_gpt_oss, is_gpt_oss && name.ends_with(FUSED[0]));
        let factors = FusedFactors { num_experts, rank, is_transposed, is_interleaved };
        let [a, b] = ["A", "B"].map(|factor| self.unread.remove(&format!("{wrapper}.lora_{factor}.weight")));
        let Some((a, b)) = a.zip(b) else {
            self.missing.get_or_insert(name);
            return Ok(Vec::new());
        };
        let [of_a, of_b] = factors.shapes(shape);
        Ok(factors.split(&shaped(a, &of_a)?.read_all()?, &(shaped(b, &of_b)?.read_all()? * factor)?)?)
    }

    fn take(&mut self, module: &Module, ends: &[&str]) -> Option<(Stored, String)> {
        let all: Vec<_> =
            ends.iter().filter_map(|end| self.unread.remove(&format!("{}.{end}", module.name))).collect();
        all.into_iter().next()
    }

    fn read(
        &mut self,
        module: &Module,
        ends: &[&str],
        shape: &[usize],
    ) -> Result<Option<Tensor>, ModelError> {
        self.take(module, ends).map(|found| Ok(shaped(found, shape)?.read_all()?)).transpose()
    }

    /// A tied head has the embedding's.
    fn base_weight(&self, module: &Module) -> Result<&'a Stored, ModelError> {
        match module.slot.1 {
            Role::Head if self.config.has_tied_embeddings => self.base.get("model.embed_tokens.weight"),
            _ => self.base.weight(module),
        }
    }

    /// `weight` is the one that the adapter has saved for the module.
    fn change(&mut self, module: &Module, weight: Option<(Stored, String)>) -> Result<Change, ModelError> {
        let (name, base) = (self.trainers_name(&module.name), self.base_weight(module)?);
        if weight.is_none() && self.settings.saves(&name) {
            self.missing.get_or_insert(name.clone());
        }
        let mut shape = module.shape.clone();
        if let Some((table, _)) = weight.as_ref().filter(|_| module.is_table()) {
            shape[0] = table.shape[0];
        }
        let mut weight = weight.map(|found| shaped(found, &shape)).transpose()?;
        let projections =
            self.config.layers[module.slot.0].attention().map(|attention| attention.projections);
        if weight.is_some() && (module.slot.1, projections) == (Role::KeyNorm, Some(Projections::Qk)) {
            return Err(ModelError::Unsupported(format!(
                "the adapter replaces {name}, in a layer whose keys are its values too; merge it with merge_and_unload"
            )));
        }
        if !module.is_matrix() {
            return Ok(Change { weight, ..Change::default() });
        }
        let tiling = Tiling::of(self.config, module)?;
        if weight.is_some() && !matches!(tiling, Tiling::None) {
            return Err(ModelError::Unsupported(format!(
                "the adapter replaces {name}, whose heads a GGUF file holds in another order; serve it on the \
                 base's safetensors, or merge it"
            )));
        }
        // PEFT often saves a table that it has not trained.
        if module.is_table() && weight.as_ref().map_or(Ok(false), |saved| saved.equals(base))? {
            weight = None;
        }

        // A linear module that is replaced whole has no update, so its tensors for one stay unread.
        let update = match weight.is_some() && !module.is_table() {
            true => None,
            false => self.update(module, &name, weight.as_ref().unwrap_or(base), &tiling)?,
        };
        let mut shift = None;
        if let Some(bias) = module.bias() {
            let (old, new) = (self.base.get(&bias)?.read_all()?, self.read(module, &BIAS, &shape[..1])?);
            shift = match weight {
                Some(_) => Some(new.unwrap_or(old)),
                None => new.map(|new| new - old).transpose()?,
            };
        }
        if update.is_some()
            && !module.is_table()
            && let Some(bias) = self.read(module, &["lora_B.bias"], &shape[..1])?
        {
            let bias = (tiling.by_output(bias)? * self.settings.rank_and_scale(&name).1)?;
            shift = Some(shift.map_or(Ok(bias.clone()), |shift| shift + &bias)?);
        }
        let mut tokens = None;
        if let Some(ids) = self.settings.trained_tokens(&name).filter(|_| module.is_table()) {
            let rows = self.read(module, &TRAINED_TOKENS, &[ids.len(), shape[1]])?;
            tokens = rows.map(|rows| (ids.to_vec(), rows));
            // A tied head shares the embedding's.
            if tokens.is_none() && !(module.slot.1 == Role::Head && self.config.has_tied_embeddings) {
                self.missing.get_or_insert(name);
            }
        }
        Ok(Change { weight, update, shift, tokens })
    }

    fn update(
        &mut self,
        module: &Module,
        name: &str,
        weight: &Stored,
        tiling: &Tiling,
    ) -> Result<Option<Update>, ModelError> {
        let parameter = format!("{name}.weight");
        let is_parameter = self.settings.targets_parameter(&parameter);
        let (rank, factor) = self.settings.rank_and_scale(if is_parameter { &parameter } else { name });
        let (num_rows, num_columns) = (weight.shape[0], weight.shape[1]);
        let is_embedding = module.slot.1 == Role::Embedding;
        let (a, b) = if is_embedding {
            let a = self.read(module, &["lora_embedding_B"], &[num_columns, rank])?;
            let b = self.read(module, &["lora_embedding_A"], &[rank, num_rows])?;
            let transposed = |it: Option<Tensor>| it.map(|it| it.t()?.contiguous()).transpose();
            (transposed(a)?, transposed(b)?)
        } else {
            let a = self.read(module, &["lora_A.weight"], &[rank, num_columns])?;
            (a, self.read(module, &["lora_B.weight"], &[num_rows, rank])?)
        };
        let is_half = a.is_some() != b.is_some();
        let Some((a, b)) = a.zip(b) else {
            // Whether the trainer's model had these as modules depends on its version of transformers.
            let is_module = !module.is_expert() && (module.slot.1, module.first_output) != (Role::Router, 0);
            let is_target =
                is_module && self.settings.targets(name, (!module.is_table()).then_some(module.slot.0));
            if is_half || is_target || is_parameter {
                self.missing.get_or_insert(name.to_owned());
            }
            return Ok(None);
        };
        let (a, b) = (tiling.by_input(a)?, (tiling.by_output(b)? * factor)?);
        if !self.settings.is_dora() {
            return Ok(Some(Update { a, b, scale: None }));
        }

        let ends = ["lora_magnitude_vector", "lora_magnitude_vector.weight"];
        let magnitude = self.read(module, &ends, &[if is_embedding { num_columns } else { num_rows }])?;
        let lacks = || ModelError::AdapterMismatch(format!("it is DoRA, but has no magnitudes for {name}"));
        // The norms are those of the weights as they are served, so of the quantized ones if the base is.
        let squares = weight.chunks().map(|rows| {
            let update = b.narrow(0, rows.start, rows.len())?.matmul(&a)?;
            (weight.read(rows)?.to_dtype(update.dtype())? + update)?
                .sqr()?
                .sum_keepdim(usize::from(!is_embedding))
        });
        let squares = Tensor::cat(&squares.collect::<Result<Vec<_>, _>>()?, 0)?;
        let norms = squares.sum(usize::from(!is_embedding))?.sqrt()?;
        Ok(Some(Update { a, b, scale: Some((tiling.by_output(magnitude.ok_or_else(lacks)?)? / norms)?) }))
    }

    /// The vocabulary's size, and the changes to the embedding and the head. In a tied model, what is saved for one
    /// holds for both, unless `modules_to_save` has given that one a copy of its own.
    fn tables(
        &mut self,
        embedding: &Module,
        head_module: &Module,
    ) -> Result<(usize, [Change; 2]), ModelError> {
        let [(own_embedding, shared_embedding), (own_head, shared_head)] =
            [embedding, head_module].map(|module| {
                let (trained, wrapped) =
                    (self.take(module, &TRAINED_WEIGHT), self.take(module, &WRAPPED_WEIGHT));
                let uncopied =
                    trained.clone().filter(|_| !self.settings.saves(&self.trainers_name(&module.name)));
                (
                    trained.or(wrapped.clone()),
                    wrapped.or(uncopied).filter(|_| self.config.has_tied_embeddings),
                )
            });
        let (embedding, mut head) = (
            self.change(embedding, own_embedding.or(shared_head))?,
            self.change(head_module, own_head.or(shared_embedding))?,
        );
        if self.config.has_tied_embeddings && head.tokens.is_none() && embedding.tokens.is_some() {
            head.tokens.clone_from(&embedding.tokens);
            // Where PEFT saves the tables, it saves these rows once more under the head.
            self.take(head_module, &TRAINED_TOKENS);
        }
        if head.tokens.is_some() && head.update.as_ref().is_some_and(|update| update.scale.is_some()) {
            let message =
                "DoRA on a head that also has trained tokens is not served; merge it with merge_and_unload";
            return Err(ModelError::Unsupported(message.to_owned()));
        }

        let size = |change: &Change| {
            let num_rows = change.weight.as_ref().map_or(self.config.vocab_size, |table| table.shape[0]);
            let ids: BTreeSet<_> = change.tokens.iter().flat_map(|it| &it.0).map(|&id| id as usize).collect();
            let size = num_rows + ids.range(num_rows..).count();
            match ids.last().filter(|&&last| last >= size || (size > num_rows && change.update.is_some())) {
                Some(last) => Err(ModelError::Unsupported(format!(
                    "the adapter trains token {last}, but has no rows for all the new tokens before it; {SAVE_TABLES}"
                ))),
                None => Ok(size),
            }
        };
        match (size(&embedding)?, size(&head)?) {
            (reads, writes) if reads == writes => Ok((reads, [embedding, head])),
            (reads, writes) => Err(ModelError::Unsupported(format!(
                "the adapter's embedding has {reads} tokens and its head {writes}; {SAVE_TABLES}"
            ))),
        }
    }
}

const SAVE_TABLES: &str = "save it with save_embedding_layers=True";

fn shaped((tensor, name): (Stored, String), shape: &[usize]) -> Result<Stored, ModelError> {
    match tensor.shape == shape {
        true => Ok(tensor),
        false => Err(ModelError::AdapterMismatch(format!(
            "{name} has the shape {:?}, where the base and adapter_config.json need {shape:?}",
            tensor.shape
        ))),
    }
}
