//! Schemas as Zod, OpenAPI and form libraries write them.

use pavio_chat::{Conversation, ToolChoice};
use serde_json::{Value, json};

use crate::model::*;

fn holding(value: &Value) -> Value {
    let definitions = json!({"word": {"type": "string"}});
    json!({"type": "object", "properties": {"a": value}, "required": ["a"], "$defs": definitions})
}

fn assert_allows_only(value: &Value, valid: &[&str], invalid: &[&str]) {
    for strict in [true, false] {
        let request = formatted(&holding(value), strict);
        let allows = |text: &str| write(&SMOLLM2, &request, &format!(r#"{{"a": {text}}}"#)).is_ok();
        valid.iter().for_each(|text| assert!(allows(text), "{value} refused {text}"));
        invalid.iter().for_each(|text| assert!(!allows(text), "{value} allowed {text}"));
    }
}

#[test]
fn zods_optional_allows_only_its_value() {
    let optional = json!({"anyOf": [{"not": {}}, {"enum": ["a", "b"]}]});
    assert_allows_only(&optional, &[r#""a""#], &[r#""c""#, "1", "null", "{}"]);
    assert_allows_only(&json!({"anyOf": [optional, {"type": "null"}]}), &[r#""b""#, "null"], &["1"]);
    let described = json!({"anyOf": [{"not": {}, "description": "d"}, {"type": "integer"}]});
    assert_allows_only(&described, &["1"], &[r#""a""#]);
}

#[test]
fn nullable_allows_null_and_nothing_else_new() {
    let cases = [
        (json!({"type": "string"}), r#""a""#),
        (json!({"type": "string", "enum": ["a"]}), r#""a""#),
        (json!({"const": "a"}), r#""a""#),
        (json!({"$ref": "#/$defs/word"}), r#""a""#),
        (json!({"allOf": [{"$ref": "#/$defs/word"}]}), r#""a""#),
        (json!({"anyOf": [{"type": "boolean"}, {"type": "string"}]}), "true"),
        (json!({"oneOf": [{"type": "boolean"}, {"type": "string"}]}), "true"),
        (json!({"type": "object", "properties": {"b": {"type": "boolean"}}}), r#"{"b": true}"#),
    ];
    for (mut value, valid) in cases {
        value["nullable"] = true.into();
        assert_allows_only(&value, &[valid, "null"], &["1", r#"{"c": 1}"#]);
    }
    assert_allows_only(&json!({"type": "string", "nullable": false}), &[r#""a""#], &["null"]);

    let name = json!({"type": "string", "nullable": true});
    let openapi = json!({"$ref": "#/components/schemas/Name", "components": {"schemas": {"Name": name}}});
    assert!(write(&SMOLLM2, &formatted(&openapi, true), "null").is_ok());
}

#[test]
fn both_keep_their_meaning_in_tagged_arguments() {
    let properties = json!({
        "size": {"anyOf": [{"not": {}}, {"enum": ["big", "small"]}]},
        "note": {"type": "string", "nullable": true},
    });
    let request = Conversation {
        tools: vec![tool("f", json!({"type": "object", "properties": properties, "nullable": true}))],
        tool_choice: ToolChoice::Required,
        reasoning_effort: "none".parse().ok(),
        ..ask("Hi")
    };
    let call = |size: &str| {
        let arguments =
            format!("<parameter=size>\n{size}\n</parameter>\n<parameter=note>\nnull\n</parameter>\n");
        write(
            model("tagged"),
            &request,
            &format!("<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"),
        )
    };
    assert_eq!(call("big").unwrap().json_calls(), [("f", json!({"size": "big", "note": null}))]);
    assert!(call("1").is_err());
}

#[test]
fn a_password_is_held_to_all_its_patterns() {
    let patterns = ["[a-z]", "[A-Z]", r"\d", "[^a-zA-Z0-9]"].map(|pattern| json!({"pattern": pattern}));
    let password = json!({"type": "string", "minLength": 8, "maxLength": 64, "allOf": patterns});
    let request = formatted(&password, true);
    for valid in ["Vela-acesa-1", "uma frase bem longa, com 1 Letra grande e com ação"] {
        assert_eq!(write(&SMOLLM2, &request, &json!(valid).to_string()).map(drop), Ok(()), "{valid}");
    }
    for invalid in ["Ve-1", "vela-acesa-1", "Velaacesa1"] {
        assert!(write(&SMOLLM2, &request, &json!(invalid).to_string()).is_err(), "{invalid}");
    }
    let validator = jsonschema::validator_for(&password).unwrap();
    for seed in 0..4 {
        let text = ramble(&SMOLLM2, &request, "", seed).content;
        assert!(validator.is_valid(&serde_json::from_str(&text).unwrap()), "{text}");
    }
}
