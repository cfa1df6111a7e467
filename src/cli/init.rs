//! `cudabox init`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};

use super::Outcome;
use crate::check::{self, Verdict};
use crate::files;
use crate::host::Terminal;
use crate::host::machine::Machine;
use crate::model::facts::{Arch, Distro, Framework, Gpu, ToolkitRelease};
use crate::model::version::VersionReq;
use crate::model::{Result, Severity, Target};
use crate::recipe::{InstallMethod, Recipe, RequestedFramework};

/// For a machine whose own OS cannot be an image's, or does not fit.
const USUAL_OS: &str = "ubuntu 24.04";

#[derive(Args)]
pub struct InitArgs {
    /// The file to write
    #[arg(default_value = "cudabox.yaml")]
    recipe: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// The cards to run on, in place of this machine's, as in --gpu L4,B200
    #[arg(long, value_name = "CARD", value_delimiter = ',')]
    gpu: Vec<String>,
    /// The driver to run on, in place of this machine's
    #[arg(long, value_name = "VERSION")]
    driver: Option<String>,
    /// The image's OS [default: this machine's if it fits, else the nearest that does]
    #[arg(long)]
    os: Option<String>,
    /// The toolkit [default: the newest that the cards and the driver fully support]
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// Install cuDNN: a version, or `latest`
    #[arg(long, value_name = "VERSION")]
    cudnn: Option<String>,
    /// Python [default: the OS's own]
    #[arg(long, value_name = "VERSION")]
    python: Option<String>,
    /// Frameworks to install, as in --frameworks torch==2.9,jax
    #[arg(long, value_name = "NAME", value_delimiter = ',', alias = "framework")]
    frameworks: Vec<String>,
}

/// Reads flags as the keys of a recipe, so that both take the same spellings and give the same messages.
pub(super) fn recipe_of_flags(mut keys: Value, gpus: &[String], driver: Option<&str>) -> Result<Recipe> {
    let mut targets: Vec<_> = gpus.iter().map(|gpu| json!({"gpu": gpu, "driver": driver})).collect();
    targets.extend(driver.filter(|_| gpus.is_empty()).map(|driver| json!({"driver": driver})));
    keys["targets"] = targets.into();
    for (key, default) in [("os", USUAL_OS), ("cuda", "auto"), ("cudnn", "none")] {
        if keys[key].is_null() {
            keys[key] = default.into();
        }
    }
    Recipe::from_text("flags", &keys.to_string()).map_err(|error| error.at(None))
}

pub async fn run(args: &InitArgs, terminal: &Terminal) -> Result<Outcome> {
    let name = args.recipe.display().to_string();
    files::refuse_to_overwrite(&args.recipe, args.force)?;
    let keys = json!({
        "os": args.os, "cuda": args.cuda, "cudnn": args.cudnn, "python": args.python, "frameworks": args.frameworks,
    });
    let mut asked = recipe_of_flags(keys, &args.gpu, args.driver.as_deref())?;
    let machine = if asked.targets.is_empty() { Machine::this().await } else { Machine::without_cards() };
    if let Some(trouble) = machine.trouble {
        terminal
            .emit(trouble.fix("name the machines that will run the image with --gpu and --driver, or in `targets`"));
    }
    asked.targets.extend(machine.targets);
    asked.arch = if asked.cards().any(Gpu::needs_arm) { Arch::Arm64 } else { machine.arch };

    // What is judged is the very text that is written.
    let text = commented(&fitted(args, asked, machine.os)?);
    let verdict = check::check(&Recipe::from_text(&name, &text)?);
    let outcome = Outcome::answer(verdict.is_possible()).with("stack", verdict.stack.as_map());
    if !verdict.is_possible() {
        verdict.findings.into_iter().for_each(|finding| terminal.emit(finding.at(None)));
        return Ok(outcome);
    }
    files::write_atomically(&args.recipe, text.as_bytes())?;
    verdict.findings.into_iter().for_each(|finding| terminal.emit(finding));
    terminal.status("Wrote", &name);
    super::check::show(&verdict.stack, terminal);
    Ok(outcome.with("recipe", name))
}

fn count(verdict: &Verdict, severity: Severity) -> usize {
    verdict.findings.iter().filter(|finding| finding.severity == severity).count()
}

