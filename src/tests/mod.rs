//! Tests of the crate as a whole, and helpers that unit tests share.

mod architecture;
pub mod deb_fixtures;
mod fuzz;
mod seeded;
#[path = "../../tests/support/skip.rs"]
pub mod skip;

pub use seeded::seeded;
