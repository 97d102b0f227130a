//! JSON whose numbers keep their digits. A `Value` turns an integer past 64 bits, such as a SIM card's number, into a
//! float, so what a model wrote is kept as text beside it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;
use serde_json::value::RawValue;

/// Strings are matched too, so that what stands inside one is passed over.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|(?<number>-?[0-9][0-9.eE+-]*)|(?<space>\s+)"#).expect("a valid pattern")
});

/// An escaped backslash and a whole pair are matched too, so that they are passed over.
static SURROGATE: LazyLock<Regex> = LazyLock::new(|| {
    let (high, low) = (r"\\u[dD][89abAB][[:xdigit:]]{2}", r"\\u[dD][c-fC-F][[:xdigit:]]{2}");
    Regex::new(&format!(r"\\\\|{high}{low}|(?<lone>{high}|{low})")).expect("a valid pattern")
});

/// `json` with U+FFFD for each lone surrogate, which JavaScript writes for an emoji that was cut and serde refuses.
pub fn mend_surrogates(json: &str) -> Cow<'_, str> {
    let mend = |escape: &Captures| escape.name("lone").map_or(&escape[0], |_| "\u{fffd}").to_owned();
    SURROGATE.replace_all(json, mend)
}

/// An object's fields, each as it was written. Empty if `text` is no object.
pub(crate) fn fields(text: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(text).unwrap_or_default()
}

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
