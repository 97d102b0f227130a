//! CSV as spreadsheets save it: with commas, semicolons or tabs, and perhaps a title above the header.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::items::{Input, text};
use super::prompt::{Fields, Prompt};
use super::title;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// A table of one column has no delimiter, so a comma in it is text. No typed text holds this byte.
const NO_DELIMITER: u8 = 0x1f;
/// How far down the header is looked for.
const MAX_TITLE_ROWS: usize = 20;

pub struct Header {
    row: usize,
    pub delimiter: u8,
    names: Vec<String>,
    may_be_title: bool,
}

impl Header {
    /// An item with these columns, and some text in each.
    pub fn sample(&self) -> Fields {
        Fields(self.names.iter().map(|name| (name.clone(), "x".into())).collect())
    }
}

pub fn rows(input: &Input, header: Header) -> Result<impl Iterator<Item = Result<Fields>> + use<>> {
    let Header { row, delimiter, names, may_be_title } = header;
    ensure!(
        !may_be_title,
        "its first row may be a title or the header of a single column; delete it if it is a title, or name \
         a column in --prompt as {{NAME}}"
    );
    check_quotes(input, delimiter)?;
    let records = reader(input, delimiter)?.into_byte_records().skip(row + 1);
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
pub fn header(input: &Input, prompt: &Prompt) -> Result<Header> {
    let (mut candidates, mut readings) = (Vec::new(), Vec::new());
    for delimiter in DELIMITERS {
        let mut reading = Vec::new();
        for (row, record) in reader(input, delimiter)?.byte_records().take(MAX_TITLE_ROWS).enumerate() {
            let record = record?;
            let is_hint = record.get(0).is_some_and(|cell| cell.starts_with(b"sep="));
            if !is_blank(&record) && !is_hint {
                let delimiter = if record.len() == 1 { NO_DELIMITER } else { delimiter };
                let offset = record.position().map_or(0, csv::Position::byte);
                candidates.push((offset, row, delimiter, record.clone()));
                reading.push(record);
            }
        }
        readings.push(reading);
    }
    candidates.sort_by_key(|(offset, _, _, record)| (*offset, std::cmp::Reverse(record.len())));
    let may_have_title = !readings.iter().any(|rows| title::is_absent(rows));
    let wide_rows = readings.iter().filter(|_| may_have_title).filter_map(|rows| title::wide_row(rows));
    let wide_rows = Vec::from_iter(wide_rows);

    let (mut first_picked, mut first_fit, mut first_fault) = (None, None, None);
    for (_, row, delimiter, record) in candidates {
        let header = cells(&record).map(|names| Header { row, delimiter, names, may_be_title: false });
        let header = match header.and_then(|header| prompt.question(&header.sample()).map(|_| header)) {
            Ok(header) => header,
            Err(fault) => {
                first_fault.get_or_insert(fault);
                continue;
            }
        };
        let is_picked = prompt.picks_from(&header.sample());
        let is_known = is_picked || prompt.identifies(&header.sample());
        let wide_row = wide_rows.iter().find(|wide| *wide.record == record);
        if wide_row.is_some_and(|wide| wide.is_surely_header || is_known && wide.looks_like_names()) {
            return Ok(header);
        } else if is_picked {
            first_picked.get_or_insert(header);
        } else {
            first_fit.get_or_insert(Header { may_be_title: !wide_rows.is_empty(), ..header });
        }
    }
    first_picked.or(first_fit).ok_or_else(|| first_fault.unwrap_or_else(|| anyhow!("it is empty")))
}

/// A quote that is never closed would silently turn later rows into one cell: up to the end of the file, or up to
/// the next quote, which then has text after it.
fn check_quotes(input: &Input, delimiter: u8) -> Result<()> {
    #[derive(Clone, Copy, PartialEq)]
    enum Place {
        CellStart,
        Unquoted,
        Quoted,
        AtQuote,
        AfterQuotes,
    }
    let mut reader = input.open(&input.path)?;
    if reader.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
        reader.consume(3);
    }
    let (mut place, mut line, mut opened) = (Place::CellStart, 1_u64, 0);
    for byte in reader.bytes() {
        let byte = byte?;
        place = match (place, byte) {
            (Place::CellStart, b'"') => {
                opened = line;
                Place::Quoted
            }
            (Place::Quoted, b'"') => Place::AtQuote,
            (Place::Quoted, _) | (Place::AtQuote, b'"') => Place::Quoted,
            _ if [delimiter, b'\r', b'\n'].contains(&byte) => Place::CellStart,
            (Place::AtQuote | Place::AfterQuotes, b' ') => Place::AfterQuotes,
            (Place::AtQuote | Place::AfterQuotes, _) if opened < line => {
                bail!("line {opened} opens a quote that is not closed before the one on line {line}")
            }
            _ => Place::Unquoted,
        };
        line += u64::from(byte == b'\n');
    }
    ensure!(place != Place::Quoted, "line {opened} opens a quote that is never closed");
    Ok(())
}

fn reader(input: &Input, delimiter: u8) -> Result<Reader<Box<dyn BufRead>>> {
    Ok(ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(input.open(&input.path)?))
}

fn cells(record: &ByteRecord) -> Result<Vec<String>> {
    record.iter().map(|cell| text(cell.into())).collect()
}

fn is_blank(record: &ByteRecord) -> bool {
    record.as_slice().trim_ascii().is_empty()
}
