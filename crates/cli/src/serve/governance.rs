//! The flags of `pavio serve` that decide who may ask, what it costs, and what is kept.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use pavio_api::Price;
use pavio_ledger::{
    COMMAND_LINE, DEFAULT_RESPONSE_STORAGE, Ledger, LogContent, Pattern, Redactor, check_price,
};
use pavio_server::{Policy, Prices, Webhook};

use super::report;
use crate::ledger::agent_files;
use crate::ledger::place::PlaceArgs;
use crate::values::{model_price, period};

#[derive(clap::Args)]
#[command(next_help_heading = "Governance")]
pub struct Governance {
    #[command(flatten)]
    place: PlaceArgs,
    /// The price per million tokens, of every model or of the one named; repeat it for more. Add ,cached:AMOUNT for
    /// input from the prefix cache
    #[arg(long, value_name = "[MODEL=]INPUT,OUTPUT", value_parser = price)]
    price: Vec<(Option<String>, Price)>,
    /// The currency of prices and budgets, such as BRL
    #[arg(long, value_name = "CODE", default_value = "USD", value_parser = currency)]
    currency: String,
    /// A URL that gets a POST when a key reaches 80% and 95% of its budget
    // Plain text, as the parser's errors would print it.
    #[arg(long, value_name = "URL")]
    budget_webhook: Option<String>,
    /// What the audit trail keeps of prompts and replies: none, redacted or full. A key may set its own
    #[arg(long, value_name = "MODE", default_value = "none")]
    log_content: LogContent,
    /// A regular expression to redact beside the built-in ones; repeat it for more
    #[arg(long, value_name = "PATTERN")]
    redact: Vec<Pattern>,
    /// Erase subjects, content and agent journals at this age, such as 30d or 6mo [default: never]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    retention: Option<Duration>,
    /// A host that image URLs may be fetched from, as HOST or HOST:PORT; repeat it for more [default: none]
    #[arg(long, value_name = "HOST")]
    image_host: Vec<pavio_server::ImageHost>,
    /// Keep stored responses, conversations and files readable, unredacted and past 30 days, as full logging does [default: encrypted]
    #[arg(long)]
    store_responses: bool,
    /// The space for each key's encrypted responses, and again for its files. A key that fills it can store no more
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(DEFAULT_RESPONSE_STORAGE), value_parser = storage)]
    response_storage: ByteSize,
    /// Forget the adapters that were added, swapped and removed while serving, and serve the adapters that are given here
    #[arg(long)]
    reset_adapters: bool,
    /// Serve beyond loopback although no key has been made
    #[arg(long)]
    allow_anonymous: bool,
}

fn price(text: &str) -> Result<(Option<String>, Price)> {
    let (model, price) = model_price(text)?;
    Ok((model, check_price(price)?))
}

fn currency(text: &str) -> Result<String> {
    let is_code = text.len() == 3 && text.chars().all(|c| c.is_ascii_alphabetic());
    ensure!(is_code, "it takes a code of three letters, such as BRL or USD");
    Ok(text.to_uppercase())
}

/// A bare number is bytes, and a limit of 2 for 2 GiB would drop every conversation.
fn storage(text: &str) -> Result<ByteSize> {
    let size = text.parse().ok().filter(|size| *size >= ByteSize::mib(1));
    size.context("it takes a size of 1MiB or more, such as 500MiB or 20GiB")
}

impl Governance {
    /// Opens the ledger, and refuses to put a server without keys on a network. Also says whether there are keys.
    pub async fn open(&self, address: SocketAddr) -> Result<(Ledger, bool)> {
        let ledger = Ledger::open(&self.place.place()?).await?;
        ledger.check_signing_key()?;
        let has_keys = ledger.has_keys().await?;
        ensure!(
            has_keys || address.ip().is_loopback() || self.allow_anonymous,
            "no key has been made, so anyone who can reach {} could use the model. Make one with \
             `pavio keys create NAME` and the same --data-dir or --ledger, or add --allow-anonymous",
            address.ip()
        );
        if self.reset_adapters {
            ledger.reset_adapters(COMMAND_LINE).await?;
        }
        Ok((ledger.with_response_storage(self.response_storage.as_u64()), has_keys))
    }

    pub fn policy(self) -> Result<Policy> {
        let place = self.place.place()?;
        let content = match self.log_content {
            LogContent::None if self.store_responses => "stored responses in full, no other content",
            LogContent::Redacted if self.store_responses => "redacted content, stored responses in full",
            LogContent::None => "no content",
            LogContent::Redacted => "redacted content",
            LogContent::Full => "full content",
        };
        report("audit", format_args!("{place} ({content})"));

        let mut prices = Prices { by_name: BTreeMap::new(), default: None, currency: self.currency };
        for (model, price) in self.price {
            let earlier = match model {
                Some(model) => prices.by_name.insert(model, price),
                None => prices.default.replace(price),
            };
            ensure!(
                earlier.is_none(),
                "--price gives one model two prices; write MODEL=INPUT,OUTPUT once for each"
            );
        }
        Ok(Policy {
            prices,
            log_content: self.log_content,
            redactor: Redactor { patterns: self.redact },
            retention: self.retention,
            store_responses: self.store_responses,
            allow_anonymous: self.allow_anonymous,
            image_hosts: self.image_host,
            agent_files: agent_files(&place.data_dir),
            budget_webhook: self
                .budget_webhook
                .as_deref()
                .map(Webhook::new)
                .transpose()
                .map_err(|fault| anyhow!("--budget-webhook: {fault}"))?,
        })
    }
}
