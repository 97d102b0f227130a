//! How many tokens a request has, for a model whose tokenizer is not here.

use serde_json::Value;

/// Typical of the hosted APIs' tokenizers, for prose and JSON.
const BYTES_PER_TOKEN: u64 = 4;
const TOKENS_PER_ATTACHMENT: u64 = 1500;
/// The most that any hosted model is known to charge for an image: gpt-4o-mini's 2,833 and eight tiles of 5,667.
const MAX_TOKENS_PER_ATTACHMENT: u64 = 48_169;
/// Of the instructions that a provider adds when there are tools or a schema. Anthropic's take up to 530.
const MAX_HIDDEN_TOKENS: u64 = 1000;
const IMAGE_TYPES: [&str; 3] = ["image", "image_url", "input_image"];
/// Parts whose cost grows with their pages or their seconds, which neither their bytes nor a URL show.
const UNBOUNDED_TYPES: [&str; 4] = ["file", "input_file", "input_audio", "document"];

pub fn estimate_tokens(num_bytes: usize) -> u64 {
    (num_bytes as u64).div_ceil(BYTES_PER_TOKEN)
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    /// As JSON, without its attachments.
    num_bytes: usize,
    num_attachments: u64,
    has_hidden_instructions: bool,
    /// Whether [`Self::most`] may be too little.
    pub is_unbounded: bool,
}

impl Size {
    pub fn of(body: &Value) -> Self {
        let has_hidden_instructions =
            ["tools", "output_config", "output_format"].iter().any(|it| !body[it].is_null());
        let (mut size, mut unread) = (Self { has_hidden_instructions, ..Self::default() }, vec![body]);
        while let Some(value) = unread.pop() {
            let is_any = |kinds: &[&str]| kinds.iter().any(|kind| value["type"] == *kind);
            let is_text = matches!(value["source"]["type"].as_str(), Some("text" | "content"));
            match value {
                Value::Object(_) if is_any(&IMAGE_TYPES) || is_any(&UNBOUNDED_TYPES) && !is_text => {
                    size.num_attachments += 1;
                    size.is_unbounded |= is_any(&UNBOUNDED_TYPES);
                }
                Value::Object(fields) => {
                    size.num_bytes += fields.keys().map(|key| key.len() + r#""":,"#.len()).sum::<usize>();
                    unread.extend(fields.values());
                }
                Value::Array(items) => {
                    size.num_bytes += items.len();
                    unread.extend(items);
                }
                Value::String(text) => size.num_bytes += text.len() + 2,
                other => size.num_bytes += other.to_string().len(),
            }
        }
        size
    }

    pub fn estimate(self) -> u64 {
        estimate_tokens(self.num_bytes) + TOKENS_PER_ATTACHMENT * self.num_attachments
    }

    /// No token has less than a byte.
    pub fn most(self) -> u64 {
        let hidden = if self.has_hidden_instructions { MAX_HIDDEN_TOKENS } else { 0 };
        self.num_bytes as u64 + hidden + MAX_TOKENS_PER_ATTACHMENT * self.num_attachments
    }
}
