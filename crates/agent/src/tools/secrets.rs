//! Keeps a service that echoes its credentials from showing them to the model and the journal.

use regex::{Regex, RegexBuilder};

/// A shorter value stays, as hiding it would garble ordinary text.
const MIN_SECRET_BYTES: usize = 6;

/// The values of the variables that a tool was declared with.
#[derive(Default)]
pub(super) struct Secrets(Vec<Regex>);

impl Secrets {
    /// A value that was read from a file may end in a line break, which an echo may lack.
    pub fn add(&mut self, values: impl Iterator<Item = String>) {
        let long_enough = values.filter(|value| value.trim().len() >= MIN_SECRET_BYTES);
        self.0.extend(long_enough.map(|value| pattern(value.trim())));
    }

    /// All are found before any is hidden, since they may overlap, as a user's name does with a password that holds it.
    pub fn redact(&self, text: &str) -> String {
        let mut found = Vec::from_iter(self.0.iter().flat_map(|pattern| pattern.find_iter(text)));
        found.sort_unstable_by_key(|secret| secret.start());
        let (mut redacted, mut end) = (String::new(), 0);
        for secret in found {
            if secret.start() >= end {
                redacted.extend([&text[end..secret.start()], "[secret]"]);
            }
            end = end.max(secret.end());
        }
        redacted + &text[end..]
    }
}

/// It matches a secret as it is, and as a URL or JSON escapes it.
fn pattern(secret: &str) -> Regex {
    let pattern: String = secret.chars().map(spellings).collect();
    RegexBuilder::new(&pattern).size_limit(usize::MAX).build().expect("every character is escaped")
}

fn spellings(character: char) -> String {
    let text = character.to_string();
    if character.is_ascii_alphanumeric() {
        return text;
    }
    let in_url: String = text.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let by_number: String = text.encode_utf16().map(|unit| format!(r"\\u{unit:04x}")).collect();
    let short = match character {
        ' ' => "+".into(),
        '"' | '\\' | '/' => format!("\\{character}"),
        '\n' | '\r' | '\t' => character.escape_default().to_string(),
        _ => text.clone(),
    };
    format!("(?:(?i:{in_url}|{by_number})|{}|{})", regex::escape(&short), regex::escape(&text))
}
