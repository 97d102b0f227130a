//! Routes: which models answer under the name that clients send.

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::database::{Connection, answered, begin_write};
use crate::versions::{self, Definition, Edit, Version};
use crate::{Adapter, Error, Ledger};

const MAX_ROUTES: usize = 1000;
const MAX_TARGETS: usize = 16;
const MAX_MODEL_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// Their shares add up to 100.
    pub to: Vec<Share>,
    pub fallback: Option<String>,
    pub shadow: Option<Share>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Share {
    pub model: String,
    #[serde(default = "all")]
    pub percent: Decimal,
}

fn all() -> Decimal {
    Decimal::ONE_HUNDRED
}

impl Definition for Route {
    const KIND: &'static str = "route";
    const LISTED_BY: &'static str = "pavio routes list";
}

impl Route {
    /// Those that may give the reply.
    pub fn answering_models(&self) -> impl Iterator<Item = &str> {
        self.to.iter().map(|share| &share.model).chain(&self.fallback).map(String::as_str)
    }

    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.answering_models().chain(self.shadow.iter().map(|share| share.model.as_str()))
    }

    pub fn check(&self) -> Result<(), Error> {
        let is_name =
            |model: &str| (1..=MAX_MODEL_BYTES).contains(&model.len()) && !model.contains(char::is_control);
        let is_repeated =
            |(index, share): (usize, &Share)| self.to[..index].iter().any(|it| it.model == share.model);
        let is_percent = |share: &Share| (Decimal::ZERO..=all()).contains(&share.percent);
        let total = || self.to.iter().map(|share| share.percent).sum::<Decimal>().normalize();
        let fault = if !(1..=MAX_TARGETS).contains(&self.to.len()) {
            format!("a route leads to 1 to {MAX_TARGETS} models")
        } else if !self.models().all(is_name) {
            format!("a model's name has 1 to {MAX_MODEL_BYTES} bytes and no control characters")
        } else if let Some(model) = self.models().find(|model| model.contains([',', '%'])) {
            format!("`{model}` is no model's name; give each model apart, as MODEL=SHARE")
        } else if self.to.iter().enumerate().any(is_repeated) {
            "a model has two shares; give it one".to_owned()
        } else if !self.to.iter().chain(&self.shadow).all(is_percent) {
            "a share lies between 0% and 100%".to_owned()
        } else if total() != all() {
            format!("the shares add up to {}%, and must add up to 100%", total())
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}

pub enum RouteChange {
    Set(Route),
    Undo,
    Delete,
}

/// An undo is the way back in an emergency, and must not make it worse.
async fn refuse_removed_adapters(
    connection: &mut Connection,
    restored: &Version<Route>,
) -> Result<(), Error> {
    let adapters = versions::histories::<Adapter>(connection).await?;
    let is_removed = |model: &&str| {
        let latest = adapters.get(*model).and_then(|history| history.latest().definition.as_ref());
        latest.is_some_and(|adapter| adapter.files.is_none())
    };
    match restored.definition.iter().flat_map(Route::answering_models).find(is_removed) {
        Some(name) => Err(Error::Invalid(format!(
            "that version leads to the adapter `{name}`, which was removed; add that again, or use `pavio routes set`"
        ))),
        None => Ok(()),
    }
}

impl Ledger {
    /// Every server follows it from its next request on.
    pub async fn change_route(
        &self,
        alias: &str,
        change: RouteChange,
        actor: &str,
    ) -> Result<Version<Route>, Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let mut edit = Edit::<Route>::begin(&mut transaction, alias, actor).await?;
            let version = match change {
                RouteChange::Set(route) => {
                    versions::check_name::<Route>(alias, "- _ . : / @ [ ] *")?;
                    route.check()?;
                    edit.set(&mut transaction, "route_set", Some(route)).await?
                }
                RouteChange::Undo => {
                    let restored = edit.undo(&mut transaction, "route_undone").await?;
                    refuse_removed_adapters(&mut transaction, &restored).await?;
                    restored
                }
                RouteChange::Delete if edit.current().is_none() => {
                    return Err(versions::unknown::<Route>(alias));
                }
                RouteChange::Delete => edit.set(&mut transaction, "route_deleted", None).await?,
            };
            if edit.histories.values().filter(|it| it.latest().definition.is_some()).count() > MAX_ROUTES {
                return Err(Error::Invalid(format!("there may be {MAX_ROUTES} routes; delete one")));
            }
            transaction.commit().await?;
            Ok(version)
        })
        .await
    }
}
