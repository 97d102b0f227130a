//! Drafts, forced tokens and overlapping steps save time, and change no output.

use pavio_engine::{
    ChoiceRules, Engine, EngineOptions, EngineRequest, FinishReason, Pace, SamplingParams, Stats, StopCheck,
    TokenConstraint, TokenId,
};
use pavio_kernels::{DType, DeviceChoice, Precision, Quantization};

use crate::{EXACT, exact, run, support::*};

const MODEL: &str = "tiny-qwen3";
const STOP: TokenId = 199;

/// Like a JSON object's keys and values: in each round of 9 tokens, 4 are fixed and the rest are free but for their
/// parity, which follows from all the tokens before.
struct Grammar {
    tokens: Vec<TokenId>,
    tells_forced: bool,
}

impl Grammar {
    fn fixed(position: usize) -> Option<TokenId> {
        if position >= 47 { Some(STOP) } else { [11, 12, 13, 14].get(position % 9).copied() }
    }
}

impl TokenConstraint for Grammar {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mut mask = vec![0; 7];
        match Self::fixed(self.tokens.len()) {
            Some(token) => mask[token as usize / 32] = 1 << (token % 32),
            None => mask[..6].fill(0x5555_5555 << (self.tokens.iter().sum::<u32>() / 2 % 2)),
        }
        Ok(Some(mask))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        assert_eq!(self.allowed()?.unwrap()[token as usize / 32] >> (token % 32) & 1, 1);
        self.tokens.push(token);
        Ok(())
    }

    fn forced(&mut self) -> Result<Vec<TokenId>, String> {
        Ok((self.tokens.len()..48).map_while(Self::fixed).filter(|_| self.tells_forced).collect())
    }
}

struct StopAfter(usize);

impl StopCheck for StopAfter {
    fn stops_after(&mut self, _: TokenId) -> bool {
        self.0 -= 1;
        self.0 == 0
    }
}

fn with_grammar(case: &Case, tells_forced: bool) -> EngineRequest {
    let constraint = Some(Box::new(Grammar { tokens: Vec::new(), tells_forced }) as _);
    let choices = vec![ChoiceRules { constraint, stop_check: None }];
    EngineRequest { choices, stop_tokens: vec![STOP], max_tokens: 50, logprobs: None, ..greedy(case) }
}

/// Every mix of greedy or seeded, penalties, a grammar and logprobs, ending in each of the three ways.
fn mixes(tells_forced: bool) -> Vec<EngineRequest> {
    let cases = cases(MODEL);
    let mix = |bits: usize| {
        let [is_seeded, is_penalised, has_grammar, has_logprobs, is_stopped] =
            [0, 1, 2, 3, 4].map(|bit| bits >> bit & 1 == 1);
        let case = &cases[bits % 3];
        let mut request = match has_grammar {
            true => with_grammar(case, tells_forced),
            false => EngineRequest { max_tokens: 41, ..greedy(case) },
        };
        request.logprobs = has_logprobs.then_some(2);
        request.choices[0].stop_check = is_stopped.then(|| Box::new(StopAfter(bits)) as _);
        if is_seeded {
            request.sampling = SamplingParams { top_p: 0.9, seed: bits as u64, ..SamplingParams::default() };
        }
        if is_penalised {
            let sampling = &mut request.sampling;
            (sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty) =
                (0.3, 0.2, 1.2);
        }
        request
    };
    (0..32).map(mix).collect()
}

fn outputs(replies: Vec<Reply>) -> Vec<Reply> {
    replies.into_iter().map(|reply| Reply { num_cached_tokens: 0, ..reply }).collect()
}

#[test]
fn outputs_are_those_of_one_token_a_step() {
    let bf16 = Precision { dtype: DType::BF16, ..EXACT };
    for precision in [EXACT, bf16, Precision { quantization: Some(Quantization::Q8_0), ..bf16 }] {
        assert_outputs_are_unchanged(MODEL, precision);
    }
}

#[test]
fn so_are_those_of_a_model_with_recurrent_states() {
    assert_outputs_are_unchanged("families/qwen3.5", EXACT);
}

