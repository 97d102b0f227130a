//! Reads calls by their format's syntax. The grammar has vouched for the text, so this only looks for landmarks.

use std::ops::ControlFlow;

use serde_json::Value;

use super::Delta;
use super::marked::MarkedCursor;
use super::parser::add;
use super::watch::Watch;
use crate::format::{Arguments, GAP, Tags};
use crate::grammar::{CallGrammar, NULLS, PYTHON_WORDS, ValueKind};

#[derive(Default)]
enum State {
    #[default]
    BeforeName,
    Name,
    Json(JsonCursor),
    Marked(MarkedCursor),
    /// Between the tags of arguments.
    BeforeKey,
    Key,
    Value(ValueKind),
}

#[derive(Default)]
pub(super) struct CallReader {
    state: State,
    watch: Watch,
    /// The name or key being read, or the start of a value that may yet be null or one of Python's words.
    word: String,
    name: String,
    num_calls: usize,
    num_arguments: usize,
}

impl CallReader {
    pub fn num_calls(&self) -> usize {
        self.num_calls
    }

    /// Breaks at the end of an empty list of calls.
    pub fn read(&mut self, c: char, grammar: &CallGrammar, deltas: &mut Vec<Delta>) -> ControlFlow<()> {
        let syntax = grammar.syntax;
        let mut arguments = String::new();
        match (&mut self.state, &syntax.arguments) {
            (State::BeforeName, _) => {
                let may_be_empty = syntax.may_be_empty && self.num_calls == 0;
                let markers = [syntax.before_name, syntax.close.trim_start_matches(GAP)];
                match self.watch.push(c, &markers[..1 + usize::from(may_be_empty)]).1 {
                    Some(marker) if marker == syntax.before_name => self.state = State::Name,
                    Some(_) => return ControlFlow::Break(()),
                    None => {}
                }
            }
            (State::Name, style) => {
                // Only the brace that opens them tells marked arguments from the name.
                let ends = if matches!(style, Arguments::Marked) { &["{"] } else { syntax.after_name };
                if let Some(name) = self.read_word(c, ends) {
                    deltas.push(Delta::CallStart { index: self.num_calls, name: name.clone() });
                    (self.name, self.num_calls, self.num_arguments) = (name, self.num_calls + 1, 0);
                    self.state = match style {
                        Arguments::Json => State::Json(JsonCursor::default()),
                        Arguments::Tagged(_) => State::BeforeKey,
                        Arguments::Marked => {
                            let mut cursor = MarkedCursor::default();
                            arguments = cursor.read(c);
                            State::Marked(cursor)
                        }
                    };
                }
            }
            (State::Json(cursor), _) => {
                arguments.push(c);
                if cursor.ends_with(c) {
                    self.state = State::BeforeName;
                }
            }
            (State::Marked(cursor), _) => {
                arguments = cursor.read(c);
                if cursor.has_ended() {
                    self.state = State::BeforeName;
                }
            }
            (_, Arguments::Tagged(tags)) => arguments = self.read_tagged(c, grammar, tags),
            (_, Arguments::Json | Arguments::Marked) => {}
        }
        add(deltas, Delta::CallArguments { index: self.num_calls.saturating_sub(1), text: arguments });
        ControlFlow::Continue(())
    }

    /// The word, once one of `ends` has followed it.
    fn read_word(&mut self, c: char, ends: &[&str]) -> Option<String> {
        let (text, end) = self.watch.push(c, ends);
        self.word += &text;
        end.map(|_| std::mem::take(&mut self.word))
    }

    /// Gives the JSON that `c` adds to the arguments.
    fn read_tagged(&mut self, c: char, grammar: &CallGrammar, tags: &Tags) -> String {
        match self.state {
            State::BeforeKey => {
                match self.watch.push(c, &[tags.before_key, grammar.syntax.after_arguments]).1 {
                    Some(marker) if marker == tags.before_key => self.state = State::Key,
                    Some(_) => {
                        self.state = State::BeforeName;
                        return if self.num_arguments == 0 { "{}" } else { "}" }.into();
                    }
                    None => {}
                }
            }
            State::Key => {
                if let Some(key) = self.read_word(c, &[tags.after_key]) {
                    let kind = grammar.kinds.get(&self.name).map_or(ValueKind::Text, |kinds| kinds.of(&key));
                    self.state = State::Value(kind);
                    self.num_arguments += 1;
                    let before = if self.num_arguments == 1 { "{" } else { ", " };
                    return format!(
                        "{before}{}: {}",
                        Value::from(key),
                        if kind == ValueKind::Text { "\"" } else { "" }
                    );
                }
            }
            State::Value(kind) => return self.read_value(c, kind, tags),
            _ => {}
        }
        String::new()
    }

    fn read_value(&mut self, c: char, kind: ValueKind, tags: &Tags) -> String {
        let markers = [tags.after_value];
        let (text, end) = self.watch.push(c, &markers);
        let has_ended = end.is_some();
        if has_ended {
            self.state = State::BeforeKey;
        }
        // The string's JSON, less the quotes that were already sent or are still to come.
        let quoted = |text: String, opens: bool| {
            let json = Value::from(text).to_string();
            json[usize::from(!opens)..json.len() - usize::from(!has_ended)].to_owned()
        };
        match kind {
            ValueKind::Json => {
                // No JSON starts with a capital.
                let is_first = self.word.is_empty();
                self.word.extend(text.chars().next().filter(|_| is_first));
                let python = PYTHON_WORDS.iter().find(|(python, ..)| self.word == python[..1]);
                if has_ended {
                    self.word.clear();
                }
                python.map_or(text, |(_, word, _)| if has_ended { word } else { "" }.to_owned())
            }
            ValueKind::Text => quoted(text, false),
            ValueKind::TextOrNull => {
                self.word += &text;
                if !has_ended && NULLS.iter().any(|null| null.starts_with(&self.word)) {
                    return String::new();
                }
                if !has_ended {
                    self.state = State::Value(ValueKind::Text);
                }
                let word = std::mem::take(&mut self.word);
                if NULLS.contains(&&*word) { "null".to_owned() } else { quoted(word, true) }
            }
        }
    }
}

/// Finds the end of a JSON object. Braces inside a string are text.
#[derive(Default)]
struct JsonCursor {
    depth: usize,
    in_string: bool,
    after_backslash: bool,
}

impl JsonCursor {
    fn ends_with(&mut self, c: char) -> bool {
        match c {
            _ if self.after_backslash => self.after_backslash = false,
            '\\' => self.after_backslash = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}
