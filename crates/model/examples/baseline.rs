//! What `scripts/bench_cpu.py` compares Pavio with: stock candle-transformers, and the processor's own limits.
//!
//! usage: baseline MODEL bf16|q8_0 INPUT_TOKENS OUTPUT_TOKENS
//!
//! Prints one JSON object. Each phase is timed once, after a short warm-up, and has no sampling or HTTP to pay for.

use std::{error::Error, hint::black_box, io::Cursor, path::Path, time::Instant};

use candle_core::{
    DType, Device, Tensor,
    quantized::{GgmlDType, QTensor, gguf_file},
};
use candle_transformers::models::{llama, quantized_llama};
use pavio_kernels::{
    Precision, Quantization,
    cpu::{Cpu, Isa},
};
use pavio_model::{ModelConfig, Source};

type Forward = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>>;

fn load_bf16(folder: &Path, config: llama::Config) -> Result<Forward, Box<dyn Error>> {
    let tensors = candle_core::safetensors::load(folder.join("model.safetensors"), &Device::Cpu)?;
    let model =
        llama::Llama::load(candle_nn::VarBuilder::from_tensors(tensors, DType::BF16, &Device::Cpu), &config)?;
    let empty = llama::Cache::new(true, DType::BF16, &config, &Device::Cpu)?;
    let mut cache = empty.clone();
    Ok(Box::new(move |tokens, position| {
        if position == 0 {
            cache = empty.clone();
        }
        model.forward(tokens, position, &mut cache)
    }))
}

/// Goes through GGUF, which is all that candle's quantized Llama reads. Queries and keys keep their order, not
/// GGUF's: that changes the answers but not the work.
fn load_q8_0(folder: &Path, config: llama::Config) -> Result<Forward, Box<dyn Error>> {
    let renames = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("lm_head", "output"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj", ""),
    ];
    let mut tensors = Vec::new();
    for (name, tensor) in candle_core::safetensors::load(folder.join("model.safetensors"), &Device::Cpu)? {
        let format = if tensor.rank() == 2 { GgmlDType::Q8_0 } else { GgmlDType::F32 };
        tensors.push((
            renames.iter().fold(name, |name, (from, to)| name.replace(from, to)),
            QTensor::quantize(&tensor, format)?,
        ));
    }
    let count = |count: usize| gguf_file::Value::U32(count as u32);
    let metadata = [
        ("llama.attention.head_count", &count(config.num_attention_heads)),
        ("llama.attention.head_count_kv", &count(config.num_key_value_heads)),
        ("llama.block_count", &count(config.num_hidden_layers)),
        ("llama.embedding_length", &count(config.hidden_size)),
        ("llama.rope.dimension_count", &count(config.hidden_size / config.num_attention_heads)),
        ("llama.attention.layer_norm_rms_epsilon", &gguf_file::Value::F32(config.rms_norm_eps as f32)),
    ];
    let mut file = Cursor::new(Vec::new());
    gguf_file::write(
        &mut file,
        &metadata,
        &tensors.iter().map(|(name, it)| (name.as_str(), it)).collect::<Vec<_>>(),
    )?;
    file.set_position(0);
    let mut model = quantized_llama::ModelWeights::from_gguf(
        gguf_file::Content::read(&mut file)?,
        &mut file,
        &Device::Cpu,
    )?;
    Ok(Box::new(move |tokens, position| model.forward(tokens, position)))
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, format, input_tokens, output_tokens] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: baseline MODEL bf16|q8_0 INPUT_TOKENS OUTPUT_TOKENS".into());
    };
    let (input_tokens, output_tokens): (usize, usize) = (input_tokens.parse()?, output_tokens.parse()?);
    let source = Source::find(model)?;
    source.checkpoint()?;
    let config: llama::LlamaConfig =
        serde_json::from_slice(&std::fs::read(source.folder().join("config.json"))?)?;
    let quantization = (format == "q8_0").then_some(Quantization::Q8_0);
    let load = if quantization.is_some() { load_q8_0 } else { load_bf16 };
    let mut forward = load(source.folder(), config.into_config(false))?;
    let mut seconds = |positions: std::ops::Range<usize>| {
        let tokens =
            Tensor::arange(positions.start as u32, positions.end as u32, &Device::Cpu)?.unsqueeze(0)?;
        let start = Instant::now();
        black_box(forward(&tokens, positions.start)?);
        candle_core::Result::Ok(start.elapsed().as_secs_f64())
    };
    seconds(0..8)?;
    seconds(8..9)?;
    let prefill = seconds(0..input_tokens)?;
    let decode =
        (input_tokens..input_tokens + output_tokens).map(|at| seconds(at..at + 1)).sum::<Result<f64, _>>()?;

    let (cpu, memory) = (Cpu::new(Isa::best(), None)?, vec![1.0; 1 << 28]);
    let best_of_five = |measure: &dyn Fn() -> f64| (0..5).map(|_| measure()).fold(0.0, f64::max);
    let config = ModelConfig::read(source.folder())?;
    let precision = Precision { dtype: DType::BF16, quantization, has_int8_cache: false };
    let (heads, hidden) = (config.heads, config.hidden_size);
    let layer_weights =
        hidden * (heads.qkv_width() + heads.num_query * heads.dim + 3 * config.intermediate_size);
    let attention = input_tokens * heads.num_query * heads.dim;
    // The last layer needs only its keys and values for all but the last token.
    let multiply_adds = (config.num_layers - 1) * (layer_weights + attention) + hidden * heads.qkv_width();
    let figures = serde_json::json!({
        "cpu": cpu.to_string(),
        "prefill": input_tokens as f64 / prefill,
        "decode": output_tokens as f64 / decode,
        "peak_flops": best_of_five(&|| cpu.measure_peak_flops()),
        "read_bandwidth": best_of_five(&|| cpu.measure_read_bandwidth(&memory)),
        "flops_per_prompt_token": 2 * multiply_adds,
        "weight_bytes": config.weight_bytes(precision),
        "kv_bytes_per_token": config.num_layers as u64 * heads.block_bytes(precision) / pavio_kernels::BLOCK_SIZE as u64,
    });
    println!("{figures}");
    Ok(())
}
