//! Arguments as Gemma 4 writes them: `{city:<|"|>Recife<|"|>,days:[1,2]}`. A part of the schema that this notation
//! cannot hold a value to, such as a pattern, is written in JSON instead. The parser reads both.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::lark::{Lark, Spacing};
use super::parts::{has_only, properties, resolve, standalone};
use super::{literal, schema};
use crate::format::{QUOTE_MARK, write_marked};
use crate::json::long_integer;

const STRUCTURAL_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    "$defs",
    "definitions",
];
const NUMERIC_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const ALL_TYPES: [&str; 6] = ["string", "array", "object", "number", "boolean", "null"];
/// Past this many items, a repetition is left to the JSON compiler, whose work is bounded.
const MAX_COUNTED_ITEMS: u64 = 1000;
static ANYTHING: Value = Value::Bool(true);

/// Writes the rule `name`, and those that it uses.
pub(super) fn write(lark: &mut Lark, name: &str, root: &Value, strict: bool) -> Result<(), String> {
    let mark = literal(QUOTE_MARK);
    lark.rule(&format!("{name}_text[lazy]"), &format!("{mark} /(?s:.*)/ {mark}"))?;
    let mut writer = Writer { lark, name, root, strict, rules: HashMap::new(), pending: Vec::new() };
    let start = writer.rule_of(root);
    while let Some((rule, schema)) = writer.pending.pop() {
        writer.write_value(&rule, schema)?;
    }
    lark.rule(name, &start)
}

struct Writer<'a> {
    lark: &'a mut Lark,
    name: &'a str,
    root: &'a Value,
    strict: bool,
    /// Each schema's rule, by its address, so that a reference may lead back.
    rules: HashMap<*const Value, String>,
    /// The rules that are named but not yet written.
    pending: Vec<(String, &'a Value)>,
}

impl<'a> Writer<'a> {
    fn rule_of(&mut self, schema: &'a Value) -> String {
        let schema = resolve(schema, self.root);
        let new_rule = format!("{}_{}", self.name, self.rules.len());
        let rule = self.rules.entry(schema).or_insert_with(|| {
            self.pending.push((new_rule.clone(), schema));
            new_rule
        });
        rule.clone()
    }

    fn write_value(&mut self, rule: &str, schema: &'a Value) -> Result<(), String> {
        let options =
            if let Some(options) = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"])) {
                let possible = options.iter().filter(|option| !schema::is_impossible(option));
                possible.map(|option| self.rule_of(option)).collect()
            } else if let Some(choices) = choices(schema) {
                choices
            } else if is_expressible(schema) {
                self.options_by_type(rule, schema)?
            } else {
                Vec::new()
            };
        if options.is_empty() {
            return self.lark.json(rule, &standalone(schema, self.root), self.strict, Spacing::OneLine);
        }
        self.lark.rule(rule, &options.join(" | "))
    }

    fn options_by_type(&mut self, rule: &str, schema: &'a Value) -> Result<Vec<String>, String> {
        let (mut options, mut scalar_types) = (Vec::new(), Vec::new());
        for kind in types(schema) {
            match kind {
                "string" => options.push(format!("{}_text", self.name)),
                "array" => options.push(self.array(schema)),
                "object" => options.push(self.object(rule, schema)?),
                scalar => scalar_types.push(scalar),
            }
        }
        if !scalar_types.is_empty() {
            let mut scalar = json!({"type": scalar_types});
            for keyword in NUMERIC_KEYWORDS.into_iter().filter(|keyword| schema.get(keyword).is_some()) {
                scalar[keyword] = schema[keyword].clone();
            }
            let scalar_rule = format!("{rule}_scalar");
            self.lark.json(&scalar_rule, &scalar, self.strict, Spacing::OneLine)?;
            options.push(scalar_rule);
        }
        Ok(options)
    }

    fn array(&mut self, schema: &'a Value) -> String {
        let item = self.rule_of(schema.get("items").unwrap_or(&ANYTHING));
        let min_items = schema["minItems"].as_u64().unwrap_or(0);
        let min_more = min_items.saturating_sub(1);
        let more = match schema["maxItems"].as_u64() {
            Some(1) => String::new(),
            Some(max_items) => format!(r#"("," {item}){{{min_more},{}}}"#, max_items - 1),
            None => format!(r#"("," {item}){{{min_more},}}"#),
        };
        format!(r#""[" ({item} {more}){} "]""#, if min_items == 0 { "?" } else { "" })
    }

    fn object(&mut self, rule: &str, schema: &'a Value) -> Result<String, String> {
        let mut properties = properties(schema);
        let extra = schema.get("additionalProperties").unwrap_or(&ANYTHING);
        if properties.is_empty() && !schema::is_impossible(extra) {
            let member = format!(r#"/[\p{{L}}\p{{N}}_.$@-]{{1,64}}:/ {}"#, self.rule_of(extra));
            return Ok(format!(r#""{{" ({member} ("," {member})*)? "}}""#));
        }
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // The members from a property on: where none has come before, and where a comma must lead.
        let (mut as_first, mut after_another) = (r#""""#.to_owned(), String::new());
        for (index, (key, value, is_required)) in properties.into_iter().enumerate().rev() {
            let member = format!("{} {} {after_another}", literal(&format!("{key}:")), self.rule_of(value));
            let (mut first, mut later) = (member.clone(), format!(r#""," {member}"#));
            if !is_required {
                first += &format!(" | {as_first}");
                later += &format!(r#" | "" {after_another}"#);
            }
            (as_first, after_another) = (format!("{rule}_first_{index}"), format!("{rule}_later_{index}"));
            self.lark.rule(&as_first, &first)?;
            self.lark.rule(&after_another, &later)?;
        }
        Ok(format!(r#""{{" {as_first} "}}""#))
    }
}

fn types(schema: &Value) -> Vec<&str> {
    match &schema["type"] {
        Value::String(kind) => vec![kind],
        Value::Array(kinds) => kinds.iter().filter_map(Value::as_str).collect(),
        _ => ALL_TYPES.into(),
    }
}

/// The literals of an `enum` or `const` of strings and null.
fn choices(schema: &Value) -> Option<Vec<String>> {
    let values =
        schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))?;
    let is_plain = |value: &Value| match value {
        Value::String(text) => {
            types(schema).contains(&"string") && !text.contains("<|") && long_integer(text).is_none()
        }
        other => other.is_null() && types(schema).contains(&"null"),
    };
    let is_alone = has_only(schema, &["type", "enum"]) || has_only(schema, &["type", "const"]);
    (is_alone && values.iter().all(is_plain))
        .then(|| values.iter().map(|value| literal(&write_marked(value))).collect())
}

fn is_expressible(schema: &Value) -> bool {
    let is_bare =
        |key: &str| !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_.$@-".contains(c));
    let count = |keyword: &str, default: u64| schema.get(keyword).map_or(Some(default), Value::as_u64);
    let has_usual_counts = (count("minItems", 0).zip(count("maxItems", MAX_COUNTED_ITEMS)))
        .is_some_and(|(min, max)| min <= max && (1..=MAX_COUNTED_ITEMS).contains(&max));
    let has_usual_items =
        schema.get("items").is_none_or(|items| !items.is_array() && !schema::is_impossible(items));
    *schema == true
        || has_only(schema, &[&STRUCTURAL_KEYWORDS[..], &NUMERIC_KEYWORDS].concat())
            && has_usual_counts
            && has_usual_items
            && properties(schema).iter().all(|(key, ..)| is_bare(key))
}
