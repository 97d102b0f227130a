//! Refusal, the queue, cancellation and failure.

use std::sync::mpsc::{Receiver, Sender, channel};

use pavio_engine::{
    ChoiceRules, Engine, EngineOptions, EngineRequest, FinishReason, StopCheck, SubmitError, TokenId,
};
use pavio_kernels::{DeviceChoice, StepLimits};

use crate::{EXACT, exact, run, support::*};

#[test]
fn bad_requests_are_refused_and_long_replies_clamped() {
    let (engine, case) = (exact("tiny-llama", OPTIONS), cases("tiny-llama").remove(0));
    let refusal = |prompt| engine.submit(EngineRequest { prompt, ..greedy(&case) }).err();
    assert_eq!(refusal(vec![]), Some(SubmitError::EmptyPrompt));
    assert_eq!(
        refusal(vec![1; 128]),
        Some(SubmitError::PromptTooLong { prompt_tokens: 128, max_context: 128 })
    );
    assert_eq!(refusal(vec![1, 200]), Some(SubmitError::UnknownPromptToken { id: 200, vocab_size: 200 }));
    let reply = run(&engine, EngineRequest { prompt: vec![1; 125], max_tokens: usize::MAX, ..greedy(&case) });
    assert_eq!((reply.tokens.len(), reply.end), (3, Some(Ok(FinishReason::Length))));
}

#[tokio::test]
async fn a_device_error_fails_every_request_and_is_reported() {
    // The decoder has positions for less than the engine's context, so a step past them fails in the kernels.
    let short = EngineOptions { limits: StepLimits { max_context: 16, ..OPTIONS.limits }, ..OPTIONS };
    let options = EngineOptions { limits: StepLimits { max_sequences: 2, ..OPTIONS.limits }, ..OPTIONS };
    let engine = Engine::start(load("tiny-llama", DeviceChoice::Cpu, EXACT, short), options).unwrap();
    let case = cases("tiny-llama").remove(0);
    let choices = (0..3).map(|_| ChoiceRules::default()).collect();
    let events = engine.submit(EngineRequest { choices, ..greedy(&case) }).unwrap();

    let cause = engine.failure().await;
    assert!(cause.starts_with("the device failed: ") && !engine.is_alive(), "{cause}");
    assert_eq!(engine.submit(greedy(&case)).err(), Some(SubmitError::Stopped));
    let replies = tokio::task::spawn_blocking(|| collect(events)).await.unwrap();
    assert_eq!(replies.into_iter().map(|reply| reply.end).collect::<Vec<_>>(), vec![Some(Err(cause)); 3]);
}

/// Holds the engine thread at each token until the test lets it go on.
pub struct Gate {
    reached: Sender<()>,
    go_on: Receiver<()>,
}

impl Gate {
    /// With the ends that tell of each token, and let it pass.
    pub fn new() -> (Box<Self>, Receiver<()>, Sender<()>) {
        let ((reached, at_gate), (open, go_on)) = (channel(), channel());
        (Box::new(Self { reached, go_on }), at_gate, open)
    }
}

impl StopCheck for Gate {
    fn stops_after(&mut self, _: TokenId) -> bool {
        self.reached.send(()).unwrap();
        self.go_on.recv().is_err()
    }
}

#[test]
fn leaving_stops_the_work_whether_queued_in_prefill_or_in_decode() {
    let limits = StepLimits { max_tokens: 64, max_sequences: 3, ..OPTIONS.limits };
    // So that the gate stops each step.
    let engine = exact("tiny-llama", EngineOptions { limits, max_queue: 3, ..OPTIONS }).without_speculation();
    let cases = cases("tiny-llama");
    let (gate, at_gate, open) = Gate::new();
    let choices = vec![ChoiceRules { constraint: None, stop_check: Some(gate) }];
    let gated = engine.submit(EngineRequest { choices, ..greedy(&cases[0]) }).unwrap();
    let step = || {
        open.send(()).unwrap();
        at_gate.recv().unwrap();
        let stats = engine.stats();
        (stats.num_running, stats.num_waiting, stats.num_used_blocks)
    };
    at_gate.recv().unwrap();

    let [decoding, prefilling, queued] = [0, 3, 2].map(|case| engine.submit(greedy(&cases[case])).unwrap());
    assert_eq!(engine.submit(greedy(&cases[0])).err(), Some(SubmitError::QueueFull { max_queue: 3 }));
    assert_eq!(step(), (3, 1, 1 + 1 + 5));
    drop(queued);
    assert_eq!(step(), (3, 0, 1 + 1 + 5));
    drop(prefilling);
    assert_eq!(step(), (2, 0, 1 + 1));
    drop(decoding);
    assert_eq!(step(), (1, 0, 1));

    drop(open);
    assert_eq!(collect(gated)[0].end, Some(Ok(FinishReason::StopCheck)));
    assert_eq!(
        run_together(&engine, (0..3).map(|_| greedy(&cases[0]))).len(),
        3,
        "every queue place came back"
    );
}
