use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use pavio_client::Client;
use rust_decimal::Decimal;
use schemars::JsonSchema;
use serde_json::Value;

use super::{Agent, Approver, Decision, Event, Inner, Observer, Protocol};
use crate::run::step::Settings;
use crate::{Budget, Error, Limits, Price, Store, Tool, ToolCall, schema};

/// Describes an [`Agent`]. Every setting is optional.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    base_url: String,
    api_key: Option<String>,
    /// `model` is empty until it is named or the server supplies it.
    pub(super) settings: Settings,
    pub(super) default_price: Option<Price>,
    requires_prices: Option<bool>,
    pub(super) protocol: Protocol,
    pub(super) tools: Vec<Tool>,
    pub(super) budget: Option<Budget>,
    pub(super) store: Option<Store>,
    pub(super) no_journal: bool,
    pub(super) stream: bool,
    pub(super) observer: Option<Arc<Observer>>,
    pub(super) approver: Option<Arc<Approver>>,
}

impl Builder {
    pub(super) fn new(base_url: String) -> Self {
        Self { base_url, ..Self::default() }
    }

    /// Sent as a bearer token, and never stored.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.api_key = Some(key.into());
        self
    }

    /// The model that picks tools, and does all else unless others are named. By default, the server's only one.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.settings.model = model.into();
        self
    }

    /// Has `model` write every answer, from the question and the tools' results. A cheap model can then pick tools.
    pub fn writer_model(mut self, model: impl Into<String>) -> Self {
        self.settings.writer_model = Some(model.into());
        self
    }

    /// The model that summarises big results and old messages.
    pub fn summary_model(mut self, model: impl Into<String>) -> Self {
        self.settings.summary_model = Some(model.into());
        self
    }

    /// Your instructions to the model.
    pub fn system(mut self, prompt: impl Into<String>) -> Self {
        self.settings.system = Some(prompt.into());
        self
    }

    /// Sent with every request. By default none is, and the model samples as its server has it.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.settings.temperature = Some(temperature);
        self
    }

    /// [`Protocol::Auto`] by default.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = protocol;
        self
    }

    /// Adds a tool. With none, a run is a single call.
    pub fn tool(self, tool: Tool) -> Self {
        self.tools([tool])
    }

    /// Adds several tools.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Tool>) -> Self {
        self.tools.extend(tools);
        self
    }

    /// Requires the answer to be a `T`. Read it with [`Run::answer_as`](crate::Run::answer_as).
    pub fn answer_type<T: JsonSchema>(self) -> Self {
        self.answer_schema(schema::of::<T>())
    }

    /// Requires the answer to be JSON that fits `schema`, which may be in the wrapper of OpenAI's `response_format`.
    pub fn answer_schema(mut self, schema: Value) -> Self {
        self.settings.answer_schema = Some(schema);
        self
    }

    /// Replaces the default limits of each run.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// A cap on what all runs spend together, beside each one's own limit.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = Some(budget);
        self
    }

    /// The price of `model`, in place of any that the server publishes.
    pub fn price(mut self, model: impl Into<String>, price: Price) -> Self {
        self.settings.prices.insert(model.into(), price);
        self
    }

    /// The price of every model that [`price`](Self::price) does not name.
    pub fn default_price(mut self, price: Price) -> Self {
        self.default_price = Some(price);
        self
    }

    /// Whether a run fails before its first request if a model has no price, so that a cap on money cannot count it.
    /// By default it does once you ask for a cap: a [`budget`](Self::budget), or your own [`Limits::max_cost`].
    pub fn require_prices(mut self, required: bool) -> Self {
        self.requires_prices = Some(required);
        self
    }

    pub(super) fn requires_prices(&self) -> bool {
        let has_own_cap =
            self.budget.is_some() || self.settings.limits.max_cost != Limits::default().max_cost;
        self.requires_prices.unwrap_or(has_own_cap)
    }

    /// The currency of prices and caps, such as `BRL`. Nothing is converted: a run fails if it would use a price
    /// that the server publishes in another.
    pub fn currency(mut self, code: impl Into<String>) -> Self {
        self.settings.currency = Some(code.into().to_uppercase());
        self
    }

    /// Sends only the system prompt, the question and the last `exchanges` calls with their results.
    /// The writer step still sees every result.
    pub fn keep_last(mut self, exchanges: usize) -> Self {
        self.settings.keep_last = Some(exchanges);
        self
    }

    /// Replaces each result of more than `chars` characters with a summary, whose cost counts.
    pub fn summarise_over(mut self, chars: usize) -> Self {
        self.settings.summarise_over = Some(chars);
        self
    }

    /// Records calls with side effects in [`Record::dry_run_calls`](crate::Record::dry_run_calls), and makes none.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.settings.dry_run = dry_run;
        self
    }

    /// Where to keep journals and sessions. Without one, nothing is written to disk.
    pub fn store(mut self, store: Store) -> Self {
        self.store = Some(store);
        self
    }

    /// Whether runs are journalled in the store, as they are by default. Sessions are kept either way.
    pub fn journal(mut self, journal: bool) -> Self {
        self.no_journal = !journal;
        self
    }

    /// Streams replies, so that [`Event::Text`] arrives as the model writes.
    pub fn stream(mut self, stream: bool) -> Self {
        self.stream = stream;
        self
    }

    /// Calls `observer` as runs go on. It should return quickly.
    pub fn on_event(mut self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.observer = Some(Arc::new(observer));
        self
    }

    /// Asks `approver` about each call with side effects. If it answers `None`, or there is no approver, the run
    /// parks for [`Agent::decide`]. An approver that follows a rule should not approve a call that is
    /// [interrupted](ToolCall::interrupted).
    pub fn on_approval<Fut>(mut self, approver: impl Fn(ToolCall) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Option<Decision>> + Send + 'static,
    {
        self.approver = Some(Arc::new(move |call| approver(call).boxed()));
        self
    }

    /// Checks the settings. The server is first contacted by the first run.
    ///
    /// # Errors
    /// [`Error::Invalid`], naming the setting or tool that is wrong.
    pub fn build(mut self) -> Result<Agent, Error> {
        let invalid = |text: String| Err(Error::Invalid(text));
        for (index, tool) in self.tools.iter().enumerate() {
            tool.spec.check_definition()?;
            if self.tools[..index].iter().any(|earlier| earlier.name() == tool.name()) {
                return invalid(format!(
                    "two tools are named {:?}; rename one, or give its server a prefix",
                    tool.name()
                ));
            }
        }
        self.settings.answer_schema =
            self.settings.answer_schema.map(schema::for_answer).transpose().map_err(Error::Invalid)?;
        let limits = &self.settings.limits;
        if limits.max_cost < Decimal::ZERO {
            return invalid("the cost limit cannot be negative".into());
        }
        if self.settings.temperature.is_some_and(|temperature| !(0.0..=f64::MAX).contains(&temperature)) {
            return invalid("the temperature must be a number of 0 or more".into());
        }
        if limits.max_reply_tokens == 0 || self.settings.keep_last == Some(0) {
            return invalid("a reply's tokens and the exchanges to keep must each be at least 1".into());
        }
        self.settings.tools = self.tools.iter().map(|tool| tool.spec.clone()).collect();
        let client = Client::new(&self.base_url, self.api_key.as_deref(), crate::USER_AGENT)
            .map_err(Error::Invalid)?;
        Ok(Agent(Arc::new(Inner {
            options: self,
            client,
            settings: Default::default(),
            quirks: Default::default(),
            unpriced: Default::default(),
        })))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Builder");
        fields.field("base_url", &self.base_url).field("settings", &self.settings).finish_non_exhaustive()
    }
}
