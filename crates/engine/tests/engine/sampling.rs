//! Seeds, penalties, bias and constraints, through the whole engine.

use std::collections::HashSet;

use pavio_engine::{
    ChoiceRules, EngineOptions, EngineRequest, FinishReason, SamplingParams, TokenConstraint, TokenId,
};

use crate::{exact, run, support::*};

fn with(case: &Case, change: impl FnOnce(&mut SamplingParams)) -> EngineRequest {
    let mut request = greedy(case);
    change(&mut request.sampling);
    request
}

#[test]
fn a_seed_repeats_under_load_and_choices_differ() {
    let (engine, cases) =
        (exact("tiny-llama", EngineOptions { num_blocks: 8, ..OPTIONS }), cases("tiny-llama"));
    let seeded = |seed, n| EngineRequest {
        choices: (0..n).map(|_| ChoiceRules::default()).collect(),
        ..with(&cases[2], |sampling| (sampling.temperature, sampling.seed) = (1.0, seed))
    };
    let tokens = |events| collect(events).into_iter().map(|reply| reply.tokens).collect::<Vec<_>>();
    let alone = tokens(engine.submit(seeded(7, 3)).unwrap());
    let [other_seed, again] =
        [seeded(8, 5), seeded(7, 4)].map(|request| engine.submit(request).unwrap()).map(tokens);
    assert_eq!(alone, again[..3]);
    assert_eq!(again.iter().chain(&other_seed).collect::<HashSet<_>>().len(), 9);
}

#[test]
fn penalties_and_bias_choose_what_their_formulas_say() {
    let (engine, case) = (exact("tiny-qwen3", OPTIONS), cases("tiny-qwen3").remove(2));
    let request = with(&case, |sampling| {
        (sampling.frequency_penalty, sampling.presence_penalty) = (0.7, -1.5);
        sampling.logit_bias = vec![(5, 2.5), (case.tokens[0], -100.0)];
    });
    let reply = run(&engine, EngineRequest { max_tokens: 60, ..request });
    for (at, logprobs) in reply.logprobs.iter().enumerate() {
        // Logprobs are from before the bias, so forcing each of the 200 tokens gives the whole distribution.
        let with_logprob = |id| {
            let forcing = with(&case, |sampling| sampling.logit_bias = vec![(id, 100.0)]);
            let prompt = [&case.prompt, &reply.tokens[..at]].concat();
            let forced = run(&engine, EngineRequest { prompt, max_tokens: 1, ..forcing });
            (forced.tokens[0], forced.logprobs[0].logprob)
        };
        let score = |&(id, logprob): &(TokenId, f32)| {
            let count = reply.tokens[..at].iter().filter(|&&earlier| earlier == id).count() as f32;
            let bias = 2.5 * f32::from(id == 5) - 100.0 * f32::from(id == case.tokens[0]);
            logprob + bias - 0.7 * count + 1.5 * f32::from(count > 0.0)
        };
        let best = (0..200).map(with_logprob).max_by(|a, b| score(a).total_cmp(&score(b))).unwrap();
        assert_eq!((reply.tokens[at], logprobs.logprob), best, "token {at}");
    }
    assert!(reply.tokens.iter().collect::<HashSet<_>>().len() < 60, "the case must repeat a token");
}

#[test]
fn a_repetition_penalty_covers_the_prompt_too() {
    let (engine, case) = (exact("tiny-qwen3", OPTIONS), cases("tiny-qwen3").remove(3));
    let repeats = |tokens: &[TokenId]| tokens.iter().any(|token| case.prompt.contains(token));
    let reply = run(&engine, with(&case, |sampling| sampling.repetition_penalty = 1e6));
    assert!(repeats(&case.tokens) && !repeats(&reply.tokens));
    assert_eq!(reply.tokens.iter().collect::<HashSet<_>>().len(), reply.tokens.len());
}

#[test]
fn ids_that_only_pad_the_vocabulary_are_never_drawn() {
    let (engine, case) =
        (exact("tiny-llama", EngineOptions { num_tokens: 10, ..OPTIONS }), cases("tiny-llama").remove(1));
    let reply = run(&engine, with(&case, |sampling| sampling.temperature = 2.0));
    let listed = reply.logprobs.iter().flat_map(|logprobs| &logprobs.top).map(|entry| &entry.0);
    assert!(reply.tokens.len() == 20 && reply.tokens.iter().chain(listed).all(|&id| id < 10));
}

#[test]
fn requests_with_tokenizers_of_other_sizes_share_a_step() {
    let (engine, case) = (exact("tiny-llama", OPTIONS), cases("tiny-llama").remove(1));
    let sizes = [10, 32, 45, 200];
    let request =
        |size| EngineRequest { num_tokens: Some(size), ..with(&case, |sampling| sampling.temperature = 2.0) };
    for (size, reply) in sizes.into_iter().zip(run_together(&engine, sizes.map(request))) {
        assert!(reply.tokens.iter().all(|&id| (id as usize) < size));
        assert_eq!(reply.tokens, run(&engine, request(size)).tokens);
    }
}

/// Allows only these tokens in turn, and panics past their end.
struct Script(Vec<TokenId>);

impl TokenConstraint for Script {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(Some(vec![1 << self.0[0]]))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        assert_eq!(self.0.remove(0), token);
        Ok(())
    }
}

#[test]
fn a_constraint_is_obeyed_and_its_crash_ends_only_its_own_request() {
    let (engine, case) = (exact("tiny-llama", OPTIONS), cases("tiny-llama").remove(1));
    let scripted = |tokens: &[TokenId]| EngineRequest {
        choices: vec![ChoiceRules { constraint: Some(Box::new(Script(tokens.to_vec()))), stop_check: None }],
        stop_tokens: vec![9],
        ..greedy(&case)
    };
    let replies = run_together(&engine, [scripted(&[3, 1, 9]), scripted(&[3, 1]), greedy(&case)]);
    assert_eq!(
        (&replies[0].tokens[..], &replies[0].end),
        (&[3, 1, 9][..], &Some(Ok(FinishReason::StopToken)))
    );
    assert!(matches!(&replies[1].end, Some(Err(message)) if message.contains("crashed")));
    assert_eq!(replies[2].tokens, case.tokens);
}
