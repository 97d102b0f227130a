//! A choice whose mask is late holds up no other, and gets the tokens that it would have got anyway.

#[path = "engine/support.rs"]
#[expect(dead_code, reason = "it is shared with the other tests")]
mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pavio_engine::{ChoiceRules, Engine, EngineRequest, Pace, SamplingParams, TokenConstraint, TokenId};
use pavio_kernels::{DType, DeviceChoice, Precision};
use support::*;

const MODEL: &str = "tiny-qwen3";

/// Allows the tokens of a parity that follows from all before them, once `is_ready` says so.
struct Late {
    sum: TokenId,
    is_ready: Box<dyn FnMut() -> bool + Send>,
    was_ready: bool,
}

impl TokenConstraint for Late {
    fn is_ready(&mut self) -> bool {
        self.was_ready = (self.is_ready)();
        self.was_ready
    }

    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        assert!(self.was_ready);
        Ok(Some(vec![0x5555_5555 << (self.sum / 2 % 2); 6]))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.sum += token;
        Ok(())
    }
}

fn constrained(request: EngineRequest, is_ready: impl FnMut() -> bool + Send + 'static) -> EngineRequest {
    let constraint = Late { sum: 0, is_ready: Box::new(is_ready), was_ready: false };
    EngineRequest {
        choices: vec![ChoiceRules { constraint: Some(Box::new(constraint)), stop_check: None }],
        ..request
    }
}

fn engine(overlaps: bool) -> Engine {
    let precision = Precision { dtype: DType::F32, quantization: None, has_int8_cache: false };
    let decoder = load(MODEL, DeviceChoice::Cpu, precision, OPTIONS);
    Engine::start_at(Pace { cheap_rows: 96, overlaps }, decoder, OPTIONS).unwrap()
}

#[test]
fn lateness_changes_no_output() {
    let cases = cases(MODEL);
    let replies = |engine: &Engine, has_logprobs: bool, is_late: bool| {
        let request = |index: usize| {
            let sampling = SamplingParams { temperature: (index % 2) as f32, ..SamplingParams::default() };
            let (logprobs, prompt_logprobs) = (has_logprobs.then_some(2), has_logprobs && index < 3);
            let request = EngineRequest {
                sampling,
                max_tokens: 30,
                logprobs,
                prompt_logprobs,
                ..greedy(&cases[index % 3])
            };
            let mut num_asked = index;
            constrained(request, move || {
                num_asked += 1;
                !is_late || num_asked % 5 > 1
            })
        };
        let replies = run_together(engine, (0..6).map(request));
        Vec::from_iter(replies.into_iter().map(|reply| Reply { num_cached_tokens: 0, ..reply }))
    };
    for (overlaps, has_logprobs) in [(false, false), (false, true), (true, false), (true, true)] {
        let engine = engine(overlaps);
        let expected = replies(&engine, has_logprobs, false);
        assert!(expected.iter().all(|reply| reply.tokens.len() == 30));
        // These are also guessed from the first.
        assert_eq!(replies(&engine, has_logprobs, true), expected);
    }
}

#[test]
fn others_finish_while_a_mask_is_late() {
    let case = &cases(MODEL)[0];
    for overlaps in [false, true] {
        let (engine, is_ready) = (engine(overlaps), Arc::new(AtomicBool::new(false)));
        let plain = || EngineRequest { logprobs: None, ..greedy(case) };
        let late = engine.submit(constrained(plain(), {
            let is_ready = is_ready.clone();
            move || is_ready.load(Ordering::Relaxed)
        }));
        assert_eq!(run_together(&engine, [plain()])[0].tokens, case.tokens);
        is_ready.store(true, Ordering::Relaxed);
        assert_eq!(collect(late.unwrap())[0].tokens.len(), case.tokens.len());
    }
}
