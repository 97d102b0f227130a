//! Tools that a provider runs or defines itself, such as its web search. Agents offer them without being asked to, so
//! they are left out, and a header says which.

use std::collections::BTreeSet;

use axum::http::{HeaderMap, HeaderValue};

use crate::error::ApiError;

const HEADER: &str = "x-pavio-omitted-tools";
const MAX_KINDS: usize = 32;
const MAX_KIND_BYTES: usize = 64;

/// Their types.
#[derive(Default)]
pub struct Omitted(BTreeSet<String>);

impl Omitted {
    pub fn add(&mut self, tool_param: &str, kind: &str) -> Result<(), ApiError> {
        let is_plain = kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_plain || kind.len() > MAX_KIND_BYTES || self.0.len() == MAX_KINDS {
            let reason = format!(
                "hosted tools have up to {MAX_KINDS} types, of {MAX_KIND_BYTES} letters, digits and _"
            );
            return Err(ApiError::invalid(format!("{tool_param}.type"), reason));
        }
        self.0.insert(kind.to_owned());
        Ok(())
    }

    pub fn report(self, headers: &mut HeaderMap) {
        if !self.0.is_empty() {
            headers.insert(
                HEADER,
                HeaderValue::from_str(&Vec::from_iter(self.0).join(", ")).expect("they are ASCII"),
            );
        }
    }
}

pub fn forced(kind: &str) -> ApiError {
    let reason = format!(
        "it forces `{kind:.40}`, a hosted tool, which this server lacks; offer a function that does its work"
    );
    ApiError::unsupported("tool_choice", reason)
}
