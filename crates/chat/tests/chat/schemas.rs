//! Response formats: what is enforced, what is relaxed, and the limits.

use pavio_chat::{Conversation, RequestError, ResponseFormat, ToolChoice};
use serde_json::{Map, Value, json};

use crate::model::*;

fn refusal(request: &Conversation) -> RequestError {
    SMOLLM2.prepare(request).err().expect("a refusal")
}

#[test]
fn whitespace_is_bounded_but_not_banned() {
    let request = Conversation { response_format: ResponseFormat::JsonObject, ..ask("Hi") };
    for text in ["{}", "{\n  \"a\": [\n    1,\n    \"S\\u00e3o João\"\n  ]\n}", r#"{"a":{"b": null}}"#] {
        assert_eq!(write(&SMOLLM2, &request, text).unwrap().content, text);
    }
    for text in ["[]", "{\n\n\n}", "{    }", "{} and", "{}\n\n\n", "\n\n\n{}", "{\"a\": 1"] {
        assert!(write(&SMOLLM2, &request, text).is_err(), "{text:?}");
    }
}

#[test]
fn keywords_are_enforced() {
    let tree = json!({"type": "object", "properties": {"not": {"type": "array", "items": {"$ref": "#"}}}});
    let cases = [
        (tree, r#"{"not": [{"not": []}]}"#, r#"{"not": [1]}"#),
        (json!({"enum": ["a", 1]}), "1", "2"),
        (json!({"type": "string", "pattern": "^\\d{3}$"}), r#""123""#, r#""12""#),
        (json!({"type": "string", "format": "date"}), r#""2024-02-29""#, r#""2024-13-01""#),
        (json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1}), "0.5", "1.5"),
        (json!({"type": "array", "minItems": 2, "uniqueItems": false}), "[1, 1]", "[1]"),
        (json!({"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 1}]}), r#""é""#, r#""ab""#),
        (
            json!({"allOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {}}}]}),
            r#"{"a": 1, "b": 2}"#,
            r#"{"a": 2}"#,
        ),
    ];
    for (schema, valid, invalid) in cases {
        assert!(write(&SMOLLM2, &formatted(&schema, true), valid).is_ok(), "{schema} refused {valid}");
        assert!(write(&SMOLLM2, &formatted(&schema, true), invalid).is_err(), "{schema} allowed {invalid}");
    }
}

#[test]
fn what_cannot_be_enforced_is_named_if_strict_and_else_relaxed_alone() {
    let cases = [
        ("uniqueItems", json!({"type": "array", "uniqueItems": true}), "[1, 1]"),
        ("not", json!({"not": {"type": "null"}}), "null"),
        ("pattern", json!({"type": "string", "pattern": "^(?!a)"}), r#""a""#),
        ("format", json!({"type": "string", "format": "cpf"}), r#""a""#),
        ("enum", json!({"type": "array", "enum": ["a"]}), r#"["a"]"#),
        ("oneOf", json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "1"),
    ];
    let easy = json!({"type": "string", "pattern": "^b$"});
    for (keyword, hard, value) in cases {
        let schema =
            json!({"type": "object", "properties": {"hard": hard, "easy": easy}, "required": ["hard"]});
        let error = refusal(&formatted(&schema, true));
        assert_eq!((&*error.param, error.code), ("response_format", "unsupported_schema_keyword"));
        assert!(error.message.contains(&format!("`{keyword}`")), "{error}");
        let allows = |easy: &str| {
            write(&SMOLLM2, &formatted(&schema, false), &format!(r#"{{"hard": {value}, "easy": "{easy}"}}"#))
                .is_ok()
        };
        assert!(allows("b") && !allows("c"), "{keyword}");

        let mut request =
            Conversation { tools: vec![tool("e", json!({})), tool("f", schema.clone())], ..ask("Hi") };
        assert!(SMOLLM2.prepare(&request).is_ok());
        request.tools[1].strict = true;
        let error = refusal(&request);
        assert!(error.param == "tools[1].function.parameters" && error.message.contains(keyword), "{error}");
    }
}

#[test]
fn a_broken_schema_is_refused_with_its_cause() {
    let cases = [
        (json!({"type": "dict"}), "dict"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"$ref": "#"}), "cannot be used"),
        (json!(false), "nsatisfiable"),
        (json!(3), "object"),
    ];
    for (schema, cause) in cases {
        let error = refusal(&formatted(&schema, false));
        assert!(error.code == "invalid_json_schema" && error.message.contains(cause), "{schema}: {error}");
        assert!(!error.message.contains("x-guidance"), "{error}");
    }
}

#[test]
fn a_huge_schema_is_refused() {
    let deep = (0..70).fold(json!({}), |inner, _| json!({"items": inner}));
    let long = json!({"description": "a".repeat(2 << 20)});
    let wide =
        json!({"properties": (0..5001).map(|index| (index.to_string(), json!({}))).collect::<Map<_, _>>()});
    for schema in [deep, long, wide] {
        assert_eq!(refusal(&formatted(&schema, false)).code, "schema_too_large");
    }
}

#[test]
fn a_long_chain_of_references_does_not_overflow_the_stack() {
    let link = |index: usize| (format!("{index}"), json!({"$ref": format!("#/$defs/{}", index + 1)}));
    let mut links: Map<_, _> = (0..30_000).map(link).collect();
    links.insert("30000".into(), json!({"type": "null"}));
    let format =
        ResponseFormat::JsonSchema { schema: json!({"$ref": "#/$defs/0", "$defs": links}), strict: true };
    match SMOLLM2.raw_output(&[], &format, &[], &Default::default()) {
        Ok(output) => assert!(output.constraint().unwrap().allowed().is_ok()),
        Err(error) => assert_eq!(error.code, "invalid_json_schema"),
    }
}

#[test]
fn bad_tools_are_refused_by_field() {
    let f = || tool("f", json!({}));
    let cases = [
        (vec![tool("a b", json!({}))], ToolChoice::Auto, "tools[0].function.name"),
        (vec![f(), f()], ToolChoice::Auto, "tools[1].function.name"),
        (vec![tool("f", json!({"type": "string"}))], ToolChoice::Auto, "tools[0].function.parameters"),
        (vec![f()], ToolChoice::Function("g".into()), "tool_choice"),
        (vec![], ToolChoice::Required, "tool_choice"),
        (vec![f(); 513], ToolChoice::Auto, "tools"),
    ];
    for (tools, tool_choice, param) in cases {
        assert_eq!(refusal(&Conversation { tools, tool_choice, ..ask("Hi") }).param, param);
    }
}

#[test]
fn the_most_tools_allowed_compile() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "number"}}});
    let tools = (0..512).map(|index| tool(&format!("f{index}"), schema.clone())).collect();
    let text = r#"<tool_call>[{"name": "f511", "arguments": {"b": 1.5}}]</tool_call>"#;
    let reply = write(&SMOLLM2, &Conversation { tools, ..ask("Hi") }, text).unwrap();
    assert_eq!(reply.json_calls(), [("f511", json!({"b": 1.5}))]);
}

#[test]
fn a_wide_schema_can_be_generated() {
    let mut properties: Map<_, _> =
        (0..4999).map(|index| (format!("p{index}"), json!({"type": "string"}))).collect();
    properties.insert(
        "last".into(),
        json!({"enum": (0..3000).map(|index| format!("v{index}")).collect::<Vec<_>>()}),
    );
    let request = formatted(&json!({"type": "object", "properties": properties}), true);
    assert!(write(&SMOLLM2, &request, r#"{"p7": "a", "p2500": "b", "last": "v2999"}"#).is_ok());
}

#[test]
fn a_number_ends_after_eighty_digits_and_a_string_of_digits_does_not() {
    let holding = |value: Value| formatted(&json!({"properties": {"a": value}, "required": ["a"]}), true);
    let digits = |count| "7".repeat(count);
    for (kind, start) in [("integer", ""), ("number", "0.")] {
        let request = holding(json!({"type": kind}));
        let number = |count| write(&SMOLLM2, &request, &format!(r#"{{"a": {start}{}}}"#, digits(count)));
        assert!(number(80).is_ok() && number(81).is_err(), "{kind}");
    }
    for pattern in ["", r"^\d{90}$", r"^\d+$"] {
        let request = holding(json!({"type": "string", "pattern": pattern}));
        assert!(write(&SMOLLM2, &request, &format!(r#"{{"a": "{}"}}"#, digits(90))).is_ok(), "{pattern}");
    }
}
