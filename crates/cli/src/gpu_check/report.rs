//! What the check finds, printed as it goes: as text, or as JSON Lines.

use std::{cell::Cell, fmt};

use serde::Serialize;

/// One line of the report.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Entry {
    Card {
        name: String,
        free_bytes: u64,
        is_small: bool,
    },
    /// Begins a part, and says how to read it.
    Part {
        name: String,
        about: String,
    },
    Note {
        text: String,
    },
    /// `error_share` is the largest error as a share of what it was allowed.
    Right {
        name: String,
        comparisons: usize,
        error_share: f32,
    },
    Wrong {
        name: String,
        cause: String,
    },
    Skipped {
        name: String,
        cause: String,
    },
    Step(Step),
    Speed(Speed),
    /// The microseconds of a layer for each workload.
    Tiles {
        tiles: String,
        microseconds: Vec<(String, f64)>,
    },
    End {
        seconds: u64,
    },
}

/// What one step asks of the card.
#[derive(Serialize)]
pub struct Step {
    pub name: String,
    /// Kernels and graphs, launched by the host.
    pub launches: u64,
    pub kernels_in_graphs: u64,
    pub syncs: u64,
    pub allocations: u64,
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    /// The bytes of weights that it reads, over those of the model's matrices in bf16.
    pub weights_read: f64,
    /// The bytes of keys and values that it reads, over those of the blocks that it uses.
    pub cache_read: f64,
    pub attention_pieces: u64,
}

#[derive(Serialize)]
pub struct Speed {
    name: String,
    value: f64,
    unit: &'static str,
    /// Its ratio to something else of the same run.
    ratio: Option<f64>,
    of: Option<&'static str>,
    goal: Option<String>,
    is_met: Option<bool>,
}

impl Speed {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { name: name.into(), value, unit, ratio: None, of: None, goal: None, is_met: None }
    }

    pub fn rate(name: impl Into<String>, tokens_a_second: f64) -> Self {
        Self::new(name, tokens_a_second, "tokens/s")
    }

    pub fn being(self, ratio: f64, of: &'static str) -> Self {
        Self { ratio: Some(ratio), of: Some(of), ..self }
    }

    pub fn with_goal(self, goal: impl Into<String>, is_met: bool) -> Self {
        Self { goal: Some(goal.into()), is_met: Some(is_met), ..self }
    }

    /// The goal is a ratio of at least this, if there is one.
    pub fn needing(self, least: impl Into<Option<f64>>) -> Self {
        let Some(least) = least.into() else { return self };
        let is_met = self.ratio.is_some_and(|ratio| ratio >= least);
        self.with_goal(format!("{:.0}%", 100.0 * least), is_met)
    }
}

pub struct Report {
    is_json: bool,
    num_wrong: Cell<usize>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, num_wrong: Cell::new(0) }
    }

    pub fn add(&self, entry: Entry) {
        self.num_wrong.update(|count| count + usize::from(matches!(entry, Entry::Wrong { .. })));
        if self.is_json {
            println!("{}", serde_json::to_string(&entry).expect("an entry has only text and numbers"));
        } else {
            println!("{}", entry.to_string().trim_end());
        }
    }

    pub fn note(&self, text: impl Into<String>) {
        self.add(Entry::Note { text: text.into() });
    }

    pub fn speed(&self, speed: Speed) {
        self.add(Entry::Speed(speed));
    }

    /// The result is the number of comparisons, and the largest error as a share of what it was allowed.
    pub fn result(&self, name: &str, result: anyhow::Result<(usize, f32)>) {
        let name = name.to_owned();
        self.add(match result {
            Ok((comparisons, error_share)) => Entry::Right { name, comparisons, error_share },
            Err(error) => Entry::Wrong { name, cause: format!("{error:#}") },
        });
    }

    /// The heads of a table's columns, which JSON has no use for.
    pub fn columns(&self, heads: impl IntoIterator<Item = impl fmt::Display>, width: usize) {
        if !self.is_json {
            println!("{}", row("", heads, width));
        }
    }

    pub fn num_wrong(&self) -> usize {
        self.num_wrong.get()
    }
}

pub const STEP_COLUMNS: [&str; 9] =
    ["launches", "in graphs", "syncs", "allocs", "bytes up", "down", "weights", "cache", "pieces"];
pub const STEP_WIDTH: usize = 10;
pub const TILES_WIDTH: usize = 18;

fn row(name: &str, cells: impl IntoIterator<Item = impl fmt::Display>, width: usize) -> String {
    let cells: String = cells.into_iter().map(|cell| format!("{:>width$}", cell.to_string())).collect();
    format!("  {name:<34}{cells}")
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card { name, free_bytes, is_small } => {
                writeln!(f, "{name}, {} free", bytesize::ByteSize(*free_bytes))?;
                let caveat =
                    "With --small the models are tiny, so the speeds below say nothing about the card.";
                f.write_str(if *is_small { caveat } else { "" })
            }
            Self::Part { name, about } => write!(f, "\n{name}: {about}"),
            Self::Note { text } => write!(f, "  {text}"),
            Self::Right { name, comparisons, error_share } => {
                write!(f, "  ok     {name:<44} {comparisons:>4} comparisons {:>4.0}%", 100.0 * error_share)
            }
            Self::Wrong { name, cause } => write!(f, "  WRONG  {name}: {cause}"),
            Self::Skipped { name, cause } => write!(f, "  not checked: {name}, since {cause}"),
            Self::Step(step) => step.fmt(f),
            Self::Speed(speed) => speed.fmt(f),
            Self::Tiles { tiles, microseconds } => f.write_str(&row(
                tiles,
                microseconds.iter().map(|(_, time)| format!("{time:.1}")),
                TILES_WIDTH,
            )),
            Self::End { seconds } => write!(f, "\nNo result is wrong. The check took {seconds} s."),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            self.launches,
            self.kernels_in_graphs,
            self.syncs,
            self.allocations,
            self.uploaded_bytes,
            self.downloaded_bytes,
        ];
        let reads = [self.weights_read, self.cache_read].map(|ratio| format!("{ratio:.2}x"));
        let cells = counts.map(|it| it.to_string()).into_iter().chain(reads);
        f.write_str(&row(&self.name, cells.chain([self.attention_pieces.to_string()]), STEP_WIDTH))
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, value, unit, .. } = self;
        let ratio = self.ratio.zip(self.of).map(|(ratio, of)| format!("{:.0}% of {of}", 100.0 * ratio));
        write!(f, "  {name:<44}{value:>10.1} {unit:<10}{:<28}", ratio.unwrap_or_default())?;
        match self.goal.as_ref().zip(self.is_met) {
            Some((goal, is_met)) => write!(f, " goal {goal}: {}", if is_met { "met" } else { "MISSED" }),
            None => Ok(()),
        }
    }
}
