//! Counts the cores among which work can be divided.

/// Returns the number of cores that this process may use, or 1 if that is unknown.
pub fn core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
