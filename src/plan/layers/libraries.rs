//! cuDNN, NCCL and TensorRT. By every route they end where the compiler and the loader already look.

use super::{
    AptLibrary, Component, FILES, FileSource, Files, LayerSpec, LibraryVersion, Redist, UNPACKED, Wheels, drop_static,
    link_libraries, requirement, starting_with,
};
use crate::check::{ResolvedCudnn, Stack};
use crate::model::facts::CudnnRelease;
use crate::model::version::{Kind, VersionReq};
use crate::recipe::{CudnnInstallMethod, InstallMethod, Recipe};

const CUDNN_LAYER: &str = "cudnn";
const MAKE_FOLDERS: &str = "mkdir -p /usr/local/include /usr/local/lib";

/// The Python project that is cuDNN for the default toolkit.
pub fn cudnn_wheel(stack: &Stack) -> String {
    format!("nvidia-cudnn-cu{}", stack.toolkit().version.major())
}

pub fn cudnn(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    let cudnn = stack.cudnn.as_ref().filter(|cudnn| !cudnn.shared)?;
    let mut part = LayerSpec {
        provides: Some(Component::Cudnn),
        ..LayerSpec::new(CUDNN_LAYER, format!("cuDNN (from {})", cudnn.from))
    };
    match cudnn.from {
        CudnnInstallMethod::Nvidia | CudnnInstallMethod::LocalDeb => {
            part.uses_nvidia_repository = cudnn.file.is_none();
            part.files = cudnn.file.clone().map(|file| Files::Installer(FileSource::Own(file)));
            from_apt(recipe, &mut part, cudnn_packages(stack, cudnn));
        }
        CudnnInstallMethod::Base => return None,
        CudnnInstallMethod::Wheels => {
            let limit = cudnn.below.iter().map(|limit| format!("<{limit}"));
            let versions: Vec<_> =
                [starting_with(cudnn.wanted.version())].into_iter().chain(limit).filter(|it| !it.is_empty()).collect();
            from_wheel(recipe, &mut part, &format!("{}{}", cudnn_wheel(stack), versions.join(",")));
        }
        CudnnInstallMethod::Redist => {
            let own = cudnn.file.clone().map(|file| Files::One(FileSource::Own(file)));
            part.files = Some(own.unwrap_or_else(|| Files::Redist(cudnn_manifests(stack, cudnn))));
            part.needs(["xz-utils"]);
            part.after.extend([
                "mkdir /tmp/cudnn".into(),
                format!("tar -xf {FILES}/* --no-same-owner --strip-components=1 -C /tmp/cudnn"),
            ]);
            part.after.extend(drop_static(recipe, "/tmp/cudnn"));
            part.after.extend(move_into_place(recipe, "/tmp/cudnn"));
            part.after.push("rm -r /tmp/cudnn".into());
        }
    }
    Some(part)
}

/// Opened through these links, cuDNN finds its parts beside them, and the toolkit's cuBLAS in the loader's cache.
pub fn shared_cudnn(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    const WHEEL: &str = "/opt/venv/lib/python*/site-packages/nvidia/cudnn";
    stack.cudnn.as_ref().filter(|cudnn| cudnn.shared)?;
    let mut part = LayerSpec::new(CUDNN_LAYER, "cuDNN (links to its wheel among the Python packages)");
    // Unlike ln, cp fails when a pattern matches nothing.
    part.after.extend([
        MAKE_FOLDERS.into(),
        format!("cp -sf {WHEEL}/lib/libcudnn*.so.* /usr/local/lib"),
        link_libraries("/usr/local/lib/libcudnn"),
    ]);
    part.after.extend(recipe.cuda.profile.has_nvcc().then(|| format!("cp -sf {WHEEL}/include/*.h /usr/local/include")));
    part.after.push("ldconfig".into());
    Some(part)
}

pub fn nccl(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    let (wanted, toolkit) = (recipe.nccl.as_ref()?, stack.toolkit());
    let major = toolkit.version.major();
    let mut part = LayerSpec { provides: Some(Component::Nccl), ..LayerSpec::new("nccl", "NCCL") };
    if matches!(toolkit.from, InstallMethod::Nvidia | InstallMethod::LocalDeb | InstallMethod::Base) {
        part.uses_nvidia_repository = true;
        let library = AptLibrary {
            names: vec!["libnccl2".into(), "libnccl-dev".into()],
            version: LibraryVersion::Nccl(wanted.clone()),
            cuda: toolkit.version.clone(),
            pin: ("libnccl*".into(), pattern(wanted, Some(major))),
        };
        from_apt(recipe, &mut part, library);
    } else {
        from_wheel(recipe, &mut part, &format!("nvidia-nccl-cu{major}{}", starting_with(wanted.version())));
    }
    Some(part)
}

