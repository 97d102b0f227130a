//! A model that says what a file tells it to. Only the weights are missing: its tokenizer, template, grammars, scheduler
//! and prefix cache are the real ones. docs/models.md describes the file.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Tensor};
use pavio_chat::Chat;
use pavio_engine::{Adapter, Member, Model, TokenId};
use pavio_kernels::{Array, Backend, DeviceChoice, Runner, StagedBatch, StateChange, StepLimits};
use pavio_model::{AdapterWeights, CacheLayout, ModelConfig, ModelError};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::LoadError;

/// What the audit trail has in place of a number format.
pub const PRECISION: &str = "scripted";
pub const NO_ADAPTERS: &str = "a script has no weights for an adapter to change; leave out --script";

/// The scripted token's logit is 0, and each lesser choice lies this much below the last. No temperature or bias that a
/// request may give bridges it.
const LOGIT_GAP: f32 = 1000.0;
/// Where a grammar forbids both the scripted token and a stop token, these end its JSON soonest, the first one best.
const CLOSERS: [&str; 4] = ["\"", "}", "]", ","];
const MAX_TOKEN_MS: u64 = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Rule {
    /// A text in the prompt. Without one, the rule is for the prompts that no other is for.
    when: Option<String>,
    #[serde(default)]
    say: String,
    /// How long each token takes.
    #[serde(default)]
    token_ms: u64,
    /// Fails as a device does, with this message.
    fail: Option<String>,
    /// The tokens of `say`, each with the offset of its first byte.
    #[serde(skip)]
    tokens: Vec<(usize, TokenId)>,
}

pub struct Script {
    rules: Vec<Rule>,
    pub fingerprint: String,
}

impl Script {
    pub fn read(path: &Path, chat: &Chat) -> Result<Self, LoadError> {
        let invalid = |cause: &dyn std::fmt::Display| {
            LoadError::Invalid(format!(
                r#"{cause}; a script is a JSON file such as [{{"when": "Hi", "say": "Hello"}}]"#
            ))
        };
        let text = std::fs::read_to_string(path).map_err(|error| invalid(&error))?;
        let mut rules: Vec<Rule> =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| invalid(&error))?;
        for rule in &mut rules {
            if rule.token_ms > MAX_TOKEN_MS {
                return Err(LoadError::Invalid(format!("token_ms may be {MAX_TOKEN_MS} at most")));
            }
            let mut offset = 0;
            for token in chat.encode(&rule.say, false).map_err(|error| invalid(&error))? {
                rule.tokens.push((offset, token));
                offset += chat.token_bytes(token).len();
            }
        }
        Ok(Self { rules, fingerprint: hex::encode(Sha256::digest(text)) })
    }

    /// The rule whose text ends last in the prompt, so that a conversation's newest turn decides. Of two, the first.
    fn rule_for(&self, prompt: &str) -> Option<&Rule> {
        let end = |rule: &Rule| match &rule.when {
            Some(text) => prompt.rfind(text).map(|start| start + text.len()),
            None => Some(0),
        };
        let matches = self.rules.iter().rev().filter_map(|rule| Some((end(rule)?, rule)));
        matches.max_by_key(|(end, _)| *end).map(|(_, rule)| rule)
    }
}

pub struct ScriptedModel {
    script: Script,
    chat: Arc<Chat>,
    pub backend: Backend,
    /// A row of logits, but for its scripted token.
    fallback: Vec<f32>,
    cache_layout: CacheLayout,
}

impl ScriptedModel {
    pub fn new(script: Script, chat: Arc<Chat>, config: &ModelConfig) -> Result<Self, LoadError> {
        let backend = Backend::open(DeviceChoice::Cpu, Some(1))?;
        let closers = CLOSERS.map(|text| {
            (0..chat.vocab_size() as TokenId).find(|&id| chat.token_bytes(id) == text.as_bytes())
        });
        let preferred = [chat.stop_tokens().first().copied()].into_iter().chain(closers);
        let mut fallback = vec![-LOGIT_GAP * (CLOSERS.len() + 2) as f32; config.vocab_size];
        for (token, rank) in preferred.zip(1u8..) {
            if let Some(logit) = token.and_then(|token| fallback.get_mut(token as usize)) {
                *logit = -LOGIT_GAP * f32::from(rank);
            }
        }
        Ok(Self { script, chat, backend, fallback, cache_layout: config.cache.clone() })
    }

