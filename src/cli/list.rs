//! `cudabox list`: the tables, narrowed to what goes with the flags.

use anstyle::Style;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value, json};

use super::Outcome;
use super::init::recipe_of_flags;
use crate::check;
use crate::host::Terminal;
use crate::model::facts::{CudnnRelease, Distro, Framework, FrameworkBuild, Gpu, Sm, ToolkitRelease};
use crate::model::{Cause, Error, Finding, Result, Target};
use crate::recipe::Recipe;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Topic {
    /// Toolkits, with their drivers, compilers, cards and systems
    Cuda,
    /// Releases of cuDNN, with their CUDA and cards
    Cudnn,
    /// Cards, with their capability, CUDA and drivers
    #[value(alias = "gpu")]
    Gpus,
    /// Builds of PyTorch
    #[value(alias = "pytorch")]
    Torch,
    /// Builds of TensorFlow
    #[value(alias = "tf")]
    Tensorflow,
    /// Builds of jax
    Jax,
    /// Releases of Ubuntu and Debian
    Os,
}

#[derive(Args)]
pub struct ListArgs {
    /// What to list
    #[arg(ignore_case = true)]
    topic: Topic,
    /// Only this card, OS or version, as in `list gpus 4090` or `list torch 2.9`
    name: Vec<String>,
    /// Only what runs on these cards
    #[arg(long, value_name = "CARD", value_delimiter = ',')]
    gpu: Vec<String>,
    /// Only what runs on this driver
    #[arg(long, value_name = "VERSION")]
    driver: Option<String>,
    /// Only what goes with this CUDA
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// Only what goes with this OS, and NVIDIA's packages for it
    #[arg(long)]
    os: Option<String>,
    /// Only the builds of a framework for this Python
    #[arg(long, value_name = "VERSION")]
    python: Option<String>,
}

