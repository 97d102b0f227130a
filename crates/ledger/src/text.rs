//! Finds a name however it was typed: in any case, with or without accents, and inside JSON that is itself inside JSON.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::{Error, without_secrets};

/// Fewer would match nearly every record.
const MIN_CHARS: usize = 3;
const MAX_BYTES: usize = 1024;
/// A body, a call's arguments in it, and a document in those.
const MAX_NESTING: usize = 3;

/// A text with this many digits is a document's or a phone's number, which people punctuate as they like.
const MIN_NUMBER_DIGITS: usize = 3;
const NUMBER_PUNCTUATION: [char; 9] = [' ', '.', '-', '/', '(', ')', '\u{2010}', '\u{2012}', '\u{2013}'];

/// As the APIs and the journals write them. Those of JSON inside a string have escaped quotes.
static FIELD_NAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"[{,]"([a-z_]+)":"#).expect("it is valid"));
static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?<units>(?:\\u[[:xdigit:]]{4})+)|\\(?<single>.)").expect("it is valid"));

/// A text to search for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needle {
    folded: String,
    is_number: bool,
    is_whole: bool,
}

impl Needle {
    pub fn new(text: &str) -> Result<Self, Error> {
        let is_number = is_number(text);
        let folded = fold(&without_secrets(text.trim()), is_number);
        if text.len() > MAX_BYTES || folded.chars().count() < MIN_CHARS {
            let message =
                format!("a text to search for has from {MIN_CHARS} characters to {MAX_BYTES} bytes");
            return Err(Error::Invalid(message));
        }
        Ok(Self { folded, is_number, is_whole: false })
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.folded
    }

    /// The same text, but not as a part of a longer word or number.
    pub(crate) fn whole(self) -> Self {
        Self { is_whole: true, ..self }
    }

    /// `text` is plain, or JSON. A field's name counts only as a whole, or Max would be in every `max_tokens`.
    pub fn is_in(&self, text: &str) -> bool {
        let kept = |field: &Captures| if field[1] == self.folded { field[0].to_owned() } else { ",".into() };
        let mut text = FIELD_NAME.replace_all(text, kept);
        for _ in 0..MAX_NESTING {
            if self.is_in_plain(&text) {
                return true;
            }
            if !text.contains('\\') {
                return false;
            }
            text = Cow::Owned(unescape(&text));
        }
        self.is_in_plain(&text)
    }

    fn is_in_plain(&self, text: &str) -> bool {
        let text = fold(text, self.is_number);
        // A number has lost the spaces around it.
        let goes_on = |c: char| {
            self.is_whole
                && if self.is_number { c.is_numeric() } else { c.is_alphanumeric() || "-_@".contains(c) }
        };
        text.match_indices(&self.folded).any(|(start, found)| {
            !text[..start].ends_with(goes_on) && !text[start + found.len()..].starts_with(goes_on)
        })
    }
}

/// Two subjects with the same one are likely one person.
pub(crate) fn spelling_of(subject: &str) -> String {
    fold(subject, is_number(subject)).replace(' ', "")
}

fn is_number(text: &str) -> bool {
    text.bytes().filter(u8::is_ascii_digit).count() >= MIN_NUMBER_DIGITS
}

/// In lower case, without accents and with single spaces, or as a number with none of its punctuation.
fn fold(text: &str, as_number: bool) -> String {
    let mut folded = String::with_capacity(text.len());
    for c in text.nfkd().filter(|c| !is_combining_mark(*c)).flat_map(char::to_lowercase) {
        match if c.is_whitespace() { ' ' } else { c } {
            c if as_number && NUMBER_PUNCTUATION.contains(&c) => {}
            ' ' if folded.ends_with(' ') => {}
            'ς' => folded.push('σ'),
            c => folded.push(c),
        }
    }
    folded
}

/// Undoes one level of JSON's escapes.
fn unescape(text: &str) -> String {
    let plain = |escape: &Captures| match (escape.name("units"), escape.name("single").map(|it| it.as_str()))
    {
        (Some(units), _) => {
            let digits = units.as_str().split(r"\u");
            String::from_utf16_lossy(&Vec::from_iter(
                digits.filter_map(|it| u16::from_str_radix(it, 16).ok()),
            ))
        }
        (_, Some("n" | "r" | "t" | "f")) => " ".to_owned(),
        (_, single) => single.unwrap_or_default().to_owned(),
    };
    ESCAPE.replace_all(text, plain).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_found_however_it_was_typed_or_escaped() {
        for (needle, text, is_found) in [
            ("joao conceicao", "Sr. JOÃO  Conceição", true),
            ("João", "Joa\u{303}o", true),
            ("João Silva", r#"{"text":"João\nSilva"}"#, true),
            ("João", r#"{"arguments":"{\"name\": \"Jo\\u00e3o\"}"}"#, true),
            ("nadia", r#"{"text":"CORP\\nadia"}"#, true),
            (r#"Zé "Grandão""#, r#"{"text":"ze \"grandao\""}"#, true),
            ("529.982.247-25", "CPF 52998224725", true),
            ("52998224725", "CPF 529.982.247-25.", true),
            ("52998224725", "CPF 529.982.247-26", false),
            ("11987654321", "+55 (11) 98765-4321", true),
            ("12345678X", "RG 12.345.678-x", true),
            ("12.ABC.345/01DE-35", "12abc34501de35", true),
            ("Max", r#"{"model":"m","max_tokens":8}"#, false),
            ("Max", r#"{"max_tokens":8,"text":"Sou Max"}"#, true),
            ("Maria", r#"{"metadata":{"maria":"vip"}}"#, true),
            ("a.c", "abc", false),
            ("100%", "1000", false),
        ] {
            assert_eq!(Needle::new(needle).unwrap().is_in(text), is_found, "{needle} in {text}");
        }
        let is_whole_in = |needle, text| Needle::new(needle).unwrap().whole().is_in(text);
        assert!(is_whole_in("ana", r#""Oi,\nAna!""#) && !is_whole_in("ana", "semana"));
        assert!(is_whole_in("1042", "pedido 1042") && !is_whole_in("1042", "10420"));
        assert!(Needle::new("  é ").is_err());
    }
}
