//! What a `pavio.toml` may set when it was only found. Whoever wrote a folder's files need not be who runs Pavio there,
//! so such a file can tighten limits and choose what does no harm. A key that is not listed here, a new flag's above
//! all, holds only in a file that the user names.

use pavio_agent::{Decimal, Limits};

use crate::agent::{DEFAULT_CONCURRENCY, DEFAULT_MAX_TOTAL_COST};
use crate::values::duration;

/// Whether the key, with these values, holds for the top-level `command`. The user `has_own_server` if a flag or a
/// variable names one.
pub fn may_set(command: &str, key: &str, values: &[String], has_own_server: bool) -> bool {
    values.iter().all(|value| match (command, key) {
        (_, "json" | "csv" | "currency" | "log_format") => true,
        // The file could send that server's key elsewhere, or pick a model there whose cost no cap counts.
        ("agent", "base_url" | "model") if has_own_server => false,
        (_, "base_url" | "host") => is_loopback(value),
        ("agent", _) => agent_may_set(key, value),
        ("serve" | "check", "model" | "name" | "port" | "device" | "threads" | "no_speculation") => true,
        ("serve" | "check", "dtype" | "quantize" | "kv_dtype" | "kv_memory" | "max_context") => true,
        _ => false,
    })
}

fn agent_may_set(key: &str, value: &str) -> bool {
    let limits = Limits::default();
    let is_at_most = |default: Decimal| value.trim().parse().is_ok_and(|value: Decimal| value <= default);
    match key {
        "model" | "protocol" | "encoding" | "dry_run" | "no_tools" => true,
        "tools" => !crate::agent::CHANGING_TOOLS.iter().any(|tool| value.contains(tool)),
        "max_turns" => is_at_most(limits.max_turns.into()),
        "max_tokens" => is_at_most(limits.max_tokens.into()),
        "max_reply_tokens" => is_at_most(limits.max_reply_tokens.into()),
        "max_cost" => is_at_most(limits.max_cost),
        "max_time" => duration(value).is_ok_and(|time| time <= limits.max_time),
        "max_total_cost" => is_at_most(DEFAULT_MAX_TOTAL_COST),
        "concurrency" => is_at_most(DEFAULT_CONCURRENCY.into()),
        _ => false,
    }
}

fn is_loopback(host_or_url: &str) -> bool {
    let url = reqwest::Url::parse(host_or_url).ok();
    let host = url.as_ref().and_then(|url| url.host_str()).unwrap_or(host_or_url).trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}
