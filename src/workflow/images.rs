//! Does the job of `cudabox images`.
