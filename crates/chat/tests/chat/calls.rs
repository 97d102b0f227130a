//! Every format's grammar and parser, against calls as its models write them and against each other.

use pavio_chat::{Conversation, ResponseFormat, Template, Tool, ToolChoice, ToolFormat};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use crate::model::*;

const TRICKY: &str = "a } \" ]</tool_call> [TOOL_CALLS] </function> ação 🙂";

fn request() -> Conversation {
    let properties = json!({"text": {"type": "string"}, "limit": {"type": "integer", "minimum": 1}});
    let find = tool("find", json!({"type": "object", "properties": properties, "required": ["text"]}));
    Conversation { tools: vec![find, Tool { name: "find_all".into(), ..Tool::default() }], ..ask("Hi") }
}

fn tojson(value: &Value) -> String {
    let template = Template::new("{{ value | tojson }}", &Map::new()).unwrap();
    template.render(Map::from_iter([("value".into(), value.clone())])).unwrap()
}

/// Calls as each family's own template writes them.
pub fn written(format: ToolFormat, calls: &[(&str, Value)]) -> String {
    let each = |write: &dyn Fn(&str, &Value) -> String, separator: &str| {
        calls.iter().map(|(name, arguments)| write(name, arguments)).collect::<Vec<_>>().join(separator)
    };
    let object = |name: &str, arguments: &Value| {
        format!(r#"{{"name": "{name}", "arguments": {}}}"#, tojson(arguments))
    };
    let tags = |name: &str, arguments: &Value| {
        let tag = |(key, value): (&String, &Value)| {
            format!("<parameter={key}>\n{}\n</parameter>\n", value.as_str().map_or(tojson(value), Into::into))
        };
        let tags: String = arguments.as_object().unwrap().iter().map(tag).collect();
        format!("<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>")
    };
    let addressed = |name: &str, arguments: &Value| {
        format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{}", tojson(arguments))
    };
    match format {
        ToolFormat::Harmony => each(&addressed, "<|end|><|start|>assistant"),
        ToolFormat::Gemma4 => {
            each(&|name, arguments| format!("<|tool_call>call:{name}{}<tool_call|>", marked(arguments)), "")
        }
        ToolFormat::Hermes | ToolFormat::Generic => {
            each(&|name, arguments| format!("<tool_call>\n{}\n</tool_call>", object(name, arguments)), "\n")
        }
        ToolFormat::QwenXml => each(&tags, "\n"),
        ToolFormat::Llama3 => {
            each(&|name, arguments| object(name, arguments).replace("arguments", "parameters"), "\n")
        }
        ToolFormat::Mistral => format!("[TOOL_CALLS][{}]", each(&object, ", ")),
        ToolFormat::MistralArgs => {
            each(&|name, arguments| format!("[TOOL_CALLS]{name}[ARGS]{}", tojson(arguments)), "")
        }
        ToolFormat::Granite => format!("<|tool_call|>[{}]", each(&object, ", ")),
        ToolFormat::SmolLm2 => format!("<tool_call>[{}]</tool_call>", each(&object, ", ")),
    }
}

fn marked(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(marked).collect::<Vec<_>>().join(",")),
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().map(|(key, it)| (key, marked(it))).collect();
            members.sort();
            let members: Vec<_> = members.iter().map(|(key, it)| format!("{key}:{it}")).collect();
            format!("{{{}}}", members.join(","))
        }
        _ => tojson(value),
    }
}

fn answering(format: ToolFormat, text: &str) -> String {
    let header = if format == ToolFormat::Harmony { "<|channel|>final<|message|>" } else { "" };
    format!("{header}{text}")
}

/// Words that come before calls.
fn announcing(format: ToolFormat, text: &str) -> String {
    match format {
        ToolFormat::Harmony => format!("<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"),
        _ => format!("{text}\n\n"),
    }
}

fn allows_several(format: ToolFormat) -> bool {
    !matches!(format, ToolFormat::Llama3 | ToolFormat::Harmony)
}

/// Two calls, or one where the format allows no more.
fn sample_calls(format: ToolFormat) -> Vec<(&'static str, Value)> {
    let mut calls = vec![("find", json!({"text": TRICKY, "limit": 3})), ("find_all", json!({}))];
    calls.truncate(if allows_several(format) { 2 } else { 1 });
    calls
}

