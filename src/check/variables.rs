//! Checks how the value of an environment variable affects CUDA. `check`, `import` and `doctor`
//! share these rules.
//!
//! A value may refer to other variables, as `$NAME` or `${NAME}`. Only what follows from its
//! literal text is checked.

use crate::model::{Cause, Finding, pattern};

/// A kind of directory that causes problems when the dynamic loader searches it first. The worst
/// kind sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CudaFolder {
    /// Holds the link-time stub of the driver's library.
    Stubs,
    /// Holds the libraries of `cuda-compat`.
    Compat,
    /// The toolkit's library directory, or the system's, where the cuDNN and NCCL packages install.
    Libraries,
}

impl CudaFolder {
    /// Classifies a directory by whole path components. So neither `/opt/compatibility/lib` nor the
    /// driver's `/usr/local/nvidia/lib64` matches.
    pub fn of(path: &str) -> Option<Self> {
        let names: Vec<_> = path
            .split('/')
            .filter(|name| !["", "."].contains(name))
            .collect();
        // Matches `cuda`, `cuda-12.9` and `cuda-$VERSION`, or a variable such as `$CUDA_HOME`.
        let is_cuda_home = |name: &str| {
            pattern!(r"\Acuda(-[\d.]+|-\$.+)?\z").is_match(name) || is_cuda_home_variable(name)
        };
        let is_multiarch = |name: &str| name.ends_with("-linux-gnu");
        let path_in_toolkit = match names[..] {
            ["usr", "local", home, ref below @ ..] if is_cuda_home(home) => below,
            [home, ref below @ ..] if is_cuda_home_variable(home) => below,
            _ => &[],
        };
        match names[..] {
            [.., "lib" | "lib64", "stubs"] => Some(Self::Stubs),
            [.., parent, "stubs"] if is_multiarch(parent) || is_cuda_home(parent) => {
                Some(Self::Stubs)
            }
            [.., home, "compat"] | [.., home, "compat", _] if is_cuda_home(home) => {
                Some(Self::Compat)
            }
            ["usr", "lib", system] | ["lib", system] if is_multiarch(system) => {
                Some(Self::Libraries)
            }
            _ if matches!(path_in_toolkit, [.., "lib" | "lib64"]) => Some(Self::Libraries),
            _ => None,
        }
    }

    /// Returns whether a script or a search path mentions a directory of this kind, or a file in
    /// one.
    pub fn is_mentioned_in(self, text: &str) -> bool {
        let mut paths = text.split(|c: char| c.is_whitespace() || ":;=,'\"()<>&|".contains(c));
        paths.any(|path| {
            Self::of(path) == Some(self)
                || path
                    .rsplit_once('/')
                    .is_some_and(|(folder, _)| Self::of(folder) == Some(self))
        })
    }
}

/// Returns whether `name` is `$CUDA_HOME`, `$CUDA_PATH` or `$CUDA_ROOT`, with or without braces.
fn is_cuda_home_variable(name: &str) -> bool {
    pattern!(r"\A\$\{?CUDA_(HOME|PATH|ROOT)\}?\z").is_match(name)
}

/// Reports the worst problem with a value of `LD_LIBRARY_PATH`. The image's libraries are a problem
/// only if they can shadow a framework's.
pub fn check_library_path(value: &str, has_framework: bool) -> Option<Finding> {
    let (kind, folder) = value
        .split(':')
        .filter_map(|folder| Some((CudaFolder::of(folder)?, folder)))
        .min()?;
    let (cause, harm) = match kind {
        CudaFolder::Stubs => (
            Cause::StubLibraryLoaded,
            "can load the link-time stub in place of the driver",
        ),
        CudaFolder::Compat => (
            Cause::CompatLibraryMismatch,
            "loads cuda-compat even where the GPU or driver refuses it",
        ),
        CudaFolder::Libraries if has_framework => (
            Cause::LibraryShadowed,
            "puts the image's CUDA and cuDNN ahead of those that the frameworks bring",
        ),
        CudaFolder::Libraries => return None,
    };
    let fix = format!("remove {folder} from it: the image finds its libraries through ld.so.conf");
    Some(Finding::warning(cause, format!("this LD_LIBRARY_PATH {harm}")).with_fix(fix))
}

