//! The kinds of value that flags of several commands take.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Span;
use jiff::civil::Date;
use pavio_api::Price;

/// Seconds, or a length of time with its units, such as `90s`, `5m` or `30d`.
pub fn duration(text: &str) -> Result<Duration> {
    const EXPECTED: &str = "it takes a length of time, such as 90s, 5min, 12h, 30d or 6mo";
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).ok().context(EXPECTED);
    }
    let span =
        text.to_lowercase().parse::<Span>().ok().filter(|span| !span.is_negative()).context(EXPECTED)?;
    // Months and years need a day to count from.
    let duration = span.to_duration(Date::constant(2001, 1, 1)).ok().context("it is too long")?;
    Ok(duration.unsigned_abs())
}

/// A [`duration`] that may well be months, and so must leave no doubt of its unit: a retention of six minutes for six
/// months cannot be undone.
pub fn period(text: &str) -> Result<Duration> {
    ensure!(
        !text.trim_end().ends_with(['m', 'M']),
        "`m` could be two things; write `mo` for months or `min` for minutes"
    );
    let period = duration(text)?;
    let has_unit = text.parse::<f64>().is_err();
    ensure!(
        has_unit && !period.is_zero(),
        "it takes a length of time above 0 with its unit, such as 12h, 30d or 6mo"
    );
    Ok(period)
}

/// `[MODEL=]INPUT,OUTPUT`.
pub fn model_price(text: &str) -> Result<(Option<String>, Price)> {
    Ok(match text.rsplit_once('=') {
        Some((model, price)) => (Some(model.trim().to_owned()), price.parse()?),
        None => (None, text.parse()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_a_duration_whose_unit_is_beyond_doubt() {
        let seconds = |read: Result<Duration>| read.ok().map(|duration| duration.as_secs());
        for (text, as_duration, as_period) in [
            ("5m", Some(300), None),
            ("5m ", Some(300), None),
            ("5M", Some(300), None),
            ("30", Some(30), None),
            ("0s", Some(0), None),
            ("5min", Some(300), Some(300)),
            ("1.5h", Some(5400), Some(5400)),
            ("30D", Some(30 * 86_400), Some(30 * 86_400)),
            ("1mo", Some(31 * 86_400), Some(31 * 86_400)),
            ("-5s", None, None),
            ("-5", None, None),
            ("soon", None, None),
        ] {
            assert_eq!((seconds(duration(text)), seconds(period(text))), (as_duration, as_period), "{text}");
        }
    }
}
