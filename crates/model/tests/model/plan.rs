use pavio_kernels::{Precision, Quantization};
use pavio_model::{MemoryPlan, MemoryRequest, ModelConfig};
use serde_json::json;

use crate::{BF16, assert_refused, model};

const GIB: u64 = 1 << 30;

/// Qwen3-8B's shape: 8.19 billion weights, and 144 KiB of keys and values a token.
fn qwen3_8b() -> ModelConfig {
    let shape = json!({"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40_960,
        "tie_word_embeddings": false});
    ModelConfig::read(model("tiny-qwen3", shape).path()).unwrap()
}

fn request(is_gpu: bool, free_gib: u64) -> MemoryRequest {
    MemoryRequest {
        is_gpu,
        free_bytes: free_gib * GIB,
        host_bytes: 8 << 30,
        precision: BF16,
        kv_bytes: None,
        max_context: None,
    }
}

#[test]
fn a_gpu_gives_the_pool_its_free_memory_and_a_cpu_two_gib() {
    let config = qwen3_8b();
    assert_eq!(config.weight_bytes(BF16) / 2 / 10_000_000, 819);
    let plan = |request| MemoryPlan::new(&config, request).unwrap();
    let (small, large) = (plan(request(true, 20)), plan(request(true, 29)));
    assert_eq!(large.num_blocks - small.num_blocks, (9 * GIB / (16 * 144 * 1024)) as usize);
    assert_eq!((small.limits.max_context, large.limits.max_context), (small.num_blocks * 16, 40_960));
    assert_eq!(plan(request(false, 64)).limits.max_context, 14_560);
}

#[test]
fn a_measured_plan_gives_the_pool_what_the_warm_up_left_but_for_adapters_and_a_margin() {
    let (config, block_bytes) = (qwen3_8b(), 16 * 144 * 1024);
    let estimate = MemoryPlan::new(&config, request(true, 20)).unwrap();
    let measured = |left_bytes, takes_adapters| estimate.measured(&config, left_bytes, takes_adapters);
    let usable = 4 * GIB - (256 << 20);
    assert_eq!(measured(4 * GIB, false).unwrap().num_blocks as u64, usable / block_bytes);
    assert!(measured(4 * GIB, false).unwrap().limits.max_context > estimate.limits.max_context);
    let with_adapters = measured(4 * GIB, true).unwrap();
    assert_eq!(with_adapters.num_blocks as u64, usable * 4 / 5 / block_bytes);
    assert!(with_adapters.to_string().contains("768.0 MiB for adapters"), "{with_adapters}");
    assert_refused(measured(300 << 20, true), &["pass --max-context 304"]);
}

#[test]
fn a_refusal_names_a_flag_that_does_help() {
    let config = qwen3_8b();
    let plan = |request| MemoryPlan::new(&config, request);
    let number_after = |request, flag: &str| -> u64 {
        let message = plan(request).unwrap_err().to_string();
        let rest = message.split_once(flag).unwrap_or_else(|| panic!("{message:?} lacks {flag}")).1;
        rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
    };

    assert_refused(
        plan(request(true, 12)),
        &["15.3 GiB of weights", "12.0 GiB is free", "pass --quantize q8_0"],
    );
    let precision = Precision { quantization: Some(Quantization::Q8_0), ..BF16 };
    assert!(plan(MemoryRequest { precision, ..request(true, 12) }).is_ok());
    assert_refused(plan(request(true, 8)), &["pass --quantize q4_k"]);
    assert_refused(plan(request(true, 5)), &["smaller model"]);

    let long = MemoryRequest { max_context: Some(40_000), ..request(true, 20) };
    assert!(
        plan(MemoryRequest { max_context: Some(number_after(long, "--max-context ") as usize), ..long })
            .is_ok()
    );
    let greedy = MemoryRequest { kv_bytes: Some(10 * GIB), ..request(true, 20) };
    let long_on_cpu = MemoryRequest { max_context: Some(40_000), ..request(false, 64) };
    let tiny = MemoryRequest { kv_bytes: Some(0), ..request(false, 64) };
    for request in [greedy, long_on_cpu, tiny] {
        assert!(
            plan(MemoryRequest { kv_bytes: Some(number_after(request, "--kv-memory ") << 20), ..request })
                .is_ok()
        );
    }
    assert_refused(
        plan(MemoryRequest { max_context: Some(50_000), ..request(true, 80) }),
        &["--max-context 40960"],
    );
}

#[test]
fn quantizing_fits_14b_and_32b_models_in_24_gb() {
    for (hidden, inner, num_layers, num_heads, quantization) in
        [(5120, 17_408, 40, 40, Quantization::Q8_0), (5120, 25_600, 64, 64, Quantization::Q4K)]
    {
        let shape = json!({"vocab_size": 151_936, "hidden_size": hidden, "intermediate_size": inner,
            "num_hidden_layers": num_layers, "num_attention_heads": num_heads, "num_key_value_heads": 8,
            "max_position_embeddings": 40_960, "tie_word_embeddings": false});
        let config = ModelConfig::read(model("tiny-qwen3", shape).path()).unwrap();
        let precision = Precision { quantization: Some(quantization), ..BF16 };
        let plan = MemoryPlan::new(&config, MemoryRequest { precision, ..request(true, 23) }).unwrap();
        assert!(plan.limits.max_context > 8192, "{plan}");
    }
}

/// Gemma 3 27B's layers, of which five in six have a window.
fn gemma3_27b(sliding_window: Option<usize>) -> ModelConfig {
    let folder = tempfile::tempdir().unwrap();
    let shape = json!({"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21_504,
        "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
        "sliding_window": sliding_window});
    std::fs::write(folder.path().join("config.json"), shape.to_string()).unwrap();
    ModelConfig::read(folder.path()).unwrap()
}

#[test]
fn windows_let_the_pool_hold_several_times_the_tokens_and_a_longer_context() {
    let plan = |window, max_context| {
        let request = MemoryRequest { kv_bytes: Some(16 * GIB), max_context, ..request(true, 80) };
        MemoryPlan::new(&gemma3_27b(window), request).unwrap()
    };
    let [without, with] = [None, Some(1024)].map(|window| plan(window, Some(32_000)));
    assert_eq!(without.num_tokens as u64, 16 * GIB / (62 * 2 * 16 * 128 * 2) / 16 * 16);
    assert!(with.num_tokens > 3 * without.num_tokens, "{with}");
    assert!(with.to_string().contains("(132800 tokens in contexts of 32000)"), "{with}");
    assert_eq!([None, Some(1024)].map(|window| plan(window, None).limits.max_context), [33_824, 131_072]);
}