/// Each cell is text, a list of texts, or null for unknown.
type Row = Vec<(&'static str, Value)>;

struct Filter {
    /// The flags, as a recipe.
    recipe: Recipe,
    os: Option<&'static Distro>,
    name: String,
}

pub fn run(args: &ListArgs, terminal: &Terminal) -> Result<Outcome> {
    if args.python.is_some() && !matches!(args.topic, Topic::Torch | Topic::Tensorflow | Topic::Jax) {
        return Err(Error::input("--python narrows only torch, tensorflow and jax", "leave it out"));
    }
    let keys = json!({"os": args.os, "cuda": args.cuda, "python": args.python});
    let recipe = recipe_of_flags(keys, &args.gpu, args.driver.as_deref())?;
    let filter = Filter { os: args.os.as_ref().map(|_| recipe.os), recipe, name: args.name.join(" ") };
    let rows = match args.topic {
        Topic::Cuda => filter.cuda(),
        Topic::Cudnn => filter.cudnn(),
        Topic::Gpus => filter.gpus(),
        Topic::Torch => filter.builds(Framework::Torch),
        Topic::Tensorflow => filter.builds(Framework::Tensorflow),
        Topic::Jax => filter.builds(Framework::Jax),
        Topic::Os => filter.systems(),
    };
    match rows.first() {
        Some(first) => draw(first, &rows, terminal),
        None => terminal.emit(Finding::note(Cause::NothingFits, "nothing in the tables fits").fix("ask for less")),
    }
    let object = |row: Row| Map::from_iter(row.into_iter().map(|(key, cell)| (key.to_owned(), cell)));
    Ok(Outcome::answer(!rows.is_empty()).with("rows", rows.into_iter().map(object).collect::<Vec<_>>()))
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Value {
    items.into_iter().map(|item| item.to_string()).collect()
}

impl Filter {
    /// Whether the name is the start of `version`, part by part.
    fn names(&self, version: impl ToString) -> bool {
        self.name.is_empty() || format!("{}.", version.to_string()).starts_with(&format!("{}.", self.name))
    }

    /// The newest release of each series that goes with the flags, oldest first.
    fn toolkits(&self, recipe: &Recipe) -> Vec<&'static ToolkitRelease> {
        let wanted = recipe.cuda.toolkits[0].version.version().map(|version| version.series());
        let fits = |row: &&ToolkitRelease| {
            wanted.as_ref().is_none_or(|wanted| wanted.covers(&row.cuda))
                && self.os.is_none_or(|os| os.has_packages_of(&row.cuda))
                && check::toolkit_runs(recipe, &row.cuda)
        };
        let mut rows: Vec<_> = ToolkitRelease::series().filter(fits).collect();
        rows.reverse();
        rows
    }

    fn cuda(&self) -> Vec<Row> {
        let row = |release: &ToolkitRelease| {
            let systems = Distro::all().iter().filter(|os| os.has_packages_of(&release.cuda));
            vec![
                ("cuda", json!(release.cuda)),
                ("oldest-driver", json!(release.driver_floor)),
                ("ptx-driver", json!(release.driver_branch)),
                ("newest-gcc", json!(release.gcc_max)),
                ("oldest-card", json!(release.sm_min.dotted())),
                ("newest-card", json!(release.sm_list.last().map(|sm| sm.dotted()))),
                ("os", texts(systems.map(|os| &os.codename))),
            ]
        };
        let named = |release: &&ToolkitRelease| {
            ToolkitRelease::all().iter().any(|it| it.cuda.series() == release.cuda.series() && self.names(&it.cuda))
        };
        self.toolkits(&self.recipe).into_iter().filter(named).map(row).collect()
    }

    fn cudnn(&self) -> Vec<Row> {
        let toolkits = self.toolkits(&self.recipe);
        let fits = |release: &&CudnnRelease| {
            self.names(&release.cudnn)
                && toolkits.iter().any(|toolkit| release.cuda_majors.contains(&toolkit.cuda.major()))
                && self.recipe.cards().all(|gpu| release.runs_on(gpu.sm))
        };
        let row = |release: &CudnnRelease| {
            vec![
                ("cudnn", json!(release.cudnn)),
                ("cuda", texts(&release.cuda_majors)),
                ("oldest-card", json!(release.sm_min.map(Sm::dotted))),
            ]
        };
        CudnnRelease::all().iter().filter(fits).map(row).collect()
    }

    fn gpus(&self) -> Vec<Row> {
        let driver = self.recipe.targets.first().and_then(|target| target.driver.as_ref());
        let is_narrowed =
            driver.is_some() || self.os.is_some() || self.recipe.cuda.toolkits[0].version.version().is_some();
        let mut alone = self.recipe.clone();
        let mut runs_a_toolkit = |gpu: &Gpu| {
            alone.targets = vec![Target { gpu: Some(gpu.clone()), driver: driver.cloned() }];
            !is_narrowed || !self.toolkits(&alone).is_empty()
        };
        let is_called = |gpu: &Gpu, name: &str| {
            name.parse() == Ok(gpu.sm) || name.eq_ignore_ascii_case(&gpu.architecture) || gpu.has_in_name(name)
        };
        let asked = |gpu: &Gpu| {
            (self.name.is_empty() || is_called(gpu, &self.name))
                && (self.recipe.cards().next().is_none() || self.recipe.cards().any(|card| is_called(gpu, &card.name)))
        };
        let row = |gpu: &Gpu| {
            vec![
                ("gpu", json!(gpu.short_name())),
                ("capability", json!(gpu.sm.dotted())),
                ("architecture", json!(gpu.architecture)),
                ("first-cuda", json!(gpu.first_cuda)),
                ("last-cuda", json!(gpu.last_cuda.as_ref().map_or("current".into(), ToString::to_string))),
                ("last-driver", json!(gpu.last_driver_branch.as_ref().map_or("current".into(), ToString::to_string))),
            ]
        };
        Gpu::all().iter().filter(|gpu| asked(gpu) && runs_a_toolkit(gpu)).map(row).collect()
    }

    fn builds(&self, framework: Framework) -> Vec<Row> {
        let python = self.recipe.python.as_ref().filter(|it| it.parts().len() > 1).map(|python| python.series());
        let cuda = self.recipe.cuda.toolkits[0].version.version();
        let fits = |build: &&FrameworkBuild| {
            (self.names(&build.version) || self.name.eq_ignore_ascii_case(&build.variant))
                // A wheel brings its own CUDA, so any of the toolkit's major goes with it.
                && cuda.is_none_or(|cuda| cuda.major() == build.cuda.major())
                && python.as_ref().is_none_or(|python| (&build.python_min..=&build.python_max).contains(&python))
                && check::build_runs(&self.recipe, build)
        };
        let row = |build: &FrameworkBuild| {
            let cubins = &build.code.cubins;
            vec![
                ("version", json!(build.version.to_string())),
                ("variant", json!(if build.variant.is_empty() { "local" } else { &build.variant })),
                ("index", json!(if build.is_on_default_index(self.recipe.arch) { "pypi" } else { "pytorch" })),
                ("cuda", json!(build.cuda.series())),
                ("oldest-python", json!(build.python_min)),
                ("newest-python", json!(build.python_max)),
                ("kernels", if cubins.is_empty() { Value::Null } else { texts(cubins.iter().map(|sm| sm.dotted())) }),
                ("ptx", json!(build.code.ptx.map(Sm::dotted).or((!cubins.is_empty()).then(|| "none".into())))),
            ]
        };
        framework.builds().iter().filter(fits).map(row).collect()
    }

    fn systems(&self) -> Vec<Row> {
        let (toolkits, named) = (self.toolkits(&self.recipe), Distro::find(&self.name));
        let fits = |os: &&Distro| {
            (self.name.is_empty() || named == Some(os) || self.name.eq_ignore_ascii_case(&os.family.to_string()))
                && self.os.is_none_or(|asked| asked == *os)
                && toolkits.iter().any(|toolkit| os.has_packages_of(&toolkit.cuda))
        };
        let row = |os: &Distro| {
            vec![
                ("os", json!(os.id())),
                ("codename", json!(os.codename)),
                ("first-cuda", json!(os.cuda_min)),
                ("last-cuda", json!(os.cuda_max.as_ref().map_or("current".into(), ToString::to_string))),
                ("own-cuda", json!(os.own_cuda)),
                ("python", json!(os.python_default)),
                ("glibc", json!(os.glibc)),
                ("gcc", texts(&os.gcc_available)),
            ]
        };
        Distro::all().iter().filter(fits).map(row).collect()
    }
}

fn draw(first: &Row, rows: &[Row], terminal: &Terminal) {
    fn text(cell: &Value) -> String {
        match cell {
            Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(" "),
            cell => cell.as_str().unwrap_or("?").to_owned(),
        }
    }
    let heading: Vec<_> = first.iter().map(|(key, _)| key.to_uppercase()).collect();
    let body: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|(_, cell)| text(cell)).collect()).collect();
    let width = |column: usize| body.iter().chain([&heading]).map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    let line = |row: &[String]| {
        row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>().join("  ")
    };
    terminal.styled_result(Style::new().bold(), line(&heading).trim_end(), "");
    body.iter().for_each(|row| terminal.result(line(row)));
}
