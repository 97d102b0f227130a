//! Cutting text to a length.

/// The first `max_chars` characters of `text`.
pub(crate) fn head(text: &str, max_chars: usize) -> &str {
    text.char_indices().nth(max_chars).map_or(text, |(end, _)| &text[..end])
}

/// `text` on one line, with an ellipsis in place of what passes `max_chars`.
pub(crate) fn excerpt(text: &str, max_chars: usize) -> String {
    let kept = head(text, max_chars);
    let line = kept.split_whitespace().collect::<Vec<_>>().join(" ");
    if kept.len() < text.len() { line + "…" } else { line }
}
