//! A framework's wheel against the machines that it must run on.

use super::targets::{self, Setting};
use crate::model::facts::{Arch, Framework, FrameworkBuild, Gpu, Support};
use crate::model::version::DriverVersion;
use crate::model::{Cause, Finding, Target, listed};
use crate::recipe::Recipe;

/// What a wheel has for a card, short of a cubin.
enum Lack<'a> {
    CardTooOld,
    CardTooNew,
    PtxUnreadable(&'a DriverVersion),
    /// TensorFlow and jax have cubins for some of the kernels of the generation that their PTX is for.
    SomePtxUnreadable(&'a DriverVersion),
    SlowStart,
    Unknown,
}

fn lack<'a>(setting: Setting, target: &'a Target, build: &FrameworkBuild) -> Option<(&'a Gpu, Lack<'a>)> {
    let gpu = target.gpu.as_ref()?;
    if setting.arch == Arch::Arm64 {
        // The tables list the kernels for x86-64 alone, but no torch has any for a card that its CUDA predates.
        let is_too_new = build.framework == Framework::Torch && targets::predates(&build.cuda, gpu.sm);
        return is_too_new.then_some((gpu, Lack::CardTooNew));
    }
    let lack = match build.code.support(gpu.sm) {
        Support::Cubin => return None,
        Support::CardTooOld => Lack::CardTooOld,
        Support::CardTooNew => Lack::CardTooNew,
        Support::Ptx => {
            let same_generation = build.code.ptx.is_some_and(|ptx| ptx.cubin_runs_on(gpu.sm));
            match (targets::lagging_driver(setting, target, &build.cuda), same_generation) {
                (Some(driver), true) => Lack::SomePtxUnreadable(driver),
                (Some(driver), false) => Lack::PtxUnreadable(driver),
                (None, true) => return None,
                (None, false) => Lack::SlowStart,
            }
        }
        Support::Unknown if targets::oldest_card(&build.cuda).is_some_and(|oldest| gpu.sm < oldest) => Lack::CardTooOld,
        // No build of torch that is this old has PTX.
        Support::Unknown if build.framework == Framework::Torch && targets::predates(&build.cuda, gpu.sm) => {
            Lack::CardTooNew
        }
        Support::Unknown => Lack::Unknown,
    };
    Some((gpu, lack))
}

/// Whether [`judge`] finds no error.
pub fn runs_on_targets(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    let setting = Setting::of(recipe);
    recipe.targets.iter().all(|target| {
        let lack = lack(setting, target, build);
        !matches!(lack, Some((_, Lack::CardTooOld | Lack::CardTooNew | Lack::PtxUnreadable(_))))
            && targets::driver_runs(setting, target, &build.cuda)
    })
}

pub fn judge(recipe: &Recipe, build: &FrameworkBuild) -> Vec<Finding> {
    targets::each(recipe, |target| against_target(Setting::of(recipe), target, build))
}

pub fn against_target(setting: Setting, target: &Target, build: &FrameworkBuild) -> Vec<Finding> {
    let cuda = build.cuda.series();
    let kernels = || match build.code.cubins.as_slice() {
        cubins if cubins.is_empty() || setting.arch == Arch::Arm64 => format!("it is built with CUDA {cuda}"),
        cubins => format!("its kernels are for {}", listed(cubins.iter().map(|sm| sm.dotted()), "and")),
    };
    let floor = targets::floor(setting, target, &format_args!("{build}, built with CUDA {cuda},"), &build.cuda);
    let card = lack(setting, target, build).map(|(gpu, lack)| match lack {
        Lack::CardTooOld => {
            Finding::error(Cause::GpuTooOldForFramework, format!("{build} has dropped {gpu}: {}", kernels()))
        }
        Lack::CardTooNew => {
            Finding::error(Cause::GpuTooNewForFramework, format!("{build} cannot run on {gpu}: {}", kernels()))
        }
        Lack::PtxUnreadable(driver) => Finding::error(
            Cause::PtxNewerThanDriver,
            format!("{build} has only PTX for {gpu}, and driver {driver} cannot compile PTX of CUDA {cuda}"),
        ),
        Lack::SomePtxUnreadable(driver) => Finding::warning(
            Cause::PtxNewerThanDriver,
            format!("{build} may need its PTX on {gpu}, and driver {driver} cannot compile PTX of CUDA {cuda}"),
        )
        .fix("run `cudabox verify` on that machine, or upgrade its driver"),
        Lack::SlowStart => Finding::note(
            Cause::GpuTooNewForFramework,
            format!("{build} has only PTX for {gpu}, so its first run there is slow"),
        ),
        Lack::Unknown => {
            Finding::warning(Cause::NotInTables, format!("it is not known whether {build} has kernels for {gpu}"))
                .fix("run `cudabox verify` on that card")
        }
    });
    floor.into_iter().chain(card).collect()
}
