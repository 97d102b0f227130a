//! A batch's output: one line an item, as JSON or CSV, in the input's order.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use serde_json::{Map, Value, json};
use tempfile::SpooledTempFile;

use super::prompt::Fields;

/// The fields of a record that CSV shows, after the item's own.
const RECORD_COLUMNS: [&str; 5] = ["answer", "outcome", "error", "cost", "run_id"];
/// Lines that wait for a slow item before them move to a nameless temporary file past this size.
const MAX_WAITING_BYTES_IN_MEMORY: usize = 4 << 20;

/// A number that a spreadsheet keeps as it is.
static PLAIN_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^-?(0|[1-9][0-9]{0,14})([.,][0-9]+)?$").expect("a valid pattern"));
/// What a spreadsheet would run as a formula, take for a number and strip of zeros or round, or take for a date or a
/// time.
static ALTERED_BY_SPREADSHEETS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\s*[=+@＝＋－＠-]|^[\t\r]|^[0-9]+([eE][0-9]+)?$|^[0-9]{1,4}([-/:][0-9]{1,4}){1,2}$")
        .expect("a valid pattern")
});

pub enum Format {
    JsonLines,
    Csv {
        delimiter: u8,
        /// The names of the fields that items carry.
        columns: Vec<String>,
    },
}

impl Format {
    pub fn header(&self) -> Result<String> {
        let Self::Csv { delimiter, columns } = self else { return Ok(String::new()) };
        let is_taken = |name: &str| name == "id" || RECORD_COLUMNS.contains(&name);
        let carried = columns
            .iter()
            .map(|name| if is_taken(&name.to_lowercase()) { format!("input_{name}") } else { name.clone() });
        let names = std::iter::once("id".into()).chain(carried).chain(RECORD_COLUMNS.map(String::from));
        // Without a byte-order mark, Excel reads the file as Windows-1252.
        Ok(format!("\u{feff}{}", csv_row(*delimiter, names)?))
    }

    /// `record` is an object.
    pub fn line(&self, id: &str, carried: &Fields, record: &Value) -> Result<String> {
        let Self::Csv { delimiter, columns } = self else {
            let fields: Map<_, _> =
                carried.0.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
            let mut line = Map::from_iter([("id".into(), json!(id)), ("fields".into(), fields.into())]);
            line.extend(record.as_object().cloned().unwrap_or_default());
            return Ok(format!("{}\n", Value::from(line)));
        };
        let fields: BTreeMap<_, _> = carried.0.iter().map(|(name, value)| (name, value)).collect();
        let carried =
            columns.iter().map(|name| fields.get(name).map(ToString::to_string).unwrap_or_default());
        let own = RECORD_COLUMNS.map(|name| match &record[name] {
            Value::Null => String::new(),
            // Semicolons are the mark of a spreadsheet that writes decimal commas.
            Value::String(cost) if name == "cost" && *delimiter == b';' => cost.replace('.', ","),
            Value::String(text) => text.clone(),
            typed => typed.to_string(),
        });
        csv_row(*delimiter, std::iter::once(id.into()).chain(carried).chain(own))
    }
}

/// Every cell is quoted, so that a spreadsheet which splits at another delimiter cannot start a cell inside one.
fn csv_row(delimiter: u8, cells: impl Iterator<Item = String>) -> Result<String> {
    let mut writer = csv::WriterBuilder::new()
        .delimiter(delimiter)
        .quote_style(csv::QuoteStyle::Always)
        .terminator(csv::Terminator::CRLF)
        .from_writer(Vec::new());
    writer.write_record(cells.map(|cell| {
        let needs_mark = ALTERED_BY_SPREADSHEETS.is_match(&cell) && !PLAIN_NUMBER.is_match(&cell);
        if needs_mark { format!("'{cell}") } else { cell }
    }))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Puts lines that come in any order back into that of their items.
pub struct InOrder {
    next: usize,
    /// Where each waiting line starts in `spool`, and its length.
    waiting: BTreeMap<usize, (u64, u64)>,
    spool: SpooledTempFile,
}

impl InOrder {
    pub fn new() -> Self {
        Self { next: 0, waiting: BTreeMap::new(), spool: SpooledTempFile::new(MAX_WAITING_BYTES_IN_MEMORY) }
    }

    /// Takes the line of the item at `position`, from 0, and prints those whose turn has come.
    pub fn push(
        &mut self,
        position: usize,
        line: &str,
        print: impl Fn(&str) -> std::io::Result<()>,
    ) -> Result<()> {
        let start = self.spool.seek(SeekFrom::End(0))?;
        self.spool.write_all(line.as_bytes())?;
        self.waiting.insert(position, (start, line.len() as u64));
        while let Some((start, length)) = self.waiting.remove(&self.next) {
            self.spool.seek(SeekFrom::Start(start))?;
            print(&std::io::read_to_string(Read::by_ref(&mut self.spool).take(length))?)?;
            self.next += 1;
        }
        if self.waiting.is_empty() {
            self.spool.set_len(0)?;
        }
        Ok(())
    }
}
