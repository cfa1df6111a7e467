//! Computes the key under which a compiled wheel is cached, on this machine and in a team's shared
//! cache.
//!
//! The key comes from the recipe and its lock alone, so it is the same on every machine. It covers
//! what a compiler reads. It leaves out the image's other packages, so that adding one, or taking a
//! security update, does not cost an hour of compiling.

use std::collections::BTreeSet;

use crate::formats::deb::Origin;
use crate::model::{CacheKey, pattern};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Deb, Lock, LockedExtension, Noarch, Wheel};
use crate::plan::{LockedRecipe, PlannedExtension};
use crate::recipe::{Base, Recipe};

/// The version of the way in which wheels are compiled. Raise it when a change to cudabox gives
/// other wheels for the same lock, because machines with different releases share one cache.
const REVISION: u32 = 1;

/// The variables that affect only the speed of a compilation.
const PARALLELISM_VARIABLES: [&str; 4] = [
    "MAX_JOBS",
    "NVCC_THREADS",
    "CMAKE_BUILD_PARALLEL_LEVEL",
    "MAKEFLAGS",
];

/// Returns the key of the wheel that `extension` gives when it is compiled in the image `compiler`.
pub fn wheel_key(extension: &PlannedExtension, compiler: &LockedRecipe) -> CacheKey {
    let LockedRecipe { recipe, lock, .. } = compiler;
    let spec = &extension.spec;
    let locked = extension.expect_locked();
    // `MAKEFLAGS` may also assign variables, as in `-j4 CFLAGS=-O0`.
    let env = Vec::from_iter(spec.env.iter().filter(|(name, value)| {
        !PARALLELISM_VARIABLES.contains(&name.as_str()) || value.to_string().contains('=')
    }));
    let source = (&spec.name, locked.blob, spec.subdirectory(), env);

    // The distro's official image is left out, because it changes monthly but keeps its ABI. Any
    // other base may have its own compilers and variables.
    let is_own_base = matches!(recipe.base, Base::Image(_)) || recipe.uses_components_of_base();
    let base = lock.base.as_ref().filter(|_| is_own_base);
    let stack = &lock.stack;
    let system = (
        (recipe.os.id(), recipe.arch.to_string()),
        base.map(|base| (&base.layers, base.config)),
        (&stack.cuda, &stack.gcc, &stack.python),
        (&stack.cudnn, &stack.nccl, &stack.tensorrt),
        recipe.cuda.keep_static,
    );
    let patches = lock.patches.iter().filter(|deb| is_named(deb, recipe));
    let debs = lock.debs.iter().chain(patches);
    let debs = BTreeSet::from_iter(debs.filter_map(|deb| deb_input(deb, recipe)));
    let inputs = (REVISION, source, system, debs, files_read(locked, lock));
    CacheKey::new("compiled wheel", inputs)
}

/// Returns the hashes of the wheels, conda packages and installers that a compilation may read.
fn files_read(extension: &LockedExtension, lock: &Lock) -> BTreeSet<String> {
    // `against` names the build requirements that the image itself installs.
    let LockedExtension { against, tools, .. } = extension;
    let is_read = |wheel: &&Wheel| match wheel.name.as_ref() {
        "pip" => false,
        // The other layers hold the toolkit, cuDNN and the like.
        _ if wheel.layer != VENV_LAYER => true,
        name => {
            name.starts_with("nvidia-")
                || wheel.is_linked_by_extensions()
                || against.contains(&wheel.name)
        }
    };
    // Any conda package may have headers, libraries or a compiler, unless it is plain Python.
    let conda_packages = lock.conda.iter().flat_map(|conda| &conda.packages);
    let conda_packages = conda_packages.filter(|package| {
        package.noarch != Some(Noarch::Python)
            || against
                .iter()
                .any(|name| package.provides.contains_key(name))
    });
    // Build tools and image packages form one set, so the key stays the same if a tool becomes a
    // package of the image.
    let wheels = lock.wheels.iter().filter(is_read).chain(tools);
    (wheels.map(|wheel| wheel.blob))
        .chain(conda_packages.map(|package| package.blob))
        .chain(lock.files.iter().map(|file| file.blob))
        .map(|blob| blob.sha256.to_string())
        .collect()
}

/// Returns whether the recipe names a deb as a library to build with. Such a library may be linked
/// statically, so its security updates must reach the wheel.
fn is_named(deb: &Deb, recipe: &Recipe) -> bool {
    let name = deb.name.as_str();
    name.ends_with("-dev") && recipe.apt.iter().any(|package| package.name == name)
}

