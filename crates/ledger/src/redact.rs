//! Replaces personal data and secrets that have a recognisable form with a label, such as `[CPF]`.

use std::ops::Range;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::{Error, without_secrets};

/// The names under which people write a secret, in text or as a JSON field.
const SECRET_NAME: &str = r"(?i-u:pass(?:word|wd|phrase)|_pass|pwd|senha|secret|segredo|token|authorization|(?:api|access|secret|private)[ _-]?key)";
/// The start of a sentence that gives one, such as "a senha do banco é". Most that start "the token is" give none.
const SECRET_SENTENCE: &str = r"(?i:(?:pass(?:word|phrase)|senha|api key)[*_]{0,3}(?: nova| atual)?(?: (?:d[aeo]|for|of|to)(?: \S{1,40}){1,2}?)? (?:é|eh|era|is|was)(?: ?:)?[ \t]+)";

/// A pattern, and the check that a match must pass. If the pattern has a group, only that is replaced.
struct Rule {
    label: &'static str,
    pattern: Regex,
    is_valid: fn(&str) -> bool,
}

static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    let rule = |label, pattern: &str, is_valid: fn(&str) -> bool| {
        // `\g` is a gap between groups of digits. `\h` and `\j` are a space and a hyphen, with what word processors and
        // models write in their place.
        let pattern = pattern
            .replace("\\g", r"(?:[\h]?[\j.][\h]?|[\h])")
            .replace("\\h", "\\x20\u{a0}\u{202f}")
            .replace("\\j", "\\-\u{2010}\u{2011}\u{2013}");
        let pattern = Regex::new(&pattern.replace("\\d", "[0-9]")).expect("the built-in patterns are valid");
        Rule { label, pattern, is_valid }
    };
    let any = |_: &str| true;
    // Quotes or Markdown may close the name, before its colon or after.
    let colon = r#"\\?["'*_`]{0,3}[ \t]*(?:=>|:=|[:=])(?:[*_`]{1,3}(?:[ \t]|(?m:$)))?[ \t]*"#;
    let named_secret = format!("(?:{SECRET_NAME}{colon}|--{SECRET_NAME} +|{SECRET_SENTENCE})");
    vec![
        rule(
            "SECRET",
            r"(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----|\z)",
            any,
        ),
        rule(
            "SECRET",
            r"(?-u:\b)(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|AIza)[A-Za-z0-9_-]{16,}",
            any,
        ),
        rule("SECRET", r"pavio-[A-Za-z0-9_-]{43}|(?:AKIA|ASIA)[A-Z0-9]{16}", any),
        rule("SECRET", r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*", any),
        rule("SECRET", r"(?:(?i-u:bearer)|Basic) ([A-Za-z0-9._~+/=-]{16,})", any),
        rule("SECRET", r"://[^\s:/@]*:([^\s/]+)@", any),
        rule("SECRET", &format!(r#"{named_secret}\\?["']([^"'\n]+)"#), any),
        rule("SECRET", &format!(r"{named_secret}\r?\n\s*(\S*[^\s:*])[ \t\r]*(?m:$)"), any),
        // A scheme, then its credentials or its list of parameters.
        rule(
            "SECRET",
            &format!(r#"(?i-u:authorization){colon}([A-Za-z0-9-]+ +(?:[A-Za-z_]+=[^\n]*|[^\s"']+))"#),
            any,
        ),
        rule(
            "SECRET",
            &format!(r"<[A-Za-z0-9_:.-]*{SECRET_NAME}(?: [^<>]*)?>(<!\[CDATA\[.*?\]\]>|[^<]+)</"),
            any,
        ),
        rule("SECRET", &format!(r#"{named_secret}([^\s"'\\]\S*)"#), |value| {
            !matches!(value, ">" | "=" | "**")
        }),
        rule("EMAIL", r"[\p{L}\p{N}._%+-]+@[\p{L}\p{N}-]+(?:\.[\p{L}\p{N}-]+)*\.\p{L}{2,}", any),
        rule("CNPJ", r"\d{2}\g?\d{3}\g?\d{3}(?:\g|[\h]?/[\h]?)?\d{4}\g?\d{2}", is_cnpj),
        rule(
            "CNPJ",
            r"(?i-u:[0-9A-Z]{2}\.[0-9A-Z]{3}\.[0-9A-Z]{3}/[0-9A-Z]{4})(?:[\h]?[\j][\h]?)?\d{2}",
            is_cnpj,
        ),
        rule("CNPJ", r"(?i-u:\b[0-9A-Z]{8}/?[0-9A-Z]{4})(?:[\h]?[\j][\h]?)?\d{2}(?-u:\b)", is_cnpj),
        rule("CPF", r"\d{3}\g?\d{3}\g?\d{3}(?:\g|[\h]?/[\h]?)?\d{2}", is_cpf),
        rule("CARD", r"[2-6]\d{12,18}", is_card),
        rule("CARD", r"[2-6]\d{3}(?:\g\d{4}){3}\g\d{3}", is_card),
        rule("CARD", r"[2-6]\d{3}(?:(?:\g\d{4}){3}|\g\d{6}\g\d{4,5})", is_card),
        rule("PHONE", r"\+[1-9](?:[\j.\h()]{0,3}\d){7,14}(?-u:\b)", any),
        // Brazil's, with an area code: a mobile number, then a landline.
        rule("PHONE", r"(?:55[\h]?)?\(?0?[1-9]{2}\)?\g?(?:9[.\h]?\d{4}|[2-5]\d{3})\g?\d{4}", any),
        rule("PHONE", r"\(0?[1-9]{2}\)[\h]?\d{4}\g?\d{4}", any),
        // Without one. A landline that starts with 2 would take in every range of years.
        rule("PHONE", r"(?:9\d{4}[\h]?[\j][\h]?|[3-5]\d{3}[\j])\d{4}", any),
        // North America's.
        rule("PHONE", r"(?:\([2-9]\d{2}\)\g?\d{3}\g?|[2-9]\d{2}\g\d{3}\g)\d{4}", any),
    ]
});

static SECRET_FIELD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{SECRET_NAME}$")).expect("the built-in patterns are valid"));

/// A regular expression of the operator's.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Regex::new(text).map(Self).map_err(|error| Error::Invalid(error.to_string()))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Redactor {
    pub patterns: Vec<Pattern>,
}

impl Redactor {
    /// Redacts strings, numbers and field names, and JSON inside a string, as a tool's arguments and results are.
    pub fn json(&self, value: &Value) -> Value {
        self.nested(value, 0)
    }

    fn nested(&self, value: &Value, num_decoded: usize) -> Value {
        match value {
            Value::String(text) => {
                // Escapes hide a pattern from the text's own pass. Each decoding may add 128 levels to the stack.
                let may_decode = num_decoded < 3 && text.trim_start().starts_with(['{', '[']);
                let inner = may_decode.then(|| serde_json::from_str::<Value>(text).ok()).flatten();
                let changed = inner
                    .and_then(|inner| Some(self.nested(&inner, num_decoded + 1)).filter(|new| *new != inner));
                changed.map_or_else(|| self.text(text), |new| new.to_string()).into()
            }
            // Spreadsheets and data frames write whole numbers as floats.
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => {
                let plain = match number.as_f64() {
                    Some(float) if number.is_f64() => format!("{float:.0}"),
                    _ => number.to_string(),
                };
                let redacted = self.text(&plain);
                if plain == redacted { value.clone() } else { redacted.into() }
            }
            Value::Array(items) => items.iter().map(|item| self.nested(item, num_decoded)).collect(),
            Value::Object(fields) => {
                let field = |(name, value): (&String, &Value)| {
                    let is_secret = (value.is_string() || value.is_number()) && SECRET_FIELD.is_match(name);
                    (
                        self.text(name),
                        if is_secret { "[SECRET]".into() } else { self.nested(value, num_decoded) },
                    )
                };
                fields.iter().map(field).collect()
            }
            _ => value.clone(),
        }
    }

    pub fn text(&self, text: &str) -> String {
        // First, as a label inside an id would hide its secret.
        let text = &*without_secrets(text);
        // Every rule reads the original, so that one rule's label cannot cut another's match in two.
        let mut spans: Vec<(Range<usize>, &str)> = Vec::new();
        for rule in RULES.iter() {
            rule.find(text, |span| spans.push((span, rule.label)));
        }
        for Pattern(pattern) in &self.patterns {
            let matches = pattern.find_iter(text).filter(|found| !found.is_empty());
            spans.extend(matches.map(|found| (found.range(), "REDACTED")));
        }
        spans.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end)));
        let (mut redacted, mut done) = (String::new(), 0);
        for (span, label) in spans {
            if span.start >= done {
                redacted.extend([&text[done..span.start], "[", label, "]"]);
            }
            done = done.max(span.end);
        }
        redacted + &text[done..]
    }
}

