//! A request to an upstream as it is sent, and what this server may change in it when it is refused.

use std::sync::Arc;

use axum::http::HeaderMap;
use pavio_api::ErrorDetail;
use pavio_chat::json;
use pavio_runtime::Portion;
use serde_json::Value;

use super::{Hosted, Wire};

/// The limit that a request without one gets, where a budget or the upstream needs one. The second is for a model that
/// refuses the first.
pub const OPEN_REPLY_TOKENS: [u64; 2] = [16_384, 4096];
const ANTHROPIC_VERSION: (&str, &str) = ("anthropic-version", "2023-06-01");

pub struct Outgoing {
    pub wire: Wire,
    pub body: Value,
    pub headers: HeaderMap,
    /// The fields that this server wrote and can do without, should the upstream refuse one.
    pub optional: Vec<&'static str>,
    /// Whether this server chose the field for the reply's limit.
    pub has_own_limit_field: bool,
    /// Covers the body until it is text.
    pub _memory: Arc<Portion>,
}

pub struct Request {
    pub text: String,
    pub headers: HeaderMap,
    optional: Vec<&'static str>,
    /// The field that limits the reply, if this server chose that.
    limit_field: Option<&'static str>,
    /// Whether it chose the number too.
    may_shorten: bool,
}

impl Request {
    /// `own_limit` is for a request that states none.
    pub fn new(hosted: &Hosted, outgoing: &mut Outgoing, own_limit: Option<u64>) -> Self {
        let Outgoing { wire, body, headers, optional, has_own_limit_field, .. } = outgoing;
        let is_own = own_limit.is_some() || *has_own_limit_field;
        let mut limit_field = wire.limit_fields().first().copied().filter(|_| is_own);
        if let Some((field, limit)) = limit_field.zip(own_limit) {
            body[field] = limit.into();
        }
        if *wire == Wire::Chat && hosted.upstream.is_openai && is_own {
            limit_field = Some(rename_limit(body));
        }
        if *wire == Wire::Messages && !headers.contains_key(ANTHROPIC_VERSION.0) {
            headers.insert(ANTHROPIC_VERSION.0, ANTHROPIC_VERSION.1.parse().expect("it is ASCII"));
        }
        body["model"] = hosted.model().into();
        let (headers, optional) = (std::mem::take(headers), std::mem::take(optional));
        Self { text: json::to_string(body), headers, optional, limit_field, may_shorten: own_limit.is_some() }
    }

    /// Changes what a refusal blames, if that is this server's own doing. A refusal costs nothing, and each change is
    /// made once.
    pub fn amend(&mut self, refusal: &ErrorDetail) -> bool {
        let blames = |field: &str| refusal.param.as_deref() == Some(field) || refusal.message.contains(field);
        let Ok(mut body) = json::parse(&self.text) else { return false };
        let is_long = |field: &str| self.may_shorten && body[field].as_u64() > Some(OPEN_REPLY_TOKENS[1]);
        match (self.optional.iter().position(|field| blames(field)), self.limit_field) {
            (Some(blamed), _) => {
                _ = body.as_object_mut().map(|it| it.shift_remove(self.optional.remove(blamed)))
            }
            (_, Some("max_tokens")) if blames("max_completion_tokens") && blames("support") => {
                self.limit_field = Some(rename_limit(&mut body));
            }
            (_, Some(field))
                if is_long(field) && ["max_tokens", field, "context"].into_iter().any(blames) =>
            {
                body[field] = OPEN_REPLY_TOKENS[1].into();
            }
            _ => return false,
        }
        self.text = json::to_string(&body);
        true
    }
}

/// Gives the new name.
fn rename_limit(body: &mut Value) -> &'static str {
    const NEWER: &str = "max_completion_tokens";
    if let Some(limit) = body.as_object_mut().and_then(|fields| fields.shift_remove("max_tokens")) {
        body[NEWER] = limit;
    }
    NEWER
}
