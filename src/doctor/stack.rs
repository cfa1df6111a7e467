//! The versions in a report against each other, by the rules of `check`.

use super::case::Case;
use super::observe::{Observed, Os};
use super::{compiling, signs, weigh};
use crate::check::rules::{self, Setting};
use crate::model::facts::{Framework, FrameworkBuild};
use crate::model::version::{CudaVersion, GccVersion, leading_numbers};
use crate::model::{Cause, Finding, Pattern, Severity, Target, pattern};

/// What no change of versions can mend, so that nothing else is worth telling.
pub fn platform(case: &Case) -> Option<Finding> {
    let seen = case.seen;
    match seen.os.as_ref()? {
        Os::Macos if !case.works && seen.driver.is_none() && is_wanted_on_the_mac(case.text) => {
            let finding = Finding::error(Cause::MacosUnsupported, "CUDA is wanted on a Mac, which has none");
            Some(case.showing(finding, pattern!(r"(?i)not compiled with CUDA|^.{0,16}(OS|ProductName): .*mac")))
        }
        // That torch works there says nothing of TensorFlow.
        Os::Windows if !seen.wsl && (!case.works || tensorflow_finds_none(case.text)) => {
            let names = ["tensorflow", "tensorflow-intel"];
            let version = &names.iter().find_map(|name| seen.python_packages.get(*name))?.version;
            // A report that is about something else may list TensorFlow among its packages.
            let is_elsewhere =
                seen.python_packages.contains_key("torch") && !pattern!(r"\btf\.|tensorflow[/\\]").is_in(case.text);
            let message = format!("TensorFlow {version} cannot use a GPU on Windows: 2.10 was the last that could");
            let finding = Finding::error(Cause::WindowsTensorflowUnsupported, message);
            (leading_numbers(version) >= vec![2, 11] && !is_elsewhere)
                .then(|| case.showing(finding, pattern!(r"(?i)tensorflow\D{0,20}2\.\d+|windows 1\d")))
        }
        _ => None,
    }
}

/// People also name the Mac that they type on, or on which their program works.
fn is_wanted_on_the_mac(text: &str) -> bool {
    let is_elsewhere = pattern!(r"x86_64-linux|/home/\w|/usr/local/lib/python\S+/dist-packages|\b[A-Z]:\\").is_in(text)
        && !pattern!(r"(?i)/Users/|homebrew|darwin|docker").is_in(text);
    pattern!(r"(?i)cuda|nvcc|nvidia|libdevice").is_in(text) && !is_elsewhere
}

fn tensorflow_finds_none(text: &str) -> bool {
    pattern!(r"list_physical_devices|Num GPUs").is_in(text)
        && !pattern!(r"physical_device:GPU|device:GPU:\d|Num GPUs Available: +[1-9]").is_in(text)
}

pub fn judge(case: &Case) -> Vec<Finding> {
    let seen = case.seen;
    let compat = pattern!(r"Forward Compatibility mode ENABLED|/compat/").is_in(case.text);
    let setting = Setting { arch: seen.arch.unwrap_or_default(), compat, machine: "this setup" };
    let cards = seen.gpus.iter().cloned().map(Some).chain(seen.gpus.is_empty().then_some(None));
    let targets: Vec<_> = cards.map(|gpu| Target { gpu, driver: seen.driver.clone() }).collect();

    let mut findings = Vec::from_iter(cpu_build(case));
    findings.extend(compiling::wrong_nvcc(case));
    findings.extend(compiling::extension(case));
    let mut ruled = Vec::new();
    for target in &targets {
        // A driver that lists the card knows it.
        ruled.extend(rules::driver_against_card(setting, target).filter(|_| case.fails));
        ruled.extend(frameworks(case, setting, target));
        let of_toolkit = toolkit(case, setting, target).into_iter();
        ruled.extend(of_toolkit.map(|it| Finding { severity: it.severity.max(case.toolkit_severity()), ..it }));
    }
    let printed = weigh::by_kernels(case.text, seen.gpus.iter().map(|gpu| gpu.sm));
    ruled.extend(printed.map(|(cause, message)| Finding::error(cause, message)));
    ruled.retain(|it| it.cause != Cause::NotInTables && !(case.works && it.cause == Cause::DriverTooOld));
    // Their fixes are changes to a recipe.
    findings.extend(ruled.into_iter().map(|it| case.showing(it.clone().fix(""), evidence(it.cause))));
    findings
}

