//! What makes an upstream read more than it was sent. No budget can be reserved for that.

use serde_json::Value;

use crate::body::Body;
use crate::dialects::hosted::Omitted;
use crate::error::ApiError;

pub const UNBOUNDED: &str = "this key has a budget, and nothing bounds what the upstream would charge for it";
/// How the types start of the tools that a client runs. A provider runs any other itself.
const RUN_BY_CLIENT: [&str; 10] = [
    "function",
    "custom",
    "namespace",
    "tool_search",
    "local_shell",
    "apply_patch",
    "bash_",
    "text_editor_",
    "computer",
    "memory_",
];
const UNBOUNDED_FIELDS: [&str; 6] =
    ["web_search_options", "search_parameters", "mcp_servers", "container", "prediction", "audio"];
/// These change the price of a token.
const SURCHARGES: [(&str, &str); 2] = [("service_tier", "priority"), ("speed", "fast")];

/// Leaves out the provider's own tools, as a local model would, and refuses the fields that ask for the like.
pub fn bound(body: &mut Body) -> Result<Omitted, ApiError> {
    body.refuse(&UNBOUNDED_FIELDS.map(|field| (field, UNBOUNDED)))?;
    if let Some((field, _)) = SURCHARGES.iter().find(|(field, value)| body.fields()[field] == *value) {
        return Err(ApiError::unsupported(
            field,
            "this key has a budget, and the operator's price is not for that",
        ));
    }
    if body.get("prompt").is_some_and(Value::is_object) {
        return Err(ApiError::unsupported("prompt", UNBOUNDED));
    }
    let mut omitted = Omitted::default();
    let Some(Value::Array(tools)) = body.get_mut("tools") else { return Ok(omitted) };
    for (index, tool) in std::mem::take(tools).into_iter().enumerate() {
        match tool["type"].as_str().filter(|kind| !RUN_BY_CLIENT.iter().any(|start| kind.starts_with(start)))
        {
            Some(kind) => omitted.add(&format!("tools[{index}]"), kind)?,
            None => tools.push(tool),
        }
    }
    Ok(omitted)
}
