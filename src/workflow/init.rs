//! Writes a new, commented recipe that fits this machine or the given flags.
//!
//! A recipe is the YAML file that describes an image. A stack is the set of OS, CUDA, cuDNN, Python
//! and framework versions that a recipe resolves to. A stack is possible if its versions are
//! compatible. The install method is where CUDA comes from, such as NVIDIA's apt repository. A CUDA
//! series is a major and minor version, such as 12.9. Targets are the GPUs and drivers that the
//! image must run on. A verdict is the stack, errors and warnings that `check` returns.

use std::path::Path;

use serde_json::json;

use super::flag_recipe::recipe_from_flags;
use crate::check::{self, Verdict};
use crate::files;
use crate::host::Terminal;
use crate::host::machine::Machine;
use crate::model::facts::{Arch, Distro, Framework, Gpu, ToolkitRelease};
use crate::model::version::VersionReq;
use crate::model::{Result, Severity, Target, join_words};
use crate::recipe::{InstallMethod, Recipe, RequestedFramework};

/// The values of `init`'s flags. `init` chooses whatever they leave open.
pub struct InitChoices<'a> {
    pub gpus: &'a [String],
    pub driver: Option<&'a str>,
    pub os: Option<&'a str>,
    pub cuda: Option<&'a str>,
    pub cudnn: Option<&'a str>,
    pub python: Option<&'a str>,
    pub frameworks: &'a [String],
}

/// Checks the new recipe, and writes it to `path` only if its stack is possible.
pub async fn create_recipe(
    path: &Path,
    choices: &InitChoices<'_>,
    force: bool,
    terminal: &Terminal,
) -> Result<Verdict> {
    files::refuse_to_overwrite(path, force)?;
    let InitChoices {
        gpus,
        driver,
        os,
        cuda,
        cudnn,
        python,
        frameworks,
    } = *choices;
    let keys =
        json!({"os": os, "cuda": cuda, "cudnn": cudnn, "python": python, "frameworks": frameworks});
    let mut requested = recipe_from_flags(keys, gpus, driver)?;

    let machine = if requested.targets.is_empty() {
        Machine::detect().await
    } else {
        Machine::detect_without_gpus()
    };
    if let Some(problem) = machine.detection_problem {
        let fix =
            "name the machines that will run the image with --gpu and --driver, or in `targets`";
        terminal.emit(problem.with_fix(fix));
    }
    requested.targets.extend(machine.targets);
    requested.arch = if requested.gpus().any(Gpu::needs_arm) {
        Arch::Arm64
    } else {
        machine.arch
    };

    // The text is parsed again, so that exactly what is written gets checked.
    let text = commented_yaml(&fill_in_defaults(choices, &requested, machine.os)?);
    let verdict = check::check(&Recipe::from_text(&path.display().to_string(), &text)?);
    if verdict.is_possible() {
        files::write_atomically(path, text.as_bytes())?;
    }
    Ok(verdict)
}

/// Returns the numbers of errors and of warnings, so that a better verdict compares as smaller.
fn problem_counts(verdict: &Verdict) -> [usize; 2] {
    let count = |severity| {
        verdict
            .findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    };
    [count(Severity::Error), count(Severity::Warning)]
}

/// Fills in what the flags leave open: the OS, the install method, Python and the CUDA version.
fn fill_in_defaults(
    choices: &InitChoices,
    requested: &Recipe,
    machine_os: Option<&'static Distro>,
) -> Result<Recipe> {
    let mut candidate_systems = vec![requested.os];
    if choices.os.is_none() {
        // Without `--os`, the candidates are this machine's OS, the default OS, and the other
        // releases of the default's distribution. The first with the fewest problems wins.
        let newest_first = Distro::all().iter().rev();
        // `lists_complete` means that cudabox knows all of a release's gcc versions and its oldest
        // CUDA. For other releases, `check` can only warn that a version may be missing, so they
        // could win with a stack that cannot be installed.
        let same_family =
            newest_first.filter(|os| os.family == requested.os.family && os.lists_complete);
        candidate_systems = machine_os
            .into_iter()
            .chain(candidate_systems)
            .chain(same_family)
            .collect();
    }
    let checked_candidates = candidate_systems.into_iter().map(|os| {
        let mut recipe = requested.clone();
        recipe.os = os;
        (check::check(&recipe), recipe)
    });
    let (mut verdict, mut recipe) = checked_candidates
        .min_by_key(|(verdict, _)| problem_counts(verdict))
        .expect("the OS table is not empty");

    // `check` suggests fixes as `--set` arguments, such as `cuda.from=redist`. A fix is applied if
    // it changes only what the user has left open.
    let is_left_open = |assignment: &String| {
        assignment.starts_with("cuda.from=")
            || (assignment.starts_with("python.") && choices.python.is_none())
    };
    let fixable_error = verdict
        .findings
        .iter()
        .find(|finding| finding.is_error() && finding.suggested_overrides.iter().all(is_left_open));
    if let Some(finding) = fixable_error {
        recipe = Recipe::from_text("flags", &commented_yaml(&recipe))?
            .with_overrides(&finding.suggested_overrides)?;
        verdict = check::check(&recipe);
    }

    if choices.cuda.is_none() && verdict.is_possible() {
        // A driver can run a somewhat newer CUDA of the same major version, but cannot compile its
        // PTX. Code that is compiled without `-arch` relies on PTX. So the newest series whose PTX
        // every target's driver can compile is preferred, unless it adds problems.
        let newest_series = verdict.stack.toolkit().version.series();
        let drivers = || {
            requested
                .targets
                .iter()
                .filter_map(|target| target.driver.as_ref())
        };
        // `ToolkitRelease::series()` yields the latest release of each series, newest series first.
        // `driver_branch` is the oldest driver that can compile a release's PTX.
        let ptx_compatible_release = ToolkitRelease::series()
            .find(|release| !drivers().any(|driver| driver.is_below(&release.driver_branch)));
        let preferred_series = ptx_compatible_release
            .map_or(newest_series.clone(), |release| release.cuda.series())
            .min(newest_series.clone());
        recipe.cuda.toolkits[0].version = VersionReq::Prefix(preferred_series);
        if problem_counts(&check::check(&recipe)) > problem_counts(&verdict) {
            recipe.cuda.toolkits[0].version = VersionReq::Prefix(newest_series);
        }
    }
    Ok(recipe)
}