/// The package of `trtexec` has one name in every release, and depends on all the libraries.
pub fn tensorrt(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    let (wanted, cuda) = (recipe.tensorrt.as_ref()?, stack.toolkit().version.clone());
    let mut part = LayerSpec {
        provides: Some(Component::Tensorrt),
        uses_nvidia_repository: true,
        ..LayerSpec::new("tensorrt", "TensorRT")
    };
    let family = "libnvinfer* libnvonnxparsers* libnvparsers* python3-libnvinfer* tensorrt*";
    let library = AptLibrary {
        names: ["libnvinfer-bin", "libnvinfer-dev", "libnvinfer-plugin-dev", "libnvonnxparsers-dev"]
            .map(String::from)
            .into(),
        version: LibraryVersion::Tensorrt(wanted.clone()),
        pin: (family.into(), pattern(wanted, Some(cuda.major()))),
        cuda,
    };
    from_apt(recipe, &mut part, library);
    part.after.push("{ command -v trtexec || ln -s /usr/src/tensorrt/bin/trtexec /usr/local/bin; }".into());
    Some(part)
}

/// The versions that `wanted` covers, as a regular expression for apt.
fn pattern<K: Kind>(wanted: &VersionReq<K>, cuda_major: Option<u32>) -> String {
    let start = wanted.version().map(|version| format!("^{version}[.-]")).unwrap_or_default();
    format!("/{start}.*{}/", cuda_major.map(|major| format!("cuda{major}")).unwrap_or_default())
}

fn cudnn_packages(stack: &Stack, cudnn: &ResolvedCudnn) -> AptLibrary {
    let (cuda, own) = (stack.toolkit().version.clone(), cudnn.version.major());
    let major = cuda.major();
    let wanted = if cudnn.below.is_some() { VersionReq::Like(cudnn.version.series()) } else { cudnn.wanted.clone() };
    // cuDNN 9 has its CUDA in the package's name, and cuDNN 8 in the version.
    let (suffix, in_version) = if own > 8 { (format!("-cuda-{major}"), None) } else { (String::new(), Some(major)) };
    AptLibrary {
        names: vec![format!("libcudnn{own}{suffix}"), format!("libcudnn{own}-dev{suffix}")],
        version: LibraryVersion::Cudnn(cudnn.clone()),
        cuda,
        pin: (format!("libcudnn{own}*"), pattern(&wanted, in_version)),
    }
}

fn cudnn_manifests(stack: &Stack, cudnn: &ResolvedCudnn) -> Redist {
    let cuda_major = stack.toolkit().version.major();
    let earlier =
        CudnnRelease::all().iter().rev().filter(|row| row.cuda_majors.contains(&cuda_major)).map(|row| &row.cudnn);
    let earlier = earlier.filter(|version| **version < cudnn.version && cudnn.admits(version));
    let label = |version: &crate::model::version::CudnnVersion| {
        [0, 1, 2].map(|at| version.parts().get(at).unwrap_or(&0).to_string()).join(".")
    };
    Redist {
        product: "cudnn",
        releases: [&cudnn.version].into_iter().chain(earlier).map(label).collect(),
        platform: format!("linux-{}", stack.arch.nvidia()),
        cuda_major,
        required: vec!["cudnn"],
        optional: Vec::new(),
    }
}

fn from_apt(recipe: &Recipe, part: &mut LayerSpec, mut library: AptLibrary) {
    if !recipe.cuda.profile.has_nvcc() {
        library.names.truncate(1);
    }
    // An upgrade would otherwise move it to the build for the newest CUDA.
    part.after.push(format!("apt-mark hold {}", library.names[0]));
    part.library = Some(library);
}

/// Its dependency, cuBLAS, is the toolkit's to bring.
fn from_wheel(recipe: &Recipe, part: &mut LayerSpec, wanted: &str) {
    let requirements = vec![requirement(wanted)];
    part.wheels = Some(Wheels { requirements, without_dependencies: true, unpack: true, ..Wheels::default() });
    part.after.push(link_libraries(&format!("{UNPACKED}/nvidia/*/lib/")));
    part.after.extend(move_into_place(recipe, &format!("{UNPACKED}/nvidia/*")));
}

/// Older archives have `lib64` where the newer have `lib`.
fn move_into_place(recipe: &Recipe, folder: &str) -> Vec<String> {
    let headers = recipe.cuda.profile.has_nvcc().then(|| format!("mv {folder}/include/*.h /usr/local/include"));
    let commands = [MAKE_FOLDERS.into(), format!("mv {folder}/lib*/lib* /usr/local/lib")];
    commands.into_iter().chain(headers).chain(["ldconfig".into()]).collect()
}
