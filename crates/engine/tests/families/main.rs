//! Each family, GGUF file and kind of adapter on the CPU, against transformers and PEFT in f32.

mod fixtures;
#[allow(dead_code)]
#[path = "../engine/support.rs"]
mod support;

use fixtures::{EXACT, Fixture, assert_adapters, assert_blocks, assert_draft_heads, assert_family};
use pavio_engine::EngineRequest;
use pavio_kernels::{DeviceChoice::Cpu, Precision, Quantization};
use support::{greedy, largest_error, run_together};

#[test]
fn every_family_matches_transformers() {
    let fixtures = Fixture::all_in("families");
    assert_eq!(fixtures.len(), 36);
    fixtures.iter().for_each(|fixture| assert_family(fixture, Cpu));
}

#[test]
fn gguf_files_match_the_checkpoints_that_they_were_converted_from() {
    let mut files = Fixture::all_in("gguf");
    files.retain(|file| !file.name.starts_with("gguf/blocks"));
    assert_eq!(files.len(), 15);
    files.iter().for_each(|file| assert_family(file, Cpu));
}

#[test]
fn every_adapter_matches_peft_alone_and_in_a_mixed_batch() {
    assert_eq!(assert_adapters(Cpu), 37);
}

#[test]
fn adapters_follow_the_order_of_a_gguf_files_value_heads() {
    let model = Fixture::read("gguf/qwen35").start(Cpu, EXACT);
    for name in ["delta", "delta-biases"] {
        let fixture = Fixture::read(&format!("adapters/{name}"));
        let error = fixture.mean_error(&model.engine, Some(model.adapter(&fixture)));
        assert!(error < 1e-4, "{name}: logprobs are off by {error} on average");
    }
    let refusal = model.read_adapter(&Fixture::read("adapters/delta-saved")).err().unwrap().to_string();
    assert!(refusal.contains("in_proj_z") && refusal.contains("safetensors"), "{refusal}");
}

#[test]
fn every_block_format_matches_its_dequantized_weights_with_and_without_dora() {
    assert_blocks(Cpu, 0.02);
}

#[test]
fn adapters_work_on_a_base_that_is_quantized_as_it_loads() {
    let precision = Precision { quantization: Some(Quantization::Q8_0), ..EXACT };
    for name in ["dora", "dora-tables", "saved-linear", "tied-tokens"] {
        let fixture = Fixture::read(&format!("adapters/{name}"));
        let model = fixture.start(Cpu, precision);
        let error = fixture.mean_error(&model.engine, Some(model.adapter(&fixture)));
        assert!(error < 0.05, "{name}: logprobs are off by {error} on average");
    }
}

#[test]
fn other_weights_reuse_no_keys_but_the_same_weights_loaded_again_do() {
    let (lora, dora) = (Fixture::read("adapters/lora"), Fixture::read("adapters/dora"));
    let model = lora.start(Cpu, EXACT);
    assert_eq!(lora.cases[1].prompt, dora.cases[1].prompt);
    let cached = [&lora, &dora, &lora].map(|fixture| {
        let case = &fixture.cases[1];
        let request = EngineRequest { adapter: Some(model.adapter(fixture)), ..greedy(case) };
        let reply = run_together(&model.engine, [request]).remove(0);
        assert!(largest_error(&reply.logprobs, &case.logprobs) < 1e-3);
        reply.num_cached_tokens
    });
    assert_eq!(cached, [0, 0, 32]);
}

#[test]
fn a_draft_head_foresees_what_it_has_learnt_and_changes_no_output() {
    assert_draft_heads(Cpu);
}
