//! `adapter_config.json`. A setting that changes what an adapter computes, and is not implemented, is refused.

use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{ModelError, checkpoint::COMPILED, error::read_json};

const MERGE: &str = "merge it into the base with PEFT's merge_and_unload, and serve the result";

/// Settings that only shape training, or are implemented, though their names are those of a variant's.
const HARMLESS: [&str; 8] = [
    "use_rslora",
    "use_dora",
    "eva_config",
    "velora_config",
    "runtime_config",
    "megatron_config",
    "corda_config",
    "lora_ga_config",
];
const VARIANTS: [&str; 2] = ["alora_invocation_tokens", "layer_replication"];

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIndices {
    OfEmbedding(Vec<u32>),
    ByModule(std::collections::BTreeMap<String, Vec<u32>>),
}

#[derive(Deserialize)]
struct Written {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    peft_version: Option<String>,
    r: Option<usize>,
    lora_alpha: Option<f64>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    /// A string is a pattern for the whole name, and a list has ends of names.
    target_modules: Option<OneOrMany<String>>,
    exclude_modules: Option<OneOrMany<String>>,
    /// Ends of names, of weights that are no module's own: a router's, or those of all a layer's experts.
    target_parameters: Option<Vec<String>>,
    layers_to_transform: Option<OneOrMany<usize>>,
    modules_to_save: Option<Vec<String>>,
    trainable_token_indices: Option<TokenIndices>,
}

pub struct AdapterConfig {
    pub(super) folder: PathBuf,
    pub(super) json: Value,
    written: Written,
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
    targets: Option<Regex>,
    exclusions: Option<Regex>,
}

impl AdapterConfig {
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join(super::CONFIG);
        let json: Value = read_json(&path)?;
        refuse_unimplemented(&json)?;
        let written: Written = serde_path_to_error::deserialize(uncompiled(&json))
            .map_err(|error| ModelError::unreadable(&path, error))?;
        let regex = |pattern: String| {
            Regex::new(&pattern)
                .map_err(|error| ModelError::unreadable(&path, format!("in {pattern}: {error}")))
        };
        let patterns = |listed: &Option<Map<String, Value>>| {
            let entry = |(key, value): (&String, &Value)| {
                let not_a_number =
                    || ModelError::unreadable(&path, format!("the pattern {key} has no number"));
                Ok((regex(format!(r"^(?:.*\.)?(?:{key})$"))?, value.as_f64().ok_or_else(not_a_number)?))
            };
            listed.iter().flatten().map(entry).collect::<Result<Vec<_>, ModelError>>()
        };
        let selection = |names: &Option<OneOrMany<String>>| match names {
            Some(OneOrMany::One(pattern)) => regex(format!("^(?:{pattern})$")).map(Some),
            _ => Ok(None),
        };
        Ok(Self {
            folder: folder.to_owned(),
            ranks: patterns(&written.rank_pattern)?,
            alphas: patterns(&written.alpha_pattern)?,
            targets: selection(&written.target_modules)?,
            exclusions: selection(&written.exclude_modules)?,
            json,
            written,
        })
    }

    /// The model that it was trained on, as the trainer named it, and its revision.
    pub fn base(&self) -> Option<(&str, Option<&str>)> {
        let name = self.written.base_model_name_or_path.as_deref().filter(|name| !name.is_empty())?;
        Some((name, self.written.revision.as_deref()))
    }

    pub(super) fn kind(&self) -> &'static str {
        match (self.is_dora(), self.written.use_rslora == Some(true)) {
            (true, _) => "DoRA",
            (false, true) => "rsLoRA",
            (false, false) => "LoRA",
        }
    }

    pub(super) fn is_dora(&self) -> bool {
        self.written.use_dora == Some(true)
    }

    /// A module's rank, and the factor on its update. `name` is the module's in the trainer's model, here and below.
    pub(super) fn rank_and_scale(&self, name: &str) -> (usize, f64) {
        let first = |patterns: &[(Regex, f64)]| Some(patterns.iter().find(|it| is_match(&it.0, name))?.1);
        let rank = first(&self.ranks).unwrap_or(self.written.r.unwrap_or(8) as f64);
        let alpha = first(&self.alphas).or(self.written.lora_alpha).unwrap_or(8.0);
        (rank as usize, alpha / if self.written.use_rslora == Some(true) { rank.sqrt() } else { rank })
    }

    /// Whether PEFT gives the module a low-rank update. `layer` is `None` outside the layers.
    pub(super) fn targets(&self, name: &str, layer: Option<usize>) -> bool {
        let selects = |names: &Option<OneOrMany<String>>, pattern: &Option<Regex>| match names {
            Some(OneOrMany::Many(ends)) => ends.iter().any(|end| ends_with(name, end)),
            _ => pattern.as_ref().is_some_and(|pattern| is_match(pattern, name)),
        };
        let is_in_layers = match &self.written.layers_to_transform {
            Some(OneOrMany::One(only)) => layer == Some(*only),
            Some(OneOrMany::Many(all)) if !all.is_empty() => layer.is_some_and(|layer| all.contains(&layer)),
            _ => true,
        };
        selects(&self.written.target_modules, &self.targets)
            && is_in_layers
            && !selects(&self.written.exclude_modules, &self.exclusions)
            && !self.saves(name)
    }

    pub(super) fn targets_parameter(&self, name: &str) -> bool {
        self.written.target_parameters.iter().flatten().any(|end| ends_with(name, end))
    }

    /// PEFT before 0.19 took the experts' outputs for their inputs, and before 0.18 it did not write its version.
    pub(super) fn transposes_experts(&self) -> bool {
        self.written.peft_version.as_ref().is_none_or(|version| version.starts_with("0.18."))
    }

    /// Whether `modules_to_save` names the module or one around it.
    pub(super) fn saves(&self, name: &str) -> bool {
        self.written
            .modules_to_save
            .iter()
            .flatten()
            .any(|it| format!(".{name}.").contains(&format!(".{it}.")))
    }

    pub(super) fn trained_tokens(&self, name: &str) -> Option<&[u32]> {
        match self.written.trainable_token_indices.as_ref()? {
            TokenIndices::OfEmbedding(ids) => ends_with(name, "embed_tokens").then_some(ids),
            TokenIndices::ByModule(all) => {
                all.iter().find(|(end, _)| name.ends_with(*end)).map(|it| &it.1[..])
            }
        }
    }
}

