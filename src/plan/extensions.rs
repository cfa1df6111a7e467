//! Plans the Python packages that are compiled into wheels: the recipe's extensions and the lock's
//! implicit sdists.
//!
//! An extension is a Python package that is built from source, such as a PyTorch CUDA extension. An
//! implicit sdist is a source distribution that is built only because its index has no wheel. A
//! lock records the exact versions and hashes of everything that a recipe installs. The stack is
//! the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks.

use std::collections::HashMap;

use pep508_rs::PackageName;

use super::LocalFiles;
use super::lock::{Lock, LockedExtension};
use crate::check::Stack;
use crate::model::{Cause, Error, Ident, Result};
use crate::recipe::{self, EnvSegment, EnvValue, Recipe};

/// A package to compile, with everything that its build needs to know.
#[derive(Clone)]
pub struct PlannedExtension {
    /// The recipe's entry, whose `env` has been extended with the GPU architectures to compile for.
    pub spec: recipe::Extension,
    /// The name of the package's index, unless that is the default index.
    pub index: Option<Ident>,
    pub locked: Option<LockedExtension>,
    /// The files of a package in a local folder.
    pub files: Option<LocalFiles>,
    /// The path at which the container mounts that folder, if the package is imported from there.
    pub mount: Option<String>,
    /// Whether only the dependency groups for `run` need the package.
    pub is_for_groups: bool,
}

/// Returns the lock's implicit sdists, followed by the recipe's extensions.
pub fn plan_extensions(
    recipe: &Recipe,
    stack: &Stack,
    lock: Option<&Lock>,
) -> Result<Vec<PlannedExtension>> {
    let defaults = default_variables(recipe, stack);
    let plan_extension = |spec: &recipe::Extension| -> Result<PlannedExtension> {
        let find_locked = |lock: &Lock| {
            lock.source_package(&spec.name)
                .ok_or_else(|| Lock::missing_entry_error(spec.name.as_ref()))
        };
        let remaining_defaults = defaults
            .iter()
            .filter(|(name, _)| spec.env.iter().all(|(set_name, _)| set_name != name));
        let locked = lock.map(find_locked).transpose()?;
        let prebuilt_url = locked.as_ref().and_then(|locked| locked.url.as_deref());
        // The lock's URL counts only if the recipe allows a prebuilt wheel.
        let (spec, index) = match prebuilt_url.filter(|_| spec.wheels.is_some()) {
            Some(url) => {
                let wheel = url.parse().ok().map(|url| spec.prebuilt_at(url));
                let wheel = wheel
                    .filter(|wheel| !wheel.needs_compiling())
                    .ok_or_else(|| {
                        Lock::missing_entry_error(&format!("the URL of a wheel of {}", spec.name))
                    })?;
                (wheel, None)
            }
            None => {
                let env = remaining_defaults.chain(&spec.env).cloned().collect();
                let index = recipe.indexes.get(&spec.name).cloned();
                (
                    recipe::Extension {
                        env,
                        ..spec.clone()
                    },
                    index,
                )
            }
        };
        Ok(PlannedExtension {
            spec,
            index,
            locked,
            files: None,
            mount: None,
            is_for_groups: false,
        })
    };

    let mut extensions = Vec::new();
    let sdists = lock.into_iter().flat_map(Lock::implicit_sdists);
    // An item with `wheels` of which none fits is locked as such an sdist, but has its own options.
    let has_wheels = |name: &PackageName| {
        (recipe.extensions.iter()).any(|it| it.name == *name && it.wheels.is_some())
    };
    for sdist in sdists.filter(|sdist| !has_wheels(&sdist.name)) {
        let version = sdist
            .version
            .as_ref()
            .ok_or_else(|| Lock::missing_entry_error(&format!("the version of {}", sdist.name)))?;
        let spec = recipe::Extension::implicit(recipe, &sdist.name, version);
        extensions.push(plan_extension(&recipe::Extension {
            is_built_in_separate_stage: sdist.in_stage,
            ..spec
        })?);
    }
    for spec in &recipe.extensions {
        let mut planned = plan_extension(spec)?;
        if spec.wheels.is_some() {
            match &planned.locked {
                // A stage that the recipe declares itself may not suit the extension.
                Some(locked) => {
                    planned.spec.is_built_in_separate_stage = locked.in_stage
                        && (spec.is_built_in_separate_stage
                            || recipe.stage(recipe::EXTENSIONS_STAGE).is_none())
                }
                None => require_nvcc(recipe, spec)?,
            }
        }
        extensions.push(planned);
    }
    Ok(extensions)
}

/// Fails unless something has nvcc to compile an item with `wheels` when there is no lock.
fn require_nvcc(recipe: &Recipe, spec: &recipe::Extension) -> Result<()> {
    if recipe.cuda.profile.has_nvcc() || spec.is_built_in_separate_stage {
        return Ok(());
    }
    let message = format!(
        "only a lock chooses a prebuilt wheel of {}, and the image has no nvcc to compile it",
        spec.name
    );
    let fix = "render with a lock, or add `stages: {extensions: {}}` to the recipe";
    Err(Error::refused(Cause::NotLocked, message, fix).with_span(spec.span.clone()))
}

/// Returns the variables that tell a build which GPUs to compile for. The recipe's `env` overrides
/// them.
fn default_variables(recipe: &Recipe, stack: &Stack) -> [(String, EnvValue); 3] {
    let archs = stack.extension_archs();
    let variables = [
        // Many projects skip their CUDA kernels when they find no GPU at build time.
        ("FORCE_CUDA", vec!["1".to_owned()]),
        (
            "TORCH_CUDA_ARCH_LIST",
            archs.iter().map(ToString::to_string).collect(),
        ),
        (
            "CUDAARCHS",
            archs.iter().map(|arch| arch.for_cmake()).collect(),
        ),
    ];
    variables.map(|(name, words)| {
        (
            name.to_owned(),
            expanded_value(&recipe.env, name).unwrap_or_else(|| EnvValue::text(words.join(";"))),
        )
    })
}

/// Returns the value of the variable `name`, with references to earlier variables of `env`
/// expanded. The image that compiles an extension does not have the recipe's other variables.
fn expanded_value(env: &[(String, EnvValue)], name: &str) -> Option<EnvValue> {
    /// Limits the expansion, since each variable could double the length of the previous one.
    const MAX_SEGMENTS: usize = 256;
    let mut expanded = HashMap::<&str, Vec<EnvSegment>>::new();
    for (name, value) in env {
        let segments = value.0.iter().flat_map(|segment| match segment {
            EnvSegment::Variable(other) if expanded.contains_key(other.as_str()) => {
                expanded[other.as_str()].clone()
            }
            _ => vec![segment.clone()],
        });
        let segments = segments.take(MAX_SEGMENTS).collect();
        expanded.insert(name, segments);
    }
    expanded.remove(name).map(EnvValue)
}

impl PlannedExtension {
    /// Returns the extension's entry in the lock. Only a rendered Dockerfile can be planned without
    /// one.
    pub fn expect_locked(&self) -> &LockedExtension {
        self.locked.as_ref().expect("a build has a lock")
    }
}
