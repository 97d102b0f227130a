//! Whether a model's tokenizer, template and stop tokens agree, for `pavio check`.

use std::collections::BTreeSet;

use crate::prompt::{MARKER, Prompter, TurnEnd};
use crate::{Chat, TokenId, ToolFormat};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Fine,
    /// Served as it should be, but worth knowing.
    Note,
    /// The model would not be served as it was trained.
    Mismatch,
}

#[derive(Clone, Debug)]
pub struct Finding {
    /// `tokenizer`, `template`, `stop tokens` or `tools`.
    pub topic: &'static str,
    pub level: Level,
    pub text: String,
}

type Findings = Vec<(Level, String)>;

impl Chat {
    /// `num_embedding_rows` is how many tokens the weights know, with those that an adapter adds.
    pub fn check(&self, num_embedding_rows: usize) -> Vec<Finding> {
        let topics = [
            ("tokenizer", self.check_tokenizer(num_embedding_rows)),
            ("template", self.check_template()),
            ("stop tokens", self.check_stop_tokens()),
            ("tools", self.check_tools()),
        ];
        let label = |(topic, findings): (_, Findings)| {
            findings.into_iter().map(move |(level, text)| Finding { topic, level, text })
        };
        topics.into_iter().flat_map(label).collect()
    }

    fn name(&self, id: TokenId) -> String {
        format!("{} ({id})", String::from_utf8_lossy(self.token_bytes(id)).escape_debug())
    }

    fn check_tokenizer(&self, num_rows: usize) -> Findings {
        let size = self.vocab_size();
        let sample = self.prompter.as_ref().map_or("", Prompter::sample);
        let written = self.vocabulary.encode(sample, false).unwrap_or_default();
        let can_occur = |id: &TokenId| {
            !self.vocabulary.is_special(*id) || written.contains(id) || self.stop_tokens().contains(id)
        };
        let sizes = format!("{size} tokens, for an embedding of {num_rows}");
        let mut findings = vec![match (num_rows as TokenId..size as TokenId).find(can_occur) {
            Some(id) => (
                Level::Mismatch,
                format!(
                    "{sizes}, which has no row for {}; call resize_token_embeddings before training, and save the \
                     embedding with the result",
                    self.name(id)
                ),
            ),
            None if size > num_rows => (Level::Note, format!("{sizes}; the rest never occur in a chat")),
            None => (Level::Fine, sizes),
        }];
        findings.extend(self.vocabulary.misplaced(&self.files).map(|fault| (Level::Mismatch, fault)));
        findings
    }

    fn check_template(&self) -> Findings {
        let Some(prompter) = &self.prompter else {
            let text = "none, so only /v1/completions is served; --chat-template FILE gives one";
            return vec![(Level::Note, text.into())];
        };
        if let Some(fault) = prompter.fault() {
            return vec![(Level::Mismatch, fault.into())];
        }
        let mut findings = vec![(Level::Fine, "renders a conversation".into())];

        let is_token = |text: &str| self.vocabulary.added_tokens().any(|(token, _)| token == text);
        let markers = MARKER.find_iter(prompter.sample()).map(|marker| marker.as_str());
        let split: BTreeSet<_> = markers.filter(|marker| !is_token(marker)).collect();
        if !split.is_empty() {
            let text = format!(
                "writes {}, which the tokenizer splits like any text; that is right only if the model was trained so",
                Vec::from_iter(split).join(", ")
            );
            findings.push((Level::Note, text));
        }

        let prompt = self.vocabulary.encode(prompter.sample(), false).unwrap_or_default();
        let added = self.vocabulary.encode("", true).unwrap_or_default();
        let named = self.files.named_tokens.get("bos_token").and_then(|text| text.as_str());
        match named.and_then(|text| self.vocabulary.id(text)) {
            Some(bos) if prompt.starts_with(&[bos, bos]) => {
                findings.push((Level::Mismatch, format!("begins with {} twice; remove one", self.name(bos))));
            }
            Some(bos) if added.first() == Some(&bos) && prompt.first() != Some(&bos) => {
                let text = format!(
                    "does not begin with {}, which the tokenizer adds to raw text; chats get none, as in \
                     apply_chat_template, so add {{{{ bos_token }}}} if the training texts had it",
                    self.name(bos)
                );
                findings.push((Level::Note, text));
            }
            _ => {}
        }
        findings
    }

    fn check_stop_tokens(&self) -> Findings {
        let turn_end =
            self.prompter.as_ref().filter(|prompter| prompter.fault().is_none()).map(Prompter::turn_end);
        let eos_token = self.files.named_tokens.get("eos_token").and_then(|text| text.as_str());
        let sources = |id: TokenId| {
            let listed = self.files.eos_ids.iter().filter(|(listed, _)| *listed == id).map(|&(_, file)| file);
            let tokenizer = eos_token.and_then(|text| self.vocabulary.id(text)) == Some(id);
            let template = turn_end == Some(&TurnEnd::Token(id));
            let of_format = self.tool_format().map_or(&[][..], |format| format.syntax().stop_tokens);
            let format = of_format.iter().any(|text| self.vocabulary.id(text) == Some(id));
            let others = [
                tokenizer.then_some("the tokenizer"),
                template.then_some("the template"),
                format.then_some("the tool format"),
            ];
            let mut sources: Vec<_> = listed.chain(others.into_iter().flatten()).collect();
            sources.dedup();
            sources
        };
        let describe = |&id: &TokenId| format!("{} from {}", self.name(id), sources(id).join(", "));
        let mut findings: Findings =
            self.stop_tokens().iter().map(|id| (Level::Fine, describe(id))).collect();
        if findings.is_empty() {
            let text = "none, so no reply would end; set eos_token_id in generation_config.json";
            findings.push((Level::Mismatch, text.into()));
        }
        for (id, file) in self.files.eos_ids.iter().filter(|(id, _)| *id as usize >= self.vocab_size()) {
            let text = format!("{file} ends replies with token {id}, which the tokenizer does not have");
            findings.push((Level::Mismatch, text));
        }
        findings.extend(match turn_end {
            Some(&TurnEnd::Token(id)) if sources(id).len() == 1 => Some((
                Level::Note,
                format!(
                    "no configuration lists {}; Pavio stops on it, but transformers would not",
                    self.name(id)
                ),
            )),
            Some(TurnEnd::Text(marker)) => Some((
                Level::Mismatch,
                format!(
                    "the template ends a turn with {marker}, which is not a token of this tokenizer; use the \
                     template and the tokenizer that the model was trained with"
                ),
            )),
            Some(TurnEnd::Unmarked) => Some((
                Level::Note,
                "the template writes no token after a reply, so a model trained with it may not stop".into(),
            )),
            _ => None,
        });
        findings
    }

    fn check_tools(&self) -> Findings {
        Vec::from_iter(self.tool_format().map(|format| match format {
            ToolFormat::Generic => {
                let text = "generic format, under a prompt of Pavio's own; --tool-format names another";
                (Level::Fine, text.into())
            }
            _ => (Level::Fine, format!("{format} format")),
        }))
    }
}
