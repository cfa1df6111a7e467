//! Describes the layers of operating system packages, and the variables that NVIDIA's container
//! runtime reads.
//!
//! The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. A
//! bootstrapped base is assembled from debs instead of pulled as an image. The profile says how
//! much of the toolkit is installed, from `runtime` to `full`.

use globset::Glob;

use super::{Asset, LayerSpec, host_secrets};
use crate::check::Stack;
use crate::model::PLACEHOLDER_CONTROL;
use crate::model::facts::DistroFamily;
use crate::model::shell::shell;
use crate::recipe::{AptPackage, EnvValue, InstallMethod, Recipe, Tool};

/// The name of the layer that holds the packages of a bootstrapped base.
pub const BASE_LAYER: &str = "base";
/// The name of the layer that holds the CA certificates and the host compilers.
pub const SYSTEM_LAYER: &str = "system";
/// The name of the layer that holds the recipe's `apt` packages.
pub const APT_LAYER: &str = "apt";
/// The name of the layer that holds a lock's patches. It is the last of the package layers.
pub const SECURITY_LAYER: &str = "security";

/// The static libraries that are always kept. nvcc links the first by default, and the second has
/// no shared version.
pub const KEPT_STATIC_LIBRARIES: [&str; 2] = ["libcudart_static.a", "libnvptxcompiler_static.a"];

/// The path prefixes of static libraries, as dpkg patterns, in which `*` also matches `/`.
const STATIC_PATH_PREFIXES: [&str; 5] = [
    "/usr/local/cuda-*/lib",
    "/usr/lib/*/libcu",
    "/usr/lib/*/libnccl",
    "/usr/lib/*/libnpp",
    "/usr/lib/*/libnv",
];
const STATIC_PATH_SUFFIX: &str = "*_static*.a";

/// Returns whether dpkg's filters exclude this file when the recipe does not keep static libraries.
pub fn is_static_library(path: &str) -> bool {
    let matches = |prefix| {
        Glob::new(&format!("{prefix}{STATIC_PATH_SUFFIX}"))
            .is_ok_and(|glob| glob.compile_matcher().is_match(path))
    };
    path.ends_with(".a")
        && !KEPT_STATIC_LIBRARIES.contains(&path.rsplit('/').next().unwrap_or_default())
        && STATIC_PATH_PREFIXES.into_iter().any(matches)
}

/// Returns the first layer, which also configures apt and dpkg for the later ones.
pub fn system_layer(recipe: &Recipe, stack: &Stack) -> LayerSpec {
    let has_nvcc = recipe.cuda.profile.has_nvcc();
    let mut spec = LayerSpec::new(
        SYSTEM_LAYER,
        if has_nvcc {
            "Certificates and the host compiler"
        } else {
            "Certificates"
        },
    );
    spec.add_apt_packages(["ca-certificates"]);
    if has_nvcc {
        spec.add_apt_packages(["g++", "make"]);
    }
    let mut compilers: Vec<_> = stack
        .toolkits
        .iter()
        .filter_map(|toolkit| toolkit.gcc.as_ref())
        .collect();
    compilers.sort();
    compilers.dedup();
    spec.add_apt_packages(
        compilers
            .iter()
            .filter(|gcc| ***gcc != stack.os.gcc_default)
            .map(|gcc| format!("g++-{gcc}")),
    );

    if stack.os.family == DistroFamily::Debian {
        spec.before_debs
            .push(shell!("system.sh", enable_non_free).text());
    }
    host_secrets::install_dpkg_hook(&mut spec);
    let has_distro_toolkit = stack
        .toolkits
        .iter()
        .any(|toolkit| toolkit.from == InstallMethod::Distro);
    // The distro's toolkit depends on a driver package. An empty placeholder satisfies that
    // dependency, because a container uses its host's driver.
    if has_distro_toolkit {
        let content = PLACEHOLDER_CONTROL.map(|line| format!("{line}\n")).concat();
        spec.assets.push(Asset {
            path: "/tmp/host-driver/DEBIAN/control".into(),
            content,
            executable: false,
        });
        spec.before_debs
            .extend(shell!("system.sh", install_driver_placeholder).commands());
    }

    let filters = dpkg_path_filters(recipe, has_distro_toolkit);
    if !filters.is_empty() {
        // dpkg reads these files in order, and the last rule that matches wins.
        spec.assets.push(Asset {
            path: "/etc/dpkg/dpkg.cfg.d/zz-cudabox".into(),
            content: filters.join("\n") + "\n",
            executable: false,
        });
    }
    spec
}

/// Returns the lines of dpkg configuration that decide which files packages install.
fn dpkg_path_filters(recipe: &Recipe, has_distro_toolkit: bool) -> Vec<String> {
    let mut filters = Vec::new();
    if !recipe.cuda.keep_static {
        filters.push(
            "# Static maths libraries are gigabytes. The recipe's `cuda.static: true` keeps them."
                .into(),
        );
        filters.extend(
            STATIC_PATH_PREFIXES.map(|prefix| format!("path-exclude={prefix}{STATIC_PATH_SUFFIX}")),
        );
        filters.extend(KEPT_STATIC_LIBRARIES.map(|name| format!("path-include=/usr/*/{name}")));
    }
    if has_distro_toolkit && recipe.cuda.tools.contains(&Tool::Samples) {
        filters.push("# The samples are among the documents, which slim images leave out.".into());
        filters.push("path-include=/usr/share/doc/nvidia-cuda-*".into());
    }
    filters
}

/// Returns the layer of the recipe's `apt` packages, if there are any.
pub fn apt_layer(recipe: &Recipe) -> Option<LayerSpec> {
    let mut apt = recipe.apt.clone();
    if recipe.needs_useradd() {
        apt.push(AptPackage {
            name: "passwd".into(),
            version: None,
        });
    }
    apt.sort();
    apt.dedup();
    let uses_nvidia_repository = apt.iter().any(|package| {
        ["cuda-", "libcudnn", "libnccl", "libnvinfer"]
            .iter()
            .any(|prefix| package.name.starts_with(prefix))
    });
    (!apt.is_empty()).then(|| LayerSpec {
        apt,
        uses_nvidia_repository,
        ..LayerSpec::new(APT_LAYER, "The recipe's apt packages")
    })
}

pub fn security_layer() -> LayerSpec {
    LayerSpec::new(SECURITY_LAYER, "The security updates")
}

/// Returns the variables that NVIDIA's container runtime, CMake and torch's extension builder read.
pub fn runtime_variables(recipe: &Recipe, stack: &Stack) -> Vec<(String, EnvValue)> {
    let cuda = &stack.toolkit().version;
    // Any driver for this CUDA major version works. With cuda-compat, a driver for the previous
    // major version works too.
    let oldest_major = cuda.major() - u32::from(recipe.wants_cuda_compat());
    let mut variables = vec![
        ("NVIDIA_VISIBLE_DEVICES", "all".to_owned()),
        ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility".into()),
        ("NVIDIA_REQUIRE_CUDA", format!("cuda>={oldest_major}.0")),
    ];
    if !stack.archs.is_empty() {
        variables.push((
            "CUDAARCHS",
            stack
                .archs
                .iter()
                .map(|arch| arch.for_cmake())
                .collect::<Vec<_>>()
                .join(";"),
        ));
        variables.push((
            "TORCH_CUDA_ARCH_LIST",
            stack
                .archs
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(";"),
        ));
    }
    variables
        .into_iter()
        .map(|(name, value)| (name.to_owned(), EnvValue::text(value)))
        .collect()
}
