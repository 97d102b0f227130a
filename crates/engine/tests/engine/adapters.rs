//! What the engine does around adapters. `tests/families` checks their arithmetic.

use std::sync::Arc;

use pavio_engine::{Adapter, ChoiceRules, Engine, EngineOptions, EngineRequest, Pace, SamplingParams};
use pavio_kernels::{DeviceChoice, StepLimits};
use pavio_model::{AdapterConfig, AdapterWeights, Source};

use crate::{EXACT, exact, lifecycle::Gate, run, shortcuts::num_steps, support::*};

const BASE: &str = "families/qwen2";

fn adapter(engine: &Engine, name: &str) -> Arc<Adapter> {
    let source = Source::find(fixtures().join(BASE).to_str().unwrap()).unwrap();
    let checkpoint = source.checkpoint().unwrap();
    let config = source.config().unwrap().fitted_to(&checkpoint).unwrap();
    let settings = AdapterConfig::read(&fixtures().join(name)).unwrap();
    engine.load_adapter(AdapterWeights::read(&settings, &config, &checkpoint).unwrap()).unwrap()
}

#[test]
fn a_mixed_batch_gives_pefts_tokens_with_overlapping_steps_and_with_drafts() {
    let decoder = load(BASE, DeviceChoice::Cpu, EXACT, OPTIONS);
    let engine = Engine::start_at(Pace { cheap_rows: 96, overlaps: true }, decoder, OPTIONS).unwrap();
    let models = ["adapters/lora", BASE, "adapters/rslora", "adapters/lora"];
    let models = models.map(|name| (cases(name).remove(0), (name != BASE).then(|| adapter(&engine, name))));
    for engine in [&engine.clone().without_speculation(), &engine, &engine] {
        let requests = models.iter().map(|(case, adapter)| EngineRequest {
            adapter: adapter.clone(),
            logprobs: None,
            ..greedy(case)
        });
        for (reply, (case, _)) in run_together(engine, requests).iter().zip(&models) {
            assert_eq!(reply.tokens, case.tokens);
        }
    }
    assert!(engine.stats().num_accepted_draft_tokens > 8);
}

#[test]
fn earlier_outputs_serve_only_the_same_weights() {
    let case = cases(BASE).remove(0);
    let drafts = |names: &[&str]| {
        let engine = exact(BASE, OPTIONS);
        let mut last = (0, 0);
        for name in names {
            let sampling = SamplingParams { temperature: 2.0, ..SamplingParams::default() };
            let request = EngineRequest {
                adapter: Some(adapter(&engine, name)),
                sampling,
                max_tokens: 60,
                ..greedy(&case)
            };
            let before = engine.stats().num_draft_tokens;
            last = (num_steps(&engine, request), engine.stats().num_draft_tokens - before);
        }
        last
    };
    assert_eq!(drafts(&["adapters/rslora", "adapters/lora"]), drafts(&["adapters/lora"]));
    assert!(drafts(&["adapters/lora", "adapters/lora"]).0 < 15);
}

#[test]
fn an_adapter_is_reported_while_it_is_used_and_freed_after_its_last_request() {
    let limits = StepLimits { max_sequences: 1, ..OPTIONS.limits };
    let engine = exact(BASE, EngineOptions { limits, ..OPTIONS }).without_speculation();
    let case = cases("adapters/lora").remove(0);
    let adapters = ["adapters/rslora", "adapters/lora"].map(|name| adapter(&engine, name));
    let (hashes, weak) =
        (adapters.each_ref().map(|it| vec![it.hash()]), adapters.each_ref().map(Arc::downgrade));

    let ([running, waiting], (gate, at_gate, open)) = (adapters.map(Some), Gate::new());
    let choices = vec![ChoiceRules { constraint: None, stop_check: Some(gate) }];
    let _gated = engine.submit(EngineRequest { adapter: running, choices, ..greedy(&case) }).unwrap();
    at_gate.recv().unwrap();
    let queued = engine.submit(EngineRequest { adapter: waiting, ..greedy(&case) }).unwrap();
    open.send(()).unwrap();
    at_gate.recv().unwrap();
    let stats = engine.stats();
    assert_eq!([stats.running_adapters, stats.waiting_adapters], hashes);

    drop(open);
    // This one loads while the queued request runs.
    let _third = adapter(&engine, "adapters/dora");
    assert_eq!(collect(queued)[0].tokens, case.tokens);
    run(&engine, greedy(&case));
    assert!(weak.iter().all(|adapter| adapter.strong_count() == 0));
}
