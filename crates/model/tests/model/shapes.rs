//! The models that fill a 24 GB card, by their published configurations.

use std::path::Path;

use pavio_kernels::{Precision, Quantization};
use pavio_model::{Catalog, MemoryPlan, MemoryRequest, ModelConfig};

use crate::BF16;

/// By `scripts/reference/shapes.py`.
const NUM_WEIGHTS: [(&str, u64); 5] = [
    ("gemma-4-26b-a4b", 25_233_141_790),
    ("gemma-4-31b", 30_697_345_340),
    ("gpt-oss-20b", 20_907_928_896),
    ("qwen3.5-27b", 26_895_998_464),
    ("qwen3.5-35b-a3b", 34_660_610_688),
];

fn shape(name: &str) -> ModelConfig {
    ModelConfig::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/shapes").join(name)).unwrap()
}

/// gpt-oss is served as it is published.
fn plan_in_4_bits(name: &str, free_bytes: u64) -> MemoryPlan {
    let precision = Precision { quantization: (name != "gpt-oss-20b").then_some(Quantization::Q4K), ..BF16 };
    let request = MemoryRequest {
        is_gpu: true,
        free_bytes,
        host_bytes: 32 << 30,
        precision,
        kv_bytes: None,
        max_context: None,
    };
    let plan = MemoryPlan::new(&shape(name), request).unwrap();
    println!("{name}: {plan}; a context of {}", plan.limits.max_context);
    plan
}

#[test]
fn each_has_the_weights_that_transformers_counts() {
    assert_eq!(NUM_WEIGHTS.map(|(name, _)| (name, shape(name).num_weights())), NUM_WEIGHTS);
}

#[test]
fn each_has_a_useful_context_in_the_memory_that_the_catalog_names() {
    for (name, _) in NUM_WEIGHTS {
        let memory = Catalog::built_in().find(name).unwrap().memory(true);
        assert!(plan_in_4_bits(name, memory.as_u64()).limits.max_context >= 16_000, "{name}");
    }
}

#[test]
fn the_27b_model_holds_8_agents_and_64_000_tokens_in_24_gb() {
    let [_, _, _, plan, _] = NUM_WEIGHTS.map(|(name, _)| plan_in_4_bits(name, 24_000_000_000));
    assert!(plan.num_tokens >= 64_000 && plan.limits.max_sequences >= 8, "{plan}");
}
