//! Does the job of `cudabox why`.
