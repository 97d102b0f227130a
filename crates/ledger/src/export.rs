//! The trail as JSON Lines or CSV.

use std::str::FromStr;

use futures::stream::{self, Stream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::{Entry, Error, Filter, Ledger, Order, Record, StoredResponse};

/// Each CSV column, and where a record has it. A last one, `details`, takes the fields that these leave.
const COLUMNS: [(&str, &str); 20] = [
    ("seq", "/seq"),
    ("id", "/id"),
    ("time", "/time"),
    ("kind", "/kind"),
    ("key", "/key"),
    ("subject", "/subject"),
    ("run", "/run"),
    ("route", "/route"),
    ("outcome", "/outcome"),
    ("status", "/status"),
    ("error", "/error"),
    ("model", "/model"),
    ("input_tokens", "/tokens/input"),
    ("cached_tokens", "/tokens/cached"),
    ("output_tokens", "/tokens/output"),
    ("cost", "/cost"),
    ("currency", "/currency"),
    ("erased", "/erased"),
    ("content", "/content"),
    ("hash", "/hash"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Jsonl,
    Csv,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::deserialize(Value::from(text.to_lowercase()))
            .map_err(|_| Error::Invalid("it takes jsonl or csv".into()))
    }
}

impl Ledger {
    /// Records the export, then gives all that came before it, oldest first, in pieces of whole lines. For a
    /// subject, their stored responses follow.
    pub async fn export(
        &self,
        filter: Filter,
        format: Format,
        actor: &str,
    ) -> Result<impl Stream<Item = Result<Vec<u8>, Error>> + use<>, Error> {
        // The filters are the operator's own text, and could be anyone's identifier, so only their names stay.
        let filters =
            [("id", &filter.id), ("subject", &filter.subject), ("key", &filter.key), ("run", &filter.run)];
        let by: Vec<_> = filters.iter().filter(|(_, value)| value.is_some()).map(|(name, _)| name).collect();
        let details = json!({"format": format, "by": by, "since": filter.since, "until": filter.until});
        let mut entry = Entry::event("export", actor, details);
        entry.subjects = filter.subjects()?;
        let reading = self.begin_reading(filter.clone(), &entry).await?;

        let responses =
            stream::try_unfold((self.clone(), filter, 0), move |(ledger, filter, after)| async move {
                let Some((seq, stored)) = ledger.next_response(&filter, after).await? else {
                    return Ok(None);
                };
                Ok(Some((response_line(&stored, format)?, (ledger, filter, seq))))
            });
        let pages = reading.pages(Order::OldestFirst).map_ok(move |page| match format {
            Format::Jsonl => json_lines(&page),
            Format::Csv => csv_lines(page.iter().map(record_cells)),
        });
        let names = COLUMNS.iter().map(|(name, _)| *name).chain(["details"]).map(str::to_owned).collect();
        let header = (format == Format::Csv).then(|| Ok(csv_lines([names])));
        Ok(stream::iter(header).chain(pages).chain(responses))
    }
}

fn response_line(stored: &StoredResponse, format: Format) -> Result<Vec<u8>, Error> {
    #[derive(Serialize)]
    struct Line {
        #[serde(flatten)]
        fields: Value,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<Box<RawValue>>,
    }

    let is_encrypted = stored.response.is_empty();
    let mut subjects = stored.subjects.iter();
    let (subject, others) = (subjects.next(), Vec::from_iter(subjects));
    let fields = json!({
        "id": stored.id,
        "time": stored.time,
        "kind": "stored_response",
        "key": Some(&stored.key).filter(|key| !key.is_empty()),
        "subject": subject,
        "other_subjects": others,
        "encrypted": is_encrypted,
    });
    let content = format!(r#"{{"input":{},"response":{}}}"#, stored.input, stored.response);
    let content = (!is_encrypted).then(|| RawValue::from_string(content)).transpose();
    let content = content.map_err(|_| Error::damaged(format_args!("{} is not JSON", stored.id)))?;
    Ok(match format {
        Format::Jsonl => json_lines(&[Line { fields, content }]),
        Format::Csv => csv_lines([cells(fields, content.as_deref())]),
    })
}

/// A line of JSON Lines, which stays one line for a reader that splits on every line break of Unicode.
pub fn json_line(value: &impl Serialize) -> String {
    as_one_line(serde_json::to_string(value).expect("it is plain data"))
}

/// As [`json_line`], for compact JSON that is text already.
pub fn as_one_line(mut line: String) -> String {
    for (line_break, escape) in [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")] {
        if line.contains(line_break) {
            line = line.replace(line_break, escape);
        }
    }
    line + "\n"
}

fn json_lines(records: &[impl Serialize]) -> Vec<u8> {
    records.iter().map(json_line).collect::<String>().into_bytes()
}

fn csv_lines(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().for_each(|row| writer.write_record(row).expect("all rows have the same length"));
    writer.into_inner().expect("memory takes every write")
}

fn record_cells(record: &Record) -> Vec<String> {
    cells(json!(Record { content: None, ..record.clone() }), record.content.as_deref())
}

fn cells(mut fields: Value, content: Option<&RawValue>) -> Vec<String> {
    // Content stays text, as it may be nested deeper than a parser goes.
    fields["content"] = content.map(RawValue::get).into();
    let mut cells: Vec<_> =
        COLUMNS.iter().map(|(_, at)| cell(fields.pointer(at).unwrap_or(&Value::Null))).collect();
    if let Some(rest) = fields.as_object_mut() {
        rest.retain(|name, _| !COLUMNS.iter().any(|(_, at)| at.split('/').nth(1) == Some(name)));
    }
    cells.push(fields.to_string());
    cells
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run it as a formula.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
