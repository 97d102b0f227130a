//! Turns arguments in Gemma 4's notation into JSON, a character at a time. Parts of them may be JSON already.

use serde_json::Value;

use super::watch::Watch;
use crate::format::QUOTE_MARK;

#[derive(Default)]
enum Place {
    #[default]
    Between,
    BareKey,
    OpeningMark,
    MarkedString,
    JsonString,
    JsonEscape,
}

#[derive(Default)]
pub(super) struct MarkedCursor {
    place: Place,
    /// The opening bracket of each object and array that has not ended.
    open: Vec<char>,
    expects_key: bool,
    watch: Watch,
}

impl MarkedCursor {
    /// Gives the JSON that `c` adds.
    pub fn read(&mut self, c: char) -> String {
        let (place, json) = match (&self.place, c) {
            (Place::Between, _) => return self.read_between(c),
            (Place::BareKey, ':') => (Place::Between, "\": ".into()),
            (Place::BareKey, _) => (Place::BareKey, c.into()),
            (Place::OpeningMark, '>') => (Place::MarkedString, "\"".into()),
            (Place::OpeningMark, _) => (Place::OpeningMark, String::new()),
            (Place::MarkedString, _) => match self.watch.push(c, &[QUOTE_MARK]) {
                (text, Some(_)) => (Place::Between, escape(text) + "\""),
                (text, None) => (Place::MarkedString, escape(text)),
            },
            (Place::JsonString, '"') => (Place::Between, c.into()),
            (Place::JsonString, '\\') => (Place::JsonEscape, c.into()),
            (Place::JsonString | Place::JsonEscape, _) => (Place::JsonString, c.into()),
        };
        self.place = place;
        json
    }

    pub fn has_ended(&self) -> bool {
        self.open.is_empty()
    }

    fn read_between(&mut self, c: char) -> String {
        if c == ' ' {
            return String::new();
        }
        let is_key = std::mem::take(&mut self.expects_key);
        match c {
            '{' | '[' => self.open.push(c),
            '}' | ']' => drop(self.open.pop()),
            '"' => self.place = Place::JsonString,
            '<' => self.place = Place::OpeningMark,
            _ if is_key => self.place = Place::BareKey,
            _ => {}
        }
        self.expects_key = matches!(c, '{' | ',') && self.open.last() == Some(&'{');
        match (&self.place, c) {
            (Place::OpeningMark, _) => String::new(),
            (Place::BareKey, _) => format!("\"{c}"),
            (_, ',' | ':') => format!("{c} "),
            _ => c.into(),
        }
    }
}

/// `text` as it stands between the quotes of a JSON string.
fn escape(text: String) -> String {
    let json = Value::from(text).to_string();
    json[1..json.len() - 1].to_owned()
}
