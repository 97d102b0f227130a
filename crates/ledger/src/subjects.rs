//! The people whom stored data is about.

use crate::{Error, without_secrets};

const MAX_SUBJECT_BYTES: usize = 512;

/// The people whom a request is about: its own subject first, then any whose stored responses it builds on.
///
/// Each stands between line breaks, so that a search for one needs no parsing and never matches part of another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subjects(String);

impl Subjects {
    pub fn one(subject: &str) -> Result<Self, Error> {
        if !(1..=MAX_SUBJECT_BYTES).contains(&subject.len()) || subject.contains(char::is_control) {
            let message = format!("a subject has 1 to {MAX_SUBJECT_BYTES} bytes and no control characters");
            return Err(Error::Invalid(message));
        }
        Ok(Self(format!("\n{}\n", without_secrets(subject))))
    }

    pub fn extend(&mut self, more: &Self) {
        for subject in more.iter() {
            if !self.contains(subject) {
                self.0 = format!("{}\n{subject}\n", self.0.trim_end_matches('\n'));
            }
        }
    }

    pub fn contains(&self, subject: &str) -> bool {
        self.iter().any(|own| own == subject)
    }

    pub(crate) fn contains_any(&self, subjects: &[String]) -> bool {
        subjects.iter().any(|subject| self.contains(subject))
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split('\n').filter(|subject| !subject.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn stored(&self) -> Option<&str> {
        (!self.is_empty()).then_some(&self.0)
    }

    pub(crate) fn from_stored(text: Option<String>) -> Self {
        Self(text.unwrap_or_default())
    }
}
