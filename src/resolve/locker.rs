//! Runs the steps that lock one image, and assembles their results into a [`Lock`].
//!
//! The other modules of `resolve` implement those steps as methods of [`Locker`].
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs. The stack is the chosen versions of CUDA, cuDNN, Python and the frameworks. A
//! `LayerSpec` describes what one image layer installs.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use tokio::sync::OnceCell;

use super::Resolver;
use super::apt::DebSources;
use super::cuda::AttemptError;
use super::files::LockedFiles;
use super::python::{ExistingPackages, SdistSandbox, Uv};
use crate::check::{self, Stack, Verdict};
use crate::formats::wheel::Platform;
use crate::host::Context;
use crate::model::facts::JitCompiler;
use crate::model::version::{
    CudaVersion, CudnnVersion, NcclVersion, PythonVersion, TensorrtVersion,
};
use crate::model::{Result, Severity};
use crate::plan::layers::{self, Component, LayerFiles, LayerSpec, VENV_LAYER};
use crate::plan::lock::{
    BaseStack, FORMAT, Lock, LockInputs, LockedConda, LockedDependencies, LockedFolder,
    LockedStack, Wheel,
};
use crate::recipe::{CudnnInstallMethod, Recipe};

/// The state that is shared by the steps that lock one image.
pub struct Locker<'a> {
    pub sandbox: &'a dyn SdistSandbox,
    pub context: &'a Context,
    pub recipe: &'a Recipe,
    /// The lock whose versions are kept wherever they still fit.
    pub previous: Option<&'a Lock>,
    /// Whether to ask registries for the newest image of each tag.
    pub update: bool,
    /// The Python packages that come from the base image or are built from source.
    pub existing: ExistingPackages,
    uv: OnceCell<Uv<'a>>,
}

impl<'a> Locker<'a> {
    pub fn new(
        resolver: Resolver<'a>,
        recipe: &'a Recipe,
        previous: Option<&'a Lock>,
        update: bool,
        existing: ExistingPackages,
    ) -> Self {
        let Resolver { context, sandbox } = resolver;
        Self {
            sandbox,
            context,
            recipe,
            previous,
            update,
            existing,
            uv: OnceCell::new(),
        }
    }

