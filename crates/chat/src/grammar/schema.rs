//! Prepares a user's JSON Schema for llguidance: what cannot be enforced is refused if strict, and relaxed if not.

use std::ops::Range;

use serde_json::{Map, Value, json};

use crate::RequestError;

/// In one schema, at all levels.
pub(super) const MAX_PROPERTIES: usize = 5000;

/// No grammar can enforce these.
const UNENFORCEABLE: &[&str] = &[
    "not",
    "if",
    "then",
    "else",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "propertyNames",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// These can be enforced in most uses, and only compiling tells which: a pattern may look ahead, for example.
const DOUBTFUL: &[&str] = &[
    "pattern",
    "format",
    "oneOf",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "multipleOf",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "enum",
    "const",
];

/// These say nothing about which values are valid. `x-guidance` would let a request set the compiler's options.
const IGNORED: &[&str] =
    &["$schema", "$comment", "title", "description", "default", "examples", "deprecated", "x-guidance"];

pub(super) const COMBINATORS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];

pub(super) struct Schema {
    value: Value,
    strict: bool,
    param: String,
}

impl Schema {
    pub fn new(mut value: Value, strict: bool, param: String) -> Result<Self, RequestError> {
        let mut unenforceable = None;
        let mut is_composed = false;
        let mut num_properties = 0;
        visit(&mut value, &mut |schema| {
            schema.retain(|keyword, value| !says_nothing(keyword, value));
            translate_dialects(schema);
            for &keyword in UNENFORCEABLE {
                if schema.shift_remove(keyword).is_some() {
                    unenforceable.get_or_insert(keyword);
                }
            }
            is_composed |= adds_up_properties(schema);
            num_properties += schema.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        });
        if num_properties > MAX_PROPERTIES {
            let message =
                format!("the schema has {num_properties} properties, but the limit is {MAX_PROPERTIES}");
            return Err(RequestError::new("schema_too_large", param, message));
        }
        if !is_composed {
            visit(&mut value, &mut close_object);
        }
        let schema = Self { value, strict, param };
        match unenforceable {
            Some(keyword) if strict => Err(schema.cannot_enforce(keyword)),
            _ => Ok(schema),
        }
    }

    /// With every doubtful keyword in it.
    pub fn whole(&self) -> &Value {
        &self.value
    }

    /// Leaves out only those uses of doubtful keywords that keep the schema from compiling.
    pub fn relax(&self, compiles: impl Fn(&Value) -> Result<(), String>) -> Result<Value, RequestError> {
        if compiles(&self.value).is_ok() {
            return Ok(self.value.clone());
        }
        let (loosest, uses) = self.keeping(&[]);
        compiles(&loosest).map_err(|reason| self.error(&reason))?;
        let mut kept = vec![false; uses.len()];
        // Takes the uses back by halves, which finds a few bad ones among many in few compilations.
        let mut pending: Vec<Range<usize>> = std::iter::once(0..uses.len()).collect();
        while let Some(range) = pending.pop() {
            kept[range.clone()].fill(true);
            if compiles(&self.keeping(&kept).0).is_ok() {
                continue;
            }
            kept[range.clone()].fill(false);
            if range.len() > 1 {
                // Passing the limit on time fails every attempt, and must end the search.
                compiles(&loosest).map_err(|reason| self.error(&reason))?;
                let middle = range.start + range.len() / 2;
                pending.extend([middle..range.end, range.start..middle]);
            } else if let Some(keyword) = uses.get(range.start).filter(|_| self.strict) {
                return Err(self.cannot_enforce(keyword));
            }
        }
        Ok(self.keeping(&kept).0)
    }

    /// The schema with only the doubtful uses marked in `kept`, and the keyword of every use.
    fn keeping(&self, kept: &[bool]) -> (Value, Vec<&'static str>) {
        let mut value = self.value.clone();
        let mut uses = Vec::new();
        visit(&mut value, &mut |schema| {
            for &keyword in DOUBTFUL {
                if schema.contains_key(keyword) {
                    if kept.get(uses.len()) != Some(&true) {
                        loosen(schema, keyword);
                    }
                    uses.push(keyword);
                }
            }
        });
        (value, uses)
    }

    pub fn cannot_enforce(&self, keyword: &str) -> RequestError {
        let message = format!(
            "the schema's `{keyword}` cannot be enforced while generating, or contradicts another keyword; \
             remove it, or set strict to false to have it relaxed"
        );
        RequestError::new("unsupported_schema_keyword", &self.param, message)
    }

    pub fn error(&self, reason: &str) -> RequestError {
        RequestError::new("invalid_json_schema", &self.param, format!("the schema cannot be used: {reason}"))
    }
}

