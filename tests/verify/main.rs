//! `verify`, `run` and `shell`, against a mock engine and against tiny images in a real one.
//!
//! The tests that need Docker say so and skip when there is none. None needs a GPU, and none pulls an image.
#![cfg(target_os = "linux")]

mod checks;
mod gpu_requests;
mod run;
#[path = "../support/skip.rs"]
mod skip;
mod support;
