//! Runs and replies in words for people.

use std::fmt;

use pavio_client::text::excerpt;

use super::Run;
use super::step::{Call, Reading, Spend, Step};

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for entry in &self.entries {
            let line = match &entry.step {
                Step::Started(start) => format!("{} asks: {}", start.id, start.question),
                Step::Configured(settings) => {
                    let tools: Vec<_> = settings.tools.iter().map(|tool| tool.name.as_str()).collect();
                    format!("model {}, tools [{}]", settings.model, tools.join(", "))
                }
                Step::Requested { .. } => continue,
                Step::Refused { error } | Step::Lost { error } => error.clone(),
                Step::Replied { spend, reading } => format!("{spend}: {}", reading.in_full()),
                Step::Decided { call, approved: true, .. } => format!("{call} approved"),
                Step::Decided { call, approved: false, .. } => format!("{call} denied"),
                Step::Calling { call } => format!("{call} started"),
                Step::Interrupted { call } => format!("{call} was interrupted, and may have taken effect"),
                Step::Returned { call, output, .. } => {
                    format!("{call} {}: {}", if output.is_error { "failed" } else { "returned" }, output.text)
                }
                Step::Stopped { outcome, error: Some(error) } => format!("{outcome}: {error}"),
                Step::Stopped { outcome, error: None } => outcome.to_string(),
            };
            // Indenting keeps a tool's output from passing for a step.
            writeln!(f, "{}  {}", entry.at.strftime("%FT%TZ"), line.replace('\n', "\n    "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Spend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let about = if self.estimated { "about " } else { "" };
        write!(f, "{} ({about}{} in, {about}{} out", self.model, self.input_tokens, self.output_tokens)?;
        self.cost.map_or(Ok(()), |cost| write!(f, ", cost {cost}"))?;
        f.write_str(")")
    }
}

impl Reading {
    /// One short line.
    pub(crate) fn in_brief(&self) -> String {
        match self {
            Self::Calls { calls, .. } => {
                let call = |call: &Call| {
                    let note = if call.repeated {
                        " (repeated)"
                    } else {
                        call.rejected.as_ref().map_or("", |_| " (rejected)")
                    };
                    excerpt(&call.label(), 100) + note
                };
                calls.iter().map(call).collect::<Vec<_>>().join(", ")
            }
            Self::Answer { .. } => "answer".into(),
            Self::Handover { .. } => "hands over to the writer".into(),
            Self::Missing { .. } => "the writer lacks a fact".into(),
            Self::Fault { .. } => "malformed reply".into(),
            Self::Rewrite { .. } => "answer that needs correcting".into(),
            Self::Cut { .. } => "answer, cut short".into(),
            Self::Silent { .. } => "no answer".into(),
            Self::Summary { call, .. } => format!("summary of {call}"),
            Self::Recap { .. } => "summary of the conversation".into(),
        }
    }

    fn in_full(&self) -> String {
        let detail = match self {
            Self::Calls { calls, .. } => {
                let call = |call: &Call| match &call.rejected {
                    Some(reason) => format!("{} {} not made: {reason}", call.id, call.label()),
                    None => format!("{} {}", call.id, call.label()),
                };
                return calls.iter().map(call).collect::<Vec<_>>().join("\n");
            }
            Self::Answer { text } | Self::Cut { text, .. } => text.clone(),
            Self::Handover { said } | Self::Silent { said, .. } | Self::Missing { need: said } => {
                said.clone()
            }
            Self::Fault { said, feedback } | Self::Rewrite { said, feedback } => {
                format!("{said}\n{feedback}")
            }
            Self::Summary { text, .. } | Self::Recap { text } => {
                text.clone().unwrap_or_else(|| "unusable".into())
            }
        };
        if detail.is_empty() { self.in_brief() } else { format!("{}: {detail}", self.in_brief()) }
    }
}