#[test]
fn calls_are_allowed_and_parsed() {
    for format in ToolFormat::ALL {
        for calls in [sample_calls(format), vec![("find_all", json!({}))]] {
            for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
                let request = Conversation { tool_choice, ..request() };
                let reply = write(model_for(format), &request, &written(format, &calls));
                let reply = reply.unwrap_or_else(|rest| panic!("{format} refused {rest:?}"));
                assert_eq!((reply.content.as_str(), reply.json_calls()), ("", calls.clone()), "{format}");
            }
        }
    }
}

#[test]
fn text_may_come_before_a_call_or_instead_of_one() {
    for format in ToolFormat::ALL {
        let text = " Use <tool_calls> or [TOOL] if a < b, or {\"name\": 1}. <tool_ \n";
        let text = if format == ToolFormat::Harmony { text.trim_start() } else { text };
        let reply = write(model_for(format), &request(), &answering(format, text)).unwrap();
        assert_eq!(reply, Reply { content: text.into(), ..Reply::default() }, "{format}");
        if format != ToolFormat::Llama3 {
            let text = announcing(format, "Let me see.") + &written(format, &sample_calls(format));
            let reply = write(model_for(format), &request(), &text).unwrap();
            assert_eq!((reply.content.as_str(), reply.json_calls()), ("Let me see.", sample_calls(format)));
        }
    }
}

#[test]
fn a_call_cannot_be_malformed() {
    let wrong = [
        ("lose", json!({"text": "a"})),
        ("find", json!({})),
        ("find", json!({"text": "a", "limit": 0})),
        ("find", json!({"text": "a", "limit": "many"})),
        ("find", json!({"text": "a", "invented": 1})),
        ("find_all", json!({"text": "a"})),
    ];
    for format in ToolFormat::ALL {
        for call in &wrong {
            let text = written(format, std::slice::from_ref(call));
            assert!(write(model_for(format), &request(), &text).is_err(), "{format} allowed {text}");
        }
        let text = written(format, &sample_calls(format));
        assert!(
            write(model_for(format), &request(), &text[..text.len() - 1]).is_err(),
            "{format} ended early"
        );
    }
}

#[test]
fn tool_choice_is_enforced() {
    let find = ("find", json!({"text": "a"}));
    let find_all = ("find_all", json!({}));
    for format in ToolFormat::ALL {
        let allows = |tool_choice: &ToolChoice, parallel_tool_calls, text: &str| {
            let request = Conversation { tool_choice: tool_choice.clone(), parallel_tool_calls, ..request() };
            write(model_for(format), &request, text).is_ok()
        };
        let texts = [
            answering(format, "Hello"),
            written(format, std::slice::from_ref(&find)),
            written(format, std::slice::from_ref(&find_all)),
            written(format, &[find.clone(), find.clone()]),
        ];
        let several = allows_several(format);
        let only_find = |required| ToolChoice::Allowed { names: vec!["find".into()], required };
        let cases = [
            (ToolChoice::None, None, [true, false, false, false]),
            (ToolChoice::Auto, Some(false), [true, true, true, false]),
            (ToolChoice::Required, None, [false, true, true, several]),
            (ToolChoice::Function("find".into()), None, [false, true, false, false]),
            (only_find(false), None, [true, true, false, several]),
            (only_find(true), Some(false), [false, true, false, false]),
        ];
        for (choice, parallel, expected) in cases {
            let allowed = texts.each_ref().map(|text| allows(&choice, parallel, text));
            assert_eq!(allowed, expected, "{format} under {choice:?}");
        }
    }
}

#[test]
fn tools_and_a_response_format_allow_a_call_or_the_answer() {
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]});
    let request =
        Conversation { response_format: ResponseFormat::JsonSchema { schema, strict: true }, ..request() };
    for format in ToolFormat::ALL {
        let chat = model_for(format);
        let reply = write(chat, &request, &written(format, &sample_calls(format))).unwrap();
        assert_eq!(reply.json_calls(), sample_calls(format), "{format}");
        for answer in [r#"{"name": "find"}"#, r#"{"name": "<tool_call> [TOOL_CALLS]"}"#] {
            assert_eq!(
                write(chat, &request, &answering(format, answer)),
                Ok(Reply { content: answer.into(), ..Reply::default() })
            );
        }
        assert!(write(chat, &request, &answering(format, "Hello")).is_err());
    }
}

