//! Estimates with their 95% intervals.

use serde::Serialize;

const Z: f64 = 1.959_964;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub value: f64,
    pub low: f64,
    pub high: f64,
    /// What it was measured on.
    pub count: usize,
}

impl Interval {
    /// The mean of scores from 0 to 1, with Wilson's interval. No such scores vary more than passes and failures do, so
    /// for those in between it is on the wide side.
    ///
    /// They prove as much as `num_independent` independent ones.
    pub fn of_scores(scores: &[f64], num_independent: usize) -> Option<Self> {
        let (value, count) = (mean(scores)?, scores.len());
        let pull = Z * Z / num_independent as f64;
        let centre = (value + pull / 2.0) / (1.0 + pull);
        let margin = (pull * value * (1.0 - value) + pull * pull / 4.0).sqrt() / (1.0 + pull);
        Some(Self {
            value,
            low: (centre - margin).clamp(0.0, value),
            high: (centre + margin).clamp(value, 1.0),
            count,
        })
    }

    /// For amounts that cannot be negative, by the normal approximation.
    pub fn of_mean(amounts: &[f64]) -> Option<Self> {
        let (value, count) = (mean(amounts)?, amounts.len());
        let variance =
            amounts.iter().map(|amount| (amount - value).powi(2)).sum::<f64>() / (count.max(2) - 1) as f64;
        let margin = Z * (variance / count as f64).sqrt();
        Some(Self { value, low: (value - margin).max(0.0), high: value + margin, count })
    }

    /// The mean of paired differences from -1 to 1. It counts one more pair that went each way, as Bonett and Price's
    /// interval does, so that a few pairs which agree do not pass for certainty.
    pub fn of_differences(differences: &[f64]) -> Option<Self> {
        let (value, count) = (mean(differences)?, differences.len());
        let padded = [differences, &[-1.0, 1.0]].concat();
        let centre = mean(&padded)?;
        let variance = mean(&Vec::from_iter(padded.iter().map(|difference| (difference - centre).powi(2))))?;
        let margin = Z * (variance / padded.len() as f64).sqrt();
        Some(Self {
            value,
            low: (centre - margin).clamp(-1.0, value),
            high: (centre + margin).clamp(value, 1.0),
            count,
        })
    }

    /// Between the two order statistics that the binomial gives.
    pub fn of_median(mut amounts: Vec<f64>) -> Option<Self> {
        amounts.sort_by(f64::total_cmp);
        let count = amounts.len();
        let value = (amounts.get(count / 2)? + amounts[(count - 1) / 2]) / 2.0;
        let low_rank = ((count as f64 - Z * (count as f64).sqrt()) / 2.0).round().max(1.0) as usize;
        Some(Self { value, low: amounts[low_rank - 1], high: amounts[count - low_rank], count })
    }

    pub fn times(self, factor: f64) -> Self {
        Self {
            value: self.value * factor,
            low: self.low * factor,
            high: self.high * factor,
            count: self.count,
        }
    }
}

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Newcombe (1998), "Two-sided confidence intervals for the single proportion", table II, method 3.
    #[test]
    fn shares_have_the_published_intervals() {
        for (passes, count, low, high) in [
            (81, 263, 0.2553, 0.3662),
            (15, 148, 0.0624, 0.1605),
            (0, 20, 0.0, 0.1611),
            (1, 29, 0.0061, 0.1718),
        ] {
            let interval = Interval::of_scores(
                &Vec::from_iter((0..count).map(|index| f64::from(index < passes))),
                count,
            )
            .unwrap();
            assert!((interval.low - low).abs() < 5e-5 && (interval.high - high).abs() < 5e-5, "{interval:?}");
        }
    }

    /// The sign test's table has the 40th and the 61st of 100, and the 6th and the 15th of 20.
    #[test]
    fn a_median_lies_between_the_tabled_ranks() {
        for (count, value, low, high) in [(100, 50.5, 40.0, 61.0), (20, 10.5, 6.0, 15.0), (1, 1.0, 1.0, 1.0)]
        {
            let interval = Interval::of_median((1..=count).rev().map(f64::from).collect()).unwrap();
            assert_eq!((interval.value, interval.low, interval.high), (value, low, high));
        }
        assert_eq!(Interval::of_median(Vec::new()), None);
    }
}
