//! JSON as other programs write it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::value::RawValue;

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
pub fn fields(text: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(text).unwrap_or_default()
}