#[test]
fn an_empty_list_of_calls_is_followed_by_words() {
    let empty = "<tool_call>[]</tool_call>";
    assert_eq!(write(&SMOLLM2, &request(), empty), Err(String::new()));
    let reply = write(&SMOLLM2, &request(), &format!("{empty}\nNo tool fits."));
    assert_eq!(reply, Ok(Reply { content: "No tool fits.".into(), ..Reply::default() }));
    let required = Conversation { tool_choice: ToolChoice::Required, ..request() };
    assert!(write(&SMOLLM2, &required, &format!("{empty}No.")).is_err());
}

#[test]
fn llama_may_name_the_type_of_its_call() {
    let text = r#"{"type": "function", "name": "find_all", "parameters": {}}"#;
    let reply = write(model_for(ToolFormat::Llama3), &request(), text).unwrap();
    assert_eq!(reply.json_calls(), [("find_all", json!({}))]);
}

#[test]
fn the_schema_gives_a_tagged_value_its_type() {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let properties = json!({
        "digits": {"type": "string"}, "number": {"type": "number"}, "absent": nullable, "present": nullable,
        "empty": nullable, "unit": {"$ref": "#/$defs/unit"}, "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
    });
    let schema = json!({"properties": properties, "$defs": {"unit": {"enum": ["c", "f"]}}});
    let request = Conversation { tools: vec![tool("f", schema)], ..ask("Hi") };
    let arguments = json!({
        "digits": "5\n\n", "number": 5, "absent": null, "present": "nullable", "empty": "", "unit": "c", "units": ["f"],
    });
    let calls = [("f", arguments)];
    let reply = write(model("tagged"), &request, &written(ToolFormat::QwenXml, &calls)).unwrap();
    assert_eq!(reply.json_calls(), calls);
}

