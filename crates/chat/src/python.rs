//! What templates expect of Python, Jinja2 and transformers, where MiniJinja differs or is silent.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use serde_json::Value as Json;

use crate::guard::may_stand_in;
use crate::json::long_integer;

pub(crate) fn install(environment: &mut Environment<'static>) {
    environment.set_unknown_method_callback(call_method);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&string(value))?));
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => {
            let (prefix,): (&str,) = from_args(args)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            let (suffix,): (&str,) = from_args(args)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        (Some(text), "rsplit") => {
            let (separator, max_splits): (&str, Option<usize>) = from_args(args)?;
            let max_parts = max_splits.map_or(usize::MAX, |splits| splits.saturating_add(1));
            let parts: Vec<_> = text.rsplitn(max_parts, separator).collect();
            Ok(parts.into_iter().rev().map(Value::from).collect())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            let (halves, unsplit) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(unsplit, |(before, after)| [before, separator, after]);
            Ok(parts.into_iter().map(Value::from).collect())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// Python's `str`. MiniJinja's differs only in how it writes very large and very small floats.
fn string(value: &Value) -> String {
    let is_text = |item: &Value| item.as_str().is_some_and(|text| long_integer(text).is_none());
    let repr = |item: Value| if is_text(&item) { format!("{item:?}") } else { string(&item) };
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map(float).unwrap_or_default()
        }
        ValueKind::Seq if !value.is_tuple() => {
            format!("[{}]", items().map(repr).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                let item = value.get_item(&key).unwrap_or_default();
                format!("{}: {}", repr(key), repr(item))
            };
            format!("{{{}}}", items().map(entry).collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

/// transformers' filter, which is `json.dumps` with `ensure_ascii` off.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(invalid("separators takes two strings")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut text = String::new();
    Style { indent: indent.as_deref(), comma, colon }.write(&json, 0, &mut text);
    Ok(if ensure_ascii { escape_non_ascii(&text) } else { text })
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(crate) fn dumps(value: &Json) -> String {
    let mut text = String::new();
    Style { indent: None, comma: ", ", colon: ": " }.write(value, 0, &mut text);
    text
}

struct Style<'a> {
    indent: Option<&'a str>,
    comma: &'a str,
    colon: &'a str,
}

impl Style<'_> {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        let (brackets, entries): (_, Vec<(Option<&str>, &Json)>) = match value {
            Json::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Json::Object(map) => {
                (['{', '}'], map.iter().map(|(key, item)| (Some(key.as_str()), item)).collect())
            }
            Json::Number(number) if number.is_f64() => {
                return out.push_str(&float(number.as_f64().unwrap_or(0.0)));
            }
            Json::String(text) if let Some(digits) = long_integer(text) => return out.push_str(digits),
            scalar => return out.push_str(&scalar.to_string()),
        };
        out.push(brackets[0]);
        for (index, &(key, item)) in entries.iter().enumerate() {
            if index > 0 {
                out.push_str(self.comma);
            }
            self.break_line(depth + 1, out);
            if let Some(key) = key {
                out.push_str(&Json::from(key).to_string());
                out.push_str(self.colon);
            }
            self.write(item, depth + 1, out);
        }
        if !entries.is_empty() {
            self.break_line(depth, out);
        }
        out.push(brackets[1]);
    }

    fn break_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }
}

/// Python's `repr`. Rust switches to an exponent at the same sizes, but writes it without a sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn escape_non_ascii(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\x7f' || may_stand_in(c) {
            escaped.push(c);
        } else {
            for unit in c.encode_utf16(&mut [0; 2]) {
                let _ = write!(escaped, "\\u{unit:04x}");
            }
        }
    }
    escaped
}
