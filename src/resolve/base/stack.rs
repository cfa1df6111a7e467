//! Implements `from: base`: finds which CUDA, cuDNN, Python and frameworks the base image has.
//!
//! The recipe is then pinned to those versions, so that the usual compatibility checks apply.
//! Together the versions are called the stack. A framework is a package such as torch. A CUDA
//! series is a `major.minor` version. The inventory is what a script found in the image.

use std::borrow::Cow;

use pep440_rs::Version;

use super::inventory::{BaseInventory, read_embedded_lock};
use super::{lock_image, obtain_base, pins};
use crate::formats::wheel::ProvidedPackage;
use crate::host::Context;
use crate::model::facts::{Arch, Framework, TORCH_FAMILY};
use crate::model::version::{CudaVersion, CudnnVersion, Version as DottedVersion, VersionKind};
use crate::model::{Cause, Error, Result};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{BasePins, BaseStack, Lock, LockedBase};
use crate::recipe::Recipe;
use crate::resolve::python::ExistingPackages;

const INSTALL_INSTEAD: &str = "remove `from: base` to install one";

/// Runs the base image, and returns the versions and Python packages that the recipe takes from it.
pub async fn inspect_base_stack(
    context: &Context,
    recipe: &Recipe,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<(BaseStack, ExistingPackages)> {
    let reference = recipe
        .base_image()
        .expect("`from: base` is refused without an image");
    if Arch::of_this_machine() != Some(recipe.arch) {
        let message = format!(
            "`from: base` runs {reference} to see what it has, and this machine is not {}",
            recipe.arch
        );
        return Err(Error::refused(
            Cause::BaseMismatch,
            message,
            format!("lock it on an {} machine", recipe.arch),
        ));
    }

    let (locked, _) = lock_image(context, recipe.arch, &reference, previous, update).await?;
    let (_, image) = obtain_base(context, &locked, recipe.arch).await?;
    let inventory = BaseInventory::collect(context, &reference, &image.id).await?;
    let base_lock = read_embedded_lock(context, &reference, &image.id).await?;
    let (stack, existing) =
        match_recipe(recipe, &inventory, base_lock.as_ref()).map_err(|unmet| {
            Error::refused(
                Cause::BaseMismatch,
                format!("the base {reference} has {}", unmet.actual),
                unmet.fix,
            )
            .with_span(recipe.span_of(&unmet.key).or(recipe.span_of("base")))
        })?;
    if let Some(note) = stack.pins.note() {
        context.terminal.emit(note);
    }
    Ok((stack, existing))
}

/// Removes the base image's packages from a previous lock that did not use the base's Python.
///
/// Such a lock has its own copies of those packages, whose versions should no longer be preferred.
pub fn drop_wheels_in_base<'a>(lock: &'a Lock, existing: &ExistingPackages) -> Cow<'a, Lock> {
    let provided = &existing.inputs.provided;
    if provided.is_empty()
        || lock
            .stack
            .base
            .as_ref()
            .is_some_and(|base| base.python.is_some())
    {
        return Cow::Borrowed(lock);
    }
    let mut lock = lock.clone();
    lock.wheels.retain(|wheel| {
        wheel.layer != VENV_LAYER || provided.iter().all(|package| package.name != wheel.name)
    });
    Cow::Owned(lock)
}

/// Something that the recipe asks of the base image, and that the image does not have.
#[derive(Debug)]
struct UnmetRequest {
    /// The recipe key that asks for it.
    key: String,
    /// The end of the sentence "the base has ...".
    actual: String,
    fix: String,
}

impl UnmetRequest {
    fn new(key: impl Into<String>, actual: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            actual: actual.into(),
            fix: fix.into(),
        }
    }
}

