//! The flags that narrow a command to some days.

use pavio_ledger::Day;
use serde::Serialize;

#[derive(Clone, Copy, clap::Args, Serialize)]
pub struct Days {
    /// Only from this day on, in UTC
    #[arg(long, hide_env = true, value_name = "YYYY-MM-DD")]
    pub since: Option<Day>,
    /// Only up to and including this day, in UTC
    #[arg(long, hide_env = true, value_name = "YYYY-MM-DD")]
    pub until: Option<Day>,
}
