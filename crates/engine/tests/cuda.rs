//! Whole models on CUDA against transformers in f32. These tests need a card, or a simulator of one.

#[allow(dead_code)]
#[path = "engine/support.rs"]
mod support;

use std::sync::{Mutex, PoisonError};

use candle_core::DType;
use pavio_engine::{Choice, Request, TokenConstraint, TokenId};
use pavio_kernels::{DeviceChoice, Precision, Quantization};
use support::{Case, OPTIONS, Reply, cases, greedy, largest_error, run_together, start};

const BF16: Precision = Precision { dtype: DType::BF16, quantization: None, has_int8_cache: false };

/// Allows only transformers' tokens, so that a near tie cannot send the two texts apart. Logprobs ignore a mask.
struct Follow(std::vec::IntoIter<TokenId>);

impl TokenConstraint for Follow {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let token = self.0.next().ok_or("past the reference's last token")?;
        let mut mask = vec![0; token as usize / 32];
        mask.push(1 << (token % 32));
        Ok(Some(mask))
    }

    fn accept(&mut self, _: TokenId) -> Result<(), String> {
        Ok(())
    }
}

fn following(case: &Case) -> Request {
    let choice =
        Choice { constraint: Some(Box::new(Follow(case.tokens.clone().into_iter()))), stop_check: None };
    Request { choices: vec![choice], ..greedy(case) }
}

/// Runs the requests together, and checks that they decoded through graphs.
fn run(model: &str, precision: Precision, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
    // Opening the card synchronises the device, which would break another test's capture.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let engine = start(model, DeviceChoice::Cuda(0), precision, OPTIONS);
    let replies = run_together(&engine, requests);
    // Every case has 20 tokens or more, and only a few steps hold a prompt or are the first of their bucket.
    assert!(engine.stats().num_graph_replays >= 10, "{:?}", engine.stats());
    replies
}

fn assert_within(bound: f32, model: &str, precision: Precision) {
    let cases = cases(model);
    let mut largest = 0.0_f32;
    for (case, reply) in cases.iter().zip(run(model, precision, cases.iter().map(following))) {
        assert_eq!(reply.tokens, case.tokens, "{:?}", reply.end);
        let error = largest_error(&reply.logprobs, &case.logprobs);
        assert!(error <= bound, "{model} in {precision} is off by {error}");
        largest = largest.max(error);
    }
    println!("{model} in {precision}: logprobs are off by at most {largest}");
}

#[test]
fn smollm2_in_bf16_stays_close_to_transformers() {
    assert_within(0.15, "smollm2-135m", BF16);
}

#[test]
fn both_families_stay_close_in_16_and_8_bits() {
    for model in ["tiny-llama", "tiny-qwen3"] {
        assert_within(0.15, model, BF16);
        assert_within(0.02, model, Precision { dtype: DType::F16, ..BF16 });
        assert_within(0.15, model, Precision { quantization: Some(Quantization::Q8_0), ..BF16 });
    }
}

#[test]
fn f32_gives_the_greedy_tokens_and_prompt_logprobs_of_transformers() {
    for model in ["tiny-llama", "tiny-qwen3"] {
        let cases = cases(model);
        let requests = cases.iter().map(|case| Request { prompt_logprobs: true, ..greedy(case) });
        for (case, reply) in cases.iter().zip(run(model, Precision { dtype: DType::F32, ..BF16 }, requests)) {
            assert_eq!(reply.tokens, case.tokens, "{model}");
            assert!(largest_error(&reply.logprobs, &case.logprobs) <= 1e-4, "{model}");
            assert!(largest_error(&reply.prompt_logprobs, &case.prompt_logprobs) <= 1e-4, "{model}");
        }
    }
}
