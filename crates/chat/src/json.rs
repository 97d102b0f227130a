//! JSON as clients write it, where serde_json alone would refuse it, change it, or take any amount of memory for it.
//!
//! - Half of a surrogate pair, which JavaScript leaves when it cuts a string, becomes U+FFFD.
//! - An integer past 64 bits has no place in a [`Value`], so it travels as a string of [`INTEGER_MARK`] and its digits.
//!   Whatever writes such a value out, as [`to_string`] does, writes the digits alone.
//! - Values are counted before any is built, since one can take a hundred times the bytes of its text.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// A noncharacter, which Unicode keeps for such use inside a program.
const INTEGER_MARK: char = '\u{fdd0}';
/// serde_json parses the string under this key as more JSON, which nothing would have counted.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";
/// The fields of a request that may hold token ids, which are many but small.
const TOKEN_FIELDS: [&[u8]; 2] = [b"\"prompt\"", b"\"tokens\""];

static MARKED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{INTEGER_MARK}(-?[0-9]{{19,}})")).expect("a valid pattern"));
/// A whole marked string, with what stands before it and the colon that would make it a key.
static QUOTED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r#"([\[:,]|^)"{}"(:?)"#, MARKED.as_str())).expect("a valid pattern")
});

/// A text that has been measured and repaired, but not yet parsed.
pub struct Scanned {
    text: Vec<u8>,
    has_reserved_key: bool,
    /// Keys count too.
    pub num_values: usize,
    /// The numbers under a `prompt` or `tokens` at the top, which `num_values` leaves out.
    pub num_token_ids: usize,
}

impl Scanned {
    pub fn new(text: &[u8]) -> Self {
        let mut scanned = Self {
            text: Vec::with_capacity(text.len()),
            has_reserved_key: false,
            num_values: 0,
            num_token_ids: 0,
        };
        let (mut at, mut depth, mut in_token_field) = (0, 0_usize, false);
        while let Some(&byte) = text.get(at) {
            let rest = &text[at..];
            at += match byte {
                b'"' => {
                    let length = scanned.copy_string(rest);
                    if depth == 1 {
                        in_token_field = TOKEN_FIELDS.contains(&&rest[..length]);
                    }
                    scanned.num_values += 1;
                    length
                }
                b'-' | b'0'..=b'9' => {
                    *if in_token_field { &mut scanned.num_token_ids } else { &mut scanned.num_values } += 1;
                    scanned.copy_number(rest)
                }
                _ => {
                    depth += usize::from(matches!(byte, b'{' | b'['));
                    depth = depth.saturating_sub(usize::from(matches!(byte, b'}' | b']')));
                    scanned.num_values += usize::from(matches!(byte, b'{' | b'[' | b't' | b'f' | b'n'));
                    scanned.text.push(byte);
                    1
                }
            };
        }
        scanned
    }

    /// Gives the length of the string with which `text` begins, quotes included.
    fn copy_string(&mut self, text: &[u8]) -> usize {
        let (start, mut at) = (self.text.len(), 1);
        let mut lone_halves: Vec<Range<usize>> = Vec::new();
        let end = loop {
            let Some(found) = text.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) else {
                break text.len();
            };
            at += found;
            if text[at] == b'"' {
                break at + 1;
            }
            at += match (code_unit(text, at), code_unit(text, at + 6)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
                (Some(0xd800..0xe000), _) => {
                    lone_halves.push(start + at..start + at + 6);
                    6
                }
                _ => 2,
            };
        };
        self.text.extend_from_slice(&text[..end]);
        lone_halves.into_iter().for_each(|half| self.text[half].copy_from_slice(br"\ufffd"));

        // An escape spells a character with six bytes at most.
        let may_be_reserved = (RESERVED_KEY.len()..=6 * RESERVED_KEY.len() + 2).contains(&end)
            && text[end..].trim_ascii_start().starts_with(b":");
        self.has_reserved_key |= may_be_reserved
            && serde_json::from_slice::<String>(&text[..end]).is_ok_and(|key| key == RESERVED_KEY);
        end
    }

    /// Gives the length of the number with which `text` begins.
    fn copy_number(&mut self, text: &[u8]) -> usize {
        let is_part = |byte: &&u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
        let (number, rest) = text.split_at(text.iter().take_while(is_part).count());
        // As a key it is an error, which quotes would hide.
        match str::from_utf8(number) {
            Ok(digits) if is_past_64_bits(digits) && !rest.trim_ascii_start().starts_with(b":") => {
                self.text.extend_from_slice(format!("\"{INTEGER_MARK}{digits}\"").as_bytes());
            }
            _ => self.text.extend_from_slice(number),
        }
        number.len()
    }

    pub fn parse(self) -> Result<Value, String> {
        if self.has_reserved_key {
            return Err(format!("the key `{RESERVED_KEY}` is reserved"));
        }
        serde_json::from_slice(&self.text).map_err(|error| error.to_string())
    }
}

/// The value of the `\u` escape at `at`, if there is one.
fn code_unit(text: &[u8], at: usize) -> Option<u16> {
    let digits = text.get(at..at + 6)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

fn is_past_64_bits(number: &str) -> bool {
    let digits = number.strip_prefix('-').unwrap_or(number);
    let is_long_integer =
        digits.len() >= 19 && !digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_long_integer && number.parse::<i64>().is_err() && number.parse::<u64>().is_err()
}

/// For a text whose values have been counted before.
pub fn parse(text: &str) -> Result<Value, String> {
    Scanned::new(text.as_bytes()).parse()
}

pub fn to_string(value: &Value) -> String {
    restore_integers(value.to_string())
}

/// Turns each marked string in compact JSON back into its number.
pub fn restore_integers(json: String) -> String {
    // A client can write the mark too, and no such string may leave the JSON malformed.
    let restore = |found: &Captures| match found.extract() {
        (_, [before, digits, ""]) if is_past_64_bits(digits) => [before, digits].concat(),
        (whole, _) => whole.to_owned(),
    };
    if json.contains(INTEGER_MARK) { QUOTED.replace_all(&json, restore).into_owned() } else { json }
}

/// The digits of the integer that `text` stands for, if it is a marked one.
pub fn long_integer(text: &str) -> Option<&str> {
    text.strip_prefix(INTEGER_MARK).filter(|digits| is_past_64_bits(digits))
}

/// Leaves only the digits of the integers that a template has printed as strings.
pub(crate) fn remove_marks(text: &str) -> Cow<'_, str> {
    MARKED.replace_all(text, "$1")
}

/// As [`Scanned`] counts them.
pub fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(|item| 1 + count_values(item)).sum(),
        _ => 0,
    }
}
