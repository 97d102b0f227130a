//! What an erasure covers.

use jiff::Timestamp;

use crate::database::{now, timestamp};
use crate::day::DAY_MS;
use crate::{Day, Error, Subjects};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Erasure {
    Subject(String),
    Before(Timestamp),
}

impl Erasure {
    /// All from before `day` began, in UTC.
    pub fn before_day(day: Day) -> Result<Self, Error> {
        // A mistyped year would erase everyone.
        if day.start() > now() + DAY_MS {
            let message =
                format!("{} is after tomorrow; to erase everyone, give tomorrow's day in UTC", day.0);
            return Err(Error::Invalid(message));
        }
        timestamp(day.start())
            .map(Self::Before)
            .map_err(|_| Error::Invalid(format!("{} is out of range", day.0)))
    }

    pub fn covers(&self, subjects: &Subjects, time: Timestamp) -> bool {
        match self {
            Self::Subject(subject) => subjects.contains(subject),
            Self::Before(before) => time < *before,
        }
    }
}

/// An erasure that a server must apply to its memory.
#[derive(Clone)]
pub struct Notice {
    pub seq: i64,
    /// `None` if the server comes so late that the subject is already gone. It must then forget everyone.
    pub erasure: Option<Erasure>,
}

impl Notice {
    pub fn covers(&self, subjects: &Subjects, time: Timestamp) -> bool {
        self.erasure.as_ref().map_or(!subjects.is_empty(), |erasure| erasure.covers(subjects, time))
    }
}
