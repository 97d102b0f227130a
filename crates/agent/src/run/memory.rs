use serde::{Deserialize, Serialize};

/// Past this many questions with their answers (12 messages), the older ones are summarised.
const MAX_REMEMBERED: usize = 6;
/// How many of them then stay whole (6 messages).
const KEPT_WHOLE: usize = 3;
pub(crate) const MAX_RECAP_LINES: usize = 10;

/// What a conversation remembers of its earlier runs. Tool results are not part of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory {
    pub summary: Option<String>,
    pub recent: Vec<Remembered>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Remembered {
    pub run: String,
    pub question: String,
    pub answer: String,
}

impl Memory {
    /// What is due to be summarised, if anything.
    pub fn overflow(&self) -> &[Remembered] {
        if self.recent.len() > MAX_REMEMBERED { &self.recent[..self.recent.len() - KEPT_WHOLE] } else { &[] }
    }

    /// Replaces `covered` with `summary`, unless a concurrent run of the session has summarised them already.
    pub fn condense(&mut self, covered: &[Remembered], summary: &str) {
        if self.recent.starts_with(covered) {
            self.recent.drain(..covered.len());
            self.summary = Some(summary.into());
        }
    }

    /// A run that is resumed may report its answer twice, or whole where it was cut.
    pub fn remember(&mut self, latest: Remembered) {
        match self.recent.iter_mut().find(|earlier| earlier.run == latest.run) {
            Some(earlier) => *earlier = latest,
            None => self.recent.push(latest),
        }
    }
}
