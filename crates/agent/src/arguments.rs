//! A call's arguments: reading them from a model's text, and checking them against a tool's parameters.

use std::collections::BTreeMap;
use std::fmt;

use pavio_client::text::excerpt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{json, schema};

/// A JSON object. Journals store it, and `Display` gives its text with every digit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arguments {
    /// An integer past 64 bits is the string of its digits here.
    #[serde(rename = "arguments")]
    pub value: Value,
    /// Kept only if it holds a number that `value` cannot.
    #[serde(rename = "exact_arguments", default, skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

impl Default for Arguments {
    fn default() -> Self {
        Self { value: json!({}), text: None }
    }
}

impl Arguments {
    /// The error is in words for the model.
    pub fn parse(text: &str) -> Result<Self, String> {
        let problem = match serde_json::from_str(text) {
            _ if text.trim().is_empty() => return Ok(Self::default()),
            Ok(Value::Null) => return Ok(Self::default()),
            Ok(value @ Value::Object(_)) if !json::has_long_number(text) => {
                return Ok(Self { value, text: None });
            }
            Ok(rounded @ Value::Object(_)) => {
                let text = json::compact(text, &rounded);
                return Ok(Self { value: json::value(&text).unwrap_or(rounded), text: Some(text) });
            }
            Ok(_) => "not a JSON object".into(),
            Err(error) => format!("not valid JSON ({error})"),
        };
        Err(format!("Bad arguments: they are {problem}: {}", excerpt(text, 200)))
    }

    /// The same values as a tool with these `parameters` takes them, or what is wrong with them.
    pub fn fitted_to(&self, parameters: &Value) -> Result<Self, String> {
        // To the schema, a long integer is still a number.
        let mut checked: Value =
            serde_json::from_str(&self.to_string()).map_err(|error| error.to_string())?;
        if schema::check(parameters, &checked).is_err() {
            // Models write `null` for an optional parameter that they mean to leave out.
            if let Some(fields) = checked.as_object_mut() {
                fields.retain(|name, value| !value.is_null() || schema::is_required(parameters, name));
            }
            schema::check(parameters, &checked).map_err(|fault| format!("Bad arguments: {fault}."))?;
        }
        drop_zero_fractions(&mut checked);

        let written = json::fields(self.text.as_deref().unwrap_or_default());
        let field = |(name, value): (&String, &Value)| {
            let long = written.get(name).map(|raw| raw.get()).filter(|raw| json::has_long_number(raw));
            format!("{}:{}", json!(name), long.map_or_else(|| value.to_string(), Into::into))
        };
        let fields: Vec<_> = checked.as_object().into_iter().flatten().map(field).collect();
        Self::parse(&format!("{{{}}}", fields.join(",")))
    }

    /// Each value as a URL or a command line spells it: a string without its quotes, and any other as JSON.
    pub fn spelled(&self) -> BTreeMap<String, String> {
        let text = self.to_string();
        let spell = |raw: &str| serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned());
        json::fields(&text).into_iter().map(|(name, raw)| (name, spell(raw.get()))).collect()
    }

    /// Whether the model wrote this parameter as a number.
    pub fn is_number(&self, name: &str) -> bool {
        let starts_number = |c: char| c == '-' || c.is_ascii_digit();
        json::fields(&self.to_string()).get(name).is_some_and(|raw| raw.get().starts_with(starts_number))
    }
}

impl fmt::Display for Arguments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.text {
            Some(text) => f.write_str(text),
            None => self.value.fmt(f),
        }
    }
}

/// To JSON Schema `1042.0` is an integer, but not to a URL, a command line or a Rust field.
fn drop_zero_fractions(value: &mut Value) {
    /// Below this, a float holds every integer exactly.
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_zero_fractions),
        Value::Object(fields) => fields.values_mut().for_each(drop_zero_fractions),
        _ => {
            if let Some(whole) = value.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < EXACT) {
                *value = (whole as i64).into();
            }
        }
    }
}