/// Finds each component that the recipe takes from the base. `base_lock` is the lock in that image.
fn match_recipe(
    recipe: &Recipe,
    inventory: &BaseInventory,
    base_lock: Option<&Lock>,
) -> Result<(BaseStack, ExistingPackages), UnmetRequest> {
    let mut stack = BaseStack::default();
    if recipe.has_cuda_from_base() {
        stack.cuda = Some(match_cuda(recipe, inventory, base_lock)?);
    }
    if let Some(requested) = &recipe.cudnn
        && recipe.has_cudnn_from_base()
    {
        let versions = inventory
            .values("cudnn")
            .filter_map(CudnnVersion::parse_prefix);
        // Of several cuDNN versions in the image, prefer one that the recipe allows.
        let actual = versions.max_by_key(|version| requested.version.matches(version));
        let fix = "install it with `from: nvidia` under `cudnn`";
        stack.cudnn = Some(match_version(
            "cudnn",
            requested.version.version(),
            actual,
            fix,
        )?);
    }
    if !recipe.python_from_base {
        return Ok((stack, ExistingPackages::default()));
    }

    stack.python = Some(match_version(
        "python",
        recipe.python.as_ref(),
        inventory.python(),
        INSTALL_INSTEAD,
    )?);
    let packages = inventory.packages();
    if packages
        .iter()
        .all(|package| package.name.as_ref() != "pip")
    {
        return Err(UnmetRequest::new(
            "python",
            "no pip in its Python",
            INSTALL_INSTEAD,
        ));
    }
    let replaced = match_frameworks(recipe, inventory, &packages, &mut stack)?;
    let mut existing = keep_packages(packages, &replaced, base_lock);

    stack.pins = BasePins::of(base_lock, inventory.values("constraint"));
    pins::inherit_pins(&mut stack.pins, recipe, &mut existing, |name| {
        belongs_to_any(name.as_ref(), &replaced)
            || (!replaced.is_empty() && is_cuda_library(name.as_ref()))
    });
    Ok((stack, existing))
}

/// Returns `actual` if one version is a prefix of the other. For example, 12.9 matches 12.9.1.
fn match_version<K: VersionKind>(
    key: &str,
    requested: Option<&DottedVersion<K>>,
    actual: Option<DottedVersion<K>>,
    install_fix: &str,
) -> Result<DottedVersion<K>, UnmetRequest> {
    let Some(actual) = actual else {
        return Err(UnmetRequest::new(
            key,
            format!("no {}", K::NAME),
            install_fix,
        ));
    };
    if let Some(requested) = requested
        && !requested.is_prefix_of(&actual)
        && !actual.is_prefix_of(requested)
    {
        let fix = format!("set that version, or {install_fix}");
        return Err(UnmetRequest::new(
            key,
            format!("{} {actual}, not {requested}", K::NAME),
            fix,
        ));
    }
    Ok(actual)
}

fn match_cuda(
    recipe: &Recipe,
    inventory: &BaseInventory,
    base_lock: Option<&Lock>,
) -> Result<CudaVersion, UnmetRequest> {
    let locked = base_lock.and_then(|lock| lock.stack.cuda.first());
    let nvcc_series = inventory.cuda_series("nvcc");
    let has_nvcc = nvcc_series.is_some();
    // A distro installs its CUDA runtime among the system libraries and leaves the toolkit's folder
    // empty. The folder's name counts only if the image's lock confirms it.
    let folder_series = inventory
        .cuda_series("home")
        .filter(|folder_series| locked.is_some_and(|locked| folder_series.is_prefix_of(locked)));
    // The labels: `home` is the version in the name of the toolkit's folder, `runtime` that of the
    // CUDA runtime in the folder, and `torch-cuda` the CUDA that torch was built for.
    let series = nvcc_series
        .or(inventory.cuda_series("runtime"))
        .or(folder_series)
        .or(inventory.cuda_series("torch-cuda"));

    // Only the lock and the variable CUDA_VERSION (label `stated`) give the patch version.
    let mut full_versions = locked.cloned().into_iter().chain(
        inventory
            .values("stated")
            .filter_map(CudaVersion::parse_prefix),
    );
    let exact = full_versions.find(|version| Some(version.series()) == series);
    let requested = recipe.cuda.toolkits[0].version.version();
    let version = match_version(
        "cuda",
        requested,
        exact.or(series),
        "install it with `from: nvidia`",
    )?;

    // The profile says how much of the toolkit the recipe needs, such as `runtime` or `devel`.
    if recipe.cuda.profile.has_nvcc() && !has_nvcc {
        let actual = format!("no nvcc, which `profile: {}` needs", recipe.cuda.profile);
        let fix = "set `profile: runtime` under `cuda`, or start from a `devel` image";
        return Err(UnmetRequest::new("cuda", actual, fix));
    }
    Ok(version)
}

