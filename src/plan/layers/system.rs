//! What an image needs of its OS, and what it tells the programs that run it.

use globset::Glob;

use super::{Asset, LayerSpec};
use crate::check::Stack;
use crate::model::PLACEHOLDER_CONTROL;
use crate::model::facts::Family;
use crate::recipe::{AptPackage, EnvValue, InstallMethod, Recipe, Tool};

/// The packages of a bootstrapped base.
pub const BASE_LAYER: &str = "base";
pub const SYSTEM_LAYER: &str = "system";

/// nvcc links the first by default, and the second has no shared form.
pub const STATIC_KEPT: [&str; 2] = ["libcudart_static.a", "libnvptxcompiler_static.a"];

/// As patterns of dpkg's, in which `*` crosses folders.
const STATIC_PLACES: [&str; 5] =
    ["/usr/local/cuda-*/lib", "/usr/lib/*/libcu", "/usr/lib/*/libnccl", "/usr/lib/*/libnpp", "/usr/lib/*/libnv"];
const STATIC_END: &str = "*_static*.a";

/// Whether dpkg is told to leave out this file, unless the recipe keeps static libraries.
pub fn is_static_library(path: &str) -> bool {
    let matches =
        |start| Glob::new(&format!("{start}{STATIC_END}")).is_ok_and(|it| it.compile_matcher().is_match(path));
    path.ends_with(".a")
        && !STATIC_KEPT.contains(&path.rsplit('/').next().unwrap_or_default())
        && STATIC_PLACES.into_iter().any(matches)
}

pub fn system(recipe: &Recipe, stack: &Stack) -> LayerSpec {
    let has_nvcc = recipe.cuda.profile.has_nvcc();
    let mut part =
        LayerSpec::new(SYSTEM_LAYER, if has_nvcc { "Certificates and the host compiler" } else { "Certificates" });
    part.needs(["ca-certificates"]);
    if has_nvcc {
        part.needs(["g++", "make"]);
    }
    let mut compilers: Vec<_> = stack.toolkits.iter().filter_map(|toolkit| toolkit.gcc.as_ref()).collect();
    compilers.sort();
    compilers.dedup();
    part.needs(compilers.iter().filter(|gcc| ***gcc != stack.os.gcc_default).map(|gcc| format!("g++-{gcc}")));

    if stack.os.family == Family::Debian {
        let sources = r"find /etc/apt \( -name sources.list -o -name debian.sources \)";
        part.before.push(format!("{sources} -exec sed -i 's/ main$/ main contrib non-free/' {{}} +"));
    }
    super::host_secrets::keep_out(&mut part);
    let from_distro = stack.toolkits.iter().any(|toolkit| toolkit.from == InstallMethod::Distro);
    if from_distro {
        let content = PLACEHOLDER_CONTROL.map(|line| format!("{line}\n")).concat();
        part.assets.push(Asset { path: "/tmp/host-driver/DEBIAN/control".into(), content, executable: false });
        part.before.extend(
            ["dpkg-deb --build /tmp/host-driver", "dpkg --install /tmp/host-driver.deb", "rm -r /tmp/host-driver*"]
                .map(String::from),
        );
    }

    let mut filters = Vec::new();
    if !recipe.cuda.keep_static {
        filters.push("# Static maths libraries are gigabytes. The recipe's `cuda.static: true` keeps them.".into());
        filters.extend(STATIC_PLACES.map(|start| format!("path-exclude={start}{STATIC_END}")));
        filters.extend(STATIC_KEPT.map(|name| format!("path-include=/usr/*/{name}")));
    }
    if from_distro && recipe.cuda.tools.contains(&Tool::Samples) {
        filters.push("# The samples are among the documents, which slim images leave out.".into());
        filters.push("path-include=/usr/share/doc/nvidia-cuda-*".into());
    }
    if !filters.is_empty() {
        // dpkg reads these files in order, and the last rule that matches wins.
        part.assets.push(Asset {
            path: "/etc/dpkg/dpkg.cfg.d/zz-cudabox".into(),
            content: filters.join("\n") + "\n",
            executable: false,
        });
    }
    part
}

pub fn own_packages(recipe: &Recipe) -> Option<LayerSpec> {
    let mut apt = recipe.apt.clone();
    apt.extend(recipe.needs_useradd().then(|| AptPackage { name: "passwd".into(), version: None }));
    apt.sort();
    apt.dedup();
    let uses_nvidia_repository = apt
        .iter()
        .any(|it| ["cuda-", "libcudnn", "libnccl", "libnvinfer"].iter().any(|start| it.name.starts_with(start)));
    (!apt.is_empty()).then(|| LayerSpec {
        apt,
        uses_nvidia_repository,
        ..LayerSpec::new("apt", "The recipe's apt packages")
    })
}

/// What NVIDIA's runtime and the builders of extensions read.
pub fn runtime_variables(recipe: &Recipe, stack: &Stack) -> Vec<(String, EnvValue)> {
    let cuda = &stack.toolkit().version;
    // Any driver of the major will do, and with cuda-compat those of the major before.
    let least = cuda.major() - u32::from(recipe.wants_compat());
    let mut variables = vec![
        ("NVIDIA_VISIBLE_DEVICES", "all".to_owned()),
        ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility".into()),
        ("NVIDIA_REQUIRE_CUDA", format!("cuda>={least}.0")),
    ];
    if !stack.archs.is_empty() {
        variables.push(("CUDAARCHS", stack.archs.iter().map(|arch| arch.for_cmake()).collect::<Vec<_>>().join(";")));
        variables
            .push(("TORCH_CUDA_ARCH_LIST", stack.archs.iter().map(ToString::to_string).collect::<Vec<_>>().join(";")));
    }
    variables.into_iter().map(|(name, value)| (name.to_owned(), EnvValue::text(value))).collect()
}