fn says_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "const" => false,
        "not" => value.is_null() || value == false,
        "uniqueItems" => value != true,
        // Draft 3 put a flag in each property, and hand-written schemas still do.
        "required" => value.is_boolean() || value.is_null(),
        // What Pydantic and Zod write for any mapping.
        "propertyNames" => *value == json!({"type": "string"}),
        _ => value.is_null() || IGNORED.contains(&keyword),
    }
}

/// Rewrites what Zod and OpenAPI say in words of their own. Subschemas stay in place, since a `$ref` may point at them.
fn translate_dialects(schema: &mut Map<String, Value>) {
    // Zod's `undefined`, which it puts beside every optional value.
    if schema.get("not").is_some_and(|negated| negated == true || *negated == json!({})) {
        schema.retain(|keyword, _| ["$defs", "definitions", "nullable"].contains(&keyword.as_str()));
        schema.insert("anyOf".into(), json!([false]));
    }
    if schema.shift_remove("nullable") == Some(true.into()) {
        allow_null(schema);
    }
}

fn allow_null(schema: &mut Map<String, Value>) {
    if let Some(value) = schema.shift_remove("const") {
        schema.insert("enum".into(), json!([value]));
    }
    if let Some(name) = schema.get_mut("type").filter(|name| name.is_string()) {
        *name = json!([name.take()]);
    }
    if schema.contains_key("$ref") || schema.contains_key("allOf") {
        let combinators = COMBINATORS.iter().filter_map(|&keyword| schema.shift_remove_entry(keyword));
        let combined: Map<_, _> = combinators.collect();
        schema.insert("anyOf".into(), json!([combined]));
    }
    let null = json!({"type": "null"});
    for (keyword, option) in
        [("type", &json!("null")), ("enum", &Value::Null), ("anyOf", &null), ("oneOf", &null)]
    {
        if let Some(Value::Array(options)) = schema.get_mut(keyword)
            && !options.contains(option)
        {
            options.push(option.clone());
        }
    }
}

/// Whether no value fits, as with what [`translate_dialects`] makes of Zod's `undefined`.
pub(super) fn is_impossible(schema: &Value) -> bool {
    schema == false || schema["anyOf"].as_array().is_some_and(|options| options.iter().all(is_impossible))
}

fn loosen(schema: &mut Map<String, Value>, keyword: &str) {
    let removed = schema.shift_remove(keyword);
    match (keyword, removed) {
        ("oneOf", Some(options)) => drop(schema.entry("anyOf").or_insert(options)),
        ("patternProperties", _) => drop(schema.shift_remove("additionalProperties")),
        ("const", Some(Value::Object(_))) => drop(schema.entry("type").or_insert("object".into())),
        ("const", Some(Value::Array(_))) => drop(schema.entry("type").or_insert("array".into())),
        _ => {}
    }
}

/// Whether an object's properties may be declared in more than one place, so that no one place can be closed.
fn adds_up_properties(schema: &Map<String, Value>) -> bool {
    let parts = COMBINATORS.iter().chain(&["properties"]).filter(|&&keyword| schema.contains_key(keyword));
    parts.count() > 1 || schema.get("allOf").and_then(Value::as_array).is_some_and(|all| all.len() > 1)
}

/// Allows only the declared properties, unless the schema asks for more. Such values are still valid, and the model
/// cannot invent an argument.
fn close_object(schema: &mut Map<String, Value>) {
    let Some(properties) = schema.get("properties").and_then(Value::as_object) else { return };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let asks_for_more = properties.is_empty()
        || required.any(|name| name.as_str().is_none_or(|name| !properties.contains_key(name)))
        || ["patternProperties", "minProperties"].iter().any(|&keyword| schema.contains_key(keyword));
    if !asks_for_more {
        schema.entry("additionalProperties").or_insert(false.into());
    }
}

/// Calls `each` on every subschema, children first. Names of properties and `enum` values are not keywords.
pub(super) fn visit(schema: &mut Value, each: &mut impl FnMut(&mut Map<String, Value>)) {
    let Some(schema) = schema.as_object_mut() else { return };
    for (keyword, value) in schema.iter_mut() {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(|child| visit(child, each));
            }
            // Where OpenAPI keeps its definitions.
            ("components", Value::Object(components)) => {
                let named = components.get_mut("schemas").and_then(Value::as_object_mut);
                named.into_iter().flat_map(Map::values_mut).for_each(|child| visit(child, each));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(list)) => {
                list.iter_mut().for_each(|child| visit(child, each));
            }
            ("items" | "additionalItems" | "additionalProperties", child) => visit(child, each),
            _ => {}
        }
    }
    each(schema);
}
