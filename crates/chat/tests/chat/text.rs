//! Plain text: whole characters and stop strings.

use pavio_chat::{Delta, Output, ResponseFormat};

use crate::model::*;

fn plain(stop: &[&str]) -> Output {
    let stop: Vec<_> = stop.iter().map(|&text| text.to_owned()).collect();
    SMOLLM2.raw_output(&stop, &ResponseFormat::Text, &[], &Default::default()).unwrap()
}

#[test]
fn an_emoji_is_sent_only_when_whole() {
    let tokens = SMOLLM2.encode("🦜", false).unwrap();
    let (last, first) = tokens.split_last().unwrap();
    assert!(!first.is_empty());
    let mut parser = plain(&[]).parser();
    assert!(first.iter().all(|&token| parser.push(token).is_empty()));
    assert_eq!(parser.push(*last), [Delta::Content("🦜".into())]);
    assert_eq!(Reply::parse(&plain(&[]), first).content, "");
}

#[test]
fn special_tokens_and_padding_ids_yield_no_text() {
    let word = SMOLLM2.encode(" word", false).unwrap()[0];
    assert_eq!(Reply::parse(&plain(&[]), &[IM_START, word, 60_000, IM_END]).content, " word");
    assert_eq!(SMOLLM2.decode(&[60_000]).unwrap_err().param, "tokens");
}

#[test]
fn a_stop_string_never_leaks_and_a_near_miss_is_flushed() {
    let cases = [
        ("one STOP HERE two", "one ", true),
        ("STOP STOP HERE", "STOP ", true),
        ("one STOP HER", "one STOP HER", false),
        ("one STOP THERE", "one STOP THERE", false),
        ("até já\n\nmais", "até já", true),
    ];
    let output = plain(&["STOP HERE", "", "\n\n"]);
    for (text, content, stops) in cases {
        let tokens = SMOLLM2.encode(text, false).unwrap();
        assert_eq!(Reply::parse(&output, &tokens).content, content);
        let mut check = output.stop_check().unwrap();
        assert_eq!(tokens.iter().any(|&token| check.stops_after(token)), stops, "{text}");
    }
}

#[test]
fn free_text_costs_the_engine_nothing() {
    let output = SMOLLM2.prepare(&ask("Hi")).unwrap().output;
    assert!(output.constraint().is_none() && output.stop_check().is_none());
}

#[test]
fn stop_strings_are_limited() {
    for stop in [vec!["a".to_owned(); 17], vec!["a".repeat(1025)]] {
        assert_eq!(
            SMOLLM2.raw_output(&stop, &ResponseFormat::Text, &[], &Default::default()).err().unwrap().param,
            "stop"
        );
    }
}
