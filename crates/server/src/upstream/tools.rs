//! What makes an upstream read more than it was sent. No budget can be reserved for that.

use serde_json::Value;

use crate::body::Body;
use crate::dialects::hosted::Omitted;
use crate::error::ApiError;

pub const UNBOUNDED: &str = "this key has a budget, and nothing bounds what the upstream would charge for it";
/// How the types start of the tools that a provider runs itself.
const RUN_BY_PROVIDER: [&str; 6] = ["web_", "code_", "file_search", "image_generation", "mcp", "advisor"];

/// Leaves out such tools, as a local model would, and refuses the fields that ask for the like.
pub fn bound(body: &mut Body) -> Result<Omitted, ApiError> {
    body.refuse(
        &["web_search_options", "mcp_servers", "container", "prediction"].map(|field| (field, UNBOUNDED)),
    )?;
    if body.get("prompt").is_some_and(Value::is_object) {
        return Err(ApiError::unsupported("prompt", UNBOUNDED));
    }
    let mut omitted = Omitted::default();
    let Some(Value::Array(tools)) = body.get_mut("tools") else { return Ok(omitted) };
    for (index, tool) in std::mem::take(tools).into_iter().enumerate() {
        match tool["type"].as_str().filter(|kind| RUN_BY_PROVIDER.iter().any(|start| kind.starts_with(start)))
        {
            Some(kind) => omitted.add(&format!("tools[{index}]"), kind)?,
            None => tools.push(tool),
        }
    }
    Ok(omitted)
}
