//! Whole models on CUDA, against the references that the CPU is held to: transformers and PEFT in f32. These tests
//! need a card, or a simulator of one.

#[allow(dead_code)]
#[path = "families/fixtures.rs"]
mod fixtures;
#[allow(dead_code)]
#[path = "engine/support.rs"]
mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::DType;
use fixtures::{EXACT, Fixture, assert_adapters, assert_blocks, assert_draft_heads, assert_family};
use pavio_engine::{
    ChoiceRules, Engine, EngineOptions, EngineRequest, SamplingParams, TokenConstraint, TokenId,
};
use pavio_kernels::{Backend, DeviceChoice, Precision, Quantization, check::hold_memory};
use support::{Case, OPTIONS, cases, greedy, largest_error, run_together, scoring, start};

const CARD: DeviceChoice = DeviceChoice::Cuda(0);
const BF16: Precision = Precision { dtype: DType::BF16, ..EXACT };
const F16: Precision = Precision { dtype: DType::F16, ..EXACT };
const Q8_0: Precision = Precision { quantization: Some(Quantization::Q8_0), ..BF16 };

/// Opening the card synchronises the device, which would break another test's capture.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Allows only the reference's tokens, so that a near tie cannot send the two texts apart. Logprobs ignore a mask.
struct Follow(Vec<TokenId>);

impl TokenConstraint for Follow {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let token = self.0.first().ok_or("past the reference's last token")?;
        let mut mask = vec![0; *token as usize / 32];
        mask.push(1 << (token % 32));
        Ok(Some(mask))
    }

    fn accept(&mut self, _: TokenId) -> Result<(), String> {
        self.0.remove(0);
        Ok(())
    }
}

fn following(case: &Case) -> EngineRequest {
    let choice = ChoiceRules { constraint: Some(Box::new(Follow(case.tokens.clone()))), stop_check: None };
    EngineRequest { choices: vec![choice], ..greedy(case) }
}

/// Runs the requests together, and gives the largest error in the logprobs of their cases' replies.
fn error_of<'a>(engine: &Engine, requests: impl IntoIterator<Item = (&'a Case, EngineRequest)>) -> f32 {
    error_without_ties(engine, false, requests)
}

/// Where a router's logits nearly tie, rounding chooses another expert, and that token's logprob jumps. In
/// `families/qwen3-moe` two lie 0.005 apart, and transformers moves by 0.229 when it takes the other. So with experts,
/// this leaves out the worst eighth of the tokens.
fn error_without_ties<'a>(
    engine: &Engine,
    has_experts: bool,
    requests: impl IntoIterator<Item = (&'a Case, EngineRequest)>,
) -> f32 {
    let (cases, requests): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
    let mut errors = Vec::new();
    for (case, reply) in cases.into_iter().zip(run_together(engine, requests)) {
        assert_eq!(
            (&reply.tokens, reply.logprobs.len()),
            (&case.tokens, case.logprobs.len()),
            "{:?}",
            reply.end
        );
        errors.extend(reply.logprobs.iter().zip(&case.logprobs).map(|(got, it)| (got.logprob - it).abs()));
    }
    assert!(errors.iter().all(|error| error.is_finite()));
    errors.sort_by(|a, b| b.total_cmp(a));
    errors[if has_experts { errors.len() / 8 } else { 0 }]
}

fn assert_within(bound: f32, name: &str, engine: Engine, has_experts: bool, cases: &[Case]) {
    let engine = engine.without_speculation();
    let error = error_without_ties(&engine, has_experts, cases.iter().map(|case| (case, following(case))));
    println!("{name}: logprobs are off by at most {error}");
    assert!(error <= bound, "{name} is off by {error}");
    // Only a few steps hold a prompt or are the first of their bucket.
    assert!(engine.stats().num_graph_replays as usize >= cases[0].tokens.len() / 2, "{:?}", engine.stats());
}

#[test]
fn smollm2_in_bf16_stays_close_to_transformers() {
    let (_turn, model) = (take_turn(), "smollm2-135m");
    assert_within(0.15, "SmolLM2-135M in bf16", start(model, CARD, BF16, OPTIONS), false, &cases(model));
}

