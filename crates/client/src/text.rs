//! Text for messages: cut to a length, or made from an error.

/// The first `max_chars` characters of `text`.
pub fn head(text: &str, max_chars: usize) -> &str {
    text.char_indices().nth(max_chars).map_or(text, |(end, _)| &text[..end])
}

/// `text` on one line, with an ellipsis in place of what passes `max_chars`.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let kept = head(text, max_chars);
    let line = kept.split_whitespace().collect::<Vec<_>>().join(" ");
    if kept.len() < text.len() { line + "…" } else { line }
}

/// An error with its causes: libraries often keep the useful part, such as "connection refused", at the bottom.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
