//! An agent is a model, tools, a loop and limits. This crate runs one against any OpenAI-compatible server.
//!
//! ```no_run
//! use pavio_agent::{Agent, Tool, tools};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Order {
//!     /// The order's number.
//!     number: u32,
//! }
//!
//! # async fn example() -> Result<(), pavio_agent::Error> {
//! let status = Tool::new("order_status", "Get an order's status.", |order: Order| async move {
//!     Ok(format!("Order {} has shipped.", order.number))
//! });
//! let agent = Agent::builder("http://127.0.0.1:8000/v1").tool(status).tool(tools::calculate()).build()?;
//!
//! let run = agent.run("Where is order 1042?").await?;
//! println!("{:?}, at a cost of {}", run.answer(), run.record().cost);
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | set up an agent and run it | [`Agent`], [`Builder`], [`Task`] |
//! | give it something to do | [`Tool`], [`tools`] |
//! | bound what it spends | [`Limits`], [`Price`], [`Budget`] |
//! | approve side effects | [`Builder::on_approval`], [`Agent::decide`] |
//! | survive a kill, and remember | [`Store`], [`Agent::resume`], [`Task::session`] |
//! | read the result | [`Run`], [`Outcome`], [`Record`], [`Event`] |
//!
//! # What always holds
//!
//! - Nothing that the model writes ends a run with an error. Bad JSON, an unknown tool, bad arguments, and a tool's
//!   failure, panic or time-out all go back to the model.
//! - The limits on tokens and cost are checked before each request, against the most that it could use.
//! - A side effect is approved first, journalled before it begins, and never repeated unasked.
//! - A [`Run`] is plain data: it serialises, and every later release reads it.
//!
//! It needs a Tokio runtime.
#![warn(missing_docs)]

mod agent;
mod client;
mod error;
mod money;
mod run;
mod schema;
mod store;
mod text;
mod tool;
pub mod tools;

pub use agent::{Agent, Builder, Decision, Event, Protocol, Task};
pub use error::Error;
pub use money::{Budget, Price};
pub use run::Run;
pub use run::limits::Limits;
pub use run::record::{ModelUsage, Outcome, Record, ToolCall};
/// The exact decimal in which prices and costs are given.
pub use rust_decimal::Decimal;
pub use store::{Erased, Store};
pub use tool::{Tool, ToolError};
