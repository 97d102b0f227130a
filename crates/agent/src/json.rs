//! JSON whose numbers keep their digits. A `Value` turns an integer past 64 bits, such as a SIM card's number, into a
//! float, so what a model wrote is kept as text beside it.

use std::sync::LazyLock;

pub(crate) use pavio_client::json::fields;
use regex::{Captures, Regex};
use serde_json::Value;

/// Strings are matched too, so that what stands inside one is passed over.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|(?<number>-?[0-9][0-9.eE+-]*)|(?<space>\s+)"#).expect("a valid pattern")
});

/// Whether a `Value` would change one of the numbers in `text`.
pub(crate) fn has_long_number(text: &str) -> bool {
    TOKEN.captures_iter(text).filter_map(|token| token.name("number")).any(|number| is_long(number.as_str()))
}

/// `text` as a value, in which an integer past 64 bits is the string of its digits.
pub(crate) fn value(text: &str) -> serde_json::Result<Value> {
    let quote = |token: &Captures| match token.name("number").map(|number| number.as_str()) {
        Some(number) if is_integer(number) && is_long(number) => format!("\"{number}\""),
        _ => token[0].to_owned(),
    };
    serde_json::from_str(&TOKEN.replace_all(text, quote))
}

/// `text`, which parses as `value`, on one line.
pub(crate) fn compact(text: &str, value: &Value) -> String {
    if !has_long_number(text) {
        return value.to_string();
    }
    let unless_space = |token: &Captures| token.name("space").map_or(&token[0], |_| "").to_owned();
    TOKEN.replace_all(text, unless_space).into_owned()
}

fn is_integer(number: &str) -> bool {
    !number.contains(['.', 'e', 'E'])
}

fn is_long(number: &str) -> bool {
    if is_integer(number) {
        return number.parse::<i64>().is_err() && number.parse::<u64>().is_err();
    }
    number
        .parse::<f64>()
        .is_ok_and(|float| significant_digits(&format!("{float:e}")) != significant_digits(number))
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}
