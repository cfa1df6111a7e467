//! Makes property tests deterministic.

use proptest::test_runner::{Config, RngSeed};

/// Returns a proptest configuration that runs the same `cases` inputs in every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
