//! PyTorch's own index, which has a folder for each build.

use super::Ident;

const ROLE_START: &str = "pytorch-";

/// Whether this names a CUDA build of torch, as `cu128` does.
pub fn is_cuda_variant(variant: &str) -> bool {
    variant.strip_prefix("cu").is_some_and(|digits| digits.len() == 3 && digits.bytes().all(|b| b.is_ascii_digit()))
}

/// The folder of PyTorch's index for a role such as `pytorch-cu128`, which needs no setting.
pub fn torch_variant_of(role: &Ident) -> Option<&str> {
    role.as_str().strip_prefix(ROLE_START).filter(|variant| is_cuda_variant(variant))
}
