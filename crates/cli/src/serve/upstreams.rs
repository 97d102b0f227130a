//! The flags of `pavio serve` that name hosted APIs.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pavio_client::Provider;
use pavio_server::{Upstream, Upstreams};

use super::report;
use crate::values::duration;

#[derive(clap::Args)]
#[command(next_help_heading = "Upstreams")]
pub struct UpstreamFlags {
    /// A hosted API, whose models are then NAME/MODEL, with its key in PAVIO_UPSTREAM_<NAME>_KEY; repeat it for more.
    /// With one, MODEL has no default
    // Plain text, as the parser's errors would print a password.
    #[arg(long, value_name = "NAME=URL")]
    upstream: Vec<String>,
    /// The API that it speaks, openai or anthropic [default: anthropic if its name or URL says so]
    #[arg(long, value_name = "NAME=API", value_parser = api)]
    upstream_api: Vec<(String, Provider)>,
    /// How long an upstream may say nothing before it counts as down
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    upstream_timeout: Duration,
}

fn api(text: &str) -> Result<(String, Provider)> {
    let (name, api) = text.split_once('=').unwrap_or_default();
    match api.to_lowercase().as_str() {
        "openai" => Ok((name.to_owned(), Provider::OpenAi)),
        "anthropic" => Ok((name.to_owned(), Provider::Anthropic)),
        _ => bail!("it takes NAME=openai or NAME=anthropic"),
    }
}

impl UpstreamFlags {
    pub fn upstreams(&self) -> Result<Upstreams> {
        let is_sensible =
            !self.upstream_timeout.is_zero() && self.upstream_timeout <= Duration::from_hours(24);
        ensure!(is_sensible, "--upstream-timeout must be above 0, and 24h at most");
        let (mut upstreams, mut variables) = (Vec::new(), BTreeSet::new());
        for flag in &self.upstream {
            let (name, url) = flag
                .split_once('=')
                .filter(|(name, _)| !name.contains('/'))
                .context("--upstream takes a name and a base URL, as in openai=https://api.openai.com/v1")?;
            let variable = Upstream::key_variable(name);
            let key = std::env::var(&variable).ok().filter(|key| !key.trim().is_empty());
            let provider =
                self.upstream_api.iter().find(|(own, _)| own == name).map(|(_, provider)| *provider);
            let upstream = Upstream::new(name, url, provider, key.as_deref(), self.upstream_timeout);
            let upstream = upstream.map_err(|cause| anyhow!("--upstream {name}: {cause}"))?;
            let api = if upstream.provider == Provider::Anthropic { "Anthropic's" } else { "OpenAI's" };
            let key = if key.is_some() {
                format!("the key in {variable}")
            } else {
                format!("no key, as {variable} is not set")
            };
            report("upstream", format_args!("{name} is {} ({api} API, with {key})", upstream.origin));
            ensure!(variables.insert(variable), "--upstream {name}: another has that name");
            upstreams.push(upstream);
        }
        if let Some((name, _)) =
            self.upstream_api.iter().find(|(name, _)| !upstreams.iter().any(|it| it.name == *name))
        {
            bail!("--upstream-api names `{name}`, but no --upstream does");
        }
        Ok(upstreams.into_iter().collect())
    }
}
