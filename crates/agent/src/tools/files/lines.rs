//! Reading a text file line by line, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// A longer line is read in pieces.
const MAX_PIECE_BYTES: u64 = 1 << 20;
/// How much of one piece the next repeats: more than any match of a search, so that none is lost at the seam.
const OVERLAP_BYTES: usize = 4096;

/// Visits each line, numbered from 1 and without its ending, and returns how many there are. Of a very long line it
/// visits the beginning.
pub(super) fn each_line(path: &Path, mut visit: impl FnMut(usize, &str)) -> io::Result<usize> {
    let mut last = 0;
    each_piece(path, |number, piece| {
        if std::mem::replace(&mut last, number) != number {
            visit(number, piece);
        }
    })
}

/// As [`each_line`], but all of a very long line is visited, in pieces that overlap and share its number.
pub(super) fn each_piece(path: &Path, mut visit: impl FnMut(usize, &str)) -> io::Result<usize> {
    let mut reader = BufReader::new(File::open(path)?);
    if reader.fill_buf()?.contains(&0) {
        return Err(io::Error::other("it is not UTF-8 text"));
    }
    let (mut bytes, mut number, mut is_new_line) = (Vec::new(), 0, true);
    while reader.by_ref().take(MAX_PIECE_BYTES).read_until(b'\n', &mut bytes)? > 0 {
        number += usize::from(is_new_line);
        let piece = String::from_utf8_lossy(&bytes);
        visit(number, piece.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']));
        is_new_line = bytes.ends_with(b"\n");
        let kept = if is_new_line { 0 } else { OVERLAP_BYTES };
        bytes.drain(..bytes.len().saturating_sub(kept));
    }
    Ok(number)
}
