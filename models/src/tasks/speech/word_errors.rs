//! The parts of a word error rate.

/// In lower case, and without punctuation.
pub fn words(text: &str) -> Vec<String> {
    let bare = |word: &str| word.trim_matches(|character: char| !character.is_alphanumeric()).to_lowercase();
    text.split_whitespace().map(bare).filter(|word| !word.is_empty()).collect()
}

/// The fewest words to replace, add or take out, to make one text of the other.
pub fn edit_distance(one: &[String], other: &[String]) -> usize {
    let mut distances = Vec::from_iter(0..=other.len());
    for (done, word) in one.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut distances[0], done + 1);
        for (at, candidate) in other.iter().enumerate() {
            let least = (diagonal + usize::from(word != candidate)).min(distances[at].min(distances[at + 1]) + 1);
            diagonal = std::mem::replace(&mut distances[at + 1], least);
        }
    }
    distances[other.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_replaced_added_or_missing_word_is_one_error() {
        let errors = |one, other| edit_distance(&words(one), &words(other));
        assert_eq!(errors("Ask not - what?", "ask, not what"), 0);
        assert_eq!(errors("a b c d", "x a b d e"), 3);
        assert_eq!(errors("a b c", "a x c"), 1);
        assert_eq!((errors("", "a b"), errors("a b", "")), (2, 2));
    }
}
