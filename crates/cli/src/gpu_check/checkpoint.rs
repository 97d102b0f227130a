//! Writes a Llama of random weights, as a trainer would save one.

use std::{borrow::Cow, fs, path::Path};

use anyhow::{Context, Result};
use pavio_kernels::check::Shape;
use rand::{Rng, SeedableRng, rngs::StdRng};
use safetensors::{Dtype, View};
use serde_json::{Map, json};

/// The only token without text. It ends a reply.
pub const END: u32 = 0;
pub const MAX_CONTEXT: usize = 8192;
/// A tensor repeats this many numbers, which is quick to write. It is prime, so that rows still differ.
const PERIOD: usize = 262_139;

/// Even noise in bf16, made only when it is written.
struct Noise {
    shape: Vec<usize>,
    mean: f32,
    deviation: f32,
    seed: u64,
}

impl View for Noise {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let (mut rng, len) = (StdRng::seed_from_u64(self.seed), self.data_len() / 2);
        let reach = self.deviation * 3.0_f32.sqrt();
        let mut number =
            || (((self.mean + rng.random_range(-reach..reach)).to_bits() >> 16) as u16).to_le_bytes();
        let period: Vec<u8> = (0..len.min(PERIOD)).flat_map(|_| number()).collect();
        let mut bytes = period.repeat(len.div_ceil(PERIOD));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        2 * self.shape.iter().product::<usize>()
    }
}

/// The text of a token is a space and its id.
pub fn write(folder: &Path, shape: Shape) -> Result<()> {
    write_files(folder, shape).with_context(|| {
        format!("cannot write a model to {}; pass a --work-dir with more room", folder.display())
    })
}

fn write_files(folder: &Path, shape: Shape) -> Result<()> {
    let Shape { num_layers, vocabulary, width, mlp_width, heads } = shape;
    fs::create_dir(folder)?;
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "hidden_act": "silu",
        "num_hidden_layers": num_layers, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp_width,
        "num_attention_heads": heads.num_query, "num_key_value_heads": heads.num_kv, "head_dim": heads.dim,
        "max_position_embeddings": MAX_CONTEXT, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5,
        "tie_word_embeddings": false, "eos_token_id": END,
    });
    fs::write(folder.join("config.json"), config.to_string())?;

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
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;

    let (query_width, kv_width) = (heads.num_query * heads.dim, heads.num_kv * heads.dim);
    let layer: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[width]),
        ("self_attn.q_proj", &[query_width, width]),
        ("self_attn.k_proj", &[kv_width, width]),
        ("self_attn.v_proj", &[kv_width, width]),
        ("self_attn.o_proj", &[width, query_width]),
        ("post_attention_layernorm", &[width]),
        ("mlp.gate_proj", &[mlp_width, width]),
        ("mlp.up_proj", &[mlp_width, width]),
        ("mlp.down_proj", &[width, mlp_width]),
    ];
    let ends: [(&str, &[usize]); 3] = [
        ("model.embed_tokens", &[vocabulary, width]),
        ("model.norm", &[width]),
        ("lm_head", &[vocabulary, width]),
    ];
    let layers = (0..num_layers)
        .flat_map(|at| layer.map(|(name, shape)| (format!("model.layers.{at}.{name}"), shape)));
    let modules = layers.chain(ends.map(|(name, shape)| (name.to_owned(), shape)));
    let tensors = modules.zip(0..).map(|((name, shape), seed)| {
        let (mean, deviation) =
            shape.get(1).map_or((1.0, 0.1), |&inputs| (0.0, 1.0 / (inputs as f32).sqrt()));
        (format!("{name}.weight"), Noise { shape: shape.to_vec(), mean, deviation, seed })
    });
    Ok(safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?)
}

/// A prompt that no cache has seen.
pub fn random_prompt(shape: Shape, len: usize) -> Vec<u32> {
    (0..len).map(|_| rand::random_range(END + 1..shape.vocabulary as u32)).collect()
}
