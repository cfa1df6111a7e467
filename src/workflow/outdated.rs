//! Does the job of `cudabox outdated`.
