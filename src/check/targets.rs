//! The machines that an image must run on, against its toolkit.

use std::fmt::{self, Display};

use crate::model::facts::{Arch, CodeArch, ForwardCompatibility, Gpu, ServerCuda, Sm, ToolkitRelease};
use crate::model::version::{CudaVersion, DriverVersion};
use crate::model::{Cause, Finding, Severity, Target};
use crate::recipe::Recipe;

/// What the rules about a machine need to know besides its card and driver.
#[derive(Clone, Copy)]
pub struct Setting {
    pub arch: Arch,
    /// Whether `cuda-compat` is there to stand in for the driver.
    pub compat: bool,
    /// What messages call the machine.
    pub machine: &'static str,
}

impl Setting {
    pub fn of(recipe: &Recipe) -> Self {
        Self { arch: recipe.arch, compat: recipe.wants_compat(), machine: "the target" }
    }
}

pub fn each(recipe: &Recipe, judge: impl Fn(&Target) -> Vec<Finding>) -> Vec<Finding> {
    let at = |(position, target)| {
        judge(target).into_iter().map(move |finding: Finding| {
            use Cause::{CompatLibraryMismatch, DriverTooNew, DriverTooOld, PtxNewerThanDriver};
            let is_driver =
                matches!(finding.cause, CompatLibraryMismatch | DriverTooNew | DriverTooOld | PtxNewerThanDriver);
            let key = format!("targets.{position}.{}", if is_driver { "driver" } else { "gpu" });
            finding.at(recipe.place(&key).or_else(|| recipe.place(&format!("targets.{position}"))))
        })
    };
    recipe.targets.iter().enumerate().flat_map(at).collect()
}

/// What is wrong whatever the image holds.
pub fn against_themselves(recipe: &Recipe) -> Vec<Finding> {
    each(recipe, |target| {
        let arm = target.gpu.as_ref().filter(|gpu| gpu.needs_arm() && recipe.arch != Arch::Arm64).map(|gpu| {
            let message = format!("{gpu} comes in arm64 machines, but the image is for {}", recipe.arch);
            Finding::warning(Cause::ArchMismatch, message).fix("set `arch: arm64`")
        });
        driver_against_card(Setting::of(recipe), target).into_iter().chain(arm).collect()
    })
}

pub fn driver_against_card(setting: Setting, target: &Target) -> Option<Finding> {
    let machine = setting.machine;
    let (gpu, driver) = (target.gpu.as_ref()?, target.driver.as_ref()?);
    let first = gpu.first_cuda.as_ref().and_then(ToolkitRelease::of);
    match (&gpu.last_driver_branch, first) {
        (Some(last), _) if last.is_below(driver) => Some(Finding::error(
            Cause::DriverTooNew,
            format!("the last driver for {gpu} is {last}, but {machine} has {driver}"),
        )),
        (_, Some(first)) if driver.is_below(&first.driver_branch) => {
            // Some Ampere cards were added to the branch before their toolkit's.
            let severity =
                if first.cuda.series() < CudaVersion::new(&[11, 8]) { Severity::Warning } else { Severity::Error };
            let message = format!("{gpu} needs driver {} or newer, but {machine} has {driver}", first.driver_branch);
            let fix = format!("upgrade the driver to {}", first.driver_branch);
            Some(Finding::new(severity, Cause::DriverTooOld, message).fix(fix))
        }
        _ => None,
    }
}

pub fn against_toolkit(recipe: &Recipe, cuda: &CudaVersion) -> Vec<Finding> {
    let name = Named(cuda);
    each(recipe, |target| {
        let driver = floor(Setting::of(recipe), target, &name, cuda).or_else(|| own_code(recipe, target, cuda));
        let card = target.gpu.as_ref().and_then(|gpu| jetson(recipe, gpu, cuda).or_else(|| card(gpu, cuda)));
        driver.into_iter().chain(card).collect()
    })
}

