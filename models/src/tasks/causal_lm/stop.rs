//! Ending a text at a stop string, which may arrive in pieces.

/// Passes a text on, but for what may be the start of a stop string.
#[derive(Default)]
pub struct StopFilter {
    held: String,
}

impl StopFilter {
    /// The text that is now certain, and whether a stop string follows it.
    pub fn push(&mut self, piece: &str, stops: &[String]) -> (String, bool) {
        self.held += piece;
        if let Some(at) = stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            return (std::mem::take(&mut self.held)[..at].into(), true);
        }
        let may_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), false)
    }

    /// What was held back, once nothing more will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_false_start_is_passed_on_and_the_earliest_stop_is_not() {
        let (stops, mut filter) = (["éb!".into(), "!".into()], StopFilter::default());
        let passed = ["aé", "b", "?é", "b! c"].map(|piece| filter.push(piece, &stops));
        assert_eq!(
            passed,
            [("a", false), ("", false), ("éb?", false), ("", true)].map(|(text, stops)| (text.into(), stops))
        );
    }
}