fn evidence(cause: Cause) -> &'static Pattern {
    match cause {
        Cause::HostCompilerUnsupported | Cause::GlibcTooNew => {
            pattern!(r"compilation tools, release|CUDA runtime version|^(gcc|g\+\+) \(|^GCC version|glibc.2")
        }
        Cause::DriverTooOld | Cause::DriverTooNew | Cause::PtxNewerThanDriver => {
            pattern!(
                r"(?i)(driver|kmd) version\W+\d{3}|CUDA used to build|compilation tools, release|Driver Version / Runtime"
            )
        }
        _ => pattern!(
            r"PyTorch version|^(torch|tensorflow|jax)\W+\d|compilation tools, release|GPU 0: |\| +0 +[A-Z]|Device 0: "
        ),
    }
}

fn cpu_build(case: &Case) -> Option<Finding> {
    let jax_found_none = pattern!(r"No GPU/TPU found|\[CpuDevice\(id");
    if case.seen.os == Some(Os::Windows) && jax_found_none.is_in(case.text) {
        let finding = Finding::error(Cause::FrameworkCpuBuild, "jax has no CUDA build for Windows");
        return Some(case.showing(finding.fix("use WSL 2, and there:\n  pip install 'jax[cuda12]'"), jax_found_none));
    }
    let has_gpu = case.seen.driver.is_some() || signs::of_success().is_in(case.text);
    let is_explained = pattern!(r"jax.cuda|jaxlib.*cuda|jax\[cuda").is_in(case.text) || !case.symptoms.is_empty();
    if has_gpu && !is_explained && jax_found_none.is_in(case.text) {
        let finding = Finding::error(Cause::FrameworkCpuBuild, "the GPU works, but jax likely lacks its CUDA plugin");
        return Some(case.showing(finding.fix("pip install --upgrade 'jax[cuda12]'"), jax_found_none));
    }
    let bare = pattern!(r"\b[12]\.\d+\.\d\S*\+cpu\b");
    if !case.works && !case.seen.python_packages.contains_key("torch") && bare.is_in(case.text) {
        return Some(case.showing(Finding::error(Cause::FrameworkCpuBuild, "the framework is a `+cpu` build"), bare));
    }
    let torch = case.seen.python_packages.get("torch").filter(|_| !case.works && case.seen.torch_cuda.is_none())?;
    let said =
        pattern!(r"CUDA used to build PyTorch *: (None|Could not collect)|torch\.version\.cuda\)?\W+None|torch.*\+cpu");
    // PyPI's torch for Windows has no CUDA, and pip lists every other build with its `+cu`.
    let listed = pattern!(r"^(\[pip3?\] )?torch( +|==)\d+\.\d+\.\d+$");
    let is_pypis = case.seen.os == Some(Os::Windows) && torch.conda_build.is_none() && listed.is_in(case.text);
    if is_pypis && !said.is_in(case.text) && signs::of_no_gpu().is_in(case.text) {
        let message = format!("torch {} is PyPI's, which has no CUDA on Windows", torch.version);
        return Some(case.showing(Finding::error(Cause::FrameworkCpuBuild, message), listed));
    }
    let is_cpu = torch.version.ends_with("+cpu") || torch.conda_build.as_ref().is_some_and(|it| it.contains("cpu"));
    let finding = Finding::error(Cause::FrameworkCpuBuild, format!("torch {} was built without CUDA", torch.version));
    (is_cpu || said.is_in(case.text)).then(|| case.showing(finding, said))
}

fn frameworks(case: &Case, setting: Setting, target: &Target) -> Vec<Finding> {
    let seen = case.seen;
    let mut findings = Vec::new();
    for framework in Framework::all() {
        let Some((build, is_certain)) = build_of(seen, framework) else { continue };
        // What the framework says of its own kernels outranks the tables.
        let target =
            Target { gpu: target.gpu.clone().filter(|_| signs::kernels(case.text).is_none()), ..target.clone() };
        let least = if is_certain || case.fails { Severity::Error } else { Severity::Warning };
        let ruled = rules::build_against_target(setting, &target, build).into_iter();
        findings.extend(ruled.map(|it| Finding { severity: it.severity.max(least), ..it }));
    }
    if let Some(cuda) = &seen.torch_cuda {
        findings.extend(floor(seen, setting, target, &format!("torch, built with CUDA {cuda},"), cuda));
    }
    findings
}

