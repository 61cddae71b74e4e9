//! Fashion-MNIST: the part that is built in, and the whole.

use std::path::Path;

use tefra::Result;

use crate::idx::{IdxArray, USUAL_NAMES, assemble};
use crate::published::{Published, Sources, cache_folder, download};
use crate::{Images, Splits};

const CLASS_NAMES: [&str; 10] =
    ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"];

static MINI: [&[u8]; 4] = [
    include_bytes!("../data/fashion-mini/train-images-idx3-ubyte.gz"),
    include_bytes!("../data/fashion-mini/train-labels-idx1-ubyte.gz"),
    include_bytes!("../data/fashion-mini/t10k-images-idx3-ubyte.gz"),
    include_bytes!("../data/fashion-mini/t10k-labels-idx1-ubyte.gz"),
];

/// The unpacked size and SHA-256 of each of the full set's files.
const FULL: [(usize, &str); 4] = [
    (47_040_016, "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"),
    (60_008, "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
    (7_840_016, "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"),
    (10_008, "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
];

pub const DEBIAN_FOLDER: &str = "/usr/share/datasets/fashion-mnist";
const URL: &str = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com";

/// [Fashion-MNIST](https://github.com/zalandoresearch/fashion-mnist): grey 28 x 28 images of clothes, in ten classes.
///
/// It is by Han Xiao, Kashif Rasul and Roland Vollgraf; copyright 2017 Zalando SE, under the MIT licence. Images are
/// normalized by the training set's mean and deviation, about 0.286 and 0.353.
#[derive(Debug)]
#[non_exhaustive]
pub struct FashionMnist;

impl FashionMnist {
    /// The first 6,000 training and 1,000 test images, which are built into this crate.
    pub fn mini() -> Splits<Images> {
        from_files(|place| Ok(MINI[place])).expect("the embedded files are a valid IDX set")
    }

    /// All 60,000 training and 10,000 test images, checked against their checksums.
    ///
    /// They come from Debian's package `dataset-fashion-mnist`, or from `datasets/fashion-mnist` in Tefra's cache
    /// (`TEFRA_CACHE_DIR`). Failing both, with the Cargo feature `download`, 31 MB are downloaded to the cache.
    pub fn full() -> Result<Splits<Images>> {
        let cache = cache_folder("fashion-mnist");
        let sources = Sources { installed: Some(Path::new(DEBIAN_FOLDER)), cache, url: URL };
        from_files(|place| {
            let (size, sha256) = FULL[place];
            sources.obtain(&Published { name: USUAL_NAMES[place], gzipped: true, size, sha256 }, download)
        })
    }
}

fn from_files<B: AsRef<[u8]>>(contents: impl Fn(usize) -> Result<B>) -> Result<Splits<Images>> {
    let array = |place: usize| IdxArray::read(contents(place)?.as_ref(), Path::new(USUAL_NAMES[place]), usize::MAX);
    assemble([array(0)?, array(1)?, array(2)?, array(3)?], Some(&CLASS_NAMES), usize::MAX)
}