/// Records in `stack` the frameworks that the base provides. Returns the recipe's other frameworks,
/// which will be installed and replace any version in the base.
fn match_frameworks(
    recipe: &Recipe,
    inventory: &BaseInventory,
    packages: &[ProvidedPackage],
    stack: &mut BaseStack,
) -> Result<Vec<Framework>, UnmetRequest> {
    let torch_cuda = inventory.cuda_series("torch-cuda");
    let mut replaced = Vec::new();
    for (framework, requested) in &recipe.frameworks {
        let unmet = |actual: String| {
            UnmetRequest::new(format!("frameworks.{framework}"), actual, INSTALL_INSTEAD)
        };
        // The inventory reports the CUDA version of torch only, so other frameworks always pass.
        let is_cuda_build = *framework != Framework::Torch || torch_cuda.is_some();
        let is_allowed =
            |version: &Version| requested.version.contains(&Version::new(version.release()));
        let package = packages
            .iter()
            .find(|package| Framework::of_wheel(package.name.as_ref()) == Some(*framework));

        // A `variant` is a particular CUDA build, such as `cu126`. A recipe that asks for one keeps
        // the base's package only with `from: base`.
        match package.map(|package| &package.version) {
            Some(_) if !is_cuda_build && requested.from_base => {
                return Err(unmet("a torch that was built without CUDA".into()));
            }
            Some(actual)
                if is_allowed(actual)
                    && is_cuda_build
                    && (requested.from_base || requested.variant.is_none()) =>
            {
                stack
                    .frameworks
                    .insert(framework.to_string(), actual.clone());
            }
            Some(actual) if requested.from_base => {
                return Err(unmet(format!(
                    "{framework} {actual}, not {}",
                    requested.version
                )));
            }
            None if requested.from_base => return Err(unmet(format!("no {framework}"))),
            _ => replaced.push(*framework),
        }
    }
    if stack.frameworks.contains_key("torch") {
        stack.torch_cuda = torch_cuda;
    }
    Ok(replaced)
}

/// Returns the base's Python packages, except those that belong to a `replaced` framework.
fn keep_packages(
    packages: Vec<ProvidedPackage>,
    replaced: &[Framework],
    base_lock: Option<&Lock>,
) -> ExistingPackages {
    let mut existing = ExistingPackages::default();
    // Python imports the first of several packages with the same name. The order is reversed so
    // that this package replaces the others.
    for mut package in packages.into_iter().rev() {
        let name = package.name.as_ref();
        if belongs_to_any(name, replaced) {
            continue;
        }
        let is_pinned =
            framework_of(name).is_some() || (replaced.is_empty() && is_cuda_library(name));
        // The dependencies of a pinned package are already installed, often in versions that no
        // index has. Its requirements are therefore dropped, unless cudabox installed the package:
        // then they came from an index and can be resolved again.
        if is_pinned
            && base_lock
                .is_none_or(|lock| lock.wheels.iter().all(|wheel| wheel.name != package.name))
        {
            package.requires.clear();
        }
        existing.add(package, is_pinned);
    }
    existing
}