fn assert_outputs_are_unchanged(model: &str, precision: Precision) {
    let plain = start(model, DeviceChoice::Cpu, precision, OPTIONS).without_speculation();
    let expected = outputs(run_together(&plain, mixes(false)));
    assert!(matches!(plain.stats(), Stats { num_draft_tokens: 0, num_forced_tokens: 0, .. }));
    for reason in [FinishReason::StopToken, FinishReason::StopCheck, FinishReason::Length] {
        assert!(expected.iter().any(|reply| reply.end == Some(Ok(reason))));
    }

    for (overlaps, speculates) in [(false, true), (true, true), (true, false)] {
        // The small pool preempts.
        for num_blocks in [64, 9] {
            let options = EngineOptions { num_blocks, ..OPTIONS };
            let decoder = load(model, DeviceChoice::Cpu, precision, options);
            let engine = Engine::start_at(Pace { cheap_rows: 96, overlaps }, decoder, options).unwrap();
            let engine = if speculates { engine } else { engine.without_speculation() };
            // Logprobs keep a whole step from overlapping, so those requests also run apart from the others.
            for (group, expected) in mixes(true).chunks_mut(8).zip(expected.chunks(8)) {
                assert_eq!(outputs(run_together(&engine, group.iter_mut().map(std::mem::take))), expected);
            }
            // By now the drafts come from the earlier outputs, of these same requests and of their variants.
            assert_eq!(outputs(run_together(&engine, mixes(true))), expected);
            assert_eq!(outputs(mixes(true).into_iter().map(|it| run(&engine, it)).collect()), expected);

            let stats = engine.stats();
            assert!(
                stats.num_forced_tokens > 0 && (stats.num_preemptions > 0) == (num_blocks == 9),
                "{stats:?}"
            );
            let num_rejected = stats.num_draft_tokens - stats.num_accepted_draft_tokens;
            assert!(
                !speculates || (stats.num_accepted_draft_tokens > 1000 && num_rejected > 50),
                "{stats:?}"
            );
            assert_eq!(stats.num_used_blocks, 0);
        }
    }
}

pub fn num_steps(engine: &Engine, request: EngineRequest) -> u64 {
    let before = engine.stats().num_steps;
    run(engine, request);
    engine.stats().num_steps - before
}

#[test]
fn forced_tokens_take_no_steps_even_with_logprobs() {
    let (engine, case) = (exact(MODEL, OPTIONS).without_speculation(), cases(MODEL).remove(0));
    assert_eq!(num_steps(&engine, with_grammar(&case, false)), 48);
    assert_eq!(num_steps(&engine, with_grammar(&case, true)), 25, "one for each free token");
    // The last forced tokens then need their logits.
    assert_eq!(num_steps(&engine, EngineRequest { logprobs: Some(0), ..with_grammar(&case, true) }), 26);
}

#[test]
fn earlier_outputs_serve_their_own_scope_until_the_cache_is_cleared() {
    let (engine, case) = (exact(MODEL, OPTIONS), cases(MODEL).remove(1));
    let request = |scope| EngineRequest {
        sampling: SamplingParams { temperature: 2.0, ..SamplingParams::default() },
        max_tokens: 60,
        cache_scope: vec![scope],
        ..greedy(&case)
    };
    let first = num_steps(&engine, request(0));
    assert!(first > 50 && num_steps(&engine, request(0)) < 15);
    assert_eq!(num_steps(&engine, request(1)), first, "another scope learns nothing");

    // One that is in the engine while the cache is cleared leaves nothing either.
    let during = engine.submit(request(0)).unwrap();
    engine.clear_cache();
    collect(during);
    assert_eq!([0, 1].map(|scope| num_steps(&engine, request(scope))), [first; 2]);
}

#[test]
fn a_real_model_that_copies_from_its_prompt_takes_few_steps() {
    let (engine, case) = (exact("smollm2-135m", OPTIONS), cases("smollm2-135m").remove(1));
    let text = [&case.prompt[..], &case.tokens].concat();
    let text = &text[text.len() - 24..];
    let request =
        || EngineRequest { prompt: [text, text, &text[..2]].concat(), max_tokens: 20, ..greedy(&case) };
    let reply = run(&engine, request());
    assert!(engine.stats().num_steps <= 8, "{:?}", engine.stats());
    assert_eq!(outputs(vec![reply]), outputs(vec![run(&engine.without_speculation(), request())]));
}

#[test]
fn prompts_and_cache_hits_are_counted_once_for_each_request() {
    let (engine, case) = (exact(MODEL, OPTIONS), cases(MODEL).remove(2));
    for _ in 0..2 {
        let choices = (0..3).map(|_| ChoiceRules::default()).collect();
        collect(engine.submit(EngineRequest { choices, ..greedy(&case) }).unwrap());
    }
    let Stats { num_prompt_tokens, num_cached_tokens, num_generated_tokens, .. } = engine.stats();
    let expected = [2 * case.prompt.len(), 32, 6 * case.tokens.len()].map(|count| count as u64);
    assert_eq!([num_prompt_tokens, num_cached_tokens, num_generated_tokens], expected);
}

struct Awaits(bool);

impl TokenConstraint for Awaits {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(None)
    }

    fn accept(&mut self, _: TokenId) -> Result<(), String> {
        Ok(())
    }

    fn awaits_result(&self) -> bool {
        self.0
    }
}

#[test]
fn a_reply_that_calls_a_tool_keeps_its_conversation_in_the_cache() {
    let case = cases(MODEL).remove(0);
    let num_cached = |awaits| {
        let engine = exact(MODEL, EngineOptions { num_blocks: 8, ..OPTIONS });
        let turn = |token, awaits| {
            let choices = vec![ChoiceRules { constraint: Some(Box::new(Awaits(awaits))), stop_check: None }];
            run(&engine, EngineRequest { prompt: vec![token; 49], choices, max_tokens: 2, ..greedy(&case) })
        };
        turn(1, awaits);
        (2..6).for_each(|token| _ = turn(token, false));
        turn(1, false).num_cached_tokens
    };
    assert_eq!([true, false].map(num_cached), [48, 0]);
}
