//! How many tokens a request has, for a model whose tokenizer is not here.

use serde_json::Value;

/// Typical of the hosted APIs' tokenizers, for prose and JSON.
const BYTES_PER_TOKEN: u64 = 4;
const TOKENS_PER_ATTACHMENT: u64 = 1500;
/// The most that any hosted model is known to charge for an image: gpt-4o-mini's 2,833 and eight tiles of 5,667.
const MAX_TOKENS_PER_ATTACHMENT: u64 = 48_169;
/// Of the instructions that a provider adds when there are tools or a schema. Anthropic's take up to 530.
const MAX_HIDDEN_TOKENS: u64 = 1000;
const IMAGE_TYPES: [&str; 4] = ["image", "image_url", "input_image", "computer_screenshot"];
/// In the type of a part whose cost grows with its pages or its seconds, which neither its bytes nor a URL show.
const UNBOUNDED_MEDIA: [&str; 5] = ["file", "document", "audio", "video", "container"];
/// The fields of an attachment that hold its bytes or its address.
const PAYLOADS: [&str; 6] = ["image_url", "source", "file", "file_data", "input_audio", "video_url"];

/// Where a value lies in a body, which decides whether its `type` means anything.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Body,
    Turns,
    Turn,
    Parts,
    Part,
    /// Such as a schema, or a call's arguments.
    Data,
}

impl Place {
    fn of_field(self, key: &str) -> Self {
        match (self, key) {
            (Self::Body, "messages" | "input") => Self::Turns,
            (Self::Turn | Self::Part, "content" | "output") => Self::Parts,
            (Self::Part, "source") => Self::Turn,
            _ => Self::Data,
        }
    }

    fn of_item(self) -> Self {
        match self {
            Self::Turns => Self::Turn,
            Self::Parts => Self::Part,
            _ => Self::Data,
        }
    }
}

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
        let (mut size, mut unread) =
            (Self { has_hidden_instructions, ..Self::default() }, vec![(Place::Body, body)]);
        while let Some((place, value)) = unread.pop() {
            match value {
                Value::Object(fields) => {
                    let is_attachment =
                        matches!(place, Place::Part | Place::Parts) && size.add_if_attachment(value);
                    let counted =
                        fields.iter().filter(|(key, _)| !(is_attachment && PAYLOADS.contains(&key.as_str())));
                    for (key, field) in counted {
                        size.num_bytes += key.len() + r#""":,"#.len();
                        unread.push((place.of_field(key), field));
                    }
                }
                Value::Array(items) => {
                    size.num_bytes += items.len();
                    unread.extend(items.iter().map(|item| (place.of_item(), item)));
                }
                Value::String(text) => size.num_bytes += text.len() + 2,
                other => size.num_bytes += other.to_string().len(),
            }
        }
        size
    }

    fn add_if_attachment(&mut self, part: &Value) -> bool {
        let kind = part["type"].as_str().unwrap_or_default();
        let is_text = matches!(part["source"]["type"].as_str(), Some("text" | "content"));
        let is_unbounded = !is_text && UNBOUNDED_MEDIA.iter().any(|medium| kind.contains(medium));
        let is_attachment = is_unbounded || IMAGE_TYPES.contains(&kind);
        self.is_unbounded |= is_unbounded;
        self.num_attachments += u64::from(is_attachment);
        is_attachment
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
