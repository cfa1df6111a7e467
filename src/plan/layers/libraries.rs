//! Describes the layers of cuDNN, NCCL and TensorRT. Every install method puts them where the
//! compiler and the loader already look.
//!
//! An install method is where a library comes from: NVIDIA's debs, its wheels, or its
//! redistributable (redist) archives. The stack is the set of versions chosen for a recipe: OS,
//! CUDA, cuDNN, Python and frameworks. A series is a major.minor version, such as 12.9. The profile
//! says how much of the toolkit is installed, from `runtime` to `full`.

use super::{
    AptLibrary, Component, FILES_DIR, FileSource, LayerFiles, LayerSpec, LibraryVersion, Redist,
    UNPACKED_WHEELS_DIR, VENV_DIR, WheelRequirements, link_libraries, prefix_specifier,
    remove_static_libraries, requirement,
};
use crate::check::{ResolvedCudnn, Stack};
use crate::model::facts::CudnnRelease;
use crate::model::shell::shell;
use crate::model::version::{CudnnVersion, VersionKind, VersionReq};
use crate::recipe::{CudnnInstallMethod, InstallMethod, Recipe};

pub const CUDNN_LAYER: &str = "cudnn";
const CUDNN_UNPACK_DIR: &str = "/tmp/cudnn";

/// Returns the name of the Python package that holds cuDNN for the default toolkit.
pub fn cudnn_wheel(stack: &Stack) -> String {
    format!("nvidia-cudnn-cu{}", stack.toolkit().version.major())
}

/// Returns the layer that installs cuDNN, unless the base image or a framework's wheel provides it.
pub fn cudnn_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    // `shared` means that the cuDNN wheel among the Python packages serves the whole image.
    let cudnn = stack.cudnn.as_ref().filter(|cudnn| !cudnn.shared)?;
    let mut spec = LayerSpec {
        provides: Some(Component::Cudnn),
        ..LayerSpec::new(CUDNN_LAYER, format!("cuDNN (from {})", cudnn.from))
    };
    match cudnn.from {
        CudnnInstallMethod::Nvidia | CudnnInstallMethod::LocalDeb => {
            spec.uses_nvidia_repository = cudnn.file.is_none();
            spec.files = cudnn
                .file
                .clone()
                .map(|file| LayerFiles::Installer(FileSource::Recipe(file)));
            install_from_apt(recipe, &mut spec, cudnn_packages(stack, cudnn));
        }
        CudnnInstallMethod::Conda | CudnnInstallMethod::Base => return None,
        CudnnInstallMethod::Wheels => {
            let mut versions = Vec::new();
            if cudnn.wanted.version().is_some() {
                versions.push(prefix_specifier(cudnn.wanted.version()));
            }
            // `below` is the first release that is too new for a target GPU or a framework.
            if let Some(limit) = &cudnn.below {
                versions.push(format!("<{limit}"));
            }
            install_from_wheel(
                recipe,
                &mut spec,
                &format!("{}{}", cudnn_wheel(stack), versions.join(",")),
            );
        }
        CudnnInstallMethod::Redist => {
            let recipe_file = cudnn
                .file
                .clone()
                .map(|file| LayerFiles::Single(FileSource::Recipe(file)));
            spec.files = Some(
                recipe_file.unwrap_or_else(|| LayerFiles::Redist(cudnn_manifests(stack, cudnn))),
            );
            spec.add_apt_packages(["xz-utils"]);
            spec.after_wheels.extend(
                shell!(
                    "libraries.sh",
                    unpack_archive,
                    files = FILES_DIR,
                    folder = CUDNN_UNPACK_DIR
                )
                .commands(),
            );
            spec.after_wheels
                .extend(remove_static_libraries(recipe, CUDNN_UNPACK_DIR));
            spec.after_wheels
                .extend(move_into_place(recipe, CUDNN_UNPACK_DIR));
            spec.after_wheels.push(format!("rm -r {CUDNN_UNPACK_DIR}"));
        }
    }
    Some(spec)
}

