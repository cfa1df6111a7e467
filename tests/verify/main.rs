//! Tests `verify`, `run` and `shell` against a mock Docker daemon, and with tiny images in a real
//! one.
//!
//! No test here needs a GPU or pulls an image.
#![cfg(target_os = "linux")]

mod checks;
#[path = "../support/deadline.rs"]
mod deadline;
mod gpu_requests;
mod run;
#[path = "../support/skip.rs"]
mod skip;
mod support;
