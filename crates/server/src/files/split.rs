//! Cuts a file into the parts that are stored, as its bytes arrive. Joined, they are the file again.
//!
//! A batch's file is cut into its requests, each with the blank lines before it, and so each has its own subjects.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use std::sync::LazyLock;

use pavio_ledger::{Part, Subjects, Timestamp};
use regex::bytes::Regex;

use crate::body;
use crate::error::ApiError;
use crate::governance::{files_named_in, subjects_in};
use crate::limits::{MAX_BATCH_LINES, MAX_BODY_BYTES, MAX_SUBJECTS};

/// The remark on a line whose `custom_id` an earlier one has. This is a stored format.
pub const REPEATED_ID: &str = "repeated";
const UTF_8_MARK: &[u8] = "\u{feff}".as_bytes();
const UTF_16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

/// A part's line, without what an editor may put around it. Files that were joined have a mark on several lines.
pub fn line_in(part: &[u8]) -> &[u8] {
    let mut line = part.trim_ascii();
    while let Some(rest) = line.strip_prefix(UTF_8_MARK) {
        line = rest.trim_ascii();
    }
    line
}

/// A subject's field and its value, in either kind of quotes, which may be escaped.
static SUBJECT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?-u)["'](?:user|safety_identifier)\\?["']\s*:\s*(?:\\?"([^"]*?)\\?"|'([^']*)'|(\d+))"#;
    Regex::new(pattern).expect("it is valid")
});

/// A line that is no request still holds someone's text. One that is not UTF-8 is mostly as Windows saves it.
fn subjects_in_broken_line(line: &[u8]) -> Subjects {
    let mut subjects = Subjects::default();
    for (_, [value]) in SUBJECT.captures_iter(line).take(MAX_SUBJECTS).map(|found| found.extract()) {
        let text =
            str::from_utf8(value).map_or_else(|_| encoding_rs::WINDOWS_1252.decode(value).0, Into::into);
        let unescaped = serde_json::from_str(&format!("\"{text}\"")).unwrap_or_else(|_| text.into_owned());
        Subjects::one(&unescaped).iter().for_each(|subject| subjects.extend(subject));
    }
    subjects
}

pub struct Splitter {
    pub is_by_lines: bool,
    pub num_lines: i64,
    /// Those of each line that was cut since this was last emptied, with the line's subjects.
    pub named_files: Vec<(Vec<String>, Subjects)>,
    time: Timestamp,
    num_parts: i64,
    /// What is in no part yet.
    rest: Vec<u8>,
    hasher: RandomState,
    /// The hashes of the `custom_id`s so far.
    ids: HashSet<u64>,
}

impl Splitter {
    pub fn new(is_by_lines: bool) -> Self {
        let (time, hasher) = (Timestamp::now(), RandomState::new());
        Self {
            is_by_lines,
            num_lines: 0,
            named_files: Vec::new(),
            time,
            num_parts: 0,
            rest: Vec::new(),
            hasher,
            ids: HashSet::new(),
        }
    }

    /// The parts that these bytes complete. Blocking.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<Part>, ApiError> {
        let mut parts = Vec::new();
        if !self.is_by_lines {
            self.rest.extend(bytes);
            parts.extend((!self.rest.is_empty()).then(|| self.take_rest()));
            return Ok(parts);
        }
        // Only what is new is looked at, so that many blank lines take linear time.
        let mut has_text = !line_in(&self.rest).is_empty();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.rest.extend(piece);
            has_text |= !line_in(piece).is_empty();
            if self.rest.len() > MAX_BODY_BYTES {
                let (number, limit) = (self.num_lines + 1, MAX_BODY_BYTES >> 20);
                return Err(body::too_large(format!(
                    "request {number} of the file is larger than {limit} MiB"
                )));
            }
            if piece.ends_with(b"\n") && std::mem::take(&mut has_text) && !line_in(&self.rest).is_empty() {
                parts.push(self.take_line()?);
            }
        }
        Ok(parts)
    }

    /// The last line, if no line break ends it, or else the blank ones after it.
    pub fn finish(&mut self) -> Result<Option<Part>, ApiError> {
        match line_in(&self.rest) {
            [] => Ok((!self.rest.is_empty()).then(|| self.take_rest())),
            _ => self.take_line().map(Some),
        }
    }

    fn take_rest(&mut self) -> Part {
        let (place, bytes) = (self.num_parts, std::mem::take(&mut self.rest));
        self.num_parts += 1;
        Part { place, time: self.time, subjects: Subjects::default(), bytes, remark: String::new() }
    }

    /// A line that is no request is kept too: its batch reports it.
    fn take_line(&mut self) -> Result<Part, ApiError> {
        if self.num_lines == 0 && UTF_16_MARKS.iter().any(|mark| self.rest.starts_with(mark)) {
            return Err(ApiError::invalid("file", "it is in UTF-16; save it as UTF-8"));
        }
        if self.num_lines == MAX_BATCH_LINES {
            return Err(body::too_large(format!("the file has more than {MAX_BATCH_LINES} requests")));
        }
        self.num_lines += 1;
        let mut part = self.take_rest();
        let request = body::object(line_in(&part.bytes)).unwrap_or_default();
        match request.get("body").filter(|body| body.is_object()) {
            Some(body) => {
                let _ = subjects_in(body, false, |subjects| part.subjects.extend(subjects));
                self.named_files.push((files_named_in(body), part.subjects.clone()));
            }
            None => part.subjects = subjects_in_broken_line(&part.bytes),
        }
        let custom_id = request.get("custom_id").and_then(|id| id.as_str());
        if custom_id.is_some_and(|id| !self.ids.insert(self.hasher.hash_one(id))) {
            part.remark = REPEATED_ID.to_owned();
        }
        Ok(part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_no_request_keeps_its_subject() {
        let lines: [&[u8]; 5] = [
            b"{\"body\": {\"user\": \"jo\xe3o\"}}",
            br#"{"body": {"role": "user", "user": "jo\u00e3o",}}"#,
            "{'body': {'safety_identifier': 'joão'}}".as_bytes(),
            r#"{"body": "{\"user\": \"joão\"}"}"#.as_bytes(),
            r#"{"user":"joão"}"#.as_bytes(),
        ];
        for line in lines {
            let parts = Splitter::new(true).push(&[line, b"\n"].concat()).unwrap();
            assert_eq!(Vec::from_iter(parts[0].subjects.iter()), ["joão"]);
        }
    }

    #[test]
    fn the_parts_do_not_depend_on_how_the_bytes_arrive() {
        let lines = [
            "\u{feff}\r\n{\"custom_id\": \"a\", \"body\": {\"user\": \"joão\"}}\r\n",
            " \n\n\u{feff}not JSON\n",
            "{\"custom_id\": \"a\"}\n",
            "\r\n ",
        ];
        let file = lines.concat();
        for size in 1..=file.len() {
            let mut splitter = Splitter::new(true);
            let mut parts =
                Vec::from_iter(file.as_bytes().chunks(size).flat_map(|chunk| splitter.push(chunk).unwrap()));
            parts.extend(splitter.finish().unwrap());
            assert_eq!(Vec::from_iter(parts.iter().map(|part| str::from_utf8(&part.bytes).unwrap())), lines);
            assert_eq!(splitter.num_lines, 3);
            assert!(parts[0].subjects.contains("joão") && parts[1].subjects.is_empty());
            assert_eq!(
                Vec::from_iter(parts.iter().map(|part| part.remark.as_str())),
                ["", "", REPEATED_ID, ""]
            );
        }
    }
}