/// Returns the layer that links the cuDNN wheel of the Python environment into `/usr/local`, so
/// that the whole image shares one cuDNN. cuDNN then finds its sub-libraries next to the links, and
/// finds the toolkit's cuBLAS through `ld.so.cache`.
pub fn shared_cudnn_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    stack.cudnn.as_ref().filter(|cudnn| cudnn.shared)?;
    let mut spec = LayerSpec::new(
        CUDNN_LAYER,
        "cuDNN (links to its wheel among the Python packages)",
    );
    let wheel = format!("{VENV_DIR}/lib/python*/site-packages/nvidia/cudnn");
    spec.after_wheels
        .extend(shell!("libraries.sh", link_cudnn_libraries, wheel = wheel).commands());
    spec.after_wheels
        .push(link_libraries("/usr/local/lib/libcudnn"));
    if recipe.cuda.profile.has_nvcc() {
        spec.after_wheels
            .push(shell!("libraries.sh", link_cudnn_headers, wheel = wheel).text());
    }
    spec.after_wheels.push("ldconfig".into());
    Some(spec)
}

pub fn nccl_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    // With conda's toolkit, NCCL is one of the conda packages.
    let requested = recipe
        .nccl
        .as_ref()
        .filter(|_| !recipe.has_cuda_from_conda())?;
    let toolkit = stack.toolkit();
    let cuda_major = toolkit.version.major();
    let mut spec = LayerSpec {
        provides: Some(Component::Nccl),
        ..LayerSpec::new("nccl", "NCCL")
    };
    if matches!(
        toolkit.from,
        InstallMethod::Nvidia | InstallMethod::LocalDeb | InstallMethod::Base
    ) {
        spec.uses_nvidia_repository = true;
        let library = AptLibrary {
            names: vec!["libnccl2".into(), "libnccl-dev".into()],
            version: LibraryVersion::Nccl(requested.clone()),
            cuda: toolkit.version.clone(),
            pin: (
                "libnccl*".into(),
                apt_version_pattern(requested, Some(cuda_major)),
            ),
        };
        install_from_apt(recipe, &mut spec, library);
    } else {
        install_from_wheel(
            recipe,
            &mut spec,
            &format!(
                "nvidia-nccl-cu{cuda_major}{}",
                prefix_specifier(requested.version())
            ),
        );
    }
    Some(spec)
}

/// Returns the TensorRT layer. It asks for `libnvinfer-bin`, the package of `trtexec`, because that
/// has the same name in every release and depends on all the libraries.
pub fn tensorrt_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    let requested = recipe.tensorrt.as_ref()?;
    let cuda = stack.toolkit().version.clone();
    let mut spec = LayerSpec {
        provides: Some(Component::Tensorrt),
        uses_nvidia_repository: true,
        ..LayerSpec::new("tensorrt", "TensorRT")
    };
    let name_patterns = "libnvinfer* libnvonnxparsers* libnvparsers* python3-libnvinfer* tensorrt*";
    let library = AptLibrary {
        names: [
            "libnvinfer-bin",
            "libnvinfer-dev",
            "libnvinfer-plugin-dev",
            "libnvonnxparsers-dev",
        ]
        .map(String::from)
        .into(),
        version: LibraryVersion::Tensorrt(requested.clone()),
        pin: (
            name_patterns.into(),
            apt_version_pattern(requested, Some(cuda.major())),
        ),
        cuda,
    };
    install_from_apt(recipe, &mut spec, library);
    spec.after_wheels
        .push(shell!("libraries.sh", link_trtexec).text());
    Some(spec)
}

/// Returns an apt regular expression that matches the versions that `requested` accepts. For
/// example, 2.27 with CUDA 12 gives `/^2.27[.-].*cuda12/`, which matches `2.27.3-1+cuda12.9`.
fn apt_version_pattern<K: VersionKind>(
    requested: &VersionReq<K>,
    cuda_major: Option<u32>,
) -> String {
    let start = requested
        .version()
        .map(|version| format!("^{version}[.-]"))
        .unwrap_or_default();
    format!(
        "/{start}.*{}/",
        cuda_major
            .map(|major| format!("cuda{major}"))
            .unwrap_or_default()
    )
}