/// Checks any variable other than `LD_LIBRARY_PATH`. The caller adds the fix, because it knows
/// where the variable is set.
pub fn check_variable(name: &str, value: &str) -> Option<Finding> {
    // The value depends on another variable, so it is unknown.
    if value.contains('$') {
        return None;
    }
    match name {
        "CUDA_VISIBLE_DEVICES" => check_visible_devices(value),
        "NVIDIA_VISIBLE_DEVICES" if ["", "none", "void"].contains(&value) => {
            let message = format!(
                "{name} hides every GPU from a container that does not ask for them itself"
            );
            Some(Finding::warning(Cause::GpuHidden, message))
        }
        "NVIDIA_DRIVER_CAPABILITIES"
            if !value.is_empty()
                && !value
                    .split(',')
                    .any(|word| ["compute", "all"].contains(&word.trim())) =>
        {
            let message = format!(
                "{name} lacks `compute`, so NVIDIA's runtime may leave out the driver's libcuda"
            );
            Some(Finding::warning(Cause::GpuHidden, message))
        }
        "CUDA_HOME" if value.is_empty() => Some(Finding::warning(
            Cause::CudaHomeUnset,
            "CUDA_HOME is set to nothing",
        )),
        _ => None,
    }
}

/// Checks `CUDA_VISIBLE_DEVICES`. CUDA stops reading the list at the first entry that names no GPU.
fn check_visible_devices(value: &str) -> Option<Finding> {
    let first_entry = value.split(',').next()?.trim();
    // The first pattern matches a negative index such as `-1`. The second matches an index such as
    // `0`, or an id that starts with `GPU-` or `MIG-`.
    let why = if first_entry.is_empty() {
        "is empty, which hides every GPU".into()
    } else if pattern!(r"\A-\d").is_match(first_entry) {
        format!("is {value:.60}, which hides every GPU")
    } else if pattern!(r"\A(\+?\d|GPU-|MIG-)").is_match(first_entry) {
        return None;
    } else {
        format!("is {value:.60}, which names no GPU")
    };
    Some(Finding::error(
        Cause::GpuHidden,
        format!("CUDA_VISIBLE_DEVICES {why}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::CudaFolder::{self, Compat, Libraries, Stubs};

    #[test]
    fn folders_are_classified_by_whole_path_components() {
        for (kind, paths) in [
            (
                Some(Stubs),
                "/usr/local/cuda/lib64/stubs/ ${CUDA_HOME}/lib64/stubs /usr/lib/x86_64-linux-gnu/stubs",
            ),
            (
                Some(Compat),
                "/usr/local/cuda-12.4/compat /usr/local/cuda/compat/lib.real $CUDA_HOME/compat",
            ),
            (
                Some(Libraries),
                "/usr/local/cuda//lib64/ /usr/local/cuda-13/targets/sbsa-linux/lib ${CUDA_HOME}/lib",
            ),
            (
                Some(Libraries),
                "/usr/lib/x86_64-linux-gnu /lib/aarch64-linux-gnu/",
            ),
            (
                None,
                "/opt/compatibility/lib /opt/app/compat /opt/myapp/lib64 /usr/local/nvidia/lib64 /app/stubs",
            ),
            (
                None,
                "/opt/cudabox/lib /usr/local/cuda-tools/lib /opt/ros/lib/x86_64-linux-gnu /usr/local/cuda",
            ),
            (
                None,
                "/usr/lib/x86_64-linux-gnu/openmpi/lib /opt/venv/lib/python3.12/site-packages/nvidia/cudnn/lib",
            ),
        ] {
            for path in paths.split(' ') {
                assert_eq!(CudaFolder::of(path), kind, "{path}");
            }
        }
    }
}
