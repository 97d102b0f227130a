//! A seeded fuzzer of what a request can cost. It counts allocated bytes, which stand for work too, and never seconds.
//!
//! `PAVIO_FUZZ_SEEDS=100..2000` tries other seeds. There is one test, since the allocator counts for all threads.

#[path = "../chat/model.rs"]
#[expect(dead_code, reason = "it is shared with the other tests")]
mod model;
mod schemas;

use cap::Cap;
use pavio_chat::{Chat, ConstraintError, Conversation, Message, Role, TokenId, ToolCall, ToolChoice};
use peak_alloc::PeakAlloc;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::model::*;

const MIB: usize = 1 << 20;
/// The most memory that a request holds at once.
const MAX_PEAK_BYTES: usize = 256 * MIB;
/// All that it allocates before its first token, freed or not.
const MAX_PREPARING_BYTES: usize = 2048 * MIB;
/// The same for a token that is found on the engine's thread, and for one that is found on a worker.
const MAX_QUICK_STEP_BYTES: usize = 32 * MIB;
const MAX_SLOW_STEP_BYTES: usize = 1024 * MIB;
const MAX_TOKENS: usize = 40;

/// A request that runs away ends the test, and not the machine.
#[global_allocator]
static ALLOCATOR: Cap<PeakAlloc> = Cap::new(PeakAlloc, 2048 * MIB);

fn allocated_by<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = ALLOCATOR.total_allocated();
    (work(), ALLOCATOR.total_allocated() - before)
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Refused(&'static str),
    Finished(String),
    Unfinished,
    CutOff,
}

/// Prepares `request` and writes a random reply, within every bound.
fn run(name: &str, chat: &Chat, request: &Conversation, random: &mut StdRng) -> Outcome {
    let before = PeakAlloc.current_usage();
    PeakAlloc.reset_peak_usage();
    let t0 = std::time::Instant::now(); // TMP
    let (prepared, num_bytes) = allocated_by(|| chat.prepare(request));
    let t1 = t0.elapsed();
    assert!(num_bytes < MAX_PREPARING_BYTES, "{name}: preparing allocated {num_bytes} bytes");
    let outcome = match prepared {
        Ok(prepared) => reply(name, chat, &prepared.output, random),
        Err(error) => Outcome::Refused(error.code),
    };
    let peak = PeakAlloc.peak_usage() - before;
    eprintln!(
        "{name:.150}: prepare {t1:?} {} MB, all {:?} peak {} MB {outcome:.60?}",
        num_bytes / MIB,
        t0.elapsed(),
        peak / MIB
    );
    assert!(peak < MAX_PEAK_BYTES, "{name}: {peak} bytes were held at once");
    chat.clear_cache();
    let left = PeakAlloc.current_usage().saturating_sub(before);
    assert!(left < MIB, "{name}: {left} bytes stayed");
    outcome
}

fn reply(name: &str, chat: &Chat, output: &pavio_chat::Output, random: &mut StdRng) -> Outcome {
    let Some(mut constraint) = output.constraint() else { return Outcome::Unfinished };
    let limit = if constraint.is_slow() { MAX_SLOW_STEP_BYTES } else { MAX_QUICK_STEP_BYTES };
    let mut tokens = Vec::new();
    for _ in 0..MAX_TOKENS {
        let (mask, num_bytes) = allocated_by(|| {
            tokens.last().into_iter().try_for_each(|&token| constraint.accept(token))?;
            constraint.allowed()
        });
        assert!(num_bytes < limit, "{name}: a token allocated {num_bytes} bytes");
        let mask = match mask {
            Ok(Some(mask)) => mask,
            Ok(None) => return Outcome::Unfinished,
            Err(ConstraintError::Exhausted) => return Outcome::CutOff,
            Err(error) => panic!("{name}: {error}"),
        };
        let token = draw(chat, mask, random);
        if chat.stop_tokens().contains(&token) {
            return Outcome::Finished(Reply::parse(output, &tokens).content);
        }
        tokens.push(token);
    }
    Outcome::Unfinished
}

/// Any allowed token, but often one that ends something.
fn draw(chat: &Chat, mask: Vec<u32>, random: &mut StdRng) -> TokenId {
    let words: Vec<_> = (0..).zip(&mask).filter(|(_, word)| **word != 0).collect();
    let &(index, word) = words.choose(random).expect("a mask allows something");
    let any = (0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| 32 * index + bit).collect::<Vec<_>>();
    let mask = Some(mask);
    let mut ends = chat.encode("\" ] } , <|im_end|>", false).unwrap();
    ends.extend(["]", "}", ","].iter().flat_map(|text| chat.encode(text, false).unwrap()));
    ends.retain(|&token| is_allowed(&mask, token));
    *ends.choose(random).filter(|_| random.random_bool(0.4)).or(any.choose(random)).unwrap()
}

