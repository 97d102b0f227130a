//! Schemas that are small to send and dear to follow: some known, and any number drawn from a seed.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Map, Value, json};

fn named(count: usize, mut schema: impl FnMut(usize) -> Value) -> Map<String, Value> {
    (0..count).map(|index| (format!("p{index}"), schema(index))).collect()
}

pub fn known() -> Vec<(&'static str, Value)> {
    let prime = json!({"type": "integer", "multipleOf": 999_983, "minimum": 1});
    let doubling = named(40, |index| {
        let half = json!({"type": "object", "$ref": format!("#/$defs/p{}", index + 1)});
        if index == 39 { json!({}) } else { json!({"properties": {"a": half, "b": half}}) }
    });
    let ambiguous =
        json!({"type": "array", "items": {"anyOf": vec![json!({"$ref": "#"}); 300]}, "minItems": 1});
    let words: Vec<_> = (0..5000).map(|index| json!([index])).collect();
    let classes = ["[a-z]", "[A-Z]", r"\d", "[^a-zA-Z0-9]"].map(|pattern| json!({"pattern": pattern}));
    let lists = |inner| json!({"type": "array", "items": inner, "minItems": 1000});
    vec![
        ("a password", json!({"type": "string", "minLength": 8, "maxLength": 64, "allOf": classes})),
        ("m1024", json!({"type": "integer", "multipleOf": 1024, "minimum": 1})),
        ("m3600", json!({"type": "integer", "multipleOf": 3600, "minimum": 1, "maximum": 100000000})),
        ("m86400", json!({"type": "integer", "multipleOf": 86400})),
        ("m1e6", json!({"type": "integer", "multipleOf": 1000000})),
        ("m9973", json!({"type": "integer", "multipleOf": 9973})),
        ("m997", json!({"type": "integer", "multipleOf": 997,"minimum":1})),
        ("a large prime", prime.clone()),
        ("a large prime beside null", json!({"anyOf": [{"type": "null"}, prime]})),
        ("a forced list", json!({"type": "array", "items": {"const": 1}, "minItems": 100_000})),
        ("forced lists of lists", lists(lists(lists(json!({"const": "a".repeat(1000)}))))),
        ("a forced string", json!({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"})),
        ("forced for ever", json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})),
        ("references that double", json!({"$ref": "#/$defs/p0", "$defs": doubling})),
        ("a long text for each option", json!({"items": {"const": "a".repeat(300_000)}, "enum": words})),
        ("ambiguous lists", json!({"anyOf": [ambiguous, {"const": 1}]})),
        (
            "at least one of many",
            json!({"properties": named(3000, |_| json!({})), "minProperties": 1, "additionalProperties": false}),
        ),
        (
            "many undeclared names",
            json!({"required": named(50_000, |_| json!(0)).keys().collect::<Vec<_>>()}),
        ),
        (
            "many patterns of names",
            json!({"patternProperties": (0..2000).map(|index| (format!("^{index}$"), json!({}))).collect::<Map<_, _>>()}),
        ),
        ("many classes", json!({"type": "string", "pattern": r"\p{L}".repeat(100_000)})),
        (
            "a type many times",
            json!({"type": vec!["array"; 10_000], "items": {"const": "a".repeat(300_000)}}),
        ),
        (
            "a pattern with many states",
            json!({"type": "string", "pattern": "[aeiou ].{24}$", "maxLength": 200}),
        ),
    ]
}

const COUNTS: [u64; 9] = [0, 1, 2, 3, 8, 64, 1000, 100_000, 4_000_000_000];
const PATTERNS: [&str; 10] = [
    "[a-z]",
    r"\d",
    "[^a-zA-Z0-9]",
    r"^\d{3}\.\d{3}\.\d{3}-\d{2}$",
    r"^\p{L}+$",
    "^(a|b)*a(a|b){18}$",
    "^(a{97})+$",
    "^(?=.*a).*$",
    "(",
    "^x{5000}$",
];

pub fn random(random: &mut StdRng, depth: usize) -> Value {
    let inner = |random: &mut StdRng| self::random(random, depth - 1);
    let several =
        |random: &mut StdRng| (0..random.random_range(1..4)).map(|_| inner(random)).collect::<Vec<_>>();
    let count = |random: &mut StdRng| json!(COUNTS.choose(random));
    let number = |random: &mut StdRng| {
        json!(
            [json!(0.01), json!(3), json!(-7), json!(9973), json!(999_983), json!(u64::MAX), json!(1e30)]
                .choose(random)
        )
    };
    let (mut schema, keywords): (_, &[_]) = match random.random_range(0..if depth == 0 { 4 } else { 9 }) {
        0 => (json!({"type": "string"}), &["pattern", "format", "minLength", "maxLength"]),
        1 => (
            json!({"type": (["integer", "number"].choose(random))}),
            &["multipleOf", "minimum", "exclusiveMaximum"],
        ),
        2 => (json!({"enum": [1, "a", null, [true], {"b": "é"}]}), &["maxLength", "minimum"]),
        3 => (json!({"$ref": "#"}), &["minItems"]),
        4 | 5 => (json!({"type": "array", "items": inner(random)}), &["minItems", "maxItems"]),
        6 | 7 => {
            let properties = named(random.random_range(1..4), |_| inner(random));
            (json!({"type": "object", "properties": properties, "required": ["p0"]}), &["minProperties"])
        }
        _ => (json!({*["anyOf", "allOf", "oneOf"].choose(random).unwrap(): several(random)}), &["pattern"]),
    };
    for &keyword in keywords {
        if random.random_bool(0.35) {
            schema[keyword] = match keyword {
                "pattern" => json!(PATTERNS.choose(random)),
                "format" => json!(["date-time", "email", "uri", "ipv6"].choose(random)),
                "multipleOf" | "minimum" | "exclusiveMaximum" => number(random),
                _ => count(random),
            };
        }
    }
    schema
}
