//! Keys, budgets and the audit trail, around every request.
//!
//! | module | job |
//! |---|---|
//! | `gate` | the middleware: who is asking, and no reply without its record |
//! | `browser`, `rate` | two of its checks |
//! | `call` | one request's record, from its arrival to the ledger |
//! | `report` | its line of the log, its metrics and its span |
//! | `responses` | stored responses, in memory or on disk |
//! | `upkeep` | heartbeats, erasures that reach this server's memory, and retention |

mod browser;
mod call;
mod gate;
mod rate;
mod report;
mod responses;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use pavio_ledger::{AgentFiles, Ledger, LogContent, Price, Recorder, Redactor};

pub use self::call::Call;
pub use self::gate::gate;
pub use self::upkeep::keep_up;

/// What the operator decides for a whole server.
pub struct Policy {
    pub prices: Prices,
    /// For keys that do not set their own.
    pub log_content: LogContent,
    pub redactor: Redactor,
    /// How long subjects and content are kept. `None` keeps them until they are erased.
    pub retention: Option<Duration>,
    /// Whether stored responses go to disk even without full logging.
    pub store_responses: bool,
    /// Whether a server without keys answers under any host name.
    pub allow_anonymous: bool,
    pub agent_files: AgentFiles,
}

pub struct Prices {
    pub by_name: BTreeMap<String, Price>,
    /// For every other name.
    pub default: Option<Price>,
    pub currency: String,
}

pub struct Governance {
    pub policy: Policy,
    pub ledger: Ledger,
    pub recorder: Recorder,
    /// It never turns back, so once it is true the ledger is not asked again.
    has_keys: AtomicBool,
    rates: rate::Rates,
    responses: Mutex<responses::Memory>,
    erasures: upkeep::Erasures,
}

impl Governance {
    pub async fn start(policy: Policy, ledger: Ledger, url: &str) -> Result<Self, pavio_ledger::Error> {
        Ok(Self {
            policy,
            recorder: Recorder::start(&ledger, url).await?,
            ledger,
            has_keys: AtomicBool::new(false),
            rates: rate::Rates::default(),
            responses: Mutex::new(responses::Memory::new(crate::limits::MAX_STORED_BYTES)),
            erasures: upkeep::Erasures::default(),
        })
    }
}
