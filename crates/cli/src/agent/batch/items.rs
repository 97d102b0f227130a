//! Reading a batch one item at a time. A fault in one item is that item's alone.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;
use serde_json::value::RawValue;
use walkdir::WalkDir;

use super::prompt::{Fields, Prompt};
use super::table;

/// For a line or a document: about a million tokens.
const MAX_ITEM_BYTES: u64 = 4 << 20;
const NOT_UTF_8: &str = "it is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as \"CSV UTF-8\"), or name its \
                         encoding: Excel's plain CSV needs --encoding windows-1252";

/// A file or a folder of items, and how its bytes become text.
#[derive(Clone)]
pub struct Input {
    pub path: PathBuf,
    pub encoding: &'static Encoding,
}

pub struct Item<Q> {
    /// The item's own id, or else its number from 1.
    pub id: String,
    /// Those of its fields that go to the output beside the answer.
    pub carried: Fields,
    pub question: Result<Q>,
}

#[derive(Clone)]
pub struct Question {
    /// The id that the item gave itself.
    pub own_id: Option<String>,
    pub text: String,
    pub subject: Option<String>,
}

/// How the input is read.
#[derive(Default)]
pub struct Layout {
    /// In words, if it had to be guessed.
    pub note: Option<String>,
    /// What separates a table's cells.
    pub delimiter: Option<u8>,
}

/// How a JSON number with more digits than a float holds is read.
#[derive(Clone, Copy, PartialEq)]
pub enum LongNumbers {
    Kept,
    /// As release 0.1.0 did, which named its journals after the result.
    Rounded,
}

/// The fields of each item. One that cannot be read may still have a name.
type Rows = Box<dyn Iterator<Item = (Option<String>, Result<Fields>)>>;

impl Input {
    pub fn items(
        &self,
        prompt: Prompt,
        numbers: LongNumbers,
    ) -> Result<impl Iterator<Item = Item<Question>> + use<>> {
        let (rows, _) = self.rows(&prompt, numbers).with_context(|| self.cannot_read())?;
        let is_folder = self.path.is_dir();
        Ok(rows.zip(1_u64..).map(move |((name, fields), number)| {
            let own_id = fields.as_ref().ok().and_then(|fields| prompt.id(fields)).or(name);
            let id = own_id.clone().unwrap_or_else(|| number.to_string());
            let carried = fields.as_ref().ok().filter(|_| !is_folder).map(|fields| prompt.carried(fields));
            let question = fields.and_then(|fields| {
                Ok(Question { own_id, text: prompt.question(&fields)?, subject: prompt.subject(&fields)? })
            });
            Item { id, carried: carried.unwrap_or_default(), question }
        }))
    }

    /// Also refuses an input with no items, before the server or any tool is troubled.
    pub fn layout(&self, prompt: &Prompt) -> Result<Layout> {
        let (mut rows, layout) = self.rows(prompt, LongNumbers::Kept).with_context(|| self.cannot_read())?;
        ensure!(rows.next().is_some(), "{} is empty: it holds no items", self.path.display());
        Ok(layout)
    }

    /// The file at `path` as UTF-8. A byte-order mark overrides another encoding that was named.
    pub fn open(&self, path: &Path) -> io::Result<Box<dyn BufRead>> {
        let file = File::open(path)?;
        if self.encoding == UTF_8 {
            return Ok(Box::new(BufReader::new(file)));
        }
        let decoded =
            DecodeReaderBytesBuilder::new().encoding(Some(self.encoding)).bom_override(true).build(file);
        Ok(Box::new(BufReader::new(decoded)))
    }

    fn cannot_read(&self) -> String {
        format!("cannot read {}", self.path.display())
    }

    fn rows(&self, prompt: &Prompt, numbers: LongNumbers) -> Result<(Rows, Layout)> {
        let metadata = self.path.metadata()?;
        if metadata.is_dir() {
            ensure!(prompt.text.is_some(), "a folder needs --prompt, to say what to ask of each document");
            return Ok((self.clone().documents(), Layout::default()));
        }
        ensure!(metadata.is_file(), "a batch is read twice, so it must be a file or a folder, not a pipe");
        let mut reader = self.open(&self.path)?;
        let beginning = reader.fill_buf()?;
        ensure!(!beginning.contains(&0), NOT_UTF_8);
        let first =
            String::from_utf8_lossy(beginning).trim_start_matches('\u{feff}').trim_start().chars().next();
        let extension = self.path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match (extension.as_str(), first) {
            ("csv" | "tsv", _) => {}
            (_, Some('[')) => bail!("it is a JSON array; write one item a line, as `jq -c '.[]'` does"),
            ("jsonl" | "ndjson" | "json", _) | (_, Some('{')) => {
                return Ok((lines(reader, move |line| json_fields(line, numbers)), Layout::default()));
            }
            _ => {}
        }
        let header = table::header(self, prompt)?;
        let is_table = matches!(extension.as_str(), "csv" | "tsv")
            || header.delimiter == b'\t'
            || prompt.subject_field.is_some()
            || prompt.id_field.is_some()
            || prompt.picks_from(&header.sample());
        if !is_table {
            let whole = |line: &str| Ok(Fields(vec![("line".into(), line.into())]));
            let note = Some("each line is an item; a table's name should end in .csv".into());
            return Ok((lines(reader, whole), Layout { note, delimiter: None }));
        }
        let note = Some(format!("the columns are {}", header.sample().names()));
        let layout = Layout { note, delimiter: Some(header.delimiter) };
        Ok((Box::new(table::rows(self, header)?.map(|fields| (None, fields))), layout))
    }