fn framework_of(package: &str) -> Option<Framework> {
    Framework::of_wheel(package).or(TORCH_FAMILY.contains(&package).then_some(Framework::Torch))
}

fn belongs_to_any(package: &str, frameworks: &[Framework]) -> bool {
    framework_of(package).is_some_and(|framework| frameworks.contains(&framework))
}

/// Returns true for the GPU libraries that frameworks depend on. `nvidia-ml-py` is not one: it only
/// wraps the driver's management API.
fn is_cuda_library(package: &str) -> bool {
    (package.starts_with("nvidia-") && package != "nvidia-ml-py") || package == "triton"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::check;

    const PYTORCH: &str = r#"stated:
python: 3.11.10
package: {"name": "pip", "version": "24.2", "requires": []}
package: {"name": "torch", "version": "2.5.1+cu124", "requires": ["sympy"]}
torch-cuda: 12.4
package: {"name": "Old.Egg", "version": "not one", "requires": []}
package: {"name": "nvidia-cudnn-cu12", "version": "9.1.0.70", "requires": []}
"#;

    fn pin_to_base(keys: &str, output: &str) -> Result<(Recipe, ExistingPackages), UnmetRequest> {
        let recipe =
            Recipe::from_text("r.yaml", &format!("os: jammy\nbase: team/image\n{keys}")).unwrap();
        match_recipe(&recipe, &BaseInventory(output.into()), None)
            .map(|(stack, existing)| (stack.apply_to(&recipe), existing))
    }

    #[test]
    fn the_versions_in_the_base_are_checked() {
        let keys =
            "cuda: {from: base, profile: runtime}\nframeworks: {torch: {from: base}}\ntargets: ";
        let (recipe, existing) = pin_to_base(&format!("{keys}[L4]"), PYTORCH).unwrap();
        let stack = check(&recipe).stack.as_map();
        assert_eq!(
            [&stack["python"], &stack["torch"], &stack["torch-variant"]],
            ["3.11.10", "2.5.1", "cu124"]
        );
        let pinned: Vec<_> = existing.pinned.iter().map(ToString::to_string).collect();
        assert_eq!(
            pinned,
            ["nvidia-cudnn-cu12==9.1.0.70", "torch==2.5.1+cu124"]
        );

        let findings = check(
            &pin_to_base(&format!("{keys}[RTX 5090]"), PYTORCH)
                .unwrap()
                .0,
        )
        .findings;
        assert!(
            findings
                .iter()
                .any(|finding| finding.is_error() && finding.cause == Cause::GpuTooNewForFramework),
            "{findings:?}"
        );
    }

    #[test]
    fn errors_report_what_the_base_image_lacks() {
        let toolkit = "nvcc: 12.4, V12.4.131\nstated: 12.4.1\ncudnn: 8.9.7\n";
        for (keys, output, what) in [
            ("cuda: {from: base}", "stated: 12.4.1\n", "no CUDA"),
            (
                "cuda: {from: base}",
                PYTORCH,
                "no nvcc, which `profile: devel` needs",
            ),
            (
                "cuda: {version: 12.4.0, from: base}",
                toolkit,
                "CUDA 12.4.1, not 12.4.0",
            ),
            (
                "cuda: {from: base}\ncudnn: 9",
                toolkit,
                "cuDNN 8.9.7, not 9",
            ),
            (
                "cuda: 12\npython: {version: 3.12, from: base}",
                PYTORCH,
                "Python 3.11.10, not 3.12",
            ),
            (
                "cuda: 12\nframeworks: {torch: {version: 2.6, from: base}}",
                PYTORCH,
                "torch 2.5.1+cu124, not ==2.6.*",
            ),
            (
                "cuda: 12\nframeworks: {jax: {from: base}}",
                PYTORCH,
                "no jax",
            ),
        ] {
            assert_eq!(pin_to_base(keys, output).err().unwrap().actual, what);
        }
    }
}
