//! Refuses a prompt that is far past the context without tokenizing all of it. A tokenizer takes hundreds of bytes of
//! memory for each byte of text that it is given at once.

use crate::{Overflow, RequestError, TokenId};

/// A prompt with no more than this left to read is read to its end, so that its refusal has the exact count.
const PIECE_BYTES: usize = 64 << 10;
/// Far more than the tokens that cutting a text in mid-word can add.
const TOKENS_PER_CUT: usize = 64;

/// Counts `text` piece by piece, from `num_tokens` on, and fails once the count has passed `max_context`.
pub(crate) fn refuse(
    mut text: &str,
    mut num_tokens: usize,
    max_context: usize,
    param: &str,
    encode: impl Fn(&str) -> Result<Vec<TokenId>, RequestError>,
) -> Result<(), RequestError> {
    // No token is shorter than a byte.
    while text.len() > PIECE_BYTES && num_tokens + text.len() > max_context {
        let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
        (text, num_tokens) = (rest, num_tokens + encode(piece)?.len().saturating_sub(TOKENS_PER_CUT));
        if num_tokens > max_context {
            return Err(RequestError::too_long(param, Overflow { max_context, num_tokens, is_whole: false }));
        }
    }
    Ok(())
}
