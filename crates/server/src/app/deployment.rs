//! The routes and adapters that the ledger has. Each request asks whether they have changed, so a change holds on every
//! replica from its next request.

use std::sync::{Arc, PoisonError, RwLock};

use pavio_ledger::{Adapter, Error, Histories, History, KeySettings, Ledger, Route};
use pavio_runtime::MAX_MATCHED_NAME_BYTES;
use wildmatch::WildMatch;

use crate::governance::LOOKUP_TIMEOUT;

#[derive(Default)]
pub struct Deployment {
    last_change: i64,
    routes: Histories<Route>,
    pub adapters: Histories<Adapter>,
}

/// A route that is not deleted.
#[derive(Clone, Copy)]
pub struct LiveRoute<'a> {
    pub alias: &'a str,
    pub route: &'a Route,
    pub history: &'a History<Route>,
}

impl<'a> LiveRoute<'a> {
    fn of(history: &'a History<Route>) -> Option<Self> {
        let latest = history.latest();
        Some(Self { alias: &latest.name, route: latest.definition.as_ref()?, history })
    }

    pub fn is_allowed(&self, key: &KeySettings) -> bool {
        key.models.is_empty() || key.models.iter().any(|name| name == self.alias)
    }
}

impl Deployment {
    pub fn routes(&self) -> impl Iterator<Item = LiveRoute<'_>> {
        self.routes.values().filter_map(LiveRoute::of)
    }

    pub fn route(&self, alias: &str) -> Option<LiveRoute<'_>> {
        LiveRoute::of(self.routes.get(alias)?)
    }

    /// The route with the longest pattern that matches.
    pub fn route_matching(&self, name: &str) -> Option<LiveRoute<'_>> {
        let matches = |live: &LiveRoute| live.alias.contains('*') && WildMatch::new(live.alias).matches(name);
        self.routes()
            .filter(|live| name.len() <= MAX_MATCHED_NAME_BYTES && matches(live))
            .max_by_key(|live| live.alias.len())
    }
}

#[derive(Default)]
pub struct LastRead(RwLock<Arc<Deployment>>);

impl LastRead {
    pub fn last(&self) -> Arc<Deployment> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub async fn current(&self, ledger: &Ledger) -> Result<Arc<Deployment>, Error> {
        tokio::time::timeout(LOOKUP_TIMEOUT, self.refresh(ledger))
            .await
            .unwrap_or_else(|_| Err(Error::no_answer()))
    }

    async fn refresh(&self, ledger: &Ledger) -> Result<Arc<Deployment>, Error> {
        let (last, last_change) = (self.last(), ledger.last_change().await?);
        if last.last_change == last_change {
            return Ok(last);
        }
        // What is read may be newer than `last_change`, and is then only read again.
        let (routes, adapters) = (ledger.histories().await?, ledger.histories().await?);
        let current = Arc::new(Deployment { last_change, routes, adapters });
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = current.clone();
        Ok(current)
    }
}
