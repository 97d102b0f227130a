//! Bounds on what a request controls, beside those that `pavio-chat` sets on messages, tools and schemas.
//! docs/switching.md states them for users.

use std::time::Duration;

const MIB: usize = 1 << 20;

pub const MAX_BODY_BYTES: usize = 8 * MIB;
/// From the end of a request's headers to the end of its body.
pub const MAX_BODY_TIME: Duration = Duration::from_secs(50);
/// In a body, and in a stored conversation. Keys count too, but token ids do not.
pub const MAX_JSON_VALUES: usize = 1 << 18;
/// Of the `metadata` of a response, a conversation or a batch, as JSON.
pub const MAX_METADATA_BYTES: usize = 64 << 10;
/// Of one Responses request.
pub const MAX_INPUT_ITEMS: usize = 16_384;
/// `n` times the number of prompts.
pub const MAX_CHOICES: usize = 128;
pub const MAX_TOP_LOGPROBS: usize = 20;
pub const MAX_LOGIT_BIASES: usize = 1024;
pub const MAX_STOP_TOKENS: usize = 256;
/// In a body.
pub const MAX_TOKEN_IDS: usize = 1 << 20;
/// Texts to embed, or documents to rerank.
pub const MAX_ENCODER_INPUTS: usize = 2048;
/// Of one of those. Encoders read a few thousand tokens at most.
pub const MAX_ENCODER_INPUT_BYTES: usize = 128 << 10;
/// Of the header that names an agent's run.
pub const MAX_RUN_ID_BYTES: usize = 64;
/// Of one request, with those of the stored responses that it builds on.
pub const MAX_SUBJECTS: usize = 256;
/// In one page of the audit trail.
pub const MAX_LISTED_RECORDS: u32 = 1000;
/// Loaded at once.
pub const MAX_ADAPTERS: usize = 256;
/// Running at once on a server. Further requests go without.
pub const MAX_SHADOWS: usize = 16;
/// In one comparison.
pub const MAX_COMPARED_REQUESTS: usize = 100_000;
pub const MAX_COMPARED_FILE_BYTES: usize = 64 * MIB;

/// Of one image that is uploaded or fetched, and of all in a request.
pub const MAX_IMAGE_BYTES: usize = 20 * MIB;
pub const MAX_IMAGES_BYTES: usize = 64 * MIB;
/// For all of a request's images.
pub const MAX_FETCH_TIME: Duration = Duration::from_secs(30);
pub const MAX_FILE_BYTES: usize = 200 * MIB;
pub const MAX_FILE_NAME_BYTES: usize = 512;
/// For a whole upload. It may pause for [`MAX_BODY_TIME`].
pub const MAX_UPLOAD_TIME: Duration = Duration::from_secs(1800);
/// A key's files, and apart from those its batches.
pub const MAX_OBJECTS_PER_KEY: usize = 10_000;
pub const MAX_BATCH_LINES: i64 = 50_000;
pub const MAX_UNFINISHED_BATCHES_PER_KEY: usize = 1000;

/// What `/tokenize` counts of a text that is longer than the context.
pub const MAX_COUNTED_TOKENS: usize = 1 << 18;

/// A key's shares of the pools of memory.
pub const RECEIVING_BYTES_PER_KEY: usize = 32 * MIB;
pub const PREPARING_BYTES_PER_KEY: usize = 256 * MIB;
pub const RECALLING_BYTES_PER_KEY: usize = 64 * MIB;
pub const KEPT_BYTES_PER_KEY: usize = 256 * MIB;