/// Returns what the key holds of a deb, if that has headers, a compiler or a build tool.
fn deb_input(deb: &Deb, recipe: &Recipe) -> Option<String> {
    let name = deb.name.as_str();
    let is_tool = pattern!(
        r"\A(gcc|g\+\+|gfortran|clang|lld|rustc|swig)(-[.\d]+)?\z",
        r"\A(binutils|make|cmake|ninja-build|meson|nasm|pkgconf|pkg-config|protobuf-compiler)\z",
        r"\A(cuda-(nvcc|nvvm|crt|cccl)-|libnvvm|nvidia-cuda-toolkit)",
    );
    // The kernel's headers change with every update of the kernel, and their ABI does not.
    let has_headers =
        pattern!(r"-dev(-|\z)", r"-headers-").is_match(name) && name != "linux-libc-dev";
    // The packages of a vendor's own repository follow no convention for their names.
    if !has_headers && !is_tool.is_match(name) && deb.source != Origin::Recipe {
        return None;
    }
    let is_from_distro = matches!(
        deb.source,
        Origin::Ubuntu | Origin::Debian | Origin::DebianSecurity
    );
    if is_named(deb, recipe) || !is_from_distro {
        return Some(format!("{name} {}", deb.blob.sha256));
    }
    // The distro's own revision, such as `-9+deb12u3`, keeps the interface of a package.
    let version = deb.version.as_str();
    let upstream = version
        .rsplit_once('-')
        .map_or(version, |(upstream, _)| upstream);
    Some(format!("{name} {upstream}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Sha256;
    use crate::plan::extensions::plan_extensions;

    const RECIPE: &str = "name: a\nos: debian 12\ncuda: 12.9\ntargets: [L4]\napt: [libz-dev]
pip: [{name: ops, env: {MAKEFLAGS: -j4, MODE: one}}]";

    /// Returns the key for [`RECIPE`] and a lock of it, after one replacement in their text. In the
    /// lock, `#NAME` stands for a file's size and hash.
    fn key_after(old: &str, new: &str) -> CacheKey {
        let debs = [
            ("libc6-dev", "2.36-9", "debian"),
            ("linux-libc-dev", "6.1.1-1", "debian"),
            ("libz-dev", "1.2-1", "debian"),
            ("g++-12", "12.2.0-14", "debian"),
            ("openssl", "3.0.15-1", "debian"),
            ("cuda-nvcc-12-9", "12.9.41-1", "nvidia"),
        ];
        let debs = debs.map(|(name, version, source)| {
            format!("{{name='{name}', version='{version}', layer='a', source='{source}', path='a', #{name}}},")
        });
        let wheels = ["torch", "nvidia-cublas-cu12", "tqdm", "pybind11"].map(|name| {
            format!("{{name='{name}', version='1', layer='{VENV_LAYER}', file='a.whl', #{name}}},")
        });
        let lock = format!(
            "format=1\ndate='2025-01-01T00:00:00Z'\nasked={{}}\nstack={{cuda=['12.9.0'], gcc=['12'], python='3.11'}}
deb=[{}]\nwheel=[{}]\nextension=[{{name='ops', version='1', file='a.zip', against=['pybind11'], #source}}]",
            debs.concat(),
            wheels.concat()
        );
        assert!(RECIPE.contains(old) || lock.contains(old), "{old}");
        let mut lock = lock.replacen(old, new, 1);
        while let Some(name) = pattern!(r"(#[^}]+)").value(&lock).map(String::from) {
            lock = lock.replacen(&name, &format!("size=1, sha256='{}'", Sha256::of(&name)), 1);
        }
        let recipe = Recipe::from_text("r.yaml", &RECIPE.replacen(old, new, 1)).unwrap();
        let locked = LockedRecipe::new(recipe, Lock::from_text("r.lock", &lock).unwrap());
        let extensions =
            plan_extensions(&locked.recipe, locked.stack(), Some(&locked.lock)).unwrap();
        wheel_key(&extensions[0], &locked)
    }

    #[test]
    fn the_key_changes_with_what_a_compiler_reads_and_with_nothing_else() {
        let original = key_after("", "");
        let patch = |name| {
            let fields = "version='9-1', layer='security', source='debian', path='a', #patch";
            format!("asked={{}}\npatch=[{{name='{name}', {fields}}}]")
        };
        for (old, new, must_change) in [
            ("#source", "#other", true),
            ("MODE: one", "MODE: two", true),
            ("-j4", "-j4 CFLAGS=-O0", true),
            ("L4", "H100", true),
            ("cuda: 12.9", "cuda: {version: 12.9, static: true}", true),
            ("python='3.11'", "python='3.12'", true),
            ("#torch", "#other", true),
            ("#nvidia-cublas-cu12", "#other", true),
            ("#pybind11", "#other", true),
            ("#cuda-nvcc-12-9", "#other", true),
            ("#libz-dev", "#other", true),
            ("12.2.0-14", "12.3.0-1", true),
            ("name='openssl'", "name='libssl-dev'", true),
            ("name='openssl'", "name='cmake'", true),
            ("asked={}", &patch("libz-dev"), true),
            ("asked={}", &patch("libc6-dev"), false),
            ("name: a", "name: b", false),
            ("2025", "2026", false),
            ("-j4", "-j64", false),
            ("#tqdm", "#other", false),
            ("3.0.15-1", "3.0.16-1", false),
            ("2.36-9", "2.36-9+deb12u1", false),
            ("#libc6-dev", "#other", false),
            ("6.1.1-1", "6.1.2-1", false),
        ] {
            assert_eq!(
                key_after(old, new) != original,
                must_change,
                "{old} -> {new}"
            );
        }
    }
}