    /// Returns uv, which is found or installed on first use.
    pub async fn uv(&self) -> Result<&Uv<'a>> {
        self.uv.get_or_try_init(|| Uv::find(self.context)).await
    }

    /// Locks the image. `inputs` and `base_stack` are recorded in the lock as they are.
    pub async fn lock_image(
        self,
        inputs: LockInputs,
        base_stack: Option<BaseStack>,
    ) -> Result<Lock, AttemptError> {
        let recipe = self.recipe;
        let terminal = &self.context.terminal;

        // Check the recipe against the built-in compatibility tables before any download. The empty
        // list means that the repositories' toolkit releases are not known yet.
        let Verdict { stack, findings } = self.choose_stack(&[]);
        terminal.emit_or_fail(&findings, Severity::Error)?;
        terminal.status("Resolving", format!("packages for {}", recipe.os));
        let _spinner = terminal.spinner("resolving");
        let specs = layers::layer_specs(recipe, &stack);
        let (sources, conda) = tokio::try_join!(
            self.read_deb_sources(&stack, &specs),
            self.lock_conda(&stack, &[])
        )?;

        let mut lock = match conda {
            Some(conda) => self.lock_on_top_of(conda, &stack, &sources).await?,
            None => self.lock_packages(&stack, &sources, None).await?,
        };
        lock.asked = inputs;
        // The decisions include what the base image answered for the keys that the recipe omits.
        if let Some(base) = base_stack {
            let answers = lock.stack.base.take().and_then(|recorded| recorded.answers);
            lock.stack.base = Some(BaseStack { answers, ..base });
        }
        Ok(lock)
    }

    /// Locks everything but the conda environment, which has been solved already.
    pub async fn lock_packages(
        mut self,
        tentative_stack: &Stack,
        sources: &DebSources,
        conda: Option<&LockedConda>,
    ) -> Result<Lock, AttemptError> {
        let recipe = self.recipe;
        let mut stack = self.choose_among_sources(
            &layers::layer_specs(recipe, tentative_stack),
            sources,
            conda,
        )?;
        let python = stack
            .python
            .as_ref()
            .map_or(&recipe.os.python_default, |python| &python.version);
        let platform = recipe.platform(python);
        // Extensions are Python packages that the recipe takes from git, a URL or a source archive.
        // `sdists` are the source archives of the packages that have no suitable wheel.
        let mut source_packages = self.fetch_extensions(&stack, &platform).await?;
        let environment = self.lock_environment(&stack, &platform).await?;
        source_packages.extend(environment.sdists);
        self.choose_cudnn(&mut stack, &environment.wheels);
        self.decide_triton(&mut stack, &environment.wheels);

        let specs = layers::layer_specs(recipe, &stack);
        let debs = self.lock_debs(&stack, &specs, sources)?;
        let contents = specs
            .iter()
            .map(|spec| self.lock_layer(spec, &environment.wheels, &platform));
        let contents = try_join_all(contents).await?;

        let mut lock = Lock {
            format: FORMAT,
            date: self.context.started,
            debs_date: None,
            python_first: debs.python_first,
            nvidia_key: sources.nvidia_key.clone(),
            apt_keys: sources.apt_keys.clone(),
            asked: LockInputs::new(),
            stack: locked_stack(&stack),
            base: sources.base.clone(),
            base_debs: sources.base_debs.clone(),
            debs: debs.debs,
            patches: debs.patches,
            conda: conda.cloned(),
            wheels: Vec::new(),
            files: sources.installer_files.clone(),
            extensions: Vec::new(),
            folders: Vec::new(),
            work: None,
            downloads: self.lock_downloads().await?,
            images: self.lock_copied_images().await?,
            depends: LockedDependencies {
                deb: debs.depends,
                wheel: environment.depends,
            },
            stages: BTreeMap::new(),
        };
        add_layer_contents(&mut lock, &specs, contents);
        record_conda_versions(&mut lock, recipe, &stack);
        lock.extensions = self
            .lock_extensions(source_packages, &environment.wheels, &platform)
            .await?;
        lock.folders = LockedFolder::take_from(&mut lock.extensions, recipe);
        // Record the choices that a later cudabox might make differently, such as the GPU archs.
        lock.record_decisions(recipe, &stack);
        Ok(lock)
    }

    /// Decides whether the image gets what Triton needs at run time. Any package may depend on
    /// Triton, and some builds of torch do not, so only the resolved packages can tell.
    fn decide_triton(&self, stack: &mut Stack, wheels: &[Wheel]) {
        let from_base = self.existing.inputs.provided.iter();
        let has_triton = (wheels.iter().map(|wheel| &wheel.name))
            .chain(from_base.map(|package| &package.name))
            .any(|name| ["triton", "pytorch-triton"].contains(&name.as_ref()));
        if has_triton && self.recipe.jit {
            stack.jit.insert(JitCompiler::Triton);
        } else {
            stack.jit.remove(&JitCompiler::Triton);
        }
    }

    /// Chooses the stack again, among the toolkits that the apt sources offer, and judges the conda
    /// environment against it.
    fn choose_among_sources(
        &self,
        specs: &[LayerSpec],
        sources: &DebSources,
        conda: Option<&LockedConda>,
    ) -> Result<Stack> {
        let mut verdict = self.choose_stack(&self.available_toolkits(sources, specs)?);
        if let Some(conda) = conda {
            check::add_conda_findings(self.recipe, &conda.specs(), &mut verdict);
        }
        self.context
            .terminal
            .emit_or_fail(&verdict.findings, Severity::Note)?;
        Ok(verdict.stack)
    }

    /// Locks the files and wheels of one layer. `venv_wheels` are those of the virtual environment.
    async fn lock_layer(
        &self,
        spec: &LayerSpec,
        venv_wheels: &[Wheel],
        platform: &Platform,
    ) -> Result<(LockedFiles, Vec<Wheel>)> {
        if matches!(spec.files, Some(LayerFiles::Installer(_))) {
            // Installers were locked together with the apt sources.
            return Ok((LockedFiles::default(), Vec::new()));
        }
        if spec.name == VENV_LAYER {
            return Ok((LockedFiles::default(), venv_wheels.to_vec()));
        }
        tokio::try_join!(
            self.lock_files(spec),
            self.lock_layer_wheels(spec, platform)
        )
    }
}

