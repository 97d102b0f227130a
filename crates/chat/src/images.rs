//! Where a conversation's images stand in its prompt.
//!
//! While a prompt is made, each is a private-use character in its message's text, so every rewrite of the history moves it
//! along. A user's images go through the template as parts. The others, for which few templates have a place, stay
//! characters until the end.

use serde_json::{Value, json};

use crate::guard::{FIRST_IMAGE_MARK, Guard};
use crate::{Conversation, Message, RequestError, Role};

pub const MAX_IMAGES: usize = 100;

fn mark(index: usize) -> char {
    char::from_u32(FIRST_IMAGE_MARK + index as u32).expect("it is a private-use character")
}

fn index_of(character: char) -> Option<usize> {
    Some((character as u32).wrapping_sub(FIRST_IMAGE_MARK) as usize).filter(|&index| index < MAX_IMAGES)
}

/// A message's text, guarded, with a mark for each image. `num_earlier` counts those of the messages before.
pub(crate) fn marked_text(message: &Message, num_earlier: usize, guard: &Guard) -> String {
    let (mut text, mut start) = (String::new(), 0);
    for (index, image) in (num_earlier..).zip(&message.images) {
        text += &guard.text(&message.content[start..image.offset]);
        text.push(mark(index));
        start = image.offset;
    }
    text + &guard.text(&message.content[start..])
}

fn shown_as_parts(message: &Message) -> impl Iterator<Item = usize> {
    let text = if message.role == Role::User { &*message.content } else { "" };
    text.chars().filter_map(index_of)
}

/// A marked message's `content`, for the template.
pub(crate) fn content(message: &Message) -> Value {
    if shown_as_parts(message).next().is_none() {
        return message.content.as_str().into();
    }
    let mut parts = Vec::new();
    for (number, text) in message.content.split(|character| index_of(character).is_some()).enumerate() {
        parts.extend((number > 0).then(|| json!({"type": "image"})));
        parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
    }
    parts.into()
}

/// Puts each image's own text into what the template made of the marked `messages`. It also gives the images in the
/// order in which the prompt has them.
pub(crate) fn expand(
    rendered: String,
    messages: &[Message],
    request: &Conversation,
) -> Result<(String, Vec<usize>), RequestError> {
    let images = Vec::from_iter(request.images());
    if images.is_empty() {
        return Ok((rendered, Vec::new()));
    }
    let as_parts = Vec::from_iter(messages.iter().flat_map(shown_as_parts));
    let pieces = Vec::from_iter(rendered.split(images[0].marker));
    let (mut text, mut order) = (String::new(), Vec::new());
    let marks = as_parts.iter().map(|&index| Some(mark(index))).chain([None]);
    for character in pieces.iter().zip(marks).flat_map(|(piece, mark)| piece.chars().chain(mark)) {
        match index_of(character).filter(|&index| index < images.len()) {
            Some(index) => {
                text += &images[index].text;
                order.push(index);
            }
            None => text.push(character),
        }
    }
    if pieces.len() != as_parts.len() + 1 || order.len() != images.len() {
        let message = "the model's chat template does not show each of these images once; pass its own with --chat-template";
        return Err(RequestError::new("chat_template_error", "messages", message));
    }
    Ok((text, order))
}
