//! Days in UTC, as filters and erasures take them.

use std::str::FromStr;

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::Error;

pub(crate) const DAY_MS: i64 = 86_400_000;

/// Only `YYYY-MM-DD` makes one. A date's own parser also takes a time, and drops it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Day(pub Date);

impl Day {
    /// In milliseconds, like its end.
    pub(crate) fn start(self) -> i64 {
        self.0.duration_since(Date::constant(1970, 1, 1)).as_secs() * 1000
    }

    pub(crate) fn end(self) -> i64 {
        self.start() + DAY_MS
    }
}

impl FromStr for Day {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let date = text.parse::<Date>().ok().filter(|date| date.to_string() == text);
        date.map(Self)
            .ok_or_else(|| Error::Invalid("it takes a day in UTC as YYYY-MM-DD, with no time".into()))
    }
}

impl TryFrom<String> for Day {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
