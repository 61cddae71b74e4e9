//! A model family and a task, added through the public API.
