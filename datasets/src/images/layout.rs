//! Telling the folders of a dataset's parts from those of its classes, by their names.

/// The first of these that has classes is held out.
const TEST_NAMES: [&str; 8] = ["val", "valid", "validation", "dev", "test", "testing", "eval", "evaluation"];
/// What the name of a part may end in, as in `trainset`.
const ENDINGS: [&str; 5] = ["", "set", "data", "dataset", "images"];

/// What a folder's name says that it is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Train,
    /// With its place in the order of preference.
    Test(usize),
}

impl Role {
    /// That of a name which is nothing else, such as `Train`.
    pub fn of_word(word: &str) -> Option<Self> {
        let word = word.to_lowercase();
        let is_train = ["train", "training"].contains(&&word[..]);
        is_train.then_some(Self::Train).or_else(|| TEST_NAMES.iter().position(|name| *name == word).map(Self::Test))
    }

    /// That of some word in a name, such as `training_set`, `seg_test` or `TestData`. It may also be a class's name.
    pub fn within(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let mut words = name.split(|character: char| !character.is_alphabetic());
        words.find_map(|word| ENDINGS.iter().find_map(|ending| Self::of_word(word.strip_suffix(ending)?)))
    }
}