    fn bytes(&self, tokens: &[TokenId]) -> Vec<u8> {
        tokens.iter().flat_map(|&token| self.chat.token_bytes(token)).copied().collect()
    }

    /// What follows `generated`. After its end the reply starts again, for a request that ignores stop tokens.
    fn next_token(&self, rule: Option<&Rule>, generated: &[TokenId]) -> Option<TokenId> {
        let stop_tokens = self.chat.stop_tokens();
        let said = generated.rsplit(|token| stop_tokens.contains(token)).next().unwrap_or_default();
        // By bytes, since a grammar may have forced the same text in other tokens.
        let offset = self.bytes(said).len();
        let next =
            rule.and_then(|rule| match rule.tokens.binary_search_by_key(&offset, |(start, _)| *start) {
                Ok(index) => Some(rule.tokens[index].1),
                Err(_) => self.chat.encode(rule.say.get(offset..)?, false).ok()?.first().copied(),
            });
        next.or(stop_tokens.first().copied())
    }

    /// Each row is certain of one token. In a prompt, that is the prompt's own next.
    fn write_logits(&self, member: &Member, rule: Option<&Rule>, logits: &mut [f32]) {
        let tokens = [member.tokens, member.draft].concat();
        for (row, position) in member.logit_rows.clone().zip(member.end + 1 - member.logit_rows.len()..) {
            let token = match position < member.num_prompt_tokens {
                true => Some(tokens[position]),
                false => self.next_token(rule, &tokens[member.num_prompt_tokens..position]),
            };
            if let Some(token) = token.map(|token| token as usize).filter(|&token| token < self.vocab_size())
            {
                logits[row * self.vocab_size() + token] = 0.0;
            }
        }
    }
}

impl Model for ScriptedModel {
    fn vocab_size(&self) -> usize {
        self.fallback.len()
    }

    fn cache_layout(&self) -> &CacheLayout {
        &self.cache_layout
    }

    fn warm_up(&mut self, limits: StepLimits) -> candle_core::Result<Runner> {
        Runner::with_caches(&self.backend, limits, self.cache_layout.caches())
    }

    fn forward(&mut self, _: &StagedBatch, members: &[Member]) -> candle_core::Result<Option<Array>> {
        let num_rows: usize = members.iter().map(|member| member.logit_rows.len()).sum();
        let (mut logits, mut step_ms) = (self.fallback.repeat(num_rows), 0);
        for member in members {
            let prompt = self.bytes(&member.tokens[..member.num_prompt_tokens]);
            let rule = self.script.rule_for(&String::from_utf8_lossy(&prompt));
            if let Some(message) = rule.and_then(|rule| rule.fail.as_ref()) {
                return Err(candle_core::Error::Msg(message.clone()));
            }
            let num_tokens = member.logit_rows.len().max(1) as u64;
            step_ms = step_ms.max(num_tokens * rule.map_or(0, |rule| rule.token_ms));
            self.write_logits(member, rule, &mut logits);
        }
        std::thread::sleep(Duration::from_millis(step_ms));
        let logits =
            (num_rows > 0).then(|| Tensor::from_vec(logits, (num_rows, self.vocab_size()), &Device::Cpu));
        Ok(logits.transpose()?.map(Array::from))
    }

    /// It keeps nothing in its blocks.
    fn move_blocks(&mut self, _: &[pavio_kernels::BlockMove]) -> candle_core::Result<()> {
        Ok(())
    }

    fn wipe(&mut self, _: &[u32]) -> candle_core::Result<()> {
        Ok(())
    }

    /// Nor in its states.
    fn change_state(&mut self, _: StateChange) -> candle_core::Result<()> {
        Ok(())
    }

    fn load_adapter(&mut self, _: AdapterWeights, _: &mut Runner) -> Result<Adapter, ModelError> {
        Err(ModelError::Unsupported(NO_ADAPTERS.into()))
    }
}
