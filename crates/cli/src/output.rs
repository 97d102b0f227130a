//! Results, tables and notes, in which no text can control the terminal.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// Text from a model or a tool must not move the cursor, or reorder what the user is about to approve.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| {
        (c.is_control() && !matches!(c, '\n' | '\t'))
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if is_unsafe(c) { shown.extend(c.escape_unicode()) } else { shown.push(c) }
    }
    shown
}

/// Writes to standard output, unchanged if that is a pipe or a file.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let shown = stdout.is_terminal().then(|| printable(text));
    stdout.write_all(shown.as_deref().unwrap_or(text).as_bytes())?;
    stdout.flush()
}

pub fn note(text: &str) {
    eprintln!("note: {}", printable(text));
}

/// For a result that quotes requests: only its owner can read it, and it takes the name `path` once it is whole.
pub fn private_file_beside(path: &Path) -> Result<NamedTempFile> {
    ensure!(!path.exists() || path.is_file(), "{} is not a plain file; give the name of one", path.display());
    let absolute = std::path::absolute(path)?;
    let file = NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute));
    file.with_context(|| format!("cannot write {}", path.display()))
}

/// Aligns columns: those in `numeric` to the right.
pub fn table(rows: Vec<Vec<String>>, numeric: std::ops::Range<usize>) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if numeric.contains(&column) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// For a cell that has no value.
pub fn or_dash(text: Option<impl ToString>) -> String {
    text.map_or("-".to_owned(), |text| text.to_string())
}
