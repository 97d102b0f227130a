//! Keeps special-token text in users' strings as text, so that a message cannot end its turn or forge another.
//!
//! Before rendering, each character that can begin a special token is swapped for a private-use stand-in. The
//! tokenizer then finds only the special tokens that the template wrote, and the stand-ins are swapped back before
//! the rest is tokenized. Swapping first characters, not whole tokens, also covers a token that would only form once
//! the template has joined two strings or cut something out of one.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::vocabulary::Vocabulary;

/// Stand-ins count down from the last private-use character.
const LAST_STAND_IN: u32 = 0x10_FFFD;
/// The marks of images count up from here, and the two never meet.
pub(crate) const FIRST_IMAGE_MARK: u32 = LAST_STAND_IN - 0xFF;
const MAX_TAG_BYTES: usize = 64;

static TAG: LazyLock<Regex> = LazyLock::new(|| Regex::new("</?[A-Za-z_]+>").expect("a valid pattern"));

pub(crate) struct Guard {
    /// The first characters of the special tokens.
    initials: Vec<char>,
    /// Left alone: added tokens that are not special, and tags that the template may look for, such as `</think>`.
    harmless: HashSet<String>,
}

impl Guard {
    pub fn new<'a>(vocabulary: &Vocabulary, templates: impl Iterator<Item = &'a str>) -> Self {
        let (special, plain): (Vec<_>, Vec<_>) =
            vocabulary.added_tokens().partition(|&(_, id)| vocabulary.is_special(id));
        let initials: BTreeSet<char> = special.iter().filter_map(|(text, _)| text.chars().next()).collect();
        let tags = templates.flat_map(|source| TAG.find_iter(source)).map(|tag| tag.as_str());
        let harmless = tags
            .chain(plain.iter().map(|&(text, _)| text))
            .filter(|tag| !special.iter().any(|(text, _)| text.starts_with(tag)))
            .map(str::to_owned)
            .collect();
        Self { initials: initials.into_iter().collect(), harmless }
    }

    pub fn text(&self, text: &str) -> String {
        let swap = |(at, c): (usize, char)| match self.initials.iter().position(|&initial| initial == c) {
            Some(_) if self.starts_harmless(&text[at..]) => c,
            Some(index) => {
                char::from_u32(LAST_STAND_IN - index as u32).unwrap_or(char::REPLACEMENT_CHARACTER)
            }
            None if may_stand_in(c) => char::REPLACEMENT_CHARACTER,
            None => c,
        };
        text.char_indices().map(swap).collect()
    }

    /// Guards every string and key.
    pub fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(map) => map.iter().map(|(key, item)| (self.text(key), self.value(item))).collect(),
            other => other.clone(),
        }
    }

    pub fn restore(&self, c: char) -> char {
        let index = LAST_STAND_IN.wrapping_sub(c as u32) as usize;
        self.initials.get(index).copied().unwrap_or(c)
    }

    fn starts_harmless(&self, text: &str) -> bool {
        let end = text.bytes().take(MAX_TAG_BYTES).position(|byte| byte == b'>' || byte == b']');
        end.is_some_and(|end| self.harmless.contains(&text[..=end]))
    }
}

/// Whether `c` may be a stand-in or an image's mark, which must pass through a template unescaped.
pub(crate) fn may_stand_in(c: char) -> bool {
    (FIRST_IMAGE_MARK..=LAST_STAND_IN).contains(&(c as u32))
}
