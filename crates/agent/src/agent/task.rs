use serde_json::Value;

use crate::Run;
use crate::run::memory::Memory;

/// A question, with who it is about and what came before it. A plain string converts into one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Task {
    pub(super) question: String,
    pub(super) id: Option<String>,
    pub(super) subject: Option<String>,
    pub(super) session: Option<String>,
    pub(super) memory: Memory,
    pub(super) metadata: Value,
}

impl Task {
    /// A task with nothing but its question.
    pub fn new(question: impl Into<String>) -> Self {
        Self { question: question.into(), ..Self::default() }
    }

    /// The run's id: up to 64 ASCII letters, digits, `_` and `-`. If the agent's store has a run by this id, that
    /// run is resumed, so a job that is delivered twice is done once.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// The person whom the run is about. Requests carry it as `user`, and
    /// [`Store::erase_subject`](crate::Store::erase_subject) erases by it.
    pub fn subject(mut self, subject: impl Into<String>) -> Self {
        self.subject = Some(subject.into());
        self
    }

    /// Remembers questions and answers under `key`, in the agent's store. Past 12 messages the older ones are
    /// summarised in at most 10 lines, at this run's cost, and the last 6 stay whole.
    pub fn session(mut self, key: impl Into<String>) -> Self {
        self.session = Some(key.into());
        self
    }

    /// Continues the conversation of `previous`, as a session does but with no store.
    pub fn after(mut self, previous: &Run) -> Self {
        self.memory = previous.start.memory.clone();
        previous.teach(&mut self.memory);
        self.subject = self.subject.or_else(|| previous.start.subject.clone());
        self
    }

    /// Anything of your own to keep with the run. The model never sees it.
    pub fn metadata(mut self, metadata: Value) -> Self {
        self.metadata = metadata;
        self
    }
}

impl<S: Into<String>> From<S> for Task {
    fn from(question: S) -> Self {
        Self::new(question)
    }
}