/// Returns YAML for the keys that `init` sets, with other common keys as examples to uncomment.
fn commented_yaml(recipe: &Recipe) -> String {
    // Formats `key: value # comment`, or `# key: example # comment` if there is no value.
    let line = |key: &str, value: Option<String>, example: &str, comment: &str| {
        let code = value.map_or(format!("# {key}: {example}"), |value| {
            format!("{key}: {value}")
        });
        format!("{code:31} # {comment}\n")
    };
    let toolkit = &recipe.cuda.toolkits[0];
    let cuda = match toolkit.from {
        InstallMethod::Nvidia => toolkit.version.to_string(),
        from => format!("{{version: {}, from: {from}}}", toolkit.version),
    };
    let frameworks: Vec<_> = recipe
        .frameworks
        .iter()
        .map(|(name, request)| framework_yaml(*name, request))
        .collect();
    let frameworks = (!frameworks.is_empty()).then(|| format!("[{}]", frameworks.join(", ")));
    let cudnn = recipe.cudnn.as_ref().map(|cudnn| cudnn.version.to_string());
    let python = recipe.python.as_ref().map(ToString::to_string);
    let targets = match recipe.targets.as_slice() {
        [] => "# targets:\n#   - {gpu: L4, driver: 580.65.06}\n".into(),
        targets => format!(
            "targets:\n{}",
            targets.iter().map(target_yaml).collect::<String>()
        ),
    };
    [
        "# `cudabox check` checks this recipe, and `cudabox build` builds its image.\n".into(),
        line(
            "os",
            Some(recipe.os.id()),
            "",
            "`cudabox list os` shows the others",
        ),
        if recipe.arch == Arch::default() {
            String::new()
        } else {
            format!("arch: {}\n", recipe.arch)
        },
        line(
            "cuda",
            Some(cuda),
            "",
            "a version, or `auto` for the newest that fits",
        ),
        line(
            "cudnn",
            cudnn,
            "9",
            "only if your code calls it: frameworks include a copy",
        ),
        line(
            "python",
            python,
            &recipe.os.python_default.to_string(),
            "default: the OS's own",
        ),
        line(
            "frameworks",
            frameworks,
            "[torch]",
            &join_words(Framework::all(), "or"),
        ),
        line("apt", None, "[git, cmake]", "the OS's packages"),
        line(
            "pip",
            None,
            "[numpy]",
            "requirements, or `-r requirements.txt`",
        ),
        "\n# The machines that the image must run on. Everything above is checked against them.\n"
            .into(),
        targets,
    ]
    .concat()
}

fn framework_yaml(name: Framework, request: &RequestedFramework) -> String {
    let version = request.version.to_string();
    if version.is_empty() {
        return name.to_string();
    }
    match &request.variant {
        None => format!("\"{name}{version}\""),
        Some(variant) => format!("{{{name}: {{version: \"{version}\", variant: {variant}}}}}"),
    }
}

fn target_yaml(target: &Target) -> String {
    let gpu = target
        .gpu
        .as_ref()
        .map(|gpu| format!("gpu: {}", gpu.short_name()));
    let driver = target
        .driver
        .as_ref()
        .map(|driver| format!("driver: {driver}"));
    let fields: Vec<_> = gpu.into_iter().chain(driver).collect();
    format!("  - {{{}}}\n", fields.join(", "))
}
