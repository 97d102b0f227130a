//! Reading a batch one item at a time. A fault in one item is that item's alone.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use walkdir::WalkDir;

use super::prompt::{Fields, Prompt};
use super::table;

/// For a line or a document: about a million tokens.
const MAX_ITEM_BYTES: u64 = 4 << 20;
pub const NOT_UTF_8: &str = "it is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as \"CSV UTF-8\")";

pub struct Item<Q> {
    /// The item's own id, or else its number from 1.
    pub id: String,
    pub question: Result<Q>,
}

pub struct Question {
    pub text: String,
    pub subject: Option<String>,
}

/// The fields of each item. One that cannot be read may still have a name.
type Rows = Box<dyn Iterator<Item = (Option<String>, Result<Fields>)>>;

/// Each question comes with the id that its item gave itself, if any.
pub fn read(
    path: &Path,
    prompt: Prompt,
) -> Result<impl Iterator<Item = Item<(Option<String>, Question)>> + use<>> {
    let (rows, _) = open(path, &prompt).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(rows.zip(1_u64..).map(move |((name, fields), number)| {
        let own_id = fields.as_ref().ok().and_then(|fields| fields.get("id")).filter(|id| !id.is_empty());
        let own_id = own_id.map(String::from).or(name);
        let subject = fields.as_ref().ok().and_then(|fields| prompt.subject(fields));
        let text = fields.and_then(|fields| prompt.question(&fields));
        let id = own_id.clone().unwrap_or_else(|| number.to_string());
        Item { id, question: text.map(|text| (own_id, Question { text, subject })) }
    }))
}

/// How the input is read, in words, if that had to be guessed.
pub fn layout(path: &Path, prompt: &Prompt) -> Result<Option<String>> {
    Ok(open(path, prompt).with_context(|| format!("cannot read {}", path.display()))?.1)
}

fn open(path: &Path, prompt: &Prompt) -> Result<(Rows, Option<String>)> {
    let metadata = path.metadata()?;
    if metadata.is_dir() {
        ensure!(prompt.text.is_some(), "a folder needs --prompt, to say what to ask of each document");
        return Ok((documents(path), None));
    }
    ensure!(metadata.is_file(), "a batch is read twice, so it must be a file or a folder, not a pipe");
    let mut reader = BufReader::new(File::open(path)?);
    let beginning = reader.fill_buf()?;
    ensure!(!beginning.contains(&0), NOT_UTF_8);
    let first = String::from_utf8_lossy(beginning).trim_start_matches('\u{feff}').trim_start().chars().next();
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match (extension.as_str(), first) {
        ("csv" | "tsv", _) => {}
        (_, Some('[')) => bail!("it is a JSON array; write one item a line, as `jq -c '.[]'` does"),
        ("jsonl" | "ndjson" | "json", _) | (_, Some('{')) => return Ok((lines(reader, json_fields), None)),
        _ => {}
    }
    let header = table::header(path, prompt)?;
    let is_table = matches!(extension.as_str(), "csv" | "tsv")
        || header.delimiter == b'\t'
        || prompt.subject_field.is_some()
        || prompt.picks_from(&header.sample());
    if !is_table {
        let whole = |line: &str| Ok(Fields(vec![("line".into(), line.into())]));
        return Ok((
            lines(reader, whole),
            Some("each line is an item; a table's name should end in .csv".into()),
        ));
    }
    let layout = format!("the columns are {}", header.sample().names());
    Ok((Box::new(table::rows(path, header)?.map(|fields| (None, fields))), Some(layout)))
}

fn lines(mut reader: BufReader<File>, parse: fn(&str) -> Result<Fields>) -> Rows {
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

fn json_fields(line: &str) -> Result<Fields> {
    let plain = |value| match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    };
    match serde_json::from_str(line).context("it is not one whole JSON value")? {
        Value::String(question) => Ok(Fields(vec![("question".into(), question)])),
        Value::Object(fields) => {
            Ok(Fields(fields.into_iter().map(|(name, value)| (name, plain(value))).collect()))
        }
        _ => bail!("it is neither an object nor a string"),
    }
}

/// Every file that is not hidden, at any depth, in name order. Its fields are `id` (its path) and `document`.
fn documents(folder: &Path) -> Rows {
    let root = folder.to_owned();
    let walk = WalkDir::new(folder).sort_by_file_name().into_iter();
    let visible = walk
        .filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."));
    Box::new(visible.filter_map(move |entry| {
        let path = match entry {
            Ok(entry) => Some(entry.into_path()).filter(|path| path.is_file())?,
            Err(error) => return Some((None, Err(error.into()))),
        };
        let name = path.strip_prefix(&root).unwrap_or(&path).display().to_string();
        let fields =
            document(&path).map(|text| Fields(vec![("id".into(), name.clone()), ("document".into(), text)]));
        Some((Some(name), fields))
    }))
}

fn document(path: &Path) -> Result<String> {
    ensure!(path.metadata()?.len() <= MAX_ITEM_BYTES, "it is longer than {MAX_ITEM_BYTES} bytes");
    let document = text(std::fs::read(path)?)?;
    ensure!(!document.trim().is_empty(), "it is empty");
    Ok(document)
}

pub fn text(bytes: Vec<u8>) -> Result<String> {
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).context(NOT_UTF_8)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