impl Rule {
    fn find(&self, text: &str, mut report: impl FnMut(Range<usize>)) {
        let bytes = text.as_bytes();
        let splits_number =
            |at: usize| at > 0 && bytes[at - 1..].iter().take(2).filter(|b| b.is_ascii_digit()).count() == 2;
        let is_numeric = !matches!(self.label, "SECRET" | "EMAIL");
        let mut from = 0;
        while let Some(groups) = self.pattern.captures_at(text, from) {
            let found = groups.get(1).unwrap_or_else(|| groups.get_match());
            let is_part = is_numeric && (splits_number(found.start()) || splits_number(found.end()));
            if !is_part && (self.is_valid)(found.as_str()) {
                report(found.range());
                from = found.end();
            } else {
                // A true match may start inside a false one, though not inside its first number.
                let num_digits = bytes[found.start()..].iter().take_while(|b| b.is_ascii_digit()).count();
                from = found.start() + num_digits.max(1);
            }
        }
    }
}

/// Each character's value: its ASCII code less 48, as the Receita Federal defines it for letters too.
fn values(text: &str) -> Vec<u32> {
    text.bytes()
        .filter(u8::is_ascii_alphanumeric)
        .map(|byte| u32::from(byte.to_ascii_uppercase() - b'0'))
        .collect()
}

/// Two check digits, modulo 11, with weights that count from 2 at the right up to `max_weight` and start again.
fn has_check_digits(text: &str, max_weight: u32) -> bool {
    let values = values(text);
    let holds = |at: usize| {
        let sum: u32 =
            values[..at].iter().rev().zip((2..=max_weight).cycle()).map(|(v, weight)| v * weight).sum();
        values[at] == sum * 10 % 11 % 10
    };
    holds(values.len() - 2) && holds(values.len() - 1) && values.iter().any(|value| *value != values[0])
}

fn is_cpf(text: &str) -> bool {
    has_check_digits(text, 11)
}

fn is_cnpj(text: &str) -> bool {
    has_check_digits(text, 9)
}

/// Luhn's check.
fn is_card(text: &str) -> bool {
    let weighted =
        values(text).into_iter().rev().zip([1, 2].into_iter().cycle()).map(|(digit, weight)| digit * weight);
    weighted.map(|product| product / 10 + product % 10).sum::<u32>().is_multiple_of(10)
}
