//! `pavio routes …`

use anyhow::{Result, ensure};
use pavio_ledger::{COMMAND_LINE, Decimal, Ledger, Route, RouteChange, Share};

use super::place::PlaceArgs;
use super::versions::{self, Columns, Listing};
use super::{servers, with_ledger};
use crate::output::{note, or_dash};
use crate::values::percents;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say which models answer the name that clients send, from the next request on
    Set {
        #[command(flatten)]
        target: Target,
        /// A local model, an adapter or UPSTREAM/MODEL, with its share, as in support=10%; repeat it for more. Those
        /// without a share split the rest
        #[arg(long, hide_env = true, value_name = "MODEL[=SHARE]", required = true)]
        to: Vec<String>,
        /// The model that takes over when the first choice is down, full or too short of context
        #[arg(long, hide_env = true, value_name = "MODEL")]
        fallback: Option<String>,
        /// A model that gets a copy of this share of the requests, and never answers the client
        #[arg(long, hide_env = true, value_name = "MODEL[=SHARE]")]
        shadow: Option<String>,
        /// Set it although the running server does not have one of the models
        #[arg(long, hide_env = true)]
        force: bool,
    },
    /// Show the routes
    List(Listing),
    /// Show every version of a route
    History {
        #[arg(hide_env = true)]
        alias: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Restore a route as it was before its last change. Each undo goes one further back
    Undo(Target),
    /// Remove a route
    Delete(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The name that clients send as `model`, where * stands for any text
    #[arg(hide_env = true)]
    alias: String,
    #[command(flatten)]
    place: PlaceArgs,
}

impl Columns for Route {
    const HEADINGS: &[&str] = &["to", "fallback", "shadow"];

    fn cells(&self) -> Vec<String> {
        let share = |share: &Share| format!("{}={}%", share.model, share.percent);
        let to = Vec::from_iter(self.to.iter().map(share)).join(" ");
        vec![to, or_dash(self.fallback.as_ref()), or_dash(self.shadow.as_ref().map(share))]
    }
}

/// Models without a share split what the others leave.
fn shares(flags: &[String]) -> Result<Vec<Share>> {
    let split = flags.iter().map(|flag| {
        flag.rsplit_once('=').map_or((flag.as_str(), None), |(model, share)| (model, Some(share)))
    });
    let (models, texts): (Vec<_>, Vec<_>) = split.unzip();
    let given = percents(&Vec::from_iter(texts.iter().copied().flatten()))?;
    let (mut rest, mut num_open) =
        (Decimal::ONE_HUNDRED - given.iter().sum::<Decimal>(), texts.len() - given.len());
    ensure!(
        num_open == 0 || rest > Decimal::ZERO,
        "the shares leave nothing for the model without one; write 1% with its sign"
    );
    let mut given = given.into_iter();
    let share = |(model, text): (&str, Option<&str>)| {
        let percent = text.and_then(|_| given.next()).unwrap_or_else(|| {
            let own = if num_open == 1 { rest } else { (rest / Decimal::from(num_open)).round_dp(2) };
            (rest, num_open) = (rest - own, num_open - 1);
            own.normalize()
        });
        Share { model: model.trim().to_owned(), percent }
    };
    Ok(models.into_iter().zip(texts).map(share).collect())
}

pub fn run(command: Command) -> Result<()> {
    let change = |Target { alias, place }: Target, change| {
        with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
            versions::show([&ledger.change_route(&alias, change, COMMAND_LINE).await?], false)
        })
    };
    match command {
        Command::Set { target: Target { alias, place }, to, fallback, shadow, force } => {
            let route = Route { to: shares(&to)?, fallback, shadow: shares(shadow.as_slice())?.pop() };
            route.check()?;
            with_ledger(Ledger::open(&place.place()?), async |ledger| set(ledger, &alias, route, force).await)
        }
        Command::List(Listing { json, place }) => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
                versions::show(versions::current(&ledger.histories::<Route>().await?), json)
            })
        }
        Command::History { alias, listing: Listing { json, place } } => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
                versions::show(&ledger.history::<Route>(&alias).await?.0, json)
            })
        }
        Command::Undo(target) => change(target, RouteChange::Undo),
        Command::Delete(target) => change(target, RouteChange::Delete),
    }
}

/// Through a running server if there is one, since that can tell a misspelt model.
async fn set(ledger: &Ledger, alias: &str, route: Route, is_forced: bool) -> Result<()> {
    let put = |client: &reqwest::Client, url| client.put(url).json(&route);
    if is_forced || servers::ask(ledger, &["admin", "routes", alias], put).await?.is_none() {
        ledger.change_route(alias, RouteChange::Set(route), COMMAND_LINE).await?;
        if !is_forced {
            note("no server runs on this machine with this ledger, so the models' names were not checked");
        }
    }
    versions::show([ledger.history::<Route>(alias).await?.latest()], false)
}
