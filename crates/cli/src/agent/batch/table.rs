//! CSV as spreadsheets save it: with commas, semicolons or tabs, and perhaps a title above the header.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::items::text;
use super::prompt::{Fields, Prompt};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// A table of one column has no delimiter, so a comma in it is text. No typed text holds this byte.
const NO_DELIMITER: u8 = 0x1f;
/// How far down the header is looked for.
const MAX_TITLE_ROWS: usize = 20;

struct Header {
    row: usize,
    delimiter: u8,
    names: Vec<String>,
}

pub fn rows(path: &Path, prompt: &Prompt) -> Result<impl Iterator<Item = Result<Fields>> + use<>> {
    let Header { row, delimiter, names } = header(path, prompt)?;
    check_quotes(path, delimiter)?;
    let records = reader(path, delimiter)?.into_byte_records().skip(row + 1);
    Ok(records.filter_map(move |record| {
        let record = match record {
            Ok(record) => Some(record).filter(|record| !is_blank(record))?,
            Err(error) => return Some(Err(error.into())),
        };
        let line = record.position().map_or(0, csv::Position::line);
        Some(fields(&names, &record).with_context(|| format!("line {line}")))
    }))
}

fn fields(names: &[String], record: &ByteRecord) -> Result<Fields> {
    let cells = cells(record)?;
    ensure!(
        cells.iter().skip(names.len()).all(|cell| cell.trim().is_empty()),
        "it has {} cells and the header has {}; put quotes around text that holds the delimiter",
        cells.len(),
        names.len()
    );
    Ok(Fields(names.iter().cloned().zip(cells.into_iter().chain(std::iter::repeat(String::new()))).collect()))
}

/// The first row that has the columns that the prompt needs, under the delimiter that gives it the most.
fn header(path: &Path, prompt: &Prompt) -> Result<Header> {
    let mut candidates = Vec::new();
    for delimiter in DELIMITERS {
        for (row, record) in reader(path, delimiter)?.byte_records().take(MAX_TITLE_ROWS).enumerate() {
            let record = record?;
            let is_hint = record.get(0).is_some_and(|cell| cell.starts_with(b"sep="));
            if !is_blank(&record) && !is_hint {
                let delimiter = if record.len() == 1 { NO_DELIMITER } else { delimiter };
                let offset = record.position().map_or(0, csv::Position::byte);
                candidates.push((offset, row, delimiter, record));
            }
        }
    }
    candidates.sort_by_key(|(offset, .., record)| (*offset, std::cmp::Reverse(record.len())));

    let mut first_fault = None;
    for (_, row, delimiter, record) in candidates {
        let fits = cells(&record).and_then(|names| {
            prompt
                .question(&Fields(names.iter().map(|name| (name.clone(), "x".into())).collect()))
                .map(|_| names)
        });
        match fits {
            Ok(names) => return Ok(Header { row, delimiter, names }),
            Err(fault) => _ = first_fault.get_or_insert(fault),
        }
    }
    Err(first_fault.unwrap_or_else(|| anyhow!("it is empty")))
}

/// A quote that is never closed would silently turn all later rows into one cell. It has done so if the last
/// record also swallows a row that is added after the end.
fn check_quotes(path: &Path, delimiter: u8) -> Result<()> {
    let marked = std::io::Read::chain(File::open(path)?, &b"\nend"[..]);
    let last = builder(delimiter).from_reader(marked).into_byte_records().map_while(Result::ok).last();
    let last = last.unwrap_or_default();
    let line = last.position().map_or(0, csv::Position::line);
    ensure!(last.as_slice() == b"end", "line {line} opens a quote that is never closed");
    Ok(())
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

fn reader(path: &Path, delimiter: u8) -> Result<Reader<File>> {
    Ok(builder(delimiter).from_path(path)?)
}

fn cells(record: &ByteRecord) -> Result<Vec<String>> {
    record.iter().map(|cell| text(cell.into())).collect()
}

fn is_blank(record: &ByteRecord) -> bool {
    record.as_slice().trim_ascii().is_empty()
}