#[test]
fn smollm2_with_an_8_bit_cache_has_the_perplexity_that_transformers_has_with_one() {
    /// From `scripts/reference/rounding.py`. With a cache in f32 it is 16.119.
    const EXPECTED: f32 = 15.850;
    let (_turn, cases) = (take_turn(), cases("smollm2-135m"));
    let engine = start("smollm2-135m", CARD, Precision { has_int8_cache: true, ..EXACT }, OPTIONS);
    let replies = run_together(&engine, cases.iter().map(scoring));
    let logprobs: Vec<_> = replies.iter().flat_map(|it| &it.prompt_logprobs).map(|it| it.logprob).collect();
    let perplexity = (-logprobs.iter().sum::<f32>() / logprobs.len() as f32).exp();
    println!("With an 8-bit cache the perplexity of {} tokens is {perplexity}", logprobs.len());
    assert!((perplexity / EXPECTED - 1.0).abs() < 0.01);
}

#[test]
fn quantized_weights_and_an_8_bit_cache_stay_close() {
    let _turn = take_turn();
    for model in ["tiny-llama", "tiny-qwen3"] {
        for (name, precision) in
            [("in Q8_0", Q8_0), ("with an 8-bit cache", Precision { has_int8_cache: true, ..BF16 })]
        {
            assert_within(
                0.15,
                &format!("{model} {name}"),
                start(model, CARD, precision, OPTIONS),
                false,
                &cases(model),
            );
        }
    }
}

fn families() -> impl Iterator<Item = Fixture> {
    let (families, mut files) = (Fixture::all_in("families"), Fixture::all_in("gguf"));
    files.retain(|file| !file.name.starts_with("gguf/blocks"));
    assert!(families.len() > 20 && files.len() > 5);
    ["tiny-llama", "tiny-qwen3"].map(Fixture::read).into_iter().chain(families).chain(files)
}

#[test]
fn every_family_and_gguf_file_is_exact_in_f32() {
    let _turn = take_turn();
    families().for_each(|fixture| assert_family(&fixture, CARD));
}

#[test]
fn every_block_format_matches_its_dequantized_weights_with_and_without_dora() {
    let _turn = take_turn();
    // The reference rounds its inputs to 8 bits as the CPU does, and the card does not.
    assert_blocks(CARD, 0.05);
}

/// Only these formats use the tensor cores.
#[test]
fn every_family_and_gguf_file_stays_close_in_16_bits() {
    let _turn = take_turn();
    for fixture in families() {
        for (bound, precision) in [(0.15, BF16), (0.02, F16)] {
            let name = format!("{} in {precision}", fixture.name);
            let model = fixture.start(CARD, precision);
            assert_within(bound, &name, model.engine, model.config.mixture.is_some(), &fixture.cases);
        }
    }
}

#[test]
fn every_adapter_is_exact_in_f32() {
    let _turn = take_turn();
    assert_eq!(assert_adapters(CARD), Fixture::all_in("adapters").len());
}

/// Each base serves all its adapters in one batch.
#[test]
fn every_adapter_stays_close_in_16_and_8_bits() {
    let (_turn, adapters) = (take_turn(), Fixture::all_in("adapters"));
    let mut bases: Vec<_> = adapters.iter().map(|adapter| &adapter.model).collect();
    bases.sort();
    bases.dedup();
    for base in bases {
        let own: Vec<_> = adapters.iter().filter(|adapter| adapter.model == *base).collect();
        // By `scripts/reference/rounding.py`, PEFT's own bf16 is off by 0.217 on Phi-3's. Q8_0 alone takes it off by
        // 1.008 on the small Gemma 4's and by up to 0.219 on the others, and here its activations are bf16 as well.
        let in_bf16 = if base == "families/phi3" { 0.217 } else { 0.15 };
        let in_q8_0 = if base == "families/gemma4-small" { 1.008 } else { 0.219 };
        for (bound, precision) in [(in_bf16, BF16), (0.02, F16), (in_q8_0 + in_bf16, Q8_0)] {
            let model = own[0].start(CARD, precision);
            let requests = own.iter().flat_map(|fixture| {
                let adapter = Some(model.adapter(fixture));
                fixture
                    .cases
                    .iter()
                    .map(move |case| (case, EngineRequest { adapter: adapter.clone(), ..following(case) }))
            });
            let error = error_without_ties(&model.engine, model.config.mixture.is_some(), requests);
            println!("{} adapters of {base} in {precision}: logprobs are off by at most {error}", own.len());
            assert!(error <= bound, "an adapter of {base} in {precision} is off by {error}");
        }
    }
}

