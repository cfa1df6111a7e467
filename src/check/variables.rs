//! What a variable's value does to CUDA. `check`, `import` and `doctor` all ask here.
//!
//! A value may name other variables, as `$NAME` or `${NAME}`. Only what its own text settles is judged.

use crate::model::{Cause, Finding, pattern};

/// A folder that does harm where the loader searches it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CudaFolder {
    Stubs,
    Compat,
    /// The toolkit's own, or the system's, where the packages of cuDNN and NCCL put theirs.
    Libraries,
}

impl CudaFolder {
    /// By whole components of the path: `/opt/compatibility/lib` and the driver's `/usr/local/nvidia/lib64` are none.
    pub fn of(path: &str) -> Option<Self> {
        let names: Vec<_> = path.split('/').filter(|name| !["", "."].contains(name)).collect();
        let is_home = |name: &str| pattern!(r"\Acuda(-[\d.]+|-\$.+)?\z").is_in(name) || is_home_variable(name);
        let is_multiarch = |name: &str| name.ends_with("-linux-gnu");
        let in_toolkit = match names[..] {
            ["usr", "local", home, ref below @ ..] if is_home(home) => below,
            [home, ref below @ ..] if is_home_variable(home) => below,
            _ => &[],
        };
        match names[..] {
            [.., "lib" | "lib64", "stubs"] => Some(Self::Stubs),
            [.., parent, "stubs"] if is_multiarch(parent) || is_home(parent) => Some(Self::Stubs),
            [.., home, "compat"] | [.., home, "compat", _] if is_home(home) => Some(Self::Compat),
            ["usr", "lib", system] | ["lib", system] if is_multiarch(system) => Some(Self::Libraries),
            _ if matches!(in_toolkit, [.., "lib" | "lib64"]) => Some(Self::Libraries),
            _ => None,
        }
    }

    /// Whether a script or a list of folders names one of this kind, or a file in it.
    pub fn is_named_in(self, text: &str) -> bool {
        let mut paths = text.split(|c: char| c.is_whitespace() || ":;=,'\"()<>&|".contains(c));
        paths.any(|path| {
            Self::of(path) == Some(self)
                || path.rsplit_once('/').is_some_and(|(folder, _)| Self::of(folder) == Some(self))
        })
    }
}

fn is_home_variable(name: &str) -> bool {
    pattern!(r"\A\$\{?CUDA_(HOME|PATH|ROOT)\}?\z").is_in(name)
}

/// The worst that an `LD_LIBRARY_PATH` does. The image's libraries shadow only those that a framework brings.
pub fn judge_library_path(value: &str, has_framework: bool) -> Option<Finding> {
    let (kind, folder) = value.split(':').filter_map(|folder| Some((CudaFolder::of(folder)?, folder))).min()?;
    let (cause, harm) = match kind {
        CudaFolder::Stubs => (Cause::StubLibraryLoaded, "can load the link-time stub in place of the driver"),
        CudaFolder::Compat => {
            (Cause::CompatLibraryMismatch, "loads cuda-compat even where the card or driver refuses it")
        }
        CudaFolder::Libraries if has_framework => {
            (Cause::LibraryShadowed, "puts the image's CUDA and cuDNN ahead of those that the frameworks bring")
        }
        CudaFolder::Libraries => return None,
    };
    let fix = format!("take {folder} off it: the image finds its libraries through ld.so.conf");
    Some(Finding::warning(cause, format!("this LD_LIBRARY_PATH {harm}")).fix(fix))
}

/// For every variable but `LD_LIBRARY_PATH`. The caller knows where it is set, and gives the fix.
pub fn judge(name: &str, value: &str) -> Option<Finding> {
    if value.contains('$') {
        return None;
    }
    match name {
        "CUDA_VISIBLE_DEVICES" => visible_devices(value),
        "NVIDIA_VISIBLE_DEVICES" if ["", "none", "void"].contains(&value) => {
            let message = format!("{name} hides every card from a container that does not ask for them itself");
            Some(Finding::warning(Cause::GpuHidden, message))
        }
        "NVIDIA_DRIVER_CAPABILITIES"
            if !value.is_empty() && !value.split(',').any(|word| ["compute", "all"].contains(&word.trim())) =>
        {
            let message = format!("{name} lacks `compute`, so NVIDIA's runtime may leave out the driver's libcuda");
            Some(Finding::warning(Cause::GpuHidden, message))
        }
        "CUDA_HOME" if value.is_empty() => Some(Finding::warning(Cause::CudaHomeUnset, "CUDA_HOME is set to nothing")),
        _ => None,
    }
}

/// CUDA reads the list up to its first entry that names no card.
fn visible_devices(value: &str) -> Option<Finding> {
    let first = value.split(',').next()?.trim();
    let why = if first.is_empty() {
        "is empty, which hides every card".into()
    } else if pattern!(r"\A-\d").is_in(first) {
        format!("is {value:.60}, which hides every card")
    } else if pattern!(r"\A(\+?\d|GPU-|MIG-)").is_in(first) {
        return None;
    } else {
        format!("is {value:.60}, which names no card")
    };
    Some(Finding::error(Cause::GpuHidden, format!("CUDA_VISIBLE_DEVICES {why}")))
}

#[cfg(test)]
mod tests {
    use super::CudaFolder::{self, Compat, Libraries, Stubs};

    #[test]
    fn a_folder_is_known_by_whole_components() {
        for (kind, paths) in [
            (Some(Stubs), "/usr/local/cuda/lib64/stubs/ ${CUDA_HOME}/lib64/stubs /usr/lib/x86_64-linux-gnu/stubs"),
            (Some(Compat), "/usr/local/cuda-12.4/compat /usr/local/cuda/compat/lib.real $CUDA_HOME/compat"),
            (Some(Libraries), "/usr/local/cuda//lib64/ /usr/local/cuda-13/targets/sbsa-linux/lib ${CUDA_HOME}/lib"),
            (Some(Libraries), "/usr/lib/x86_64-linux-gnu /lib/aarch64-linux-gnu/"),
            (None, "/opt/compatibility/lib /opt/app/compat /opt/myapp/lib64 /usr/local/nvidia/lib64 /app/stubs"),
            (None, "/opt/cudabox/lib /usr/local/cuda-tools/lib /opt/ros/lib/x86_64-linux-gnu /usr/local/cuda"),
            (None, "/usr/lib/x86_64-linux-gnu/openmpi/lib /opt/venv/lib/python3.12/site-packages/nvidia/cudnn/lib"),
        ] {
            paths.split(' ').for_each(|path| assert_eq!(CudaFolder::of(path), kind, "{path}"));
        }
    }
}
