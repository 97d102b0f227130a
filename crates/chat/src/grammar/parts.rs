//! Takes a schema apart, for the formats whose arguments are not one JSON document.

use serde_json::{Map, Value, json};

use super::schema;

const MAX_REFERENCE_HOPS: usize = 8;

/// Each property's key, its schema, and whether it is required.
pub(super) fn properties(object: &Value) -> Vec<(&str, &Value, bool)> {
    let required = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut missing: Map<_, _> = required.clone().map(|key| (key.to_owned(), Value::Null)).collect();
    let mut properties = Vec::new();
    for (key, schema) in object["properties"].as_object().into_iter().flatten() {
        let is_required = missing.swap_remove(key).is_some();
        if is_required || !schema::is_impossible(schema) {
            properties.push((key.as_str(), schema, is_required));
        }
    }
    // A required key may fit none of the patterns.
    let additional = object.get("additionalProperties").filter(|_| object["patternProperties"].is_null());
    let schema = additional.filter(|it| !schema::is_impossible(it)).unwrap_or(&Value::Bool(true));
    properties.extend(required.filter(|key| missing.contains_key(*key)).map(|key| (key, schema, true)));
    properties
}

/// Follows references that have nothing beside them but definitions and a type, and choices of one possible option.
pub(super) fn resolve<'a>(mut schema: &'a Value, root: &'a Value) -> &'a Value {
    for _ in 0..MAX_REFERENCE_HOPS {
        let target =
            referred(schema, root).filter(|_| has_only(schema, &["$ref", "$defs", "definitions", "type"]));
        match target.or_else(|| only_option(schema)) {
            Some(target) => schema = target,
            None => break,
        }
    }
    schema
}

/// What its `$ref` points to.
pub(super) fn referred<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

fn only_option(schema: &Value) -> Option<&Value> {
    let options = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"]))?;
    let mut possible = options.iter().filter(|option| !schema::is_impossible(option));
    possible.next().filter(|_| possible.next().is_none())
}

pub(super) fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    schema.as_object().is_some_and(|schema| schema.keys().all(|keyword| keywords.contains(&keyword.as_str())))
}

/// A property's schema as a document of its own, in which its references into `root` still resolve.
pub(super) fn standalone(schema: &Value, root: &Value) -> Value {
    if !schema.to_string().contains("\"$ref\"") {
        return schema.clone();
    }
    let mut document = json!({"allOf": [schema], "$defs": {"root": root}});
    schema::visit(&mut document, &mut |schema| {
        schema.shift_remove("$id");
        if let Some(Value::String(target)) = schema.get_mut("$ref")
            && (target == "#" || target.starts_with("#/"))
        {
            target.insert_str(1, "/$defs/root");
        }
    });
    document
}