/// Its row in the tables, and whether the report names the variant. Else it is the one that pip installs by default.
fn build_of(seen: &Observed, framework: Framework) -> Option<(&'static FrameworkBuild, bool)> {
    let package = seen.python_packages.get(&framework.to_string())?;
    // A nightly or a build from source has kernels of its own choosing.
    let release = pattern!(r"^(\d+\.\d+)(?:\.\d+)?(?:\+cu\d+)?$").value(&package.version)?;
    let has = |start: &str| seen.python_packages.keys().any(|name| name.starts_with(start));
    let cuda = match framework {
        Framework::Torch => seen.torch_cuda.clone(),
        Framework::Jax => Some(CudaVersion::new(&[[12, 13].into_iter().find(|it| has(&format!("jax-cuda{it}")))?])),
        _ => None,
    };
    let is_default = |build: &FrameworkBuild| {
        build.on_default_index && seen.os != Some(Os::Windows) && package.conda_build.is_none()
    };
    let mut builds = framework.builds().iter().filter(|build| {
        build.version.to_string().starts_with(&format!("{release}."))
            && cuda.as_ref().map_or_else(|| is_default(build), |cuda| cuda.series().covers(&build.cuda))
    });
    let exact = builds.clone().find(|build| package.version.split('+').next() == Some(&build.version.to_string()));
    Some((exact.or_else(|| builds.next_back())?, cuda.is_some()))
}

/// Where only the driver's CUDA level is known, or `cuda` is older than the tables, majors are compared.
fn floor(seen: &Observed, setting: Setting, target: &Target, name: &str, cuda: &CudaVersion) -> Option<Finding> {
    rules::floor(setting, target, &name, cuda).or_else(|| {
        let level = seen.driver_cuda.as_ref().filter(|level| level.major() < cuda.major() && !setting.compat)?;
        Some(Finding::error(Cause::DriverTooOld, format!("{name} is too new for a driver that ends at CUDA {level}")))
    })
}

fn toolkit(case: &Case, setting: Setting, target: &Target) -> Vec<Finding> {
    let seen = case.seen;
    let Some(toolkit) = seen.toolkits.first() else { return Vec::new() };
    let cuda = &toolkit.version;
    let mut findings = Vec::from_iter(floor(seen, setting, target, &format!("CUDA {}", cuda.series()), cuda));
    findings.extend(target.gpu.as_ref().and_then(|gpu| rules::toolkit_against_card(gpu, cuda)));
    // The rules know only the toolkits that a recipe can name.
    if let Some(gpu) = target.gpu.as_ref().filter(|_| toolkit.has_nvcc && rules::oldest_card(cuda).is_none())
        && let Some(first) = gpu.first_cuda.as_ref().filter(|first| cuda.major() < first.major())
    {
        let message = format!("{gpu} needs CUDA {first} or newer, but this setup has {}", cuda.series());
        findings.push(Finding::error(Cause::GpuTooNewForToolkit, message));
    }
    let distro = match seen.os {
        Some(Os::Known(distro)) => Some(distro),
        _ => None,
    };
    // A distro's own toolkit comes with a compiler and headers that suit it.
    let is_distros = distro.and_then(|it| it.own_cuda.as_ref()).is_some_and(|own| own.series() == cuda.series());
    if toolkit.has_nvcc && !is_distros {
        let glibc = seen.glibc.as_ref().or(distro.map(|it| &it.glibc));
        findings.extend(glibc.and_then(|glibc| rules::against_glibc(cuda, &setting.machine, glibc)));
        let has_other = pattern!(r"-ccbin|NVCC_CCBIN|CUDAHOSTCXX|^.i +g\+\+-\d+ (?s:.*)^.i +g\+\+-\d").is_in(case.text);
        let gcc = seen.gcc.as_deref().and_then(GccVersion::leading).filter(|_| !has_other);
        findings.extend(gcc.and_then(|gcc| rules::against_gcc(cuda, &gcc)));
    }
    findings
}