/// Fills in what the flags leave open.
fn fitted(args: &InitArgs, asked: Recipe, own_os: Option<&'static Distro>) -> Result<Recipe> {
    let others = Distro::all().iter().rev().filter(|os| os.family == asked.os.family && os.lists_complete);
    let systems: Vec<_> = match args.os {
        Some(_) => vec![asked.os],
        None => own_os.into_iter().chain([asked.os]).chain(others).collect(),
    };
    let judged = systems.into_iter().map(|os| {
        let mut recipe = asked.clone();
        recipe.os = os;
        (check::check(&recipe), recipe)
    });
    let badness = |verdict: &Verdict| (count(verdict, Severity::Error), count(verdict, Severity::Warning));
    let (mut verdict, mut recipe) = judged.min_by_key(|(verdict, _)| badness(verdict)).expect("there is an OS");

    let is_open = |set: &String| set.starts_with("cuda.from=") || set.starts_with("python.") && args.python.is_none();
    let fix = verdict.findings.iter().find(|it| it.is_error() && it.set.iter().all(is_open));
    if let Some(finding) = fix {
        recipe = Recipe::from_text("flags", &commented(&recipe))?.with(&finding.set)?;
        verdict = check::check(&recipe);
    }
    if args.cuda.is_none() && verdict.is_possible() {
        // With the driver's own CUDA, even what nvcc compiles with no `-arch` runs.
        let newest = verdict.stack.toolkit().version.series();
        let drivers = || asked.targets.iter().filter_map(|target| target.driver.as_ref());
        let native = ToolkitRelease::series().find(|row| !drivers().any(|driver| driver.is_below(&row.driver_branch)));
        recipe.cuda.toolkits[0].version =
            VersionReq::Like(native.map_or(newest.clone(), |row| row.cuda.series()).min(newest.clone()));
        if badness(&check::check(&recipe)) > badness(&verdict) {
            recipe.cuda.toolkits[0].version = VersionReq::Like(newest);
        }
    }
    Ok(recipe)
}

/// The keys that `init` sets, with the others as examples to uncomment.
fn commented(recipe: &Recipe) -> String {
    let line = |key: &str, value: Option<String>, example: &str, comment: &str| {
        let code = value.map_or(format!("# {key}: {example}"), |value| format!("{key}: {value}"));
        format!("{code:31} # {comment}\n")
    };
    let toolkit = &recipe.cuda.toolkits[0];
    let cuda = match toolkit.from {
        InstallMethod::Nvidia => toolkit.version.to_string(),
        from => format!("{{version: {}, from: {from}}}", toolkit.version),
    };
    let frameworks: Vec<_> = recipe.frameworks.iter().map(|(name, wanted)| framework(*name, wanted)).collect();
    let frameworks = (!frameworks.is_empty()).then(|| format!("[{}]", frameworks.join(", ")));
    let cudnn = recipe.cudnn.as_ref().map(|cudnn| cudnn.version.to_string());
    let python = recipe.python.as_ref().map(ToString::to_string);
    let targets = match recipe.targets.as_slice() {
        [] => "# targets:\n#   - {gpu: L4, driver: 580.65.06}\n".into(),
        targets => format!("targets:\n{}", targets.iter().map(target).collect::<String>()),
    };
    [
        "# `cudabox check` judges this recipe, and `cudabox build` makes its image.\n".into(),
        line("os", Some(recipe.os.id()), "", "`cudabox list os` shows the others"),
        if recipe.arch == Arch::default() { String::new() } else { format!("arch: {}\n", recipe.arch) },
        line("cuda", Some(cuda), "", "a version, or `auto` for the newest that fits"),
        line("cudnn", cudnn, "9", "for your own code: a framework brings its own"),
        line("python", python, &recipe.os.python_default.to_string(), "default: the OS's own"),
        line("frameworks", frameworks, "[torch]", "torch, tensorflow, jax, cupy or pycuda"),
        line("apt", None, "[git, cmake]", "the OS's packages"),
        line("pip", None, "[numpy]", "requirements, or `-r requirements.txt`"),
        "\n# The machines that the image must run on. Everything above is checked against them.\n".into(),
        targets,
    ]
    .concat()
}

fn framework(name: Framework, wanted: &RequestedFramework) -> String {
    let version = Some(wanted.version.to_string()).filter(|text| !text.is_empty());
    match (version, &wanted.variant) {
        (None, _) => name.to_string(),
        (Some(version), None) => format!("\"{name}{version}\""),
        (Some(version), Some(variant)) => format!("{{{name}: {{version: \"{version}\", variant: {variant}}}}}"),
    }
}

fn target(Target { gpu, driver }: &Target) -> String {
    let gpu = gpu.iter().map(|gpu| format!("gpu: {}", gpu.short_name()));
    let fields: Vec<_> = gpu.chain(driver.iter().map(|driver| format!("driver: {driver}"))).collect();
    format!("  - {{{}}}\n", fields.join(", "))
}
