//! Each Rust block of the README and the book, as a doctest that is named after its page and line.

include!(concat!(env!("OUT_DIR"), "/blocks.rs"));
