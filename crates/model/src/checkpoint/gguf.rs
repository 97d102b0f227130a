//! A model in one GGUF file or several, and its tensors under transformers' names.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::{Map, Value};

use super::{
    Checkpoint, experts,
    gguf_file::{GgufFile, unsupported},
    stored::Stored,
};
use crate::{ModelError, config::DRAFT_HEAD, fingerprint::ModelFile};

const OUTER_NAMES: [(&str, &str); 6] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
];
const LAYER_NAMES: [(&str, &str); 31] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];
/// Tensors that belong to no module.
const PARAMETER_NAMES: [(&str, &str); 6] = [
    ("attn_sinks.weight", "self_attn.sinks"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
];
/// What a draft head has beside its layer.
const DRAFT_NAMES: [(&str, &str); 4] = [
    ("nextn.enorm.weight", "mtp.pre_fc_norm_embedding.weight"),
    ("nextn.hnorm.weight", "mtp.pre_fc_norm_hidden.weight"),
    ("nextn.eh_proj.weight", "mtp.fc.weight"),
    ("nextn.shared_head_norm.weight", "mtp.norm.weight"),
];
/// Some files hold two matrices in one. The key gives the rows of the second.
const JOINED: [(&str, [&str; 2], &str); 2] = [
    ("attn_qkv_gate", ["attn_qkv", "attn_gate"], "ssm.inner_size"),
    ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], "ssm.time_step_rank"),
];

pub struct Gguf {
    /// Of the first part.
    pub path: PathBuf,
    pub metadata: Map<String, Value>,
    /// Under the file's own names.
    pub tensors: BTreeMap<String, Stored>,
    files: Arc<[ModelFile]>,
}

/// The names of all the parts, if this is the name of one, such as `model-00001-of-00003.gguf`.
pub fn part_names(name: &str) -> Option<Vec<String>> {
    let (rest, extension) = name.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, own) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
    let all = 1..=number(count)?;
    all.contains(&number(own)?)
        .then(|| all.map(|part| format!("{stem}-{part:05}-of-{count}.{extension}")).collect())
}

/// A tensor's layer, and the rest of its name.
fn in_layer(name: &str) -> Option<(u64, &str)> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// A tensor's shape with the dimensions of size 1 that the converter has dropped.
fn unsqueezed(name: &str, shape: &[usize]) -> Vec<usize> {
    match (in_layer(name).map(|(_, own_name)| own_name), shape) {
        (Some("ssm_conv1d.weight"), &[channels, taps]) => vec![channels, 1, taps],
        (Some("ffn_gate_inp_shexp.weight"), &[width]) => vec![1, width],
        _ => shape.into(),
    }
}