/// Takes `torch.compile`'s wrapper out of the names and patterns of modules, as it is taken out of the tensors' names.
fn uncompiled(json: &Value) -> Value {
    // A pattern may escape the dot. A dot that a quantifier follows is the pattern's own.
    let wrapper = Regex::new(&format!(r"\b{COMPILED}(\\\\)?\.(?![*+?{{])")).expect("the pattern is valid");
    serde_json::from_str(&wrapper.replace_all(&json.to_string(), "")).expect("only part of a string is cut")
}

fn is_match(pattern: &Regex, name: &str) -> bool {
    // The only error is a pattern that backtracks without end.
    pattern.is_match(name).unwrap_or(false)
}

fn ends_with(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn refuse_unimplemented(json: &Value) -> Result<(), ModelError> {
    let refuse = |message| Err(ModelError::Unsupported(message));
    if json["peft_type"] != "LORA" {
        return refuse(format!(
            "the adapter's peft_type is {}, and Pavio serves LORA; {MERGE}",
            json["peft_type"]
        ));
    }
    if !json["task_type"].is_null() && json["task_type"] != "CAUSAL_LM" {
        return refuse(format!(
            "the adapter's task_type is {}, and Pavio serves CAUSAL_LM",
            json["task_type"]
        ));
    }
    // The other ways take something out of the base's weights, so the adapter fits only what they leave.
    if let Some(way) = json["init_lora_weights"].as_str()
        && !["gaussian", "eva", "orthogonal"].contains(&&*way.to_lowercase())
    {
        return refuse(format!(
            "the adapter was initialised with {way}, which makes it more than a plain update of the base; save it with \
             path_initial_model_for_weight_conversion, or {MERGE}"
        ));
    }
    // PEFT names each new variant `use_*` or `*_config`, so those that it adds later are refused too.
    for (key, value) in json.as_object().into_iter().flatten() {
        let is_variant = key.starts_with("use_") || key.ends_with("_config") || VARIANTS.contains(&&**key);
        let is_empty =
            value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty);
        if is_variant && !HARMLESS.contains(&&**key) && !(value.is_null() || value == false || is_empty) {
            return refuse(format!("the adapter sets {key}, which Pavio cannot serve; {MERGE}"));
        }
    }
    Ok(())
}
