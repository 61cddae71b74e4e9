//! Finding the image files of each class in a folder.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use tefra::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

use crate::kind::has_ending;
use crate::messages::{canonical, listed};
use crate::parallel;
use crate::split::Split;

const IMAGE_ENDINGS: [&str; 8] = ["png", "jpg", "jpeg", "jpe", "jfif", "webp", "bmp", "gif"];
/// Images that cannot be read. To pass over them as strays would train on part of the data.
const OTHER_IMAGE_ENDINGS: [&str; 10] = ["tif", "tiff", "heic", "heif", "avif", "jxl", "jp2", "ppm", "pgm", "dcm"];
/// Folders within a class. Only a loop of links goes deeper.
const MAX_DEPTH: usize = 16;
/// The first of these that has classes is held out.
const TEST_NAMES: [&str; 8] = ["val", "valid", "validation", "dev", "test", "testing", "eval", "evaluation"];
/// What the name of a part may end in, as in `trainset`.
const PART_ENDINGS: [&str; 5] = ["", "set", "data", "dataset", "images"];

/// What a folder's name says that it is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Train,
    /// With its place in the order of preference.
    Test(usize),
}

impl Role {
    /// That of a name which is nothing else, such as `Train`.
    fn of_word(word: &str) -> Option<Self> {
        let word = word.to_lowercase();
        let is_train = ["train", "training"].contains(&&word[..]);
        is_train.then_some(Self::Train).or_else(|| TEST_NAMES.iter().position(|name| *name == word).map(Self::Test))
    }

    /// That of some word in a name, such as `training_set`, `seg_test` or `TestData`. It may also be a class's name.
    fn within(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let mut words = name.split(|character: char| !character.is_alphabetic());
        words.find_map(|word| PART_ENDINGS.iter().find_map(|ending| Self::of_word(word.strip_suffix(ending)?)))
    }
}

/// An image file, and the name of its class.
pub type Labelled = (PathBuf, String);

/// The files of a folder, in an order that does not depend on the file system.
pub struct Listing {
    pub train: Vec<Labelled>,
    pub test: Vec<Labelled>,
    /// Whether the folder came in these two parts.
    pub is_divided: bool,
    pub notes: Vec<String>,
}

