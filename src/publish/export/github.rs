//! A GitHub workflow that builds each entry of a matrix in a job of its own, and may publish it.

use std::path::Path;

use super::{SIGNATURE, quoted, string};
use crate::files::{self, git};
use crate::host::settings::{index_variable, secret_variable};
use crate::model::facts::Arch;
use crate::model::{Cause, Error, IoContext, Result, credentials};
use crate::publish::{Repository, Template};
use crate::recipe::Recipe;

#[derive(clap::Args)]
pub struct Workflow {
    /// Publish to this repository from the default branch
    #[arg(long, value_name = "REPOSITORY")]
    pub to: Option<Repository>,
    /// A tag's template, as `publish` takes it
    #[arg(long, value_name = "TEMPLATE", requires = "to", value_parser = template)]
    tag: Vec<String>,
    /// Publish even if some checks could not run, as on a runner without a GPU
    #[arg(long, requires = "to")]
    pub allow_untested: bool,
    /// The runners' labels [default: GitHub's own, which have no GPU]
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    pub runs_on: Vec<String>,
    /// Where uv gets cudabox: a requirement, or a wheel's path or URL
    #[arg(long, value_name = "FROM", default_value = concat!("cudabox==", env!("CARGO_PKG_VERSION")))]
    install: String,
}

impl Workflow {
    pub fn refuse_credentials(&self) -> Result<()> {
        let Some(kind) = credentials::in_text(&self.install) else { return Ok(()) };
        let message = format!("`--install` holds {kind}, which would be written into the workflow");
        Err(Error::refused(Cause::Credential, message, "leave it out, and give uv its login on the runner"))
    }
}

fn template(text: &str) -> Result<String, String> {
    text.parse::<Template>().map(|_| text.into())
}

/// A recipe's path from the top of its repository, else from here, else from its own folder.
pub fn path_in_checkout(recipe: &Path) -> Result<String> {
    let folder = files::folder_of(recipe).canonicalize().or_cannot("find", recipe)?;
    let here = Path::new(".").canonicalize().ok().filter(|here| folder.starts_with(here));
    let top = git::checkout_of(&folder).or(here.as_deref()).unwrap_or(&folder);
    let names = folder.strip_prefix(top).unwrap_or(&folder).iter().chain(recipe.file_name());
    Ok(names.fold(".".to_owned(), |path, name| format!("{path}/{}", name.to_string_lossy())))
}

/// Text in which GitHub finds no expression.
fn literal(text: &str) -> String {
    text.replace("${{", "${{ '${{' }}")
}

/// The variables without which the recipes cannot be built, each from the repository's secret of its name.
fn settings(recipes: &[&Recipe]) -> String {
    let mut names = std::collections::BTreeSet::new();
    for recipe in recipes.iter().flat_map(|recipe| recipe.with_stages()) {
        names.extend(recipe.indexes.values().map(index_variable));
        names.extend(recipe.secrets().map(secret_variable));
    }
    names.iter().map(|name| format!("\n      {name}: ${{{{ secrets.{name} }}}}")).collect()
}

/// `recipes` are those of the file at `path`, with the overrides `set`.
pub fn workflow(recipes: &[&Recipe], path: &str, set: &[String], options: &Workflow) -> String {
    let job = |recipe: &&Recipe| {
        let hosted = if recipe.arch == Arch::Arm64 { "ubuntu-24.04-arm" } else { "ubuntu-24.04" };
        let labels: Vec<_> = options.runs_on.iter().map(|label| string(literal(label.trim()))).collect();
        let runner = if labels.is_empty() { hosted.into() } else { format!("[{}]", labels.join(", ")) };
        let entry = string(recipe.entry_name().unwrap_or(recipe.name.reference().repository()));
        format!("          - {{ entry: {entry}, runner: {runner} }}\n")
    };
    let cudabox = |command: &str, flags: &[&str]| {
        let start = ["uvx", "--from", &options.install, "cudabox", command, path, "--locked"].into_iter();
        let words = start.chain(set.iter().flat_map(|it| ["--set", it])).chain(flags.iter().copied());
        let line = quoted(words) + if recipes[0].entry.is_some() { " --only \"$ENTRY\"" } else { "" };
        let lines = literal(&line).replace('\n', "\n          ");
        format!("run: |\n          {lines}")
    };
    let (build, mut permission) = (cudabox("build", &[]), "");
    let steps = match options.to.as_ref().map(Repository::reference) {
        None => format!("      - name: Build and verify\n        {build}\n"),
        Some(to) => {
            let registry = to.registry().unwrap_or("docker.io");
            let (user, password) = match registry {
                "ghcr.io" => {
                    permission = "\n  packages: write";
                    ("github.actor", "github.token")
                }
                _ => ("secrets.REGISTRY_USER", "secrets.REGISTRY_PASSWORD"),
            };
            let mut flags = vec!["--to", to.as_str()];
            flags.extend(options.tag.iter().flat_map(|tag| ["--tag", tag]));
            flags.extend(options.allow_untested.then_some("--allow-untested"));
            let publish = cudabox("publish", &flags);
            format!(
                "      - name: Build and verify
        if: env.PUBLISH != 'true'
        {build}
      - if: env.PUBLISH == 'true'
        uses: docker/login-action@v3
        with:
          registry: {registry}
          username: ${{{{ {user} }}}}
          password: ${{{{ {password} }}}}
      - name: Build, verify and publish
        if: env.PUBLISH == 'true'
        {publish}
",
                registry = string(registry)
            )
        }
    };
    let publishes =
        "\n      PUBLISH: ${{ github.ref == format('refs/heads/{0}', github.event.repository.default_branch) }}";
    format!(
        "# {SIGNATURE}. Export it again when the recipe's matrix changes.
name: {name}

on:
  push:
    branches: [main, master]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read{permission}

# An older run must not move a tag after a newer one.
concurrency: ${{{{ github.workflow }}}}-${{{{ github.ref }}}}

jobs:
  image:
    name: ${{{{ matrix.entry }}}}
    runs-on: ${{{{ matrix.runner }}}}
    strategy:
      fail-fast: false
      matrix:
        include:
{jobs}    env:
      ENTRY: ${{{{ matrix.entry }}}}{publishes}{settings}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the image
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet
      - uses: astral-sh/setup-uv@v6
{steps}",
        name = string(literal(path.trim_start_matches("./"))),
        settings = settings(recipes),
        jobs = recipes.iter().map(job).collect::<String>(),
        publishes = if options.to.is_some() { publishes } else { "" },
    )
}
