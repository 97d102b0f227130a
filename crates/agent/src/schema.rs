//! JSON Schemas: deriving small ones from Rust types, and checking values against them.

use pavio_client::text::excerpt;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::Value;

/// A schema with none of these at its root accepts anything, as validators ignore the keys that they do not know.
const ROOT_KEYWORDS: [&str; 16] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "items",
    "prefixItems",
    "enum",
    "const",
    "pattern",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
];

/// The schema of `T`, without the annotations that cost tokens on every turn and tell a model nothing.
pub(crate) fn of<T: JsonSchema>() -> Value {
    let drop_number_format = |schema: &mut schemars::Schema| {
        let rust_only =
            |format: &str| ["int", "uint", "float", "double"].iter().any(|n| format.starts_with(n));
        if schema.get("format").and_then(Value::as_str).is_some_and(rust_only) {
            schema.remove("format");
        }
    };
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| {
            settings.meta_schema = None;
            settings.inline_subschemas = true;
        })
        .with_transform(RecursiveTransform(drop_number_format));
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.to_value()
}

/// Says what is wrong with `value`, in words for the model.
pub(crate) fn check(schema: &Value, value: &Value) -> Result<(), String> {
    let validator = jsonschema::validator_for(schema).map_err(|error| error.to_string())?;
    let faults: Vec<_> = validator
        .iter_errors(value)
        .take(5)
        .map(|error| {
            let fault = excerpt(&error.to_string(), 300);
            match error.instance_path().as_str().trim_start_matches('/') {
                "" => fault,
                place => format!("{place}: {fault}"),
            }
        })
        .collect();
    if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
}

/// Says why `schema` is no JSON Schema.
pub(crate) fn check_definition(schema: &Value) -> Result<(), String> {
    jsonschema::validator_for(schema).map(drop).map_err(|error| error.to_string())
}

/// `given` without OpenAI's wrappers, or why it cannot constrain an answer.
pub(crate) fn for_answer(mut given: Value) -> Result<Value, String> {
    for wrapper in ["json_schema", "schema"] {
        if given[wrapper].is_object() && given.get("properties").is_none() {
            given = given[wrapper].take();
        }
    }
    check_definition(&given)
        .map_err(|fault| format!("the answer schema is no valid JSON Schema: {fault}"))?;
    let has_keyword = ROOT_KEYWORDS.iter().any(|keyword| given.get(keyword).is_some());
    // An empty one is how to ask for any JSON.
    if !has_keyword && given.as_object().is_some_and(|fields| !fields.is_empty()) {
        let example =
            r#"{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}"#;
        return Err(format!("the answer schema constrains nothing; write a JSON Schema, such as {example}"));
    }
    Ok(given)
}

pub(crate) fn is_required(schema: &Value, property: &str) -> bool {
    schema["required"].as_array().is_some_and(|names| names.iter().any(|name| name == property))
}

/// A copy of `schema` whose internal references still hold when it is placed at `pointer` in another.
pub(crate) fn embedded(schema: &Value, pointer: &str) -> Value {
    match schema {
        Value::Array(items) => items.iter().map(|item| embedded(item, pointer)).collect(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, value)| !(matches!(key.as_str(), "$schema" | "$id") && value.is_string()))
            .map(|(key, value)| match value.as_str().and_then(|target| target.strip_prefix('#')) {
                Some(target) if key == "$ref" => (key.clone(), format!("#{pointer}{target}").into()),
                _ => (key.clone(), embedded(value, pointer)),
            })
            .collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_survive_embedding() {
        let inner =
            json!({"$defs": {"id": {"type": "integer"}}, "properties": {"id": {"$ref": "#/$defs/id"}}});
        let outer = json!({"properties": {"arguments": embedded(&inner, "/properties/arguments")}});
        assert_eq!(check(&outer, &json!({"arguments": {"id": 7}})), Ok(()));
        assert_eq!(
            check(&outer, &json!({"arguments": {"id": "7"}})),
            Err(r#"arguments/id: "7" is not of type "integer""#.into())
        );
    }
}
