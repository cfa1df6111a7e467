//! Checks a recipe's targets against the image's CUDA toolkit. A target is a machine (a GPU and a
//! driver) that the image must run on.
//!
//! The tables are the compatibility data built into cudabox. `cuda-compat` is NVIDIA's forward
//! compatibility package, which lets a data-centre GPU run a newer CUDA than its driver supports.
//!
//! A series is a `major.minor` version, such as 12.9. A driver branch is the first number of a
//! driver's version, such as 580. The profile says how much of the toolkit is installed.

use std::fmt::{self, Display};

use crate::model::facts::{
    Arch, CodeArch, ForwardCompatibility, Gpu, ServerCuda, Sm, ToolkitRelease,
};
use crate::model::version::{CudaVersion, DriverVersion};
use crate::model::{Cause, Finding, Severity, Target};
use crate::recipe::Recipe;

/// What the rules about a machine need to know besides its GPU and driver.
#[derive(Clone, Copy)]
pub struct MachineContext {
    pub arch: Arch,
    /// Whether `cuda-compat` is installed to replace the driver's user-space libraries.
    pub compat: bool,
    /// The words that messages use for the machine, such as "the target".
    pub machine: &'static str,
}

impl MachineContext {
    pub fn of(recipe: &Recipe) -> Self {
        Self {
            arch: recipe.arch,
            compat: recipe.wants_cuda_compat(),
            machine: "the target",
        }
    }
}

/// Runs `check` on each target, and locates each finding at that target's `driver` or `gpu` key.
pub fn check_each_target(recipe: &Recipe, check: impl Fn(&Target) -> Vec<Finding>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (position, target) in recipe.targets.iter().enumerate() {
        for finding in check(target) {
            let is_about_driver = matches!(
                finding.cause,
                Cause::CompatLibraryMismatch
                    | Cause::DriverTooNew
                    | Cause::DriverTooOld
                    | Cause::PtxNewerThanDriver
            );
            let key = format!(
                "targets.{position}.{}",
                if is_about_driver { "driver" } else { "gpu" }
            );
            let span = recipe
                .span_of(&key)
                .or_else(|| recipe.span_of(&format!("targets.{position}")));
            findings.push(finding.with_span(span));
        }
    }
    findings
}

/// Reports the problems with the targets that no choice of versions can fix.
pub fn check_targets(recipe: &Recipe) -> Vec<Finding> {
    check_each_target(recipe, |target| {
        let arch_warning = target
            .gpu
            .as_ref()
            .filter(|gpu| gpu.needs_arm() && recipe.arch != Arch::Arm64)
            .map(|gpu| {
                let message = format!(
                    "{gpu} comes in arm64 machines, but the image is for {}",
                    recipe.arch
                );
                Finding::warning(Cause::ArchMismatch, message).with_fix("set `arch: arm64`")
            });
        check_driver_on_gpu(MachineContext::of(recipe), target)
            .into_iter()
            .chain(arch_warning)
            .collect()
    })
}

/// Checks that the target's driver supports its GPU.
pub fn check_driver_on_gpu(context: MachineContext, target: &Target) -> Option<Finding> {
    let machine = context.machine;
    let gpu = target.gpu.as_ref()?;
    let driver = target.driver.as_ref()?;
    // The first toolkit that compiles for this GPU.
    let first_toolkit = gpu.first_cuda.as_ref().and_then(ToolkitRelease::of);
    match (&gpu.last_driver_branch, first_toolkit) {
        (Some(last_branch), _) if last_branch.is_below(driver) => Some(Finding::error(
            Cause::DriverTooNew,
            format!("the last driver for {gpu} is {last_branch}, but {machine} has {driver}"),
        )),
        (_, Some(first_toolkit)) if driver.is_below(&first_toolkit.driver_branch) => {
            // Some Ampere GPUs were already supported by the driver branch before their toolkit's.
            let severity = if first_toolkit.cuda.series() < CudaVersion::new(&[11, 8]) {
                Severity::Warning
            } else {
                Severity::Error
            };
            let message = format!(
                "{gpu} needs driver {} or newer, but {machine} has {driver}",
                first_toolkit.driver_branch
            );
            let fix = format!("upgrade the driver to {}", first_toolkit.driver_branch);
            Some(Finding::new(severity, Cause::DriverTooOld, message).with_fix(fix))
        }
        _ => None,
    }
}

/// Checks each target's driver and GPU against a CUDA version.
pub fn check_toolkit_on_targets(recipe: &Recipe, cuda: &CudaVersion) -> Vec<Finding> {
    let name = CudaLabel(cuda);
    check_each_target(recipe, |target| {
        let driver_finding = check_minimum_driver(MachineContext::of(recipe), target, &name, cuda)
            .or_else(|| check_nvcc_output(recipe, target, cuda));
        let gpu_finding = target.gpu.as_ref().and_then(|gpu| {
            check_jetson(recipe, gpu, cuda).or_else(|| check_toolkit_on_gpu(gpu, cuda))
        });
        driver_finding.into_iter().chain(gpu_finding).collect()
    })
}

