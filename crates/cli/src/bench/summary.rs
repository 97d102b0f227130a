//! From timings to the figures that are printed.

use serde::Serialize;

use super::client::Timing;

#[derive(Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
}

impl Percentiles {
    /// By nearest rank, so each is a value that was measured.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let at = |percent: usize| values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { p50: at(50)?, p99: at(99)? })
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub workload: &'static str,
    pub streams: usize,
    /// The mean of a request, as the server counted them. The input leaves out what was cached.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    /// The median run's.
    pub tokens_per_second: Option<f64>,
    pub turns_per_second: Option<f64>,
    /// The agents' replies, of all runs, that were cut short or ignored the schema.
    pub wrong_replies: Option<usize>,
    pub first_token_ms: Option<Percentiles>,
    pub between_chunks_ms: Option<Percentiles>,
}

/// Prompt tokens over the time to the first token.
pub fn prefill_rate(run: &[Timing]) -> Option<f64> {
    let timing = run.first()?;
    Some(timing.input_tokens as f64 / timing.to_first_token.as_secs_f64())
}

/// Output tokens of all streams, over the time in which all were past their first and none had ended. So it holds
/// no prefill. A server that takes the streams in turns has no such time, and is measured from first to last.
pub fn decode_rate(run: &[Timing]) -> Option<f64> {
    let (firsts, lasts) =
        (run.iter().map(|it| it.arrivals[0]), run.iter().filter_map(|it| it.arrivals.last().copied()));
    let (mut start, mut end) = (firsts.clone().max()?, lasts.clone().min()?);
    if start >= end {
        (start, end) = (firsts.min()?, lasts.max()?);
    }
    let tokens_within = |timing: &Timing| {
        // A chunk may hold several tokens.
        let per_chunk =
            timing.output_tokens.saturating_sub(1) as f64 / (timing.arrivals.len() - 1).max(1) as f64;
        let share_within = |gap: &[std::time::Instant]| match (gap[1] - gap[0]).as_secs_f64() {
            0.0 => f64::from(start < gap[1] && gap[1] <= end),
            length => gap[1].min(end).saturating_duration_since(gap[0].max(start)).as_secs_f64() / length,
        };
        per_chunk * timing.arrivals.windows(2).map(share_within).sum::<f64>()
    };
    (start < end).then(|| run.iter().map(tokens_within).sum::<f64>() / (end - start).as_secs_f64())
}

/// Requests over the run's whole time.
pub fn request_rate(run: &[Timing]) -> Option<f64> {
    let (start, end) =
        (run.iter().map(|it| it.sent).min()?, run.iter().filter_map(|it| it.arrivals.last()).max()?);
    Some(run.len() as f64 / (*end - start).as_secs_f64())
}

/// Output tokens over the run's whole time.
pub fn output_rate(run: &[Timing]) -> Option<f64> {
    Some(request_rate(run)? * run.iter().map(|it| it.output_tokens).sum::<u64>() as f64 / run.len() as f64)
}

pub fn median(runs: &[Vec<Timing>], rate: fn(&[Timing]) -> Option<f64>) -> Option<f64> {
    Percentiles::of(runs.iter().filter_map(|run| rate(run))).map(|rates| rates.p50)
}

impl Summary {
    pub fn new(
        workload: &'static str,
        streams: usize,
        runs: &[Vec<Timing>],
        rate: fn(&[Timing]) -> Option<f64>,
    ) -> Self {
        let timings = || runs.iter().flatten();
        let mean = |count: fn(&Timing) -> u64| timings().map(count).sum::<u64>() / timings().count() as u64;
        let gaps = timings().flat_map(|timing| timing.arrivals.windows(2));
        Self {
            workload,
            streams,
            input_tokens: mean(|timing| timing.input_tokens),
            cached_tokens: mean(|timing| timing.cached_tokens),
            output_tokens: mean(|timing| timing.output_tokens),
            tokens_per_second: median(runs, rate),
            turns_per_second: None,
            wrong_replies: None,
            first_token_ms: Percentiles::of(timings().map(|it| it.to_first_token.as_secs_f64() * 1e3)),
            between_chunks_ms: Percentiles::of(gaps.map(|gap| (gap[1] - gap[0]).as_secs_f64() * 1e3)),
        }
    }
}

pub fn print_table(summaries: &[Summary]) {
    let row = |[workload, streams, input, cached, output, rate, turns, first, between]: [&str; 9]| {
        print!("{workload:<11} {streams:>7} {input:>6} {cached:>6} {output:>6} ");
        println!("{rate:>9} {turns:>7} {first:>25} {between:>28}");
    };
    row([
        "workload",
        "streams",
        "input",
        "cached",
        "output",
        "tokens/s",
        "turns/s",
        "first token ms, p50 / p99",
        "between chunks ms, p50 / p99",
    ]);
    let both = |it: &Option<Percentiles>| {
        it.as_ref().map_or("-".into(), |it| format!("{:.1} / {:.1}", it.p50, it.p99))
    };
    for summary in summaries {
        row([
            summary.workload,
            &summary.streams.to_string(),
            &summary.input_tokens.to_string(),
            &summary.cached_tokens.to_string(),
            &summary.output_tokens.to_string(),
            &summary.tokens_per_second.map_or("-".into(), |rate| format!("{rate:.1}")),
            &summary.turns_per_second.map_or("-".into(), |rate| format!("{rate:.2}")),
            &both(&summary.first_token_ms),
            &both(&summary.between_chunks_ms),
        ]);
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    fn run(streams: &[(&[u64], u64)]) -> Vec<Timing> {
        let sent = Instant::now();
        let timing = |&(seconds, output_tokens): &(&[u64], u64)| {
            let arrivals = seconds.iter().map(|&at| sent + Duration::from_secs(at)).collect();
            let (to_first_token, text) = (Duration::from_secs(seconds[0]), String::new());
            Timing {
                sent,
                to_first_token,
                arrivals,
                input_tokens: 100,
                cached_tokens: 0,
                output_tokens,
                text,
            }
        };
        streams.iter().map(timing).collect()
    }

    #[test]
    fn rates_leave_out_the_other_phase() {
        let alone = run(&[(&[4, 5, 6], 9)]);
        assert_eq!((prefill_rate(&alone), decode_rate(&alone)), (Some(25.0), Some(4.0)));
        // The first stream stalls while the second one's prompt is read.
        assert_eq!(decode_rate(&run(&[(&[1, 10, 11, 12], 4), (&[10, 11, 12, 13], 4)])), Some(2.0));
        assert_eq!(decode_rate(&run(&[(&[0, 1, 2], 3), (&[3, 4, 5], 3)])), Some(0.8));
        assert_eq!(decode_rate(&run(&[(&[1], 1)])), None);
    }

    #[test]
    fn agents_are_timed_from_the_first_request_to_the_last_token() {
        let turns = run(&[(&[1, 2], 10), (&[6, 8], 30)]);
        assert_eq!((request_rate(&turns), output_rate(&turns)), (Some(0.25), Some(5.0)));
    }

    #[test]
    fn percentiles_are_nearest_ranks() {
        assert_eq!(
            Percentiles::of((1..=200).rev().map(f64::from)),
            Some(Percentiles { p50: 100.0, p99: 198.0 })
        );
        assert_eq!(Percentiles::of([3.0, 1.0, 2.0].into_iter()), Some(Percentiles { p50: 2.0, p99: 3.0 }));
    }
}
