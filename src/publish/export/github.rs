//! Writes a GitHub Actions workflow that builds each matrix entry in its own job, and optionally
//! publishes it.
//!
//! A recipe is the user's YAML description of an image. A matrix entry is one of the images that a
//! recipe describes when it lists several versions. A stage is a helper image from which a recipe
//! copies files.

use std::collections::BTreeSet;
use std::path::Path;

use super::{SIGNATURE, json_string, shell_join, upkeep};
use crate::files::{self, git};
use crate::host::settings::{index_variable, secret_variable};
use crate::model::conda::ChannelName;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, IoContext, LogError, Result, credentials};
use crate::publish::{ImageRepository, TagTemplate};
use crate::recipe::Conda;
use crate::recipe::Recipe;

const GITHUB_REGISTRY: &str = "ghcr.io";
/// GitHub's own runners have too little free space for a CUDA image.
pub(super) const MAKE_ROOM_STEP: &str = "      - name: Make room for the image
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet";

// The options of `export github`. A doc comment here would become part of `--help`.
#[derive(clap::Args)]
pub struct GithubWorkflowArgs {
    /// Publish to this repository from the default branch
    #[arg(long, value_name = "REPOSITORY")]
    pub to: Option<ImageRepository>,
    /// Tag the image with this template, as in `publish --tag`
    #[arg(long, value_name = "TEMPLATE", requires = "to", value_parser = validate_template)]
    tag: Vec<String>,
    /// Publish even if some checks could not run, as on a runner without a GPU
    #[arg(long, requires = "to")]
    pub allow_untested: bool,
    /// The runners' labels [default: GitHub's own, which have no GPU]
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    pub runs_on: Vec<String>,
    /// Where uv gets cudabox: a requirement, or a wheel's path or URL
    #[arg(long, value_name = "FROM")]
    #[arg(default_value = concat!("cudabox==", env!("CARGO_PKG_VERSION")))]
    install: String,
    /// When the upkeep workflow takes updates, in cron's syntax and in UTC
    #[arg(long, value_name = "CRON", default_value = "17 4 * * 1", value_parser = upkeep::parse_schedule)]
    pub(super) schedule: String,
    /// Make the upkeep workflow take only the distribution's security updates
    #[arg(long)]
    pub(super) security: bool,
    /// Do not write the upkeep workflow
    #[arg(long, conflicts_with_all = ["schedule", "security"])]
    no_upkeep: bool,
}

/// The texts of the exported workflows.
pub struct GithubWorkflows {
    pub build: String,
    pub upkeep: Option<String>,
}

/// What a workflow is written for.
pub(super) struct WorkflowSubject<'a> {
    pub recipes: &'a [&'a Recipe],
    pub path: &'a str,
    pub overrides: &'a [String],
    pub options: &'a GithubWorkflowArgs,
}

impl WorkflowSubject<'_> {
    /// Returns the shell command that runs cudabox on the recipe. `flags` follow its path.
    pub fn cudabox_command(&self, command: &str, flags: &[&str]) -> String {
        let mut words = vec![
            "uvx",
            "--from",
            &self.options.install,
            "cudabox",
            command,
            self.path,
        ];
        words.extend(flags);
        for set_argument in self.overrides {
            words.extend(["--set", set_argument]);
        }
        shell_join(words)
    }

    /// Returns the shell command that works from the lock on the image of one job.
    pub fn command_for_entry(&self, command: &str, flags: &[&str]) -> String {
        let mut line = self.cudabox_command(command, &[&["--locked"], flags].concat());
        // A recipe with a matrix builds one entry in each job.
        if self.recipes[0].entry.is_some() {
            line += " --only \"$ENTRY\"";
        }
        line
    }
}

impl GithubWorkflowArgs {
    /// Returns the labels of `--runs-on` as a YAML list, if there are any.
    pub(super) fn runner_labels(&self) -> Option<String> {
        let labels: Vec<_> = (self.runs_on.iter())
            .map(|label| json_string(escape_expressions(label.trim())))
            .collect();
        (!labels.is_empty()).then(|| format!("[{}]", labels.join(", ")))
    }

    /// Fails if `--install` holds a credential.
    pub fn refuse_credentials(&self) -> Result<()> {
        // `kind` says what sort of credential was found.
        let Some(kind) = credentials::find_in_text(&self.install) else {
            return Ok(());
        };
        let message = format!("`--install` holds {kind}, which would be written into the workflow");
        Err(Error::refused(
            Cause::Credential,
            message,
            "leave it out, and configure uv's credentials on the runner",
        ))
    }
}

fn validate_template(text: &str) -> Result<String, String> {
    text.parse::<TagTemplate>()?;
    Ok(text.into())
}

/// Returns a recipe's path relative to the root of its git checkout, such as `./gpu/cudabox.yaml`.
///
/// Outside a checkout, the working directory counts as the root if it contains the recipe.
/// Otherwise the recipe's own directory does.
pub fn path_in_checkout(recipe: &Path) -> Result<String> {
    let folder = files::folder_of(recipe)
        .canonicalize()
        .io_context("find", recipe)?;
    let working_dir = Path::new(".")
        .canonicalize()
        .ok_or_log("resolve the working directory");
    let working_dir = working_dir.filter(|working_dir| folder.starts_with(working_dir));
    let root = git::checkout_of(&folder)
        .or(working_dir.as_deref())
        .unwrap_or(&folder);

    let mut path = ".".to_owned();
    for name in folder
        .strip_prefix(root)
        .unwrap_or(&folder)
        .iter()
        .chain(recipe.file_name())
    {
        path += &format!("/{}", name.to_string_lossy());
    }
    Ok(path)
}

