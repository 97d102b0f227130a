//! CSV as spreadsheets save it: with commas, semicolons or tabs, and perhaps a title above the header.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::items::{Input, text};
use super::prompt::{Fields, Prompt};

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
    let title_row = candidates.first().map(|&(_, row, ..)| row).filter(|_| may_have_title(&readings));

    let (mut fitting, mut first_fault) = (Vec::new(), None);
    for (_, row, delimiter, record) in candidates {
        let header = cells(&record).map(|names| Header { row, delimiter, names, may_be_title: false });
        match header.and_then(|header| prompt.question(&header.sample()).map(|_| header)) {
            Ok(header) => fitting.push(header),
            Err(fault) => _ = first_fault.get_or_insert(fault),
        }
    }
    let is_picked_from = |header: &Header| prompt.picks_from(&header.sample());
    let is_under_title = |header: &Header| {
        let num_named = header.names.iter().filter(|name| !name.trim().is_empty()).count();
        let is_below = title_row.is_some_and(|row| header.row > row);
        is_below && num_named > 1 && (is_picked_from(header) || prompt.identifies(&header.sample()))
    };
    match fitting.iter().position(is_under_title).or_else(|| fitting.iter().position(is_picked_from)) {
        Some(certain) => Ok(fitting.swap_remove(certain)),
        None => match fitting.into_iter().next() {
            Some(first) => Ok(Header { may_be_title: title_row.is_some(), ..first }),
            None => Err(first_fault.unwrap_or_else(|| anyhow!("it is empty"))),
        },
    }
}

/// Whether the first row is one cell, above rows that mostly have several. That is a title above a table, or the header
/// of sentences with a delimiter each. `readings` are the first rows under each delimiter.
fn may_have_title(readings: &[Vec<ByteRecord>]) -> bool {
    let filled = |record: &ByteRecord| record.iter().filter(|cell| !cell.trim_ascii().is_empty()).count();
    let heads_columns = |rows: &Vec<ByteRecord>| match rows.as_slice() {
        [first, second, ..] => filled(first) > 1 && first.len() == second.len(),
        _ => false,
    };
    // pandas gives the column of its index no name.
    let is_title = |row: &&ByteRecord| filled(row) == 1 && !(row.len() == 2 && row[0].is_empty());
    let is_above_table = |rows: &Vec<ByteRecord>| {
        let num_titles = rows.iter().take_while(is_title).count();
        let ([_, ..], [_header, rest @ ..]) = rows.split_at(num_titles) else { return false };
        2 * rest.iter().filter(|row| filled(row) > 1).count() >= rest.len().max(1)
    };
    readings.iter().any(is_above_table) && !readings.iter().any(heads_columns)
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