/// Checks that a Jetson board can run the server builds of CUDA that cudabox installs. A base image
/// such as NVIDIA's l4t-jetpack brings the board's own CUDA, and always passes.
fn check_jetson(recipe: &Recipe, gpu: &Gpu, cuda: &CudaVersion) -> Option<Finding> {
    const ON_JETPACK: &str =
        "name an image of JetPack as `base`, with `arch: arm64` and `cuda: {from: base}`";
    if recipe.has_cuda_from_base() {
        return None;
    }
    let cause = Cause::ArchMismatch;
    match gpu.server_cuda() {
        ServerCuda::Always => None,
        ServerCuda::Never => {
            let message = format!(
                "{gpu} runs only JetPack's builds of CUDA, and cudabox installs those for servers"
            );
            Some(Finding::error(cause, message).with_fix(ON_JETPACK))
        }
        ServerCuda::Since {
            cuda: first,
            jetpack,
        } if cuda.is_below(&first) || recipe.arch != Arch::Arm64 => {
            let message = format!(
                "{gpu} runs JetPack's builds of CUDA, and of those for servers only {first} or \
                 newer on arm64, not {} on {}",
                cuda.series(),
                recipe.arch
            );
            let fix = format!(
                "for JetPack {jetpack}, use CUDA {first} with `arch: arm64`; \
                 for an older one, {ON_JETPACK}"
            );
            Some(Finding::error(cause, message).with_fix(fix))
        }
        ServerCuda::Since { jetpack, .. } => {
            let message = format!("{gpu} runs this image only under JetPack {jetpack} or newer");
            Some(
                Finding::warning(cause, message)
                    .with_fix(format!("for an older one, {ON_JETPACK}")),
            )
        }
    }
}

/// Returns whether every target's driver and GPU is new enough for `cuda`.
pub fn can_run(recipe: &Recipe, cuda: &CudaVersion) -> bool {
    oldest_supported_sm(cuda).is_none_or(|oldest| recipe.gpus().all(|gpu| gpu.sm >= oldest))
        && !recipe
            .gpus()
            .filter_map(|gpu| check_jetson(recipe, gpu, cuda))
            .any(|finding| finding.is_error())
        && recipe
            .targets
            .iter()
            .all(|target| driver_runs(MachineContext::of(recipe), target, cuda))
}

/// Displays a version as `CUDA 12.9`. It avoids formatting a string unless there is a finding.
struct CudaLabel<'a>(&'a CudaVersion);

impl Display for CudaLabel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "CUDA {}", self.0.series())
    }
}

/// Returns the target's driver if it runs `cuda` only through minor-version compatibility. Such a
/// driver cannot compile that CUDA's PTX.
pub fn driver_too_old_for_ptx<'a>(
    context: MachineContext,
    target: &'a Target,
    cuda: &CudaVersion,
) -> Option<&'a DriverVersion> {
    // Without a minor version, the matching driver branch is unknown.
    if cuda.parts().len() <= 1 {
        return None;
    }
    let driver = target.driver.as_ref()?;
    let is_older_than_toolkit = driver.is_below(&ToolkitRelease::of(cuda)?.driver_branch);
    (is_older_than_toolkit
        && !(context.compat && forward_compatibility(target) != ForwardCompatibility::Refused))
        .then_some(driver)
}

/// Checks the code that the image's nvcc will compile. A driver that relies on minor-version
/// compatibility runs only native code, and not PTX.
fn check_nvcc_output(recipe: &Recipe, target: &Target, cuda: &CudaVersion) -> Option<Finding> {
    if !recipe.cuda.profile.has_nvcc() {
        return None;
    }
    let driver = driver_too_old_for_ptx(MachineContext::of(recipe), target, cuda)?;
    let name = CudaLabel(cuda);
    let cause = Cause::PtxNewerThanDriver;
    let ptx_message = || {
        format!(
            "driver {driver} runs {name} by minor-version compatibility, but cannot compile its PTX"
        )
    };
    let archs_run_on = |gpu: &Gpu, allow_ptx| {
        recipe.archs.iter().any(|arch| {
            CodeArch {
                ptx: allow_ptx && arch.ptx,
                ..*arch
            }
            .runs_on(gpu.sm)
        })
    };
    Some(match &target.gpu {
        Some(gpu) if archs_run_on(gpu, true) && !archs_run_on(gpu, false) => Finding::error(
            cause,
            format!(
                "`archs` gives {gpu} only PTX, and driver {driver} cannot compile PTX of {name}"
            ),
        ),
        Some(gpu) => Finding::note(cause, ptx_message()).with_fix(format!(
            "when you call nvcc yourself, pass `-arch={}`",
            gpu.sm
        )),
        None if recipe.archs.is_empty() => Finding::warning(cause, ptx_message())
            .with_fix("name the target's `gpu`, so that code is compiled for the GPU itself"),
        None => Finding::note(cause, ptx_message()),
    })
}