/// The steps overlap. The second time, each reply is drafted from the first.
#[test]
fn overlapped_steps_and_drafts_give_the_tokens_of_the_cpu() {
    let _turn = take_turn();
    ["tiny-qwen3", "families/qwen3.5"].into_iter().for_each(assert_tokens_of_the_cpu);
}

fn assert_tokens_of_the_cpu(model: &str) {
    let cases = cases("tiny-qwen3");
    let generate = |engine: &Engine| {
        let requests = cases.iter().zip(0..).map(|(case, seed)| {
            let temperature = if seed == 0 { 0.0 } else { 0.8 };
            let sampling = SamplingParams { temperature, frequency_penalty: 0.3, seed, ..Default::default() };
            EngineRequest { sampling, logprobs: None, max_tokens: 60 - 5 * seed as usize, ..greedy(case) }
        });
        run_together(engine, requests).into_iter().map(|reply| reply.tokens).collect::<Vec<_>>()
    };
    let expected = generate(&start(model, DeviceChoice::Cpu, EXACT, OPTIONS).without_speculation());
    let engine = start(model, CARD, EXACT, OPTIONS);
    assert_eq!(generate(&engine), expected);
    let first = engine.stats();
    assert_eq!(generate(&engine), expected);
    let both = engine.stats();
    assert!(first.num_graph_replays > 30 && both.num_accepted_draft_tokens > 100, "{first:?}, {both:?}");
    assert!(both.num_graph_replays > first.num_graph_replays, "{first:?}, {both:?}");
}

/// Adapters of every kind, with full steps, logprobs and masks.
#[test]
fn a_card_with_no_memory_left_serves_every_request_and_refuses_the_next_adapter() {
    let (_turn, mut adapters) = (take_turn(), Fixture::all_in("adapters"));
    adapters.retain(|adapter| adapter.model == "families/qwen2");
    assert!(adapters.len() > 3);
    let gpu = Backend::open(CARD, Some(1)).unwrap();
    let model = adapters[0].start(CARD, EXACT);
    let loaded: Vec<_> = adapters.iter().map(|fixture| model.adapter(fixture)).collect();
    // A driver hands out memory in pages of 2 MiB, and keeps a few.
    let _held = hold_memory(&gpu, 16 << 20).unwrap();
    let free_bytes = gpu.free_memory().unwrap();

    let refusal =
        model.engine.load_adapter(model.read_adapter(&adapters[0]).unwrap()).err().unwrap().to_string();
    assert!(refusal.contains("unload another"), "{refusal}");
    let requests = adapters.iter().zip(&loaded).flat_map(|(fixture, adapter)| {
        let request =
            |case| EngineRequest { adapter: Some(adapter.clone()), prompt_logprobs: true, ..following(case) };
        fixture.cases.iter().map(move |case| (case, request(case)))
    });
    assert!(error_of(&model.engine, requests) < 0.001);
    assert_eq!(gpu.free_memory().unwrap(), free_bytes);
}

#[test]
fn evicted_blocks_come_back_from_the_host_until_they_are_erased() {
    let _turn = take_turn();
    let (model, options) = ("tiny-llama", EngineOptions { num_blocks: 8, num_host_blocks: 32, ..OPTIONS });
    let (engine, cases) = (start(model, CARD, EXACT, options), cases(model));
    let case = cases.iter().max_by_key(|case| case.prompt.len()).unwrap();
    let after_others = || {
        for token in 1..3 {
            run_together(
                &engine,
                [EngineRequest { prompt: vec![token; 112], max_tokens: 1, ..greedy(case) }],
            );
        }
        run_together(&engine, [greedy(case)]).remove(0)
    };
    assert_eq!(after_others().num_cached_tokens, 0);
    let restored = after_others();
    assert!(restored.num_cached_tokens >= 32 && restored.num_cached_tokens + 16 >= case.prompt.len());
    assert!(largest_error(&restored.logprobs, &case.logprobs) < 1e-3);
    engine.clear_cache();
    assert_eq!(after_others().num_cached_tokens, 0);
}

#[test]
fn a_draft_head_foresees_what_it_has_learnt_and_changes_no_output() {
    let _turn = take_turn();
    assert_draft_heads(CARD);
}