/// Escapes `${{`, so that GitHub does not evaluate any of the text as an expression.
pub(super) fn escape_expressions(text: &str) -> String {
    text.replace("${{", "${{ '${{' }}")
}

/// Returns an `env` line for each variable that the recipes need in order to lock, and with
/// `runs_steps` to build. Each variable is set from the repository secret of the same name.
pub(super) fn secret_env_lines(recipes: &[&Recipe], runs_steps: bool) -> String {
    let mut names = BTreeSet::new();
    for recipe in recipes.iter().flat_map(|recipe| recipe.self_and_stages()) {
        // These variables supply the URLs of the recipe's additional Python indexes.
        names.extend(recipe.indexes.values().map(index_variable));
        // Any channel but conda-forge may be private. A secret that is not set is ignored.
        let channels = recipe.conda.iter().flat_map(Conda::searched_channels);
        let channels = channels.filter(|channel| *channel != ChannelName::conda_forge());
        names.extend(channels.map(|channel| channel.setting_name()));
        if runs_steps {
            names.extend(recipe.secrets().map(secret_variable));
        }
    }
    names
        .iter()
        .map(|name| format!("\n      {name}: ${{{{ secrets.{name} }}}}"))
        .collect()
}

pub(super) fn job_name(recipe: &Recipe) -> &str {
    (recipe.entry_name()).unwrap_or(recipe.name.reference().repository())
}

/// Returns a recipe's line in the job matrix.
pub(super) fn matrix_line(recipe: &Recipe, options: &GithubWorkflowArgs) -> String {
    let runner = options
        .runner_labels()
        .unwrap_or_else(|| match recipe.arch {
            Arch::Amd64 => "ubuntu-24.04".into(),
            Arch::Arm64 => "ubuntu-24.04-arm".into(),
        });
    let entry = json_string(job_name(recipe));
    format!("          - {{ entry: {entry}, runner: {runner} }}\n")
}

fn publish_flags<'a>(to: &'a ImageRepository, options: &'a GithubWorkflowArgs) -> Vec<&'a str> {
    let mut flags = vec!["--to", to.reference().as_str()];
    for tag in &options.tag {
        flags.extend(["--tag", tag]);
    }
    if options.allow_untested {
        flags.push("--allow-untested");
    }
    flags
}

/// Returns the workflow steps that publish on the default branch and only build elsewhere.
/// `build_run` and `publish_run` are the YAML `run:` entries of those two commands.
fn publishing_steps(registry: &str, build_run: &str, publish_run: &str) -> String {
    let (user, password) = if registry == GITHUB_REGISTRY {
        ("github.actor", "github.token")
    } else {
        ("secrets.REGISTRY_USER", "secrets.REGISTRY_PASSWORD")
    };
    format!(
        "      - name: Build and verify
        if: env.PUBLISH != 'true'
        {build_run}
      - if: env.PUBLISH == 'true'
        uses: docker/login-action@v3
        with:
          registry: {registry}
          username: ${{{{ {user} }}}}
          password: ${{{{ {password} }}}}
      - name: Build, verify and publish
        if: env.PUBLISH == 'true'
        {publish_run}
",
        registry = json_string(registry)
    )
}

/// Returns the workflows' YAML. `recipes` were loaded from `path` with the `--set` values in
/// `overrides`.
pub fn workflows(
    recipes: &[&Recipe],
    path: &str,
    overrides: &[String],
    options: &GithubWorkflowArgs,
) -> GithubWorkflows {
    let subject = WorkflowSubject {
        recipes,
        path,
        overrides,
        options,
    };
    GithubWorkflows {
        build: build_workflow(&subject),
        upkeep: (!options.no_upkeep).then(|| upkeep::workflow(&subject)),
    }
}

fn build_workflow(subject: &WorkflowSubject) -> String {
    let WorkflowSubject {
        recipes,
        path,
        options,
        ..
    } = subject;
    let cudabox_run_entry = |command: &str, flags: &[&str]| {
        let line = subject.command_for_entry(command, flags);
        let indented = escape_expressions(&line).replace('\n', "\n          ");
        format!("run: |\n          {indented}")
    };

    let build = cudabox_run_entry("build", &[]);
    // Only a push to GitHub's own registry needs a further permission.
    let mut permission = "";
    let steps = match &options.to {
        None => format!("      - name: Build and verify\n        {build}\n"),
        Some(to) => {
            let registry = to.reference().registry().unwrap_or("docker.io");
            if registry == GITHUB_REGISTRY {
                permission = "\n  packages: write";
            }
            publishing_steps(
                registry,
                &build,
                &cudabox_run_entry("publish", &publish_flags(to, options)),
            )
        }
    };

    let publish_env = "\n      PUBLISH: ${{ github.ref == format('refs/heads/{0}', \
                       github.event.repository.default_branch) }}";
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
      ENTRY: ${{{{ matrix.entry }}}}{publish_env}{secret_env}
    steps:
      - uses: actions/checkout@v4
{MAKE_ROOM_STEP}
      - uses: astral-sh/setup-uv@v6
{steps}",
        name = json_string(escape_expressions(path.trim_start_matches("./"))),
        secret_env = secret_env_lines(recipes, true),
        jobs = recipes
            .iter()
            .map(|recipe| matrix_line(recipe, options))
            .collect::<String>(),
        publish_env = if options.to.is_some() {
            publish_env
        } else {
            ""
        },
    )
}
