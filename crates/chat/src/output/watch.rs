//! Watching a stream of text for markers that may be cut across tokens.

/// Holds back text for as long as it could be the start of a marker.
#[derive(Default)]
pub(super) struct Watch {
    held: String,
}

impl Watch {
    /// Gives the text that proved to be no marker, and the marker that `c` finished, if any.
    pub fn push<'m>(&mut self, c: char, markers: &'m [impl AsRef<str>]) -> (String, Option<&'m str>) {
        self.held.push(c);
        let markers = || markers.iter().map(AsRef::as_ref);
        if let Some(marker) =
            markers().filter(|marker| self.held.ends_with(marker)).max_by_key(|marker| marker.len())
        {
            self.held.truncate(self.held.len() - marker.len());
            return (self.flush(), Some(marker));
        }
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let kept_from = starts.find(|&at| markers().any(|marker| marker.starts_with(&self.held[at..])));
        (self.held.drain(..kept_from.unwrap_or(self.held.len())).collect(), None)
    }

    pub fn held(&self) -> &str {
        &self.held
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
