//! Checks that a framework's wheel has kernels for the target GPUs and runs on their drivers.
//!
//! A target is a machine (a GPU and a driver) that the image must run on. A build is one release of
//! a framework for one CUDA version, such as torch 2.9.1 for CUDA 12.8. The tables are the
//! compatibility data built into cudabox.
//!
//! A series is a `major.minor` version, such as 12.9.

use super::targets::{self, MachineContext};
use crate::model::facts::{Arch, Framework, FrameworkBuild, Gpu, KernelSupport};
use crate::model::version::DriverVersion;
use crate::model::{Cause, Finding, Target, join_words};
use crate::recipe::Recipe;

/// The reason why a wheel has no native code (cubin) for a GPU, or may not run on it.
enum KernelGap<'a> {
    GpuTooOld,
    GpuTooNew,
    /// The wheel has only PTX for the GPU, and this driver is too old to compile it.
    PtxUnreadable(&'a DriverVersion),
    /// This driver is too old to compile the PTX, but only some kernels need PTX. When the GPU is
    /// of the generation that the PTX targets, TensorFlow and jax have cubins for the other
    /// kernels.
    SomePtxUnreadable(&'a DriverVersion),
    /// The driver must compile the PTX on the first run.
    SlowStart,
    /// The tables do not list the wheel's kernels.
    Unknown,
}

/// Returns the target's GPU and what `build` lacks for it, if anything.
fn kernel_gap<'a>(
    context: MachineContext,
    target: &'a Target,
    build: &FrameworkBuild,
) -> Option<(&'a Gpu, KernelGap<'a>)> {
    let gpu = target.gpu.as_ref()?;
    if context.arch == Arch::Arm64 {
        // The tables list kernels only for x86-64. Even so, no torch build has kernels for a GPU
        // that is newer than its CUDA.
        let is_too_new =
            build.framework == Framework::Torch && targets::predates(&build.cuda, gpu.sm);
        return is_too_new.then_some((gpu, KernelGap::GpuTooNew));
    }
    // `build.code` lists the GPU architectures that the wheel has cubins and PTX for.
    let gap = match build.code.support(gpu.sm) {
        KernelSupport::Cubin => return None,
        KernelSupport::GpuTooOld => KernelGap::GpuTooOld,
        KernelSupport::GpuTooNew => KernelGap::GpuTooNew,
        KernelSupport::Ptx => {
            let same_generation = build.code.ptx.is_some_and(|ptx| ptx.cubin_runs_on(gpu.sm));
            match (
                targets::driver_too_old_for_ptx(context, target, &build.cuda),
                same_generation,
            ) {
                (Some(driver), true) => KernelGap::SomePtxUnreadable(driver),
                (Some(driver), false) => KernelGap::PtxUnreadable(driver),
                (None, true) => return None,
                (None, false) => KernelGap::SlowStart,
            }
        }
        KernelSupport::Unknown
            if targets::oldest_supported_sm(&build.cuda).is_some_and(|oldest| gpu.sm < oldest) =>
        {
            KernelGap::GpuTooOld
        }
        // The torch builds whose kernels are unlisted are old, and contain no PTX.
        KernelSupport::Unknown
            if build.framework == Framework::Torch && targets::predates(&build.cuda, gpu.sm) =>
        {
            KernelGap::GpuTooNew
        }
        KernelSupport::Unknown => KernelGap::Unknown,
    };
    Some((gpu, gap))
}

/// Returns whether [`check_build_on_targets`] would find no error.
pub fn runs_on_targets(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    let context = MachineContext::of(recipe);
    recipe.targets.iter().all(|target| {
        let gap = kernel_gap(context, target, build);
        !matches!(
            gap,
            Some((
                _,
                KernelGap::GpuTooOld | KernelGap::GpuTooNew | KernelGap::PtxUnreadable(_)
            ))
        ) && targets::driver_runs(context, target, &build.cuda)
    })
}

/// Checks `build` against each of the recipe's targets.
pub fn check_build_on_targets(recipe: &Recipe, build: &FrameworkBuild) -> Vec<Finding> {
    targets::check_each_target(recipe, |target| {
        check_build_on_target(MachineContext::of(recipe), target, build)
    })
}

/// Checks a framework's build against one machine's GPU and driver.
pub fn check_build_on_target(
    context: MachineContext,
    target: &Target,
    build: &FrameworkBuild,
) -> Vec<Finding> {
    let cuda_series = build.cuda.series();
    let describe_kernels = || match build.code.cubins.as_slice() {
        cubins if cubins.is_empty() || context.arch == Arch::Arm64 => {
            format!("it is built with CUDA {cuda_series}")
        }
        cubins => format!(
            "its kernels are for {}",
            join_words(cubins.iter().map(|sm| sm.dotted()), "and")
        ),
    };
    let driver_finding = targets::check_minimum_driver(
        context,
        target,
        &format_args!("{build}, built with CUDA {cuda_series},"),
        &build.cuda,
    );
    let gpu_finding = kernel_gap(context, target, build).map(|(gpu, gap)| match gap {
        KernelGap::GpuTooOld => Finding::error(
            Cause::GpuTooOldForFramework,
            format!("{build} has dropped {gpu}: {}", describe_kernels()),
        ),
        KernelGap::GpuTooNew => Finding::error(
            Cause::GpuTooNewForFramework,
            format!("{build} cannot run on {gpu}: {}", describe_kernels()),
        ),
        KernelGap::PtxUnreadable(driver) => Finding::error(
            Cause::PtxNewerThanDriver,
            format!(
                "{build} has only PTX for {gpu}, and driver {driver} \
                 cannot compile PTX of CUDA {cuda_series}"
            ),
        ),
        KernelGap::SomePtxUnreadable(driver) => Finding::warning(
            Cause::PtxNewerThanDriver,
            format!(
                "{build} may need its PTX on {gpu}, and driver {driver} \
                 cannot compile PTX of CUDA {cuda_series}"
            ),
        )
        .with_fix("run `cudabox verify` on that machine, or upgrade its driver"),
        KernelGap::SlowStart => Finding::note(
            Cause::GpuTooNewForFramework,
            format!("{build} has only PTX for {gpu}, so its first run there is slow"),
        ),
        KernelGap::Unknown => Finding::warning(
            Cause::NotInTables,
            format!("it is not known whether {build} has kernels for {gpu}"),
        )
        .with_fix("run `cudabox verify` on that GPU"),
    });
    driver_finding.into_iter().chain(gpu_finding).collect()
}
