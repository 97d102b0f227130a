//! Bounds on what a request controls, beside those that `pavio-chat` sets on messages, tools and schemas.
//! docs/switching.md states them for users.

const MIB: usize = 1 << 20;

pub const MAX_BODY_BYTES: usize = 8 * MIB;
/// Of one Responses request.
pub const MAX_INPUT_ITEMS: usize = 16_384;
/// `n` times the number of prompts.
pub const MAX_CHOICES: usize = 128;
pub const MAX_TOP_LOGPROBS: usize = 20;
pub const MAX_LOGIT_BIASES: usize = 1024;
pub const MAX_DETOKENIZED_TOKENS: usize = 1 << 20;
pub const MAX_EMBEDDING_INPUTS: usize = 2048;
/// Of one text to embed. Encoders read a few thousand tokens at most.
pub const MAX_EMBEDDING_INPUT_BYTES: usize = 128 << 10;
/// Of the header that names an agent's run.
pub const MAX_RUN_ID_BYTES: usize = 64;
/// Of one request, with those of the stored responses that it builds on.
pub const MAX_SUBJECTS: usize = 256;
/// In one page of the audit trail.
pub const MAX_LISTED_RECORDS: u32 = 1000;
/// Loaded at once.
pub const MAX_ADAPTERS: usize = 256;
pub const MAX_ADAPTER_NAME_BYTES: usize = 128;

/// What `/tokenize` counts of a text that is longer than the context.
pub const MAX_COUNTED_TOKENS: usize = 1 << 18;