    /// Every file that is not hidden, at any depth, in name order. Its fields are `id` (its path) and `document`.
    fn documents(self) -> Rows {
        let walk = WalkDir::new(&self.path).sort_by_file_name().into_iter();
        let visible = walk.filter_entry(|entry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        });
        Box::new(visible.filter_map(move |entry| {
            let path = match entry {
                Ok(entry) => Some(entry.into_path()).filter(|path| path.is_file())?,
                Err(error) => return Some((None, Err(error.into()))),
            };
            let name = path.strip_prefix(&self.path).unwrap_or(&path).display().to_string();
            let fields = self
                .document(&path)
                .map(|text| Fields(vec![("id".into(), name.clone()), ("document".into(), text)]));
            Some((Some(name), fields))
        }))
    }

    fn document(&self, path: &Path) -> Result<String> {
        ensure!(path.metadata()?.len() <= MAX_ITEM_BYTES, "it is longer than {MAX_ITEM_BYTES} bytes");
        let mut bytes = Vec::new();
        self.open(path)?.read_to_end(&mut bytes)?;
        let document = text(bytes)?;
        ensure!(!document.trim().is_empty(), "it is empty");
        Ok(document)
    }
}

fn lines(mut reader: Box<dyn BufRead>, parse: impl Fn(&str) -> Result<Fields> + 'static) -> Rows {
    let (mut number, mut is_broken) = (0, false);
    let next = move || {
        while !is_broken {
            number += 1;
            let mut line = Vec::new();
            let fields = match reader.by_ref().take(MAX_ITEM_BYTES + 1).read_until(b'\n', &mut line) {
                Ok(0) => break,
                Ok(length) if length as u64 > MAX_ITEM_BYTES => {
                    is_broken = !line.ends_with(b"\n") && reader.skip_until(b'\n').is_err();
                    Err(anyhow!("it is longer than {MAX_ITEM_BYTES} bytes"))
                }
                Ok(_) => match text(line) {
                    Ok(line) if line.trim().is_empty() => continue,
                    line => line.and_then(|line| parse(line.trim())),
                },
                Err(error) => {
                    is_broken = true;
                    Err(error.into())
                }
            };
            return Some((None, fields.with_context(|| format!("line {number}"))));
        }
        None
    };
    Box::new(std::iter::from_fn(next))
}

fn json_fields(line: &str, numbers: LongNumbers) -> Result<Fields> {
    let line = &*pavio_client::json::mend_surrogates(line);
    let fields = match serde_json::from_str(line).context("it is not one whole JSON value")? {
        Value::String(question) => return Ok(Fields(vec![("question".into(), question)])),
        Value::Object(fields) => fields,
        _ => bail!("it is neither an object nor a string"),
    };
    let written: HashMap<String, &RawValue> = serde_json::from_str(line)?;
    let plain = |(name, value): (String, Value)| {
        let text = match value {
            Value::String(text) => text,
            Value::Null => String::new(),
            _ if numbers == LongNumbers::Kept && may_lose_digits(written[&name].get()) => {
                written[&name].get().into()
            }
            other => other.to_string(),
        };
        (name, text)
    };
    Ok(Fields(fields.into_iter().map(plain).collect()))
}

/// A float holds any 15 digits, but no zero that ends a fraction.
fn may_lose_digits(json: &str) -> bool {
    let mut numbers = json.split(|c: char| !c.is_ascii_digit() && c != '.');
    numbers.any(|digits| digits.len() > 15 || (digits.contains('.') && digits.ends_with('0')))
}

pub fn text(bytes: Vec<u8>) -> Result<String> {
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).context(NOT_UTF_8)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn encoding(label: &str) -> Result<&'static Encoding, String> {
    let encoding = Encoding::for_label_no_replacement(label.as_bytes());
    encoding.ok_or_else(|| "write an encoding's name, such as windows-1252, latin1 or utf-16".into())
}