/// A base such as NVIDIA's l4t-jetpack brings the board's own CUDA, so only what cudabox installs is judged.
fn jetson(recipe: &Recipe, gpu: &Gpu, cuda: &CudaVersion) -> Option<Finding> {
    const ON_JETPACK: &str = "name an image of JetPack as `base`, with `arch: arm64` and `cuda: {from: base}`";
    if recipe.has_cuda_from_base() {
        return None;
    }
    let cause = Cause::ArchMismatch;
    match gpu.server_cuda() {
        ServerCuda::Always => None,
        ServerCuda::Never => {
            let message = format!("{gpu} runs only JetPack's builds of CUDA, and cudabox installs those for servers");
            Some(Finding::error(cause, message).fix(ON_JETPACK))
        }
        ServerCuda::Since { cuda: first, jetpack } if cuda.is_below(&first) || recipe.arch != Arch::Arm64 => {
            let message = format!(
                "{gpu} runs JetPack's builds of CUDA, and of those for servers only {first} or newer on arm64, not {} on {}",
                cuda.series(),
                recipe.arch
            );
            let fix =
                format!("for JetPack {jetpack}, use CUDA {first} with `arch: arm64`; for an older one, {ON_JETPACK}");
            Some(Finding::error(cause, message).fix(fix))
        }
        ServerCuda::Since { jetpack, .. } => {
            let message = format!("{gpu} runs this image only under JetPack {jetpack} or newer");
            Some(Finding::warning(cause, message).fix(format!("for an older one, {ON_JETPACK}")))
        }
    }
}

/// Whether every driver is new enough for `cuda`, and every card.
pub fn can_run(recipe: &Recipe, cuda: &CudaVersion) -> bool {
    oldest_card(cuda).is_none_or(|oldest| recipe.cards().all(|gpu| gpu.sm >= oldest))
        && !recipe.cards().filter_map(|gpu| jetson(recipe, gpu, cuda)).any(|finding| finding.is_error())
        && recipe.targets.iter().all(|target| driver_runs(Setting::of(recipe), target, cuda))
}

/// `CUDA 12.9`, written only if there is something to say.
struct Named<'a>(&'a CudaVersion);

impl Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "CUDA {}", self.0.series())
    }
}

/// The target's driver, if it runs `cuda` only by minor-version compatibility and so cannot compile its PTX.
pub fn lagging_driver<'a>(setting: Setting, target: &'a Target, cuda: &CudaVersion) -> Option<&'a DriverVersion> {
    let driver = target.driver.as_ref().filter(|_| cuda.parts().len() > 1)?;
    let lags = driver.is_below(&ToolkitRelease::of(cuda)?.driver_branch);
    (lags && !(setting.compat && forward(target) != ForwardCompatibility::Refused)).then_some(driver)
}

/// On a lagging driver, what the image's nvcc compiles runs only as a cubin.
fn own_code(recipe: &Recipe, target: &Target, cuda: &CudaVersion) -> Option<Finding> {
    let driver = lagging_driver(Setting::of(recipe), target, cuda).filter(|_| recipe.cuda.profile.has_nvcc())?;
    let (name, cause) = (Named(cuda), Cause::PtxNewerThanDriver);
    let lags = || format!("driver {driver} runs {name} by minor-version compatibility, but cannot compile its PTX");
    let reaches =
        |gpu: &Gpu, ptx| recipe.archs.iter().any(|arch| CodeArch { ptx: ptx && arch.ptx, ..*arch }.runs_on(gpu.sm));
    Some(match &target.gpu {
        Some(gpu) if reaches(gpu, true) && !reaches(gpu, false) => Finding::error(
            cause,
            format!("`archs` gives {gpu} only PTX, and driver {driver} cannot compile PTX of {name}"),
        ),
        Some(gpu) => Finding::note(cause, lags()).fix(format!("when you call nvcc yourself, pass `-arch={}`", gpu.sm)),
        None if recipe.archs.is_empty() => {
            Finding::warning(cause, lags()).fix("name the target's `gpu`, so that code is compiled for the card itself")
        }
        None => Finding::note(cause, lags()),
    })
}

/// The oldest card that `cuda` knows. Cards that have been dropped do not come back.
pub fn oldest_card(cuda: &CudaVersion) -> Option<Sm> {
    let newest = ToolkitRelease::newest();
    ToolkitRelease::of(cuda).or(Some(newest).filter(|_| newest.cuda < *cuda)).map(|release| release.sm_min)
}

/// Whether `cuda` is known to have no cubin that runs on the card.
pub fn predates(cuda: &CudaVersion, card: Sm) -> bool {
    ToolkitRelease::of(cuda).is_some_and(|release| !release.sm_list.iter().any(|sm| sm.cubin_runs_on(card)))
}

