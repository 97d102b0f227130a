//! The kinds of value that flags of several commands take.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Span;
use jiff::civil::Date;
use pavio_api::Price;
use rust_decimal::Decimal;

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

/// Shares as people write them: `10%`, `10` or `0.1`. Those without a sign are fractions, unless one of them is above 1.
pub fn percents(texts: &[&str]) -> Result<Vec<Decimal>> {
    let read = |text: &&str| {
        let number = Decimal::from_str_exact(text.trim().trim_end_matches('%').trim()).ok();
        let number = number.filter(|it| (Decimal::ZERO..=Decimal::ONE_HUNDRED).contains(it));
        Ok((
            number.with_context(|| format!("`{text:.40}` is not a share; write it as in 10% or 0.1"))?,
            text.contains('%'),
        ))
    };
    let numbers = texts.iter().map(read).collect::<Result<Vec<_>>>()?;
    let are_percents = numbers.iter().any(|(number, has_sign)| !has_sign && *number > Decimal::ONE);
    let scale = |has_sign: bool| if has_sign || are_percents { Decimal::ONE } else { Decimal::ONE_HUNDRED };
    Ok(numbers.into_iter().map(|(number, has_sign)| (number * scale(has_sign)).normalize()).collect())
}

pub fn percent(text: &str) -> Result<Decimal> {
    Ok(percents(&[text])?[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_a_percentage_or_a_fraction() {
        let read = |texts: &[&str]| {
            percents(texts).ok().map(|it| Vec::from_iter(it.iter().map(Decimal::to_string)).join(" "))
        };
        for (texts, expected) in [
            (&["10%", "90"][..], "10 90"),
            (&["0.1", "0.9"], "10 90"),
            (&["1", "99"], "1 99"),
            (&["0.5", "99.5"], "0.5 99.5"),
            (&["0.5%"], "0.5"),
            (&["0.1", "20%"], "10 20"),
            (&["1"], "100"),
        ] {
            assert_eq!(read(texts).as_deref(), Some(expected));
        }
        assert!(["0,1", "101", "-1", ""].iter().all(|text| read(&[text]).is_none()));
    }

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