fn locked_stack(stack: &Stack) -> LockedStack {
    // A `shared` cuDNN is the Python packages' wheel, which then serves the whole image.
    let cudnn_from_wheel = stack
        .cudnn
        .as_ref()
        .filter(|cudnn| cudnn.shared)
        .map(|cudnn| &cudnn.version);
    let requested_cudnn = stack
        .cudnn
        .as_ref()
        .and_then(|cudnn| cudnn.wanted.version());
    LockedStack {
        cuda: stack
            .toolkits
            .iter()
            .map(|toolkit| toolkit.version.clone())
            .collect(),
        gcc: stack
            .toolkits
            .iter()
            .filter_map(|toolkit| toolkit.gcc.clone())
            .collect(),
        cudnn: cudnn_from_wheel.or(requested_cudnn).cloned(),
        cudnn_shared: cudnn_from_wheel.is_some(),
        python: stack.python.as_ref().map(|python| python.version.clone()),
        jit: stack.jit.clone(),
        ..LockedStack::default()
    }
}

/// Adds each layer's files and wheels to `lock`. `contents` is in the same order as `specs`.
fn add_layer_contents(
    lock: &mut Lock,
    specs: &[LayerSpec],
    contents: Vec<(LockedFiles, Vec<Wheel>)>,
) {
    for (spec, (locked, wheels)) in specs.iter().zip(contents) {
        lock.files.extend(locked.files);
        lock.wheels.extend(wheels);
        if let Some(version) = locked.version.or_else(|| main_package_version(lock, spec)) {
            record_exact_version(&mut lock.stack, spec, &version);
        }
    }
    lock.wheels
        .sort_by(|left, right| (&left.name, &left.layer).cmp(&(&right.name, &right.layer)));
    lock.files
        .sort_by(|left, right| (&left.name, &left.layer).cmp(&(&right.name, &right.layer)));
}

/// Records the exact versions of cuDNN and NCCL, if the conda environment provides them.
fn record_conda_versions(lock: &mut Lock, recipe: &Recipe, stack: &Stack) {
    let version_of = |name| Some(lock.conda.as_ref()?.package(name)?.version.as_str());
    if stack
        .cudnn
        .as_ref()
        .is_some_and(|cudnn| cudnn.from == CudnnInstallMethod::Conda)
    {
        lock.stack.cudnn = version_of("cudnn").and_then(CudnnVersion::parse_prefix);
    }
    if recipe.nccl.is_some() && recipe.has_cuda_from_conda() {
        lock.stack.nccl = version_of("nccl").and_then(NcclVersion::parse_prefix);
    }
}

/// Returns the locked version of a layer's main package: its library deb, or else its first
/// required wheel.
fn main_package_version(lock: &Lock, spec: &LayerSpec) -> Option<String> {
    if let Some(library) = &spec.library
        && let Some(deb) = lock
            .debs
            .iter()
            .find(|deb| deb.name.as_str() == library.names[0])
    {
        return Some(deb.version.to_string());
    }
    let name = &spec.wheels.as_ref()?.requirements.first()?.name;
    let wheel = lock
        .wheels
        .iter()
        .find(|wheel| wheel.layer == spec.name && wheel.name == *name)?;
    Some(wheel.version.to_string())
}

/// Records `version` as the version of the component that the layer installs.
fn record_exact_version(stack: &mut LockedStack, spec: &LayerSpec, version: &str) {
    match (spec.provides, &spec.files) {
        (Some(Component::Toolkit(position)), _) => {
            if let Some(version) = CudaVersion::parse_prefix(version) {
                stack.cuda[position] = version;
            }
        }
        (Some(Component::Cudnn), _) => stack.cudnn = CudnnVersion::parse_prefix(version),
        (Some(Component::Nccl), _) => stack.nccl = NcclVersion::parse_prefix(version),
        (Some(Component::Tensorrt), _) => stack.tensorrt = TensorrtVersion::parse_prefix(version),
        (None, Some(LayerFiles::Python(_))) => stack.python = PythonVersion::parse_prefix(version),
        (None, _) => {}
    }
}