/// Returns the oldest compute capability that `cuda` supports. A version newer than the tables gets
/// the limit of the newest known one, because dropped GPUs do not come back.
pub fn oldest_supported_sm(cuda: &CudaVersion) -> Option<Sm> {
    let newest = ToolkitRelease::newest();
    let release = ToolkitRelease::of(cuda).or((newest.cuda < *cuda).then_some(newest))?;
    Some(release.sm_min)
}

/// Returns whether `cuda` is known to be too old to compile native code for this GPU.
pub fn predates(cuda: &CudaVersion, gpu: Sm) -> bool {
    ToolkitRelease::of(cuda)
        .is_some_and(|release| !release.sm_list.iter().any(|sm| sm.cubin_runs_on(gpu)))
}

/// Checks that a CUDA version is neither too new nor too old for a GPU.
pub fn check_toolkit_on_gpu(gpu: &Gpu, cuda: &CudaVersion) -> Option<Finding> {
    let name = CudaLabel(cuda);
    let oldest = oldest_supported_sm(cuda)?;
    if gpu.sm < oldest {
        let message = format!("{name} has dropped {gpu}: it starts at {oldest}");
        return Some(Finding::error(Cause::GpuTooOldForToolkit, message));
    }
    predates(cuda, gpu.sm).then(|| {
        let message = format!(
            "{name} predates {gpu}, which can run only its PTX, after a slow first compile"
        );
        let fix = gpu
            .first_cuda
            .as_ref()
            .map(|first| format!("use CUDA {first} or newer"));
        Finding::warning(Cause::GpuTooNewForToolkit, message)
            .with_fix(fix.unwrap_or("use a newer CUDA".into()))
    })
}

fn forward_compatibility(target: &Target) -> ForwardCompatibility {
    target
        .gpu
        .as_ref()
        .map_or(ForwardCompatibility::Unknown, Gpu::forward_compatibility)
}

/// Returns the target's driver and the minimum driver for `cuda`, if the target's is older than
/// that.
fn driver_below_minimum<'a>(
    target: &'a Target,
    cuda: &CudaVersion,
) -> Option<(&'a DriverVersion, &'static DriverVersion)> {
    let driver = target.driver.as_ref()?;
    let newest = ToolkitRelease::newest();
    // A version newer than the tables gets the newest known release's minimum, `driver_floor`.
    let minimum = ToolkitRelease::minimum_driver(cuda)
        .or((newest.cuda < *cuda).then_some(&newest.driver_floor))?;
    driver.is_below(minimum).then_some((driver, minimum))
}

/// Returns whether the target's driver can run `cuda`. A driver below the minimum can do so only
/// through `cuda-compat`.
pub fn driver_runs(context: MachineContext, target: &Target, cuda: &CudaVersion) -> bool {
    driver_below_minimum(target, cuda).is_none()
        || (context.compat && forward_compatibility(target) != ForwardCompatibility::Refused)
}

/// Checks the target's driver against the minimum for `cuda`. `name` is the subject of the message,
/// such as "CUDA 12.9" or a framework.
pub fn check_minimum_driver(
    context: MachineContext,
    target: &Target,
    name: &dyn Display,
    cuda: &CudaVersion,
) -> Option<Finding> {
    let machine = context.machine;
    let (driver, minimum) = driver_below_minimum(target, cuda)?;
    let message = format!("{name} needs driver {minimum} or newer, but {machine} has {driver}");
    let upgrade = format!("upgrade the driver to {}", minimum.major());
    Some(
        match (
            driver_runs(context, target, cuda),
            context.compat,
            forward_compatibility(target),
        ) {
            (true, ..) => Finding::warning(
                Cause::DriverTooOld,
                format!("{message}, so it depends on cuda-compat"),
            )
            .with_fix(
                "that needs a data-centre GPU, a driver branch that NVIDIA still supports, and \
             NVIDIA's container toolkit",
            ),
            (_, true, _) => Finding::error(
                Cause::CompatLibraryMismatch,
                format!("{message}, and a GeForce refuses cuda-compat"),
            )
            .with_fix(upgrade),
            (.., ForwardCompatibility::Allowed) => Finding::error(Cause::DriverTooOld, message)
                .with_fix(format!(
                    "{upgrade}, or on this data-centre GPU set `cuda.compat: true`"
                )),
            _ => Finding::error(Cause::DriverTooOld, message).with_fix(upgrade),
        },
    )
}
