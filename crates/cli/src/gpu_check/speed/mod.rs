//! Measures the served model against the card's two ceilings, through HTTP with the audit trail on.

pub mod adapters;
pub mod agents;
pub mod decode;
pub mod hybrids;
pub mod quantized;
pub mod tiles;

use anyhow::Result;
use futures::future::try_join_all;
use pavio_kernels::{
    Array,
    check::{Shape, hold_memory, measure_copy_bandwidth},
};
use serde_json::{Value, json};

use super::{
    Bench,
    checkpoint::random_prompt,
    report::Speed,
    server::Server,
    size::{Size, Weights, step_bytes},
};

const NUM_RUNS: usize = 3;

/// The large model on disk, and a card that has no more memory free than the goals allow.
pub struct Stage<'a> {
    bench: &'a Bench,
    size: &'static Size,
    shape: Shape,
    /// The bytes a second of a copy on the card, read plus written.
    bandwidth: f64,
    _held: Array,
}

/// A stage that is set when a part first needs it.
pub struct LazyStage<'a> {
    bench: &'a Bench,
    stage: Option<Stage<'a>>,
}

impl<'a> LazyStage<'a> {
    pub fn new(bench: &'a Bench) -> Self {
        Self { bench, stage: None }
    }

    pub fn get(&mut self) -> Result<&Stage<'a>> {
        let stage = self.stage.take().map_or_else(|| Stage::set(self.bench), Ok)?;
        Ok(self.stage.insert(stage))
    }
}

impl<'a> Stage<'a> {
    fn set(bench: &'a Bench) -> Result<Self> {
        let (size, shape) = (bench.size(), bench.write_model()?);
        if shape.num_layers < size.shape.num_layers {
            bench.report.note(format!(
                "The card has room for only {} of the {} layers, so the goals for memory and the start are missed.",
                shape.num_layers, size.shape.num_layers
            ));
        }
        Self::without_model(bench, shape)
    }

    fn without_model(bench: &'a Bench, shape: Shape) -> Result<Self> {
        let size = bench.size();
        let bandwidth = measure_copy_bandwidth(&bench.gpu, size.copy_bytes)?;
        bench.report.speed(Speed::new("ceiling: a copy on the card", bandwidth / 1e9, "GB/s"));
        Ok(Self { bench, size, shape, bandwidth, _held: hold_memory(&bench.gpu, size.memory_bytes)? })
    }

    fn report(&self, speed: Speed) {
        self.bench.report.speed(speed);
    }

    /// Without speculation.
    async fn serve(&self, flags: &[String]) -> Result<Server> {
        self.bench.serve(&self.bench.model_folder, &[flags, &["--no-speculation".to_owned()]].concat()).await
    }

    /// Requests whose prompts no cache has seen, with these other `fields`.
    fn requests(&self, count: usize, prompt_len: usize, fields: impl Fn(usize) -> Value) -> Vec<Value> {
        let request = |index| {
            let mut body = fields(index);
            body["prompt"] = json!(random_prompt(self.shape.vocabulary, prompt_len));
            body
        };
        (0..count).map(request).collect()
    }

    /// The tokens a second of so many streams with short prompts.
    async fn plain_rate(&self, server: &Server, num_streams: usize) -> Result<f64> {
        self.rate(server, &self.requests(num_streams, self.size.stream_len, no_fields)).await
    }

    /// Tokens a second, from the first token of any stream to the last of all.
    async fn rate(&self, server: &Server, requests: &[Value]) -> Result<f64> {
        let len = self.size.stream_len;
        // The first run leaves the prompts in the cache, so that in the others the streams start together.
        median(async || {
            let timings = try_join_all(requests.iter().map(|body| server.stream(body, len))).await?;
            let start = timings.iter().fold(timings[0].first_token, |first, it| first.min(it.first_token));
            let end = timings.iter().fold(start, |last, it| last.max(it.end));
            Ok((requests.len() * (len - 1)) as f64 / (end - start).as_secs_f64())
        })
        .await
    }

    /// The share of the copy's bandwidth that a [plain rate](Self::plain_rate) stands for.
    fn of_bandwidth(&self, rate: f64, weights: Weights, num_streams: usize) -> f64 {
        // A stream's context grows from its prompt to twice that.
        let num_cached = num_streams * self.size.stream_len * 3 / 2;
        rate / num_streams as f64 * step_bytes(self.shape, weights, num_cached) / self.bandwidth
    }
}

fn no_fields(_: usize) -> Value {
    json!({})
}

fn streams(count: usize) -> String {
    format!("{count} stream{}", if count == 1 { "" } else { "s" })
}

/// A few layers outgrow any cache. A head would only blur their times.
fn few_layers(shape: Shape) -> Shape {
    Shape { num_layers: shape.num_layers.div_ceil(4), vocabulary: 256, ..shape }
}

/// The median of a few runs, after one that does not count.
async fn median(measure: impl AsyncFn() -> Result<f64>) -> Result<f64> {
    let mut runs = Vec::new();
    for _ in 0..=NUM_RUNS {
        runs.push(measure().await?);
    }
    runs[1..].sort_by(f64::total_cmp);
    Ok(runs[1 + NUM_RUNS / 2])
}
