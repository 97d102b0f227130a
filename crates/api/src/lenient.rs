//! Readers for fields that clients and servers write in more than one way.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Reads null as the default.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// Reads a string as it is, and any other value but null as its JSON text.
pub fn optional_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(match Value::deserialize(input)? {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    })
}

/// As [`optional_text`], with null read as the empty string.
pub fn text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(optional_text(input)?.unwrap_or_default())
}

/// Reads null, a string or a list of strings.
pub fn strings<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(input)? {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![text]),
        other => {
            Vec::deserialize(other).map_err(|_| D::Error::custom("expected a string or a list of strings"))
        }
    }
}

/// Reads a time in seconds, which some servers give with a fraction.
pub fn seconds<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    Ok(Value::deserialize(input)?.as_f64().unwrap_or_default() as u64)
}
