//! Finds the CUDA toolkit's files in an image that NVIDIA's licence does not list as distributable.
//!
//! `redistributable.txt` has the names for Linux and for all systems from Attachment A of the CUDA
//! Toolkit End User License Agreement. They were taken from the `LICENSE` file of the wheel
//! nvidia-cuda-runtime 13.5.76. When a package carries a later text, update the list and the date.

use std::collections::BTreeSet;

use crate::model::{Cause, Finding, file_name, join_words, pattern, pluralize};

const LICENSE_DATE: &str = "26 January 2026";
const DISTRIBUTABLE_NAMES: &str = include_str!("redistributable.txt");
/// The most programs and libraries that the note names.
const MAX_NAMES_SHOWN: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ToolkitFileKind {
    Program,
    Library,
    Header,
}

/// Returns the kind of one of the toolkit's files, and the name under which the licence would list
/// it. Returns `None` for any other file, and for documents and data.
fn toolkit_file(path: &str) -> Option<(ToolkitFileKind, &str)> {
    let name = file_name(path);
    let is_in_toolkit_folder = pattern!(
        r"(?x)^(usr/local/cuda[^/]* | usr/lib/(cuda|nvidia-cuda-toolkit|nsight[^/]*) | opt/nvidia/nsight[^/]*
            | opt/conda/(targets|nvvm|nsight[^/]*))/
          | -packages/(nvidia|triton/backends/nvidia)/[^/]+/"
    )
    .is_match(path);
    // Debian and conda put these in the folders that all packages share.
    let has_toolkit_name = pattern!(
        r"(?x)^(nvcc|ptxas|cicc|nvlink|fatbinary|cudafe\+\+|cuobjdump|nvdisasm|nvprune|nvprof|cu\+\+filt
            |cuda-gdb|cuda-gdbserver|cuda-memcheck|compute-sanitizer)$
          | ^lib(cusolverMg|cuinj64|accinj64|nvfatbin|nvperf_host|nvperf_target|sanitizer-public)[._-]"
    )
    .is_match(name);
    // These come with licences of their own.
    let is_other_product = pattern!(
        r"(?ix)cudnn|nccl|cusparselt|nvshmem|cutensor|cudss|nvinfer|tensorrt
          |/(include/(cccl|cub|thrust|cuda|nv|nvtx3)|samples|cutlass[^/]*|dali|nvcomp|nvimgcodec)/"
    )
    .is_match(path);
    if is_other_product || !(is_in_toolkit_folder || has_toolkit_name) {
        return None;
    }

    // The licence covers a listed file whatever version its name has.
    if let Some(library) = pattern!(r"^(.+\.(?:so|a|bc|o))(?:\.\d+)*$")
        .groups(name)
        .next()
    {
        Some((ToolkitFileKind::Library, library[0]))
    } else if let Some((_, header)) = path.rsplit_once("/include/") {
        (!name.contains(".py")).then_some((ToolkitFileKind::Header, header))
    } else {
        let is_program = path.contains("/bin/") && !name.contains('.');
        is_program.then_some((ToolkitFileKind::Program, name))
    }
}

/// The toolkit's programs, libraries and headers in an image that the licence does not list.
pub struct UnlistedFiles {
    /// The absolute paths.
    pub paths: Vec<String>,
    names: BTreeSet<(ToolkitFileKind, String)>,
}

impl UnlistedFiles {
    /// Searches the paths of an image's regular files, which have no leading slash.
    pub fn among<'a>(image_paths: impl IntoIterator<Item = &'a str>) -> Self {
        let mut paths = Vec::new();
        let mut names = BTreeSet::new();
        for path in image_paths {
            if let Some((kind, name)) = toolkit_file(path)
                && !DISTRIBUTABLE_NAMES.lines().any(|listed| listed == name)
            {
                paths.push(format!("/{path}"));
                names.insert((kind, name.to_owned()));
            }
        }
        Self { paths, names }
    }

    pub fn note(&self) -> Option<Finding> {
        let (headers, mut binaries): (Vec<_>, Vec<_>) =
            (self.names.iter()).partition(|(kind, _)| *kind == ToolkitFileKind::Header);
        // nvcc is the file that users ask about.
        binaries.sort_by_key(|(_, name)| name != "nvcc");
        let shown = binaries.iter().take(MAX_NAMES_SHOWN);
        let mut items: Vec<_> = shown.map(|(_, name)| name.clone()).collect();
        if binaries.len() > MAX_NAMES_SHOWN {
            items.push(pluralize(
                binaries.len() - MAX_NAMES_SHOWN,
                "other binary file",
            ));
        }
        if !headers.is_empty() {
            items.push(pluralize(headers.len(), "header"));
        }
        if items.is_empty() {
            return None;
        }
        let message = format!(
            "the image holds files of the CUDA toolkit that Attachment A of NVIDIA's licence of \
             {LICENSE_DATE} does not list as distributable: {}",
            join_words(items, "and")
        );
        let fix = "read that licence, with its sections 2.2 and 2.3, before you give the image to \
                   others; `--json` lists the files";
        Some(Finding::note(Cause::Redistribution, message).with_fix(fix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_toolkits_unlisted_files_are_reported() {
        let site = "opt/venv/lib/python3.12/site-packages";
        let unlisted = [
            "usr/local/cuda-12.9/bin/nvcc",
            "usr/local/cuda-12.9/nvvm/bin/cicc",
            "usr/local/cuda-12.9/targets/x86_64-linux/include/cublas_v2.h",
            "usr/local/cuda-12.9/include/host_defines.h",
            "usr/lib/x86_64-linux-gnu/libcusolverMg.so.11.4.1.48",
            "opt/conda/bin/ptxas",
            &format!("{site}/triton/backends/nvidia/bin/ptxas"),
            &format!("{site}/nvidia/cu13/lib/libnvperf_host.so"),
        ];
        let others = [
            "usr/local/cuda-12.9/lib64/libcudart.so.12.9.79",
            "usr/local/cuda-12.9/lib64/libcublasLt_static.a",
            "usr/local/cuda-12.9/nvvm/libdevice/libdevice.10.bc",
            "usr/local/cuda-12.9/include/crt/host_defines.h",
            "usr/local/cuda-12.9/include/thrust/sort.h",
            "usr/local/cuda-12.9/version.json",
            "usr/local/bin/cuda-switch",
            "usr/share/bash-completion/completions/nvcc",
            "usr/lib/x86_64-linux-gnu/libc.so.6",
            &format!("{site}/nvidia/cudnn/lib/libcudnn_ops.so.9"),
            &format!("{site}/nvidia/cublas/include/__init__.py"),
        ];
        let found = UnlistedFiles::among(unlisted.into_iter().chain(others));
        assert_eq!(found.paths, unlisted.map(|path| format!("/{path}")));
        let names = ": nvcc, cicc, ptxas, libcusolverMg.so, libnvperf_host.so and 2 headers";
        assert!(found.note().unwrap().message.ends_with(names));
        assert!(UnlistedFiles::among(others).note().is_none());
    }
}
