//! Tests of the crate as a whole, and helpers that unit tests share.

pub mod deb_fixtures;
mod fuzz;
mod seeded;

pub use seeded::seeded;
