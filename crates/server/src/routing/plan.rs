//! Decides where a request goes. It reaches an upstream only through a route that names one, or for a key that was allowed
//! that model by name, and never for a key that is local-only.

use std::sync::Arc;

use axum::http::StatusCode;
use pavio_api::Price;
use pavio_ledger::Share;

use super::sticky::Affinity;
use crate::adapters;
use crate::app::App;
use crate::app::deployment::{Deployment, LiveRoute};
use crate::body::Body;
use crate::error::ApiError;
use crate::governance::Call;
use crate::upstream::{Hosted, Wire};

#[derive(Clone)]
pub enum Target {
    /// By a name that this server may well not have.
    Local(String),
    Hosted(Hosted),
}

impl Target {
    fn named(app: &App, name: &str) -> Self {
        app.upstreams.find(name).map_or_else(|| Self::Local(name.to_owned()), Self::Hosted)
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Local(name) | Self::Hosted(Hosted { name, .. }) => name,
        }
    }
}

pub struct Plan {
    pub first: Target,
    pub fallback: Option<Target>,
    pub shadow: Option<Target>,
}

/// A route's own name comes before a model's, and a model's own name before a route's pattern.
pub fn route_for<'a>(app: &App, deployment: &'a Deployment, name: &str) -> Option<LiveRoute<'a>> {
    let models = &app.runtime.models;
    let is_a_models = || {
        app.upstreams.find(name).is_some()
            || deployment.adapters.contains_key(name)
            || models.was_given(name)
            || models.served_name(name) == name && models.has(name)
    };
    deployment.route(name).or_else(|| deployment.route_matching(name).filter(|_| !is_a_models()))
}

impl Plan {
    pub async fn of(
        app: &Arc<App>,
        call: &Call,
        asked: &str,
        body: &Body,
        wire: Wire,
    ) -> Result<Self, ApiError> {
        let deployment = app.deployment.current(&app.governance.ledger).await?;
        let live = route_for(app, &deployment, asked);
        call.note(|record| {
            record.alias = live.map(|live| live.alias.to_owned());
            record.alias_version = live.map(|live| live.history.latest().version);
        });
        let plan = match live {
            Some(live) => Self::by_route(app, call, live, body, wire).await?,
            None => Self { first: direct(app, call, asked)?, fallback: None, shadow: None },
        };
        for target in [&plan.first].into_iter().chain(&plan.fallback) {
            adapters::catch_up(app, &deployment, target.name()).await?;
        }
        Ok(plan)
    }

    async fn by_route(
        app: &App,
        call: &Call,
        live: LiveRoute<'_>,
        body: &Body,
        wire: Wire,
    ) -> Result<Self, ApiError> {
        let LiveRoute { alias, route, .. } = live;
        if !live.is_allowed(call.key()) {
            return Err(call.not_allowed(alias));
        }
        let is_open = |model: &str| !call.key().local_only || app.upstreams.find(model).is_none();
        let shares = Vec::from_iter(route.to.iter().filter(|share| is_open(&share.model)));
        let shadow = route.shadow.as_ref().filter(|share| is_open(&share.model));
        let shadow = shadow.filter(|_| wire != Wire::Embeddings && !call.is_background());
        if wire == Wire::Embeddings && route.answering_models().count() > 1 {
            let reason = "its route leads to several models, whose vectors cannot be mixed; the operator should keep one";
            return Err(ApiError::unsupported("model", reason));
        }

        let is_split = shares.len() > 1 || shadow.is_some();
        let affinity =
            if is_split { Affinity::of(app, call, alias, body, wire).await? } else { Affinity::default() };
        let fallback = route.fallback.as_deref().filter(|model| is_open(model));
        let first = affinity.pick(&shares).or(fallback).ok_or_else(|| local_only(alias))?;
        let shadow = shadow.filter(|share| share.model != first && affinity.is_within(share));
        call.note_former_price(former_price(app, live));
        Ok(Self {
            first: Target::named(app, first),
            fallback: fallback.filter(|model| *model != first).map(|model| Target::named(app, model)),
            shadow: shadow.map(|Share { model, .. }| Target::named(app, model)),
        })
    }
}

fn direct(app: &App, call: &Call, name: &str) -> Result<Target, ApiError> {
    let (target, key) = (Target::named(app, name), call.key());
    match target {
        Target::Hosted(_) if key.local_only => Err(local_only(name)),
        Target::Hosted(_) if !key.models.iter().any(|allowed| allowed == name) => {
            let message = format!(
                "`{name:.200}` is an upstream's model, which a request reaches only through a route (`pavio routes set`) \
                 or with a key that names it (`pavio keys create NAME --model`)"
            );
            Err(ApiError::new(StatusCode::FORBIDDEN, "model_not_allowed", message).with_param("model"))
        }
        _ => Ok(target),
    }
}

fn local_only(name: &str) -> ApiError {
    let message =
        format!("this key is local-only, and only an upstream answers `{name:.200}`; ask for a local model");
    ApiError::new(StatusCode::FORBIDDEN, "local_only", message).with_param("model")
}

/// That of the upstream model that the route leads to, or last did.
fn former_price(app: &App, live: LiveRoute) -> Option<Price> {
    let routes = live.history.0.iter().rev().filter_map(|version| version.definition.as_ref());
    app.price(
        routes
            .flat_map(|route| route.answering_models())
            .find(|model| app.upstreams.find(model).is_some())?,
    )
}
