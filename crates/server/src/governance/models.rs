//! Which models a key may use, and what its records say of them.

use std::sync::Arc;

use axum::http::StatusCode;
use pavio_ledger::Fingerprints;
use pavio_runtime::{Models, ServedModel};

use super::Call;
use crate::error::ApiError;

pub fn fingerprints(model: &ServedModel) -> Fingerprints {
    Fingerprints {
        weights: model.weights_fingerprint.clone(),
        adapter: model.adapter_fingerprint(),
        template: model.template_fingerprint.clone(),
        precision: model.precision.clone(),
    }
}

impl Call {
    fn models(&self) -> &Models {
        &self.0.app.runtime.models
    }

    /// The model that generates text under `name`, if the caller may use it.
    pub fn resolve(&self, name: &str) -> Result<Arc<ServedModel>, ApiError> {
        match self.models().text(name) {
            Some(model) => self.allow(name, fingerprints(&model)).map(|()| model),
            None if self.models().encoder(name).is_some() => {
                let others =
                    self.model_names().into_iter().filter(|name| self.models().encoder(name).is_none());
                let task = if self.models().is_reranker(name) { "reranks" } else { "makes embeddings" };
                let remedy = format!("it only {task}; for text use {}", Vec::from_iter(others).join(", "));
                Err(ApiError::unsupported("model", remedy))
            }
            None => Err(self.unknown_model(name)),
        }
    }

    /// Puts a model that is served here on record, and refuses it if the key may not use it.
    pub fn allow(&self, name: &str, fingerprints: Fingerprints) -> Result<(), ApiError> {
        let name = self.models().served_name(name);
        self.note(|record| {
            record.model = Some(name.to_owned());
            record.fingerprints = Some(fingerprints);
        });
        // A key that may use a route may use what that leads to.
        let is_routed = self.note(|record| record.alias.is_some());
        if is_routed || self.may_use(name) { Ok(()) } else { Err(self.not_allowed(name)) }
    }

    pub fn not_allowed(&self, name: &str) -> ApiError {
        let message =
            format!("this key may not use `{name:.200}`; it may use: {}", self.key().models.join(", "));
        ApiError::new(StatusCode::FORBIDDEN, "model_not_allowed", message).with_param("model")
    }

    pub fn may_use(&self, name: &str) -> bool {
        let name = self.models().served_name(name);
        let of_encoder = self.models().encoder(name).unwrap_or_default();
        let is_same = |own: &String| own == name || of_encoder.contains(&own.as_str());
        self.key().models.is_empty() || self.key().models.iter().any(is_same)
    }

    /// An adapter's name may be a customer's, so a key learns only of those that it may use.
    pub fn model_names(&self) -> Vec<String> {
        let (app, key) = (&self.0.app, self.key());
        let mut names = Vec::from_iter(self.models().names().into_iter().filter(|name| self.may_use(name)));
        let deployment = app.deployment.last();
        let is_open = |model: &str| !key.local_only || app.upstreams.find(model).is_none();
        let routes = deployment
            .routes()
            .filter(|live| live.is_allowed(key) && live.route.answering_models().any(is_open));
        let named = key.models.iter().filter(|name| !key.local_only && app.upstreams.find(name).is_some());
        for name in routes.map(|live| live.alias).chain(named.map(String::as_str)) {
            if !names.iter().any(|listed| listed == name) {
                names.push(name.to_owned());
            }
        }
        names
    }

    pub fn unknown_model(&self, name: &str) -> ApiError {
        let names = self.model_names();
        let message = match self.note(|record| record.alias.clone()) {
            Some(alias) => format!(
                "the route `{alias}` leads to a model that this server does not have; the operator should see \
                 `pavio routes list` and the server's log"
            ),
            None if names.is_empty() => {
                format!(
                    "the model `{name:.200}` is not served here, nor is any yet; add it with `pavio routes set`"
                )
            }
            None => format!(
                "the model `{name:.200}` is not served here; use one of: {}, or restart the server with --name, or add \
                 it with `pavio routes set`",
                names.join(", ")
            ),
        };
        ApiError::not_found("model_not_found", message).with_param("model")
    }
}