#[test]
fn a_marker_may_be_one_special_token() {
    let template = std::fs::read_to_string(fixture("templates/short_ids.jinja")).unwrap();
    let files = [("chat_template.jinja", template.as_str()), ("config.json", r#"{"eos_token_id": 2}"#)];
    let chat = load(&files, |tokenizer| {
        let mut marker = tokenizer["added_tokens"][0].clone();
        (marker["id"], marker["content"]) = (49152.into(), "[TOOL_CALLS]".into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(marker);
    });
    let (chat, calls) = (chat.unwrap(), sample_calls(ToolFormat::Mistral));
    for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
        let reply =
            write(&chat, &Conversation { tool_choice, ..request() }, &written(ToolFormat::Mistral, &calls));
        assert_eq!(reply.unwrap().json_calls(), calls);
    }
    assert!(!chat.prepare(&ask("[TOOL_CALLS]")).unwrap().prompt.contains(&49152));
}

#[test]
fn whatever_the_grammar_allows_parses_to_valid_calls() {
    let point =
        json!({"type": "object", "properties": {"x": {"type": "integer", "minimum": -5, "maximum": 5}}});
    let schema = json!({
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "note": {"type": ["string", "null"]},
            "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
            "unit": {"enum": ["c", "f", "<|im_end|>", null]},
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "either": {"anyOf": [{"type": "boolean"}, {"type": "string", "maxLength": 3}]},
        },
        "required": ["text", "code", "points"],
        "additionalProperties": false,
        "$defs": {"point": point},
    });
    let validator = jsonschema::validator_for(&schema).unwrap();
    for format in ToolFormat::ALL {
        // Left one character short, so that the token which ends the trigger is random too.
        let almost_trigger = match format {
            ToolFormat::Llama3 => "{\"name\":",
            ToolFormat::Mistral | ToolFormat::MistralArgs => "[TOOL_CALLS",
            ToolFormat::Granite => "<|tool_call|",
            ToolFormat::Harmony => "<|channel|>commentary to=",
            ToolFormat::Gemma4 => "<|tool_call>",
            _ => "<tool_call",
        };
        let mut num_calls = 0;
        for seed in 0..12 {
            let (tool_choice, start) =
                if seed % 2 == 0 { (ToolChoice::Required, "") } else { (ToolChoice::Auto, almost_trigger) };
            let request = Conversation { tools: vec![tool("f", schema.clone())], tool_choice, ..ask("Hi") };
            for (name, arguments) in ramble(model_for(format), &request, start, seed).json_calls() {
                assert!(name == "f" && validator.is_valid(&arguments), "{format}, seed {seed}: {arguments}");
                num_calls += 1;
            }
        }
        assert!(num_calls >= 6, "{format}");
    }
}

#[test]
fn every_token_that_may_end_a_trigger_leads_on() {
    for (format, start) in [
        (ToolFormat::Hermes, "<tool_call"),
        (ToolFormat::SmolLm2, "<tool_call"),
        (ToolFormat::Mistral, "[TOOL_CALLS"),
    ] {
        let chat = model_for(format);
        let output = chat.prepare(&request()).unwrap().output;
        let after_start = || {
            let mut constraint = output.constraint().unwrap();
            chat.encode(start, false)
                .unwrap()
                .into_iter()
                .for_each(|token| constraint.accept(token).unwrap());
            constraint
        };
        let mask = after_start().allowed().unwrap();
        let last = if format == ToolFormat::Mistral { b']' } else { b'>' };
        let enders: Vec<_> =
            (17..chat.vocab_size() as u32).filter(|&id| chat.token_bytes(id)[0] == last).collect();
        let allowed: Vec<_> = enders.iter().filter(|&&id| is_allowed(&mask, id)).collect();
        assert!(!allowed.is_empty() && allowed.len() < enders.len(), "{format}");
        for &token in allowed {
            let mut constraint = after_start();
            constraint.accept(token).unwrap();
            assert!(constraint.allowed().unwrap().unwrap().iter().any(|&word| word != 0));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(120) })]

    #[test]
    fn any_split_into_tokens_parses_alike(format in select(&ToolFormat::ALL[..]), picks in any::<[Index; 32]>()) {
        let (reasoning, content, lead) = match format {
            ToolFormat::Hermes => ("é </thin 🙂", "Olá <tool 🙂", "<think>\né </thin 🙂\n</think>\n\nOlá <tool 🙂\n"),
            ToolFormat::Llama3 => ("", "", " "),
            ToolFormat::Harmony => (
                "é <|en 🙂",
                "Olá <|e 🙂",
                "<|channel|>analysis<|message|>é <|en 🙂<|end|><|start|>assistant\
                 <|channel|>commentary<|message|>Olá <|e 🙂<|end|><|start|>assistant",
            ),
            _ => ("", "Olá <tool 🙂", "Olá <tool 🙂\n"),
        };
        let chat = model_for(format);
        let text = format!("{lead}{}", written(format, &sample_calls(format)));
        let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
        while !rest.is_empty() {
            let token = *picks[tokens.len() % picks.len()].get(&prefixes(chat, rest));
            rest = &rest[chat.token_bytes(token).len()..];
            tokens.push(token);
        }
        // A stop string has no say inside a call.
        let request = Conversation { stop: vec!["ação".into(), "🙂!".into()], ..request() };
        let output = chat.prepare(&request).unwrap().output;
        let reply = Reply::parse(&output, &tokens);
        prop_assert_eq!((&*reply.reasoning, &*reply.content, reply.json_calls()), (reasoning, content, sample_calls(format)));
        prop_assert_eq!(reply, Reply::parse(&output, &chat.encode(&text, false).unwrap()));
    }
}

#[test]
fn granite_may_open_its_calls_in_plain_text() {
    let request = Conversation { tools: vec![tool("f", json!({"type": "object"}))], ..ask("Hi") };
    let text = "<tool_call>[{\"name\": \"f\", \"arguments\": {}}]";
    assert_eq!(write(model_for(ToolFormat::Granite), &request, text).unwrap().json_calls().len(), 1);
}