/// `classes` are those of a trained model.
pub fn list(root: &Path, split: Split, classes: Option<&[String]>) -> Result<Listing> {
    let mut lister = Lister::default();
    let (mut train, mut test, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    let (folders, files) = Lister::default().entries(root)?;
    let (train_folder, test_folders) = parts_among(&folders, split.is_format_1)?;
    if let Some(folder) = train_folder {
        train = lister.classes(&unwrapped(folder)?)?;
    }
    if train.is_empty() {
        if train_folder.is_some() && !test_folders.is_empty() {
            return Err(Error::invalid_file(root, "expected a folder for each class inside the train folder"));
        }
        // A `train` without folders of its own is a class, beside `car` and `plane`.
        lister = Lister::default();
        let parts = if split.is_format_1 { None } else { parts_within(root, &folders, classes)? };
        if let Some([train_name, test_name]) = parts {
            (train, test) =
                (lister.part_of_classes(&folders, &train_name)?, lister.part_of_classes(&folders, &test_name)?);
            notes.push(format!("of each class, only {train_name:?} is trained on, and {test_name:?} is held out"));
        } else {
            train = lister.classes(root)?;
        }
    } else {
        let mut unused = Vec::from_iter(folders.iter().filter(|&folder| Some(folder) != train_folder));
        for folder in test_folders {
            test = lister.classes(&unwrapped(folder)?)?;
            if !test.is_empty() {
                unused.retain(|&other| other != folder);
                break;
            }
        }
        if !unused.is_empty() {
            notes.push(format!("these folders are not used: {}", listed(unused.iter().map(|folder| name_of(folder)))));
        }
        lister.strays.extend(files);
    }
    if train.is_empty() {
        let expected =
            "a folder of images for each class, CIFAR's binary files, or IDX files such as train-images-idx3-ubyte";
        let has_images = lister.strays.iter().any(|file| has_ending(file, &IMAGE_ENDINGS));
        let found = if has_images { "images of no class" } else { "none" };
        return Err(Error::invalid_file(root, format_args!("expected {expected}, but there are {found}")));
    }
    let is_divided = !test.is_empty();
    if !is_divided {
        let mut classes = Vec::from_iter(train.iter().map(|(_, class)| class.clone()));
        classes.dedup();
        let label = |(_, class): &Labelled| classes.partition_point(|other| other < class);
        let parts = match split.is_format_1 {
            true => split.by_position(&Vec::from_iter(train.iter().map(label)))?,
            false => split.by_content(&digests(&train)?)?,
        };
        [train, test] = parts.map(|part| part.iter().map(|&item| train[item].clone()).collect());
        if !train.is_empty() {
            notes.push(format!("{} of {} images are held out", test.len(), train.len() + test.len()));
            let trained = BTreeSet::from_iter(train.iter().map(|(_, class)| class));
            classes.retain(|class| !trained.contains(class));
            notes.extend(
                (!classes.is_empty()).then(|| format!("every image of {} is held out; add more", listed(classes))),
            );
        }
    }
    for (paths, what) in [(lister.strays, "hidden, no image, or of no class"), (lister.empty, "a folder with no image")]
    {
        if !paths.is_empty() {
            let names = listed(paths.iter().map(|path| path.strip_prefix(root).unwrap_or(path)));
            notes.push(format!("passed over as {what}: {names}"));
        }
    }
    Ok(Listing { train, test, is_divided, notes })
}

/// A digest of each file's contents.
pub fn digests(files: &[Labelled]) -> Result<Vec<u64>> {
    let digest = |path: &Path| {
        let (mut file, mut hasher) = (BufReader::with_capacity(1 << 16, File::open(path)?), Xxh3::new());
        while let piece @ [_, ..] = file.fill_buf()? {
            hasher.update(piece);
            let length = piece.len();
            file.consume(length);
        }
        std::io::Result::Ok(hasher.digest())
    };
    parallel::try_map(files, |(path, _)| digest(path).map_err(|cause| Error::io(path, cause)))
}

/// The folder itself; or where an archive was unpacked into a folder of its own name, that inner one.
fn unwrapped(folder: &Path) -> Result<PathBuf> {
    match &Lister::default().entries(folder)?.0[..] {
        [only] if only.file_name() == folder.file_name() => Ok(only.clone()),
        _ => Ok(folder.into()),
    }
}

/// The names of the folders that each of these has. Of one folder, none.
fn common_names(folders: &[&PathBuf]) -> Result<BTreeSet<String>> {
    let mut common: Option<BTreeSet<String>> = None;
    for folder in folders.iter().filter(|_| folders.len() > 1) {
        let names =
            BTreeSet::from_iter(Lister::default().entries(&unwrapped(folder)?)?.0.iter().map(|inner| name_of(inner)));
        common = Some(common.map_or_else(|| names.clone(), |common| &common & &names));
    }
    Ok(common.unwrap_or_default())
}

/// The folder to train on, and those that might be held out, the likeliest first. A name that only contains such a word
/// counts where two parts have a class in common.
fn parts_among(folders: &[PathBuf], is_format_1: bool) -> Result<(Option<&PathBuf>, Vec<&PathBuf>)> {
    let by = |role_of: fn(&str) -> Option<Role>| {
        let mut parts = Vec::from_iter(folders.iter().filter_map(|folder| Some((role_of(&name_of(folder))?, folder))));
        parts.sort();
        let (trains, tests): (Vec<_>, Vec<_>) = parts.into_iter().partition(|(role, _)| *role == Role::Train);
        (trains.first().map(|&(_, folder)| folder), Vec::from_iter(tests.into_iter().map(|(_, folder)| folder)))
    };
    let (exact, (train, tests)) = (by(Role::of_word), by(Role::within));
    for &test in tests.iter().filter(|_| !is_format_1 && (exact.0.is_none() || exact.1.is_empty())) {
        if let Some(train) = exact.0.or(train)
            && !common_names(&[train, test])?.is_empty()
        {
            return Ok((Some(train), tests));
        }
    }
    Ok(exact)
}

/// For classes that each have a folder for each part, those folders' names. If they all have other folders in common,
/// either level might be the classes, and only a model's own can settle it.
fn parts_within(root: &Path, folders: &[PathBuf], classes: Option<&[String]>) -> Result<Option<[String; 2]>> {
    let common = common_names(&Vec::from_iter(folders))?;
    let mut parts = Vec::from_iter(common.iter().filter_map(|name| Some((Role::within(name)?, name))));
    parts.sort();
    if let [(Role::Train, train), (Role::Test(_), test), ..] = parts[..] {
        return Ok(Some([train.clone(), test.clone()]));
    }
    let are_known = classes.is_some_and(|classes| folders.iter().all(|folder| classes.contains(&name_of(folder))));
    if common.len() < 2 || are_known {
        return Ok(None);
    }
    let (outer, inner) = (listed(folders.iter().map(|folder| name_of(folder))), listed(common));
    let advice = "name two parts train and test, or put the images right in their class's folder";
    let cause = format!("the folders {outer} each hold {inner}, and either might be the classes; {advice}");
    Err(Error::invalid_file(root, cause))
}

fn name_of(path: &Path) -> String {
    canonical(&path.file_name().unwrap_or_default().to_string_lossy())
}

/// What has been passed over.
#[derive(Default)]
struct Lister {
    strays: Vec<PathBuf>,
    empty: Vec<PathBuf>,
}

impl Lister {
    /// The images in one folder of each class's folder.
    fn part_of_classes(&mut self, classes: &[PathBuf], part: &str) -> Result<Vec<Labelled>> {
        let mut labelled = Vec::new();
        for class in classes {
            let inner = Self::default().entries(&unwrapped(class)?)?.0;
            for folder in inner.iter().filter(|folder| name_of(folder) == part) {
                labelled.extend(self.images(folder, 0)?.into_iter().map(|image| (image, name_of(class))));
            }
        }
        Ok(labelled)
    }

    /// The images in each folder of a folder, in the order of the classes' names.
    fn classes(&mut self, parent: &Path) -> Result<Vec<Labelled>> {
        let (folders, files) = self.entries(parent)?;
        self.strays.extend(files);
        let mut labelled = Vec::new();
        for folder in folders {
            let images = self.images(&folder, 0)?;
            if images.is_empty() {
                self.empty.push(folder.clone());
            }
            labelled.extend(images.into_iter().map(|image| (image, name_of(&folder))));
        }
        Ok(labelled)
    }

    fn images(&mut self, folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
        if depth > MAX_DEPTH {
            return Err(Error::io(folder, format_args!("folders nest more than {MAX_DEPTH} deep; is a link a loop?")));
        }
        let (folders, files) = self.entries(folder)?;
        if let Some(file) = files.iter().find(|file| has_ending(file, &OTHER_IMAGE_ENDINGS)) {
            return Err(Error::invalid_file(file, "this format of image cannot be read; convert it to PNG or JPEG"));
        }
        let (mut images, strays): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| has_ending(file, &IMAGE_ENDINGS));
        self.strays.extend(strays);
        for folder in folders {
            images.extend(self.images(&folder, depth + 1)?);
        }
        Ok(images)
    }

    /// A folder's folders and files, by name, without what systems and archivers leave behind.
    fn entries(&mut self, folder: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        let paths = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<_> =
            paths.map_err(|cause| Error::io(folder, format_args!("cannot list this folder: {cause}")))?;
        paths.sort_by_cached_key(|path| (name_of(path), path.clone()));
        let is_hidden = |name: &str| name.starts_with('.') || ["__MACOSX", "@eaDir"].contains(&name);
        self.strays.extend(paths.extract_if(.., |path| is_hidden(&name_of(path))));
        Ok(paths.into_iter().partition(|path| path.is_dir()))
    }
}
