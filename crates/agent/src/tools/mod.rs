//! Ready-made tools: files, a shell and arithmetic, and tools declared as data (HTTP, commands, MCP servers).
//!
//! The declared kinds deserialise from the tables of `pavio.toml`, or from any other serde format.

mod calculate;
mod command;
mod files;
mod http;
mod mcp;
mod parameters;
mod secrets;
mod shell;
mod template;

pub use calculate::calculate;
pub use command::CommandTool;
pub use files::Root;
pub use http::HttpTool;
pub use mcp::McpServer;
pub use shell::Shell;

/// The most that is read of a program's output or an HTTP reply.
const MAX_OUTPUT_BYTES: usize = 4 << 20;

fn seconds(seconds: f64) -> Result<std::time::Duration, String> {
    let timeout = std::time::Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| format!("timeout is {seconds}, but must be a positive number of seconds"))
}

/// Applies the two settings that every declared tool has.
fn configure(tool: crate::Tool, read_only: bool, timeout: Option<f64>) -> Result<crate::Tool, String> {
    let tool = if read_only { tool.read_only() } else { tool };
    Ok(match timeout {
        Some(timeout) => tool.with_timeout(seconds(timeout)?),
        None => tool,
    })
}
