//! A CSV's first row of one cell, above wider rows. It is a title above a table, or the header of sentences that have a
//! delimiter each.

use csv::ByteRecord;

/// The first row of several cells, which is the header if the rows above it are a title.
pub struct WideRow<'a> {
    pub record: &'a ByteRecord,
    /// Whether a spreadsheet padded the title with several blank cells, and this row fills them all.
    pub is_surely_header: bool,
}

/// Whether the first row heads columns. `rows` are the file's first, under one delimiter.
pub fn is_absent(rows: &[ByteRecord]) -> bool {
    matches!(rows, [first, second, ..] if filled(first) > 1 && first.len() == second.len())
}

/// `None` unless the rows begin with single cells, and most of the later ones are as wide as a table's.
pub fn wide_row(rows: &[ByteRecord]) -> Option<WideRow<'_>> {
    let (titles, table) = rows.split_at(rows.iter().take_while(|row| may_be_title(row)).count());
    let (first, (record, rest)) = (titles.first()?, table.split_first()?);
    let is_wide = |row: &&ByteRecord| filled(row) > 1 || titles.len() == 1 && row.len() == record.len();
    let is_surely_header = titles.len() == 1 && first.len() > 2 && filled(record) == first.len();
    let is_table = 2 * rest.iter().filter(is_wide).count() >= rest.len().max(1);
    is_table.then_some(WideRow { record, is_surely_header })
}

impl WideRow<'_> {
    /// A sentence has a space after its commas.
    pub fn looks_like_names(&self) -> bool {
        filled(self.record) > 1 && !self.record.iter().any(|cell| cell.starts_with(b" "))
    }
}

/// A row with only its last cell filled is a header: pandas gives the columns of its index no names.
fn may_be_title(row: &ByteRecord) -> bool {
    filled(row) == 1 && (row.len() == 1 || row[row.len() - 1].trim_ascii().is_empty())
}

fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}