#[test]
fn marked_arguments_nest_and_fall_back_on_json() {
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "ação": {"type": "boolean"}}});
    let properties = json!({
        "chain": {"$ref": "#/$defs/node"}, "code": {"type": "string", "pattern": "^[A-Z]\"$"}, "empty": {"type": "string"},
        "free": {"type": "object"}, "list": {"type": "array", "items": {"enum": ["c", null]}, "minItems": 2, "maxItems": 3},
        "odd": {"type": "object", "properties": {"a b": {"type": "integer"}}},
    });
    let schema = json!({"properties": properties, "$defs": {"node": node}});
    let request = Conversation { tools: vec![tool("f", schema)], ..ask("Hi") };
    let call = |arguments: &str| {
        let text = format!("<|tool_call>call:f{{{}}}<tool_call|>", arguments.replace('\'', "<|\"|>"));
        write(model("marked"), &request, &text)
    };
    let reply = call(
        r#"chain:{ação:true,next:{next:{}}},code:"A\"",empty:'',free:{a:[-1.5,'x\,"'],b:null},list:['c',null],odd:{"a b": 1}"#,
    );
    let expected = json!({
        "chain": {"ação": true, "next": {"next": {}}}, "code": "A\"", "empty": "",
        "free": {"a": [-1.5, "x\\,\""], "b": null}, "list": ["c", null], "odd": {"a b": 1},
    });
    assert_eq!(reply.unwrap().json_calls(), [("f", expected)]);
    for wrong in
        ["list:['c']", "list:['c','c','c','c']", "list:['c','d']", ",empty:''", "empty:'',", "code:'a'"]
    {
        assert!(call(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn tagged_values_may_be_spelt_as_python_prints_them_where_the_schema_allows() {
    let properties = json!({
        "flag": {"type": "boolean"}, "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]}, "sure": {"type": "boolean", "const": true}, "text": {"type": "string"},
    });
    let request = Conversation { tools: vec![tool("f", json!({"properties": properties}))], ..ask("Hi") };
    let call = |key: &str, value: &str| {
        let text = format!(
            "<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        write(model_for(ToolFormat::QwenXml), &request, &text)
            .map(|reply| reply.json_calls()[0].1[key].to_string())
    };
    for (key, written, read) in [
        ("flag", "True", "true"),
        ("flag", "False", "false"),
        ("flag", "true", "true"),
        ("maybe", "None", "null"),
        ("note", "None", "null"),
        ("note", "Nonetheless", "\"Nonetheless\""),
        ("text", "None", "\"None\""),
    ] {
        assert_eq!(call(key, written).unwrap(), read);
    }
    assert!(
        [("flag", "None"), ("maybe", "True"), ("sure", "False")]
            .iter()
            .all(|(key, value)| call(key, value).is_err())
    );
}

#[test]
fn a_tagged_call_fits_one_of_the_objects_that_its_schema_combines() {
    let object = |properties: Value| json!({"required": Vec::from_iter(properties.as_object().unwrap().keys()), "properties": properties});
    let (text, number) = (json!({"type": "string"}), json!({"type": "number"}));
    let refund = object(json!({"action": {"const": "refund"}, "amount": number}));
    let cancel = object(json!({"order": text, "action": {"const": "cancel"}}));
    let track = object(json!({"action": {"const": "track"}, "order": {"type": ["string", "null"]}}));
    let amount_or_reason =
        json!({"anyOf": [object(json!({"amount": number})), object(json!({"reason": text}))]});
    let cases = [
        (
            json!({"oneOf": [refund, {"anyOf": [{"$ref": "#/$defs/cancel"}, track]}], "$defs": {"cancel": cancel}}),
            json!([
                {"action": "refund", "amount": 5}, {"order": "5", "action": "cancel"},
                {"action": "track", "order": "A-17"}, {"action": "track", "order": null},
            ]),
            json!([{}, {"action": "delete"}, {"action": "refund", "order": "5"}, {"order": "5"}]),
        ),
        (
            json!({"allOf": [object(json!({"id": number})), amount_or_reason]}),
            json!([{"id": 7, "amount": 5}, {"id": 7, "reason": "5"}]),
            json!([{"id": 7}, {"amount": 5}]),
        ),
        (
            json!({"allOf": [object(json!({"n": number, "s": text})), object(json!({"n": {"maximum": 10}, "s": {"enum": ["a"]}}))]}),
            json!([{"n": 10, "s": "a"}]),
            json!([{"n": 500, "s": "a"}, {"n": 1, "s": "b"}]),
        ),
        (
            json!({"properties": {"a": number, "b": text}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
            json!([{"a": 1}, {"b": "1"}, {"a": 1, "b": "x"}]),
            json!([{}]),
        ),
        (
            json!({"properties": {"a": number}, "anyOf": [{"required": ["a"]}, {"$ref": "#"}]}),
            json!([{"a": 1}]),
            json!([]),
        ),
    ];
    assert_tagged_calls(cases);
}

#[test]
fn a_tagged_value_has_its_type_though_its_key_is_not_declared() {
    let number = json!({"type": "number"});
    assert_tagged_calls([
        (
            json!({"additionalProperties": {"type": "number", "minimum": 0}}),
            json!([{}, {"São Paulo": 5, "Recife": 0.5}]),
            json!([{"Recife": "many"}, {"Recife": -1}]),
        ),
        (json!({"additionalProperties": {"enum": ["on", "off"]}}), json!([{"a": "on"}]), json!([{"a": "5"}])),
        (json!({"type": "object"}), json!([{"a": "5", "b": "some words"}]), json!([])),
        (
            json!({"additionalProperties": number, "required": ["total"]}),
            json!([{"total": 5}]),
            json!([{}, {"total": "many"}]),
        ),
        (
            json!({"patternProperties": {"^n": number}, "additionalProperties": false}),
            json!([{"n1": 5}]),
            json!([{"n1": "many"}]),
        ),
        (
            json!({"patternProperties": {"^n": number, "^b": {"type": "boolean"}}}),
            json!([{"n1": 5, "b1": true}]),
            json!([]),
        ),
        (
            json!({"patternProperties": {"^n": number}, "required": ["city"]}),
            json!([{"city": "Recife"}]),
            json!([{}]),
        ),
        (
            json!({"patternProperties": {".*": {"type": "string"}}}),
            json!([{"env": "prod east", "port": "8080"}]),
            json!([]),
        ),
        (
            json!({"anyOf": [{"properties": {"id": {"type": "string"}}}, {"additionalProperties": {"type": "string"}}]}),
            json!([{"id": "7"}, {"name": "Ana", "id": "7"}]),
            json!([]),
        ),
        // Under the second option, words for `n` would be read as the first one's JSON.
        (
            json!({"anyOf": [{"properties": {"q": {"type": "string"}, "n": number}}, {"type": "object"}]}),
            json!([{"q": "some words", "n": 5}, {"name": "5", "b": "some words"}]),
            json!([{"n": "many"}]),
        ),
    ]);
}

#[test]
fn a_strict_tagged_call_is_refused_undeclared_keys_beside_declared_ones() {
    let code = |properties: Value| {
        let schema = json!({"properties": properties, "additionalProperties": {"type": "number"}});
        let request = Conversation { tools: vec![Tool { strict: true, ..tool("f", schema) }], ..ask("Hi") };
        model("tagged").prepare(&request).err().map(|error| error.code)
    };
    assert_eq!([json!({}), json!({"a": {}})].map(code), [None, Some("unsupported_schema_keyword")]);
}

/// Each case is a schema, the arguments that can be written and are read back, and those that cannot be written.
fn assert_tagged_calls(cases: impl IntoIterator<Item = (Value, Value, Value)>) {
    for (schema, valid, invalid) in cases {
        let request = Conversation { tools: vec![tool("f", schema)], ..ask("Hi") };
        let call = |arguments: &Value| {
            let text = written(ToolFormat::QwenXml, &[("f", arguments.clone())]);
            write(model("tagged"), &request, &text).ok().map(|reply| reply.json_calls()[0].1.clone())
        };
        for arguments in valid.as_array().unwrap() {
            assert_eq!(call(arguments).as_ref(), Some(arguments));
        }
        for arguments in invalid.as_array().unwrap() {
            assert_eq!(call(arguments), None, "{arguments}");
        }
    }
}