fn cudnn_packages(stack: &Stack, cudnn: &ResolvedCudnn) -> AptLibrary {
    let cuda = stack.toolkit().version.clone();
    let cudnn_major = cudnn.version.major();
    let cuda_major = cuda.major();
    // `below` is an upper bound, which an apt pattern cannot express. So if there is one, the
    // pattern asks for the chosen version's series.
    let requested = if cudnn.below.is_some() {
        VersionReq::Prefix(cudnn.version.series())
    } else {
        cudnn.wanted.clone()
    };
    // cuDNN 9 has the CUDA version in the package name, and cuDNN 8 in the package version.
    let (suffix, cuda_major_in_version) = if cudnn_major > 8 {
        (format!("-cuda-{cuda_major}"), None)
    } else {
        (String::new(), Some(cuda_major))
    };
    AptLibrary {
        names: vec![
            format!("libcudnn{cudnn_major}{suffix}"),
            format!("libcudnn{cudnn_major}-dev{suffix}"),
        ],
        version: LibraryVersion::Cudnn(cudnn.clone()),
        cuda,
        pin: (
            format!("libcudnn{cudnn_major}*"),
            apt_version_pattern(&requested, cuda_major_in_version),
        ),
    }
}

fn cudnn_manifests(stack: &Stack, cudnn: &ResolvedCudnn) -> Redist {
    let cuda_major = stack.toolkit().version.major();
    let earlier_releases = CudnnRelease::all()
        .iter()
        .rev()
        .filter(|release| release.cuda_majors.contains(&cuda_major))
        .map(|release| &release.cudnn);
    let earlier_releases =
        earlier_releases.filter(|version| **version < cudnn.version && cudnn.admits(version));
    let three_part_version = |version: &CudnnVersion| {
        [0, 1, 2]
            .map(|index| version.parts().get(index).unwrap_or(&0).to_string())
            .join(".")
    };
    Redist {
        product: "cudnn",
        releases: [&cudnn.version]
            .into_iter()
            .chain(earlier_releases)
            .map(three_part_version)
            .collect(),
        platform: format!("linux-{}", stack.arch.nvidia_name()),
        cuda_major,
        required: vec!["cudnn"],
        optional: Vec::new(),
    }
}

fn install_from_apt(recipe: &Recipe, spec: &mut LayerSpec, mut library: AptLibrary) {
    // Without nvcc, only the first package is needed. The others are for development.
    if !recipe.cuda.profile.has_nvcc() {
        library.names.truncate(1);
    }
    // Without the hold, `apt upgrade` would switch to the build for the newest CUDA.
    spec.after_wheels
        .push(format!("apt-mark hold {}", library.names[0]));
    spec.library = Some(library);
}

/// Installs a library from its wheel. Dependencies are skipped, because the toolkit provides
/// cuBLAS.
fn install_from_wheel(recipe: &Recipe, spec: &mut LayerSpec, specifier: &str) {
    let requirements = vec![requirement(specifier)];
    spec.wheels = Some(WheelRequirements {
        requirements,
        without_dependencies: true,
        unpack: true,
        ..WheelRequirements::default()
    });
    spec.after_wheels.push(link_libraries(&format!(
        "{UNPACKED_WHEELS_DIR}/nvidia/*/lib/"
    )));
    spec.after_wheels.extend(move_into_place(
        recipe,
        &format!("{UNPACKED_WHEELS_DIR}/nvidia/*"),
    ));
}

/// Returns the commands that move an unpacked library from `folder` to `/usr/local`.
fn move_into_place(recipe: &Recipe, folder: &str) -> Vec<String> {
    let mut commands = shell!("libraries.sh", move_libraries, folder = folder).commands();
    if recipe.cuda.profile.has_nvcc() {
        commands.push(shell!("libraries.sh", move_headers, folder = folder).text());
    }
    commands.push("ldconfig".into());
    commands
}
