//! Chooses the versions of the CUDA toolkit and of cuDNN.

mod cudnn;
mod major;
mod toolkit;

pub use major::{AttemptError, can_hold_back, resolve_with_cuda_fallback, retry_if_allowed};
