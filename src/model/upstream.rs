//! Lists the public URLs that packages come from, unless a setting names a mirror.

use super::Ident;

pub const NVIDIA_DOWNLOADS: &str = "https://developer.download.nvidia.com/compute";
pub const NVIDIA_REPOSITORIES: &str = "https://developer.download.nvidia.com/compute/cuda/repos";
pub const DEBIAN_SNAPSHOTS: &str = "http://snapshot.debian.org/archive";
pub const UBUNTU_SNAPSHOTS: &str = "https://snapshot.ubuntu.com/ubuntu";
pub const TORCH_INDEX: &str = "https://download.pytorch.org/whl";
pub const PYTHON_DOWNLOADS: &str =
    "https://github.com/astral-sh/python-build-standalone/releases/download";
pub const GITHUB_API: &str = "https://api.github.com";
pub const SAMPLES_DOWNLOADS: &str = "https://github.com/NVIDIA/cuda-samples/archive/refs/tags";

/// The prefix of the index names that refer to PyTorch's own indexes. A "role" is the name by which
/// the user's recipe file refers to a Python package index.
pub const TORCH_ROLE_PREFIX: &str = "pytorch-";

/// Returns the folder of PyTorch's index, such as `cu128` for the role `pytorch-cu128`. The user
/// need not configure a URL for such a role.
pub fn torch_variant_of(role: &Ident) -> Option<&str> {
    role.as_str()
        .strip_prefix(TORCH_ROLE_PREFIX)
        .filter(|variant| is_cuda_variant(variant))
}

/// Returns whether `variant` names a CUDA build of torch, as `cu128` does.
pub fn is_cuda_variant(variant: &str) -> bool {
    variant
        .strip_prefix("cu")
        .is_some_and(|digits| digits.len() == 3 && digits.bytes().all(|b| b.is_ascii_digit()))
}
