//! The same tokens and logprobs as transformers, however a request is scheduled.

use pavio_engine::{EngineOptions, EngineRequest};
use pavio_kernels::{DType, DeviceChoice, Precision, Quantization, cpu::Isa};

use crate::{exact, run, support::*};

const MODELS: [&str; 3] = ["smollm2-135m", "tiny-llama", "tiny-qwen3"];

#[track_caller]
fn assert_same(replies: &[Reply], cases: &[Case], model: &str) {
    assert_eq!(replies.len(), cases.len());
    for (reply, case) in replies.iter().zip(cases) {
        assert_eq!(reply.tokens, case.tokens, "{model}");
        let error = largest_error(&reply.logprobs, &case.logprobs);
        assert!(error < 5e-4, "{model}: a logprob is off by {error}");
    }
}

#[test]
fn f32_matches_alone_batched_and_after_a_cache_hit() {
    for model in MODELS {
        let (engine, cases) = (exact(model, OPTIONS), cases(model));
        let in_scope = |case, scope| EngineRequest { cache_scope: vec![scope], ..greedy(case) };

        let alone: Vec<_> =
            (0..).zip(&cases).map(|(scope, case)| run(&engine, in_scope(case, scope))).collect();
        assert_same(&alone, &cases, model);
        assert!(alone.iter().all(|reply| reply.num_cached_tokens == 0), "scopes share nothing");

        let batched = run_together(&engine, (100..).zip(&cases).map(|(scope, case)| in_scope(case, scope)));
        assert_eq!(batched, alone, "{model}: company changes no bit");

        let cached = run_together(&engine, (0..).zip(&cases).map(|(scope, case)| in_scope(case, scope)));
        assert_same(&cached, &cases, model);
        for (reply, case) in cached.iter().zip(&cases) {
            assert_eq!(reply.num_cached_tokens, (case.prompt.len() - 1) / 16 * 16);
        }
    }
}

#[test]
fn f32_matches_after_preemption() {
    for model in MODELS {
        let (engine, cases) = (exact(model, EngineOptions { num_blocks: 8, ..OPTIONS }), cases(model));
        let twice = || cases.iter().chain(&cases).zip(0..);
        let replies = run_together(
            &engine,
            twice().map(|(case, scope)| EngineRequest { cache_scope: vec![scope], ..greedy(case) }),
        );
        replies.chunks(cases.len()).for_each(|replies| assert_same(replies, &cases, model));
        assert!(engine.stats().num_preemptions > 0, "{model}: the pool must be small enough to run out");
    }
}

#[test]
fn generated_blocks_serve_the_next_turn_until_the_cache_is_cleared() {
    let (engine, case) = (exact("tiny-qwen3", OPTIONS), cases("tiny-qwen3").remove(2));
    run(&engine, greedy(&case));
    let prompt = [&case.prompt, &case.tokens[..14]].concat();
    let reply = run(&engine, EngineRequest { prompt, max_tokens: 6, ..greedy(&case) });
    assert_eq!((reply.num_cached_tokens, &reply.tokens[..]), (48, &case.tokens[14..]));

    engine.clear_cache();
    let cached =
        [(); 2].map(|()| run(&engine, greedy(&case))).map(|reply| (reply.num_cached_tokens, reply.tokens));
    assert_eq!(cached, [(0, case.tokens.clone()), (32, case.tokens.clone())]);
}

#[test]
fn each_precision_scores_a_text_like_transformers() {
    let cases = cases("smollm2-135m");
    // BF16 instructions round each product's inputs too. transformers does that in bf16, and is then off by 0.377 at
    // most and 0.044 on average (`scripts/reference/rounding.py`). We must stay within half of that.
    let (bf16_most, bf16_mean) = if Isa::best().rounds_to_bf16() { (0.15, 0.022) } else { (0.05, 0.005) };
    for (dtype, quantization, most, mean) in [
        (DType::F32, None, 5e-4, 1e-4),
        (DType::BF16, None, bf16_most, bf16_mean),
        (DType::F16, None, 0.05, 0.005),
        // What the same script gives with weights and inputs rounded by llama.cpp's package.
        (DType::BF16, Some(Quantization::Q8_0), 1.053, 0.11),
    ] {
        let precision = Precision { dtype, quantization, has_int8_cache: false };
        let engine = start("smollm2-135m", DeviceChoice::Cpu, precision, OPTIONS);
        for (reply, case) in run_together(&engine, cases.iter().map(scoring)).iter().zip(&cases) {
            let expected = [&case.prompt_logprobs[..], &case.logprobs].concat();
            let largest = largest_error(&reply.prompt_logprobs, &expected);
            let errors =
                reply.prompt_logprobs.iter().zip(&expected).map(|(got, it)| (got.logprob - it).abs());
            let average = errors.sum::<f32>() / expected.len() as f32;
            println!("{precision}: logprobs are off by {average} on average and {largest} at most");
            assert!(largest < most && average < mean && reply.tokens.is_empty(), "{precision}");
        }
    }
}
