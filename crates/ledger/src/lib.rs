//! Internal to Pavio: keys, budgets, the audit trail and stored responses, in one database that any number of
//! servers and commands share.
//!
//! | module | job |
//! |---|---|
//! | `database` | connections and migrations: all that is particular to SQLite or PostgreSQL |
//! | `transfer` | from the one to the other |
//! | `folder` | the files beside the database: the signing key, and locks |
//! | `spare` | disk space that is set aside for a full disk |
//! | `keys`, `budget`, `money` | who may ask, and what they may spend |
//! | `record`, `chain` | what the trail holds, and how it is linked |
//! | `recorder` | a server's one writer, which commits in groups |
//! | `servers` | which servers run, and the notices that tell them of an erasure |
//! | `running` | the requests that they have admitted, which get a record if their server dies |
//! | `adapters` | the adapters that they load at their next start |
//! | `trail`, `export`, `day` | reading the trail in pages, and by days |
//! | `checkpoint`, `verify` | proving it |
//! | `erase`, `redact` | personal data |
//! | `responses`, `shares` | stored responses, and each key's share of their space |
//! | `seal` | encryption under a secret in the client's id |
//! | `usage` | totals, and the comparison with a hosted API |
//!
//! Queries outside `database` keep to the SQL that SQLite and PostgreSQL share.

mod adapters;
mod budget;
mod chain;
mod checkpoint;
mod database;
mod day;
mod erase;
mod error;
mod export;
mod folder;
mod keys;
mod money;
mod record;
mod recorder;
mod redact;
mod responses;
mod running;
mod seal;
mod servers;
mod shares;
mod spare;
mod trail;
mod transfer;
mod usage;
mod verify;

pub use adapters::{AdapterChange, AdapterVersion};
pub use budget::{Quote, Shortfall};
pub use checkpoint::Checkpoint;
pub use database::{Ledger, Place, PostgresUrl};
pub use day::Day;
pub use erase::{AgentFiles, AgentFilesErased, Erasure, Receipt};
pub use error::Error;
pub use export::{Format, json_line};
pub use jiff::Timestamp;
pub use keys::{Key, KeySettings, LogContent};
pub use money::{Price, amount};
pub use record::{Entry, Fingerprints, Outcome, Record, Request, Subjects, Timings, Tokens};
pub use recorder::{Pending, Recorder};
pub use redact::{Pattern, Redactor};
pub use responses::{Lookup, SealedResponse, StoredResponse};
pub use rust_decimal::Decimal;
pub use seal::{Salt, Secret, without_secrets};
pub use servers::{Notice, RunningServer};
pub use shares::DEFAULT_RESPONSE_STORAGE;
pub use trail::Filter;
pub use usage::{Comparison, Usage, UsageFilter, UsageRow};
pub use verify::{Fault, Verdict};

/// Stands in a record for the key's name when the operator acted on the folder directly. No key can have it.
pub const COMMAND_LINE: &str = "(command line)";
/// The same, when a server acted by itself.
pub const SERVER: &str = "(server)";
