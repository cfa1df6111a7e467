//! Chooses the versions of the CUDA toolkit and of cuDNN.

mod cudnn;
mod major;
mod toolkit;

pub use major::{
    AttemptError, can_use_older_cuda, request_retry_if_allowed, resolve_with_cuda_fallback,
};
