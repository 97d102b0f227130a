//! Long integers and halves of surrogate pairs, on their way to a prompt or a grammar.

use pavio_chat::json::{self, Scanned};
use pavio_chat::{Conversation, ToolChoice};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::model::*;
use crate::prompts::{calling, history, result};

const LONG: &str = "123456789012345678901234567890123456789012345";

fn schema(text: &str) -> Value {
    json::parse(&text.replace("LONG", LONG)).unwrap()
}

#[test]
fn half_a_pair_becomes_the_replacement_character() {
    let cases = [
        (r#""candle \ud83d""#, "candle \u{fffd}"),
        (r#""\udd6f\ud83d\udd6f\uD83D\ud83d\udd6f""#, "\u{fffd}🕯\u{fffd}🕯"),
        (r#""\ud83d\n\ud83d\u0041""#, "\u{fffd}\n\u{fffd}A"),
        (r#""\\ud83d \"\ud83d""#, "\\ud83d \"\u{fffd}"),
    ];
    for (text, expected) in cases {
        assert_eq!(json::parse(text).unwrap(), expected);
        assert_eq!(json::parse(&format!("{{{text}: 1}}")).unwrap(), json!({expected: 1}));
    }
}

#[test]
fn integers_are_written_as_they_were_read() {
    let text = format!(
        r#"[{LONG},{{"a":-9223372036854775809,"b":18446744073709551616}},18446744073709551615,"{LONG}",1.5]"#
    );
    assert_eq!(json::to_string(&json::parse(&text).unwrap()), text);
    for malformed in [format!("{{{LONG}: 1}}"), format!("[0{LONG}]"), format!("[{LONG}-]"), "\"\\".into()] {
        assert!(json::parse(&malformed).is_err(), "{malformed}");
    }
}

#[test]
fn a_string_that_imitates_a_long_integer_leaves_json_well_formed() {
    let value = json!({"a": format!("\u{fdd0}0{LONG}"), format!("\u{fdd0}{LONG}"): 1});
    assert_eq!(json::to_string(&value), value.to_string());
}

#[test]
fn no_json_hides_from_the_count() {
    let scanned = Scanned::new(br#"{"prompt": [1, [2, {}]], "a": {"tokens": [3, null, "[[4]]"]}}"#);
    assert_eq!((scanned.num_values, scanned.num_token_ids), (12, 2));
    for key in ["$serde_json::private::RawValue", r"\u0024serde_json::private::RawValue"] {
        assert!(json::parse(&format!(r#"{{"{key}" : "[1]"}}"#)).unwrap_err().contains("reserved"));
    }
}

#[test]
fn arguments_results_and_schemas_reach_every_prompt_whole() {
    let arguments = format!(r#"{{"id": {LONG}1, "ids": [-{LONG}2], "text": "vela \ud83d"}}"#);
    for arguments in [arguments.clone(), json!(arguments).to_string()] {
        let mut request = history([calling(&[("1", &arguments)]), result("1", &format!("[{LONG}3]"))]);
        request.tools[0].parameters = Some(schema(r#"{"properties": {"id": {"default": LONG4}}}"#));
        for chat in MODELS.iter().map(|(.., chat)| chat).chain([&*SMOLLM2]) {
            let text = prompt(chat, &request);
            assert!(!text.contains(&format!("{LONG}4\"")), "a number became a string in {text}");
            let expected =
                [format!("{LONG}1"), format!("[-{LONG}2]"), format!("[{LONG}3]"), format!("{LONG}4")];
            assert!(
                expected.iter().all(|part| text.contains(part)) && text.contains("vela \u{fffd}"),
                "{text}"
            );
            assert!(!text.contains(&format!("\"{LONG}")) && !text.contains('\u{fdd0}'), "{text}");
        }
    }
}

#[test]
fn a_grammar_holds_long_integers_exactly() {
    let cases: [(_, &[&str], &[&str]); 6] = [
        (r#"{"const": 9007199254740993}"#, &["9007199254740993"], &["9007199254740992"]),
        (
            r#"{"type": "integer", "enum": [LONG1, 7, -LONG2]}"#,
            &["LONG1", "7", "-LONG2"],
            &["LONG2", "\"LONG1\""],
        ),
        (r#"{"enum": [LONG1, "a"]}"#, &["LONG1", "\"a\""], &["LONG", "\"LONG1\""]),
        (
            r#"{"type": "integer", "minimum": -9223372036854775808, "maximum": 18446744073709551615}"#,
            &["-9223372036854775808", "0", "18446744073709551615"],
            &["-9223372036854775809", "18446744073709551616", "1.5", "01"],
        ),
        (
            r#"{"type": "integer", "exclusiveMinimum": LONG1, "nullable": true}"#,
            &["LONG2", "null"],
            &["LONG1"],
        ),
        (
            r#"{"type": "integer", "minimum": 0.5, "maximum": 1e30}"#,
            &["1", "10000000000000000000000"],
            &["0", "LONG"],
        ),
    ];
    for (value, valid, invalid) in cases {
        let request = formatted(&schema(&format!(r#"{{"type": "array", "items": {value}}}"#)), true);
        let allows =
            |text: &str| write(&SMOLLM2, &request, &format!("[{}]", text.replace("LONG", LONG))).is_ok();
        valid.iter().for_each(|text| assert!(allows(text), "{value} refused {text}"));
        invalid.iter().for_each(|text| assert!(!allows(text), "{value} allowed {text}"));
    }
}

#[test]
fn a_long_integer_that_cannot_be_enforced_is_named_or_left_to_the_model() {
    let cases = [
        (r#"{"const": {"id": LONG}}"#, "const", r#"{"id": LONG}"#),
        (r#"{"type": "integer", "multipleOf": LONG}"#, "multipleOf", "LONG"),
        (r#"{"allOf": [{"type": "integer"}, {"const": LONG}]}"#, "const", "LONG"),
    ];
    for (text, keyword, valid) in cases {
        let error = SMOLLM2.prepare(&formatted(&schema(text), true)).err().expect("a refusal");
        assert!(error.message.contains(&format!("`{keyword}`")), "{error}");
        assert!(
            write(&SMOLLM2, &formatted(&schema(text), false), &valid.replace("LONG", LONG)).is_ok(),
            "{text}"
        );
    }
}

#[test]
fn a_models_long_integer_comes_back_whole() {
    let request = Conversation {
        tools: vec![tool("f", schema(r#"{"properties": {"id": {"enum": [LONG1, LONG2]}}}"#))],
        tool_choice: ToolChoice::Required,
        reasoning_effort: "none".parse().ok(),
        ..ask("Hi")
    };
    let arguments = format!(r#"{{"id": {LONG}2}}"#);
    let calls = [
        (&*SMOLLM2, format!(r#"<tool_call>[{{"name": "f", "arguments": {arguments}}}]</tool_call>"#)),
        (
            model("tagged"),
            format!(
                "<tool_call>\n<function=f>\n<parameter=id>\n{LONG}2\n</parameter>\n</function>\n</tool_call>"
            ),
        ),
    ];
    for (chat, text) in calls {
        assert_eq!(write(chat, &request, &text).unwrap().calls, [("f".into(), arguments.clone())]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn bounds_hold_as_they_do_for_i128(a: i128, b: i128, shift in 1..60_u32, is_exclusive: bool) {
        let (low, high) = ((a >> shift).min(b >> 1), (a >> shift).max(b >> 1));
        let [least, most] = if is_exclusive { ["exclusiveMinimum", "exclusiveMaximum"] } else { ["minimum", "maximum"] };
        let request = formatted(&schema(&format!(r#"{{"type": "integer", "{least}": {low}, "{most}": {high}}}"#)), true);
        for number in [low - 1, low, low + 1, low / 7, 0, high / 10, high - 1, high, high + 1] {
            let is_within = (low..=high).contains(&number) && !(is_exclusive && [low, high].contains(&number));
            prop_assert_eq!(write(&SMOLLM2, &request, &number.to_string()).is_ok(), is_within, "{}", number);
        }
    }
}