impl Gguf {
    /// `path` may be any part of a model that has several.
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let stamp = ModelFile::new(path.to_owned());
        let file = GgufFile::open(path)?;
        match file.number("split.count") {
            Some(count @ 2..) => Self::open_parts(path, count),
            _ => {
                let GgufFile { metadata, tensors } = file;
                Ok(Self { path: path.to_owned(), metadata, tensors, files: [stamp].into() })
            }
        }
    }

    fn open_parts(one: &Path, count: u64) -> Result<Self, ModelError> {
        let names = one.file_name().and_then(|name| part_names(name.to_str()?));
        let Some(names) = names.filter(|names| names.len() as u64 == count) else {
            let cause =
                format!("is one of {count} parts; give them names such as NAME-00001-of-{count:05}.gguf");
            return Err(unsupported(one, &cause));
        };
        let files: Arc<[_]> = names.iter().map(|name| ModelFile::new(one.with_file_name(name))).collect();
        let mut parts = Vec::new();
        for (index, ModelFile { path, .. }) in (0..).zip(files.iter()) {
            if !path.exists() {
                return Err(unsupported(path, &format!("is missing; put all {count} parts in one folder")));
            }
            let part = GgufFile::open(path)?;
            if (part.number("split.no"), part.number("split.count")) != (Some(index), Some(count)) {
                return Err(unsupported(path, "is not the part that its name says; download it again"));
            }
            parts.push(part);
        }
        // Only the first has the model's settings.
        let GgufFile { metadata, mut tensors } = parts.remove(0);
        tensors.extend(parts.into_iter().flat_map(|part| part.tensors));
        let path = files[0].path.clone();
        if metadata.get("split.tensors.count").is_some_and(|expected| *expected != tensors.len()) {
            return Err(unsupported(
                &path,
                "and its other parts do not belong together; download them again",
            ));
        }
        Ok(Self { path, metadata, tensors, files })
    }

    pub fn architecture(&self) -> &str {
        self.metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default()
    }

    /// A key under the architecture's prefix, or null.
    pub fn get(&self, key: &str) -> &Value {
        self.metadata.get(&format!("{}.{key}", self.architecture())).unwrap_or_default()
    }

    /// Without those of a draft head, which come last.
    pub fn num_layers(&self) -> Option<u64> {
        self.get("block_count").as_u64()?.checked_sub(self.get("nextn_predict_layers").as_u64().unwrap_or(0))
    }

    pub fn checkpoint(&self) -> Checkpoint {
        // These are settings, which `ModelConfig` has read.
        let weights = self.tensors.iter().filter(|(name, _)| !name.starts_with("rope_f"));
        let tensors = weights.flat_map(|(name, tensor)| {
            self.halves(name, tensor).unwrap_or_else(|| vec![(name.clone(), tensor.clone())])
        });
        let tensors = tensors.map(|(name, tensor)| {
            let mut tensor = Stored { shape: unsqueezed(&name, &tensor.shape), ..tensor };
            if let Some(head) = self.interleaved(&name, &tensor) {
                let (num_rows, half) = (tensor.shape[0], head / 2);
                tensor = tensor
                    .reordered(num_rows, move |row| row - row % head + 2 * (row % half) + row % head / half);
            }
            (self.rename(&name).unwrap_or(name), tensor)
        });
        Checkpoint {
            files: self.files.clone(),
            tensors: experts::split(tensors.collect()),
            is_converted: true,
        }
    }

    fn layer_name(&self, layer: u64) -> String {
        let num_blocks = self.get("block_count").as_u64().unwrap_or(0);
        match self.num_layers().and_then(|num_layers| layer.checked_sub(num_layers)) {
            Some(index) if layer < num_blocks => format!("{DRAFT_HEAD}layers.{index}"),
            _ => format!("model.layers.{layer}"),
        }
    }

    fn halves(&self, name: &str, tensor: &Stored) -> Option<Vec<(String, Stored)>> {
        let (layer, own_name) = in_layer(name)?;
        let (_, names, key) = JOINED.iter().find(|it| own_name.strip_suffix(".weight") == Some(it.0))?;
        let border = tensor.shape[0].checked_sub(self.get(key).as_u64()? as usize)?;
        let halves = names.iter().zip([0..border, border..tensor.shape[0]]);
        Some(halves.map(|(name, rows)| (format!("blk.{layer}.{name}.weight"), tensor.rows(rows))).collect())
    }

    fn rename(&self, name: &str) -> Option<String> {
        let look_up = |names: &[(&str, &'static str)], name| Some(names.iter().find(|it| it.0 == name)?.1);
        let Some((layer, own_name)) = in_layer(name) else {
            let (module, parameter) = name.rsplit_once('.')?;
            return Some(format!("{}.{parameter}", look_up(&OUTER_NAMES, module)?));
        };
        let layer = self.layer_name(layer);
        if own_name.starts_with("nextn.") {
            return Some(
                look_up(&DRAFT_NAMES, own_name).map_or(format!("{layer}.{own_name}"), str::to_owned),
            );
        }
        if let Some(parameter) = look_up(&PARAMETER_NAMES, own_name) {
            return Some(format!("{layer}.{parameter}"));
        }
        let (module, parameter) = own_name.rsplit_once('.')?;
        let module = match (self.architecture(), module) {
            ("gemma3" | "gemma4", "ffn_norm") => "pre_feedforward_layernorm",
            ("gemma4", "ffn_gate_inp") => "router.proj",
            ("gemma4", _) if module.ends_with("_exps") => module,
            ("qwen35" | "qwen35moe", "attn_qkv") => "linear_attn.in_proj_qkv",
            ("phi3", "ffn_up") => "mlp.gate_up_proj",
            _ if module.ends_with("_exps") => &format!("mlp.{module}"),
            _ => look_up(&LAYER_NAMES, module)?,
        };
        Some(format!("{layer}.{module}.{parameter}"))
    }

    /// For these architectures llama.cpp rotates neighbouring elements, so its converter interleaves the two halves of
    /// each query head and key head. This gives the size of a head.
    fn interleaved(&self, name: &str, tensor: &Stored) -> Option<usize> {
        let count = |key| self.get(key).as_u64();
        let num_heads = match name.rsplit('.').nth(1)? {
            _ if !["llama", "smollm3", "granite", "granitemoe"].contains(&self.architecture()) => None,
            "attn_q" => count("attention.head_count"),
            "attn_k" => count("attention.head_count_kv").or(count("attention.head_count")),
            _ => None,
        };
        tensor.shape[0]
            .checked_div(num_heads? as usize)
            .filter(|&head| head > 0 && head % 2 == 0 && tensor.shape[0].is_multiple_of(head))
    }
}
