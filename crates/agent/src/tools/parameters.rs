//! The short way in which a declared tool lists its parameters.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Each value is a description, which declares a required string, or a JSON Schema, with `optional = true`
/// if the model may leave the parameter out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Parameters(Map<String, Value>);

impl Parameters {
    pub fn declares(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn schema(&self) -> Result<Value, String> {
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for (name, declared) in &self.0 {
            let mut schema = match declared {
                Value::String(description) => Map::from_iter([("description".into(), json!(description))]),
                Value::Object(schema) => schema.clone(),
                _ => return Err(format!("parameter {name} must be a description or a table")),
            };
            if !schema.contains_key("enum") {
                schema.entry("type").or_insert_with(|| json!("string"));
            }
            match schema.shift_remove("optional") {
                None | Some(Value::Bool(false)) => required.push(name),
                Some(Value::Bool(true)) => {}
                Some(_) => return Err(format!("parameter {name}: optional must be true or false")),
            }
            properties.insert(name.clone(), schema.into());
        }
        Ok(
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false}),
        )
    }
}