pub fn card(gpu: &Gpu, cuda: &CudaVersion) -> Option<Finding> {
    let (name, oldest) = (Named(cuda), oldest_card(cuda)?);
    if gpu.sm < oldest {
        let message = format!("{name} has dropped {gpu}: it starts at {oldest}");
        return Some(Finding::error(Cause::GpuTooOldForToolkit, message));
    }
    predates(cuda, gpu.sm).then(|| {
        let message = format!("{name} predates {gpu}, which can run only its PTX, after a slow first compile");
        let fix = gpu.first_cuda.as_ref().map(|first| format!("use CUDA {first} or newer"));
        Finding::warning(Cause::GpuTooNewForToolkit, message).fix(fix.unwrap_or("use a newer CUDA".into()))
    })
}

fn forward(target: &Target) -> ForwardCompatibility {
    target.gpu.as_ref().map_or(ForwardCompatibility::Unknown, Gpu::forward_compatibility)
}

/// The target's driver and the floor of `cuda`, if the one is below the other.
fn below_floor<'a>(target: &'a Target, cuda: &CudaVersion) -> Option<(&'a DriverVersion, &'static DriverVersion)> {
    let (driver, newest) = (target.driver.as_ref()?, ToolkitRelease::newest());
    let floor = ToolkitRelease::floor_of(cuda).or(Some(&newest.driver_floor).filter(|_| newest.cuda < *cuda))?;
    driver.is_below(floor).then_some((driver, floor))
}

/// Below its floor a driver runs nothing of that CUDA, unless `cuda-compat` stands in for it.
pub fn driver_runs(setting: Setting, target: &Target, cuda: &CudaVersion) -> bool {
    below_floor(target, cuda).is_none() || (setting.compat && forward(target) != ForwardCompatibility::Refused)
}

pub fn floor(setting: Setting, target: &Target, name: &dyn Display, cuda: &CudaVersion) -> Option<Finding> {
    let machine = setting.machine;
    let (driver, floor) = below_floor(target, cuda)?;
    let message = format!("{name} needs driver {floor} or newer, but {machine} has {driver}");
    let upgrade = format!("upgrade the driver to {}", floor.major());
    Some(match (driver_runs(setting, target, cuda), setting.compat, forward(target)) {
        (true, ..) => Finding::warning(Cause::DriverTooOld, format!("{message}, so it depends on cuda-compat")).fix(
            "that needs a data-centre card, a driver branch that NVIDIA still supports, and NVIDIA's container toolkit",
        ),
        (_, true, _) => {
            Finding::error(Cause::CompatLibraryMismatch, format!("{message}, and a GeForce refuses cuda-compat"))
                .fix(upgrade)
        }
        (.., ForwardCompatibility::Allowed) => Finding::error(Cause::DriverTooOld, message)
            .fix(format!("{upgrade}, or on this data-centre card set `cuda.compat: true`")),
        _ => Finding::error(Cause::DriverTooOld, message).fix(upgrade),
    })
}

/// What extensions are compiled for: the recipe's `archs`, or else the nearest to each card that nvcc knows.
pub fn archs(recipe: &Recipe, release: Option<&ToolkitRelease>, findings: &mut Vec<Finding>) -> Vec<CodeArch> {
    if recipe.archs.is_empty() {
        let nearest = |gpu: &Gpu| {
            let known = release.and_then(|release| release.sm_list.iter().filter(|sm| **sm <= gpu.sm).max());
            let sm = known.copied().unwrap_or(gpu.sm);
            CodeArch { sm, suffix: None, ptx: !sm.cubin_runs_on(gpu.sm) }
        };
        return std::collections::BTreeSet::from_iter(recipe.cards().map(nearest)).into_iter().collect();
    }
    let mut more = Vec::new();
    if let Some(release) = release.filter(|_| recipe.cuda.profile.has_nvcc()) {
        for arch in &recipe.archs {
            let first = CudaVersion::new(match arch.suffix {
                Some('f') => &[12, 9],
                Some(_) => &[12, 0],
                None => &[0],
            });
            if !release.sm_list.contains(&arch.sm) || release.cuda < first {
                let cause =
                    if arch.sm < release.sm_min { Cause::GpuTooOldForToolkit } else { Cause::GpuTooNewForToolkit };
                more.push(Finding::error(cause, format!("nvcc {} cannot compile for {arch}", release.cuda.series())));
            }
        }
    }
    for gpu in recipe.cards().filter(|gpu| !recipe.archs.iter().any(|arch| arch.runs_on(gpu.sm))) {
        more.push(Finding::error(Cause::NoKernelImage, format!("no code compiled for `archs` runs on {gpu}")));
    }
    findings.extend(more.into_iter().map(|finding| finding.at(recipe.place("archs"))));
    recipe.archs.clone()
}