fn calling(schema: &Value, strict: bool) -> Conversation {
    let mut function = tool("f", json!({"properties": {"a": schema}, "required": ["a"]}));
    function.strict = strict;
    let reasoning_effort = "none".parse().ok();
    Conversation { tools: vec![function], tool_choice: ToolChoice::Required, reasoning_effort, ..ask("Hi") }
}

/// Conversations whose parts multiply when they are rendered.
fn conversations() -> Vec<(&'static str, Conversation)> {
    let call = |name: &str, arguments: &str| Message {
        tool_calls: vec![ToolCall { id: "1".into(), name: name.into(), arguments: arguments.into() }],
        ..Message::new(Role::Assistant, "")
    };
    let result = Message { tool_call_id: Some("1".into()), ..Message::new(Role::Tool, "") };
    let objects = |count| json!({"a": vec![json!({"": 0}); count]});
    let of = |messages: Vec<Message>| Conversation { messages, max_context: Some(8192), ..ask("") };
    let template_kwargs = objects(100_000).as_object().unwrap().clone();
    let long_token = [("eos_token".to_owned(), "a".repeat(MIB).into())].into_iter().collect();
    let turns = [Role::User, Role::Assistant].map(|role| Message::new(role, "a"));
    let turns = turns.into_iter().cycle().take(2001).collect();
    vec![
        (
            "a long name for many results",
            of([vec![call(&"f".repeat(MIB), "")], vec![result; 16_000]].concat()),
        ),
        ("many objects in arguments", of(vec![call("f", &objects(500_000).to_string())])),
        ("the same, encoded twice", of(vec![call("f", &json!(objects(400_000).to_string()).to_string())])),
        ("as many as are allowed", of(vec![call("f", &objects(43_000).to_string())])),
        ("many objects for the template", Conversation { template_kwargs, ..ask("Hi") }),
        ("a long variable in every turn", Conversation { template_kwargs: long_token, ..of(turns) }),
        ("one long word", of(vec![Message::new(Role::User, "a".repeat(4 * MIB - 1000))])),
    ]
}

#[test]
fn no_request_passes_the_bounds_on_memory_and_work() {
    let options = pavio_chat::Options { tool_format: "qwen-xml".parse().ok(), template: None };
    let (chat, tagged) = (&*SMOLLM2, &Chat::load(&FOLDER, &options).unwrap());
    let options =
        pavio_chat::Options { template: Some(fixture("templates/short_ids.jinja")), tool_format: None };
    let short_ids = &Chat::load(&FOLDER, &options).unwrap();
    let random = &mut StdRng::seed_from_u64(0);
    // What is built once is no request's.
    for chat in [chat, tagged] {
        chat.prepare(&calling(&json!({"pattern": "a"}), false)).unwrap();
    }

    for (name, request) in conversations() {
        run(name, chat, &request, random);
        run(name, short_ids, &request, random);
    }
    for (name, schema) in schemas::known() {
        let request = Conversation { max_context: Some(usize::MAX), ..formatted(&schema, false) };
        run(name, chat, &request, random);
    }

    let seeds = std::env::var("PAVIO_FUZZ_SEEDS").unwrap_or("0..100".into());
    let (first, end) = seeds.split_once("..").expect("a range");
    let (mut num_valid, mut num_cut_off, mut num_cases) = (0, 0, 0);
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let random = &mut StdRng::seed_from_u64(seed);
        let (schema, strict) = (schemas::random(random, 3), random.random_bool(0.5));
        let name = format!("seed {seed}, {schema}");
        let outcome = match seed % 4 {
            0 => run(&name, tagged, &calling(&schema, strict), random),
            1 => run(&name, chat, &calling(&schema, strict), random),
            _ => run(&name, chat, &formatted(&schema, strict), random),
        };
        num_cases += 1;
        num_cut_off += usize::from(outcome == Outcome::CutOff);
        if let (Outcome::Finished(text), true, 2..) = (outcome, strict, seed % 4) {
            let Ok(validator) = jsonschema::validator_for(&schema) else { continue };
            let Ok(value) = serde_json::from_str(&text) else { continue };
            assert!(validator.is_valid(&value), "{name}: {text}");
            num_valid += 1;
        }
    }
    assert!(20 * num_cut_off <= num_cases && 50 * num_valid >= num_cases, "{num_cut_off} and {num_valid}");
}
