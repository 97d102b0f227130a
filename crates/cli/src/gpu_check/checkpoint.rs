//! Writes a Llama of random weights and adapters for it, as transformers and PEFT would save them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use pavio_kernels::check::Shape;
use serde_json::{Map, Value, json};

use super::noise::Noise;

/// The only token without text. It ends a reply.
pub const END: u32 = 0;
const MAX_CONTEXT: usize = 32_768;
pub const NUM_ADAPTERS: usize = 8;
const RANK: usize = 16;
/// How much an adapter adds to each product, beside the base's 1. It moves logprobs far past any tolerance.
const ADAPTER_STRENGTH: f32 = 0.25;
/// The text of a token is a space and its id. A model of this shape that is there already is kept.
pub fn write(folder: &Path, shape: Shape) -> Result<()> {
    let (config, config_path) = (config(shape).to_string(), folder.join("config.json"));
    if fs::read_to_string(&config_path).is_ok_and(|found| found == config) {
        return Ok(());
    }
    ensure!(
        !config_path.exists(),
        "{} holds another model; pass an empty folder as --model-dir",
        folder.display()
    );
    let write_all = || {
        fs::create_dir_all(folder)?;
        write_tokenizer(folder, shape.vocabulary)?;
        write_weights(folder, shape)?;
        (0..NUM_ADAPTERS)
            .try_for_each(|index| write_adapter(&adapter_folder(folder, index), shape, index))?;
        // It comes last, so that a model which has it is whole.
        anyhow::Ok(fs::write(&config_path, config)?)
    };
    write_all().with_context(|| {
        format!("cannot write a model to {}; pass a folder with more room", folder.display())
    })
}

pub fn adapter_name(index: usize) -> String {
    format!("adapter-{index}")
}

pub fn adapter_folder(model: &Path, index: usize) -> PathBuf {
    model.join(adapter_name(index))
}

/// The flags with which a server loads the first adapters of a model.
pub fn adapter_flags(model: &Path, count: usize) -> Vec<String> {
    let flag = |index| format!("--lora={}={}", adapter_name(index), adapter_folder(model, index).display());
    (0..count).map(flag).collect()
}

fn config(Shape { num_layers, vocabulary, width, mlp_width, heads }: Shape) -> Value {
    json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "hidden_act": "silu",
        "num_hidden_layers": num_layers, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp_width,
        "num_attention_heads": heads.num_query, "num_key_value_heads": heads.num_kv, "head_dim": heads.dim,
        "max_position_embeddings": MAX_CONTEXT, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5,
        "tie_word_embeddings": false, "eos_token_id": END,
    })
}

pub fn write_tokenizer(folder: &Path, vocabulary: usize) -> Result<()> {
    let text = |id: u32| if id == END { "<end>".to_owned() } else { format!("Ġ{id}") };
    let tokens: Map<_, _> = (0..vocabulary as u32).map(|id| (text(id), id.into())).collect();
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let tokenizer = json!({
        "version": "1.0", "pre_tokenizer": bytes, "decoder": bytes,
        "added_tokens": [{
            "id": END, "content": text(END), "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "model": {"type": "BPE", "vocab": tokens, "merges": [], "ignore_merges": true},
    });
    Ok(fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?)
}

/// Every layer's matrices, with their outputs and inputs.
fn projections(shape: Shape) -> impl Iterator<Item = (String, [usize; 2])> {
    let Shape { num_layers, width, mlp_width, heads, .. } = shape;
    let (query_width, kv_width) = (heads.num_query * heads.dim, heads.num_kv * heads.dim);
    let layer = [
        ("self_attn.q_proj", [query_width, width]),
        ("self_attn.k_proj", [kv_width, width]),
        ("self_attn.v_proj", [kv_width, width]),
        ("self_attn.o_proj", [width, query_width]),
        ("mlp.gate_proj", [mlp_width, width]),
        ("mlp.up_proj", [mlp_width, width]),
        ("mlp.down_proj", [width, mlp_width]),
    ];
    (0..num_layers)
        .flat_map(move |at| layer.map(|(name, shape)| (format!("model.layers.{at}.{name}"), shape)))
}

fn write_weights(folder: &Path, shape: Shape) -> Result<()> {
    let tables =
        ["model.embed_tokens", "lm_head"].map(|name| (name.to_owned(), [shape.vocabulary, shape.width]));
    let matrices = projections(shape).chain(tables).zip(0..);
    let matrices = matrices.map(|((name, shape), seed)| (name, Noise::matrix(shape, 1.0, seed)));
    let norms = (0..shape.num_layers)
        .flat_map(|at| ["input", "post_attention"].map(|name| format!("model.layers.{at}.{name}_layernorm")))
        .chain(["model.norm".to_owned()]);
    let norms = norms.zip(0..);
    let norms = norms.map(|(name, seed)| (name, Noise::around(1.0, 0.1, &[shape.width], seed)));
    let tensors = matrices.chain(norms).map(|(name, noise)| (format!("{name}.weight"), noise));
    Ok(safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?)
}

fn write_adapter(folder: &Path, shape: Shape, index: usize) -> Result<()> {
    fs::create_dir_all(folder)?;
    let config = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": RANK,
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    });
    fs::write(folder.join("adapter_config.json"), config.to_string())?;
    let seeds = ((index as u64 + 1) << 32..).step_by(2);
    let tensors = projections(shape).zip(seeds).flat_map(|((name, [num_outputs, num_inputs]), seed)| {
        let a = Noise::matrix([RANK, num_inputs], 1.0, seed);
        let b = Noise::matrix([num_outputs, RANK], ADAPTER_STRENGTH, seed + 1);
        [("A", a), ("B", b)]
            .map(|(factor, noise)| (format!("base_model.model.{name}.lora_{factor}.weight"), noise))
    });
    Ok(safetensors::serialize_to_file(tensors, None, &folder.join("adapter_model.safetensors"))?)
}

/// A prompt that no cache has seen.
pub fn random_prompt(vocabulary: usize, len: usize) -> Vec<u32> {
    (0..len).map(|_| rand::random_range(END + 1..vocabulary as u32)).collect()
}
