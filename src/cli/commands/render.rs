//! `cudabox render` prints a recipe's Dockerfile, or writes it to a folder.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries.

use std::path::PathBuf;

use serde::Serialize;

use crate::cli::args::{AsIsFlag, ForceFlag, RecipeFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::files::expand_home;
use crate::host::Terminal;
use crate::model::Result;
use crate::recipe::Recipe;
use crate::workflow::matrix::Matrix;
use crate::workflow::render::DockerfileRenderer;

#[derive(clap::Args)]
pub struct RenderArgs {
    #[command(flatten)]
    recipe: RecipeFlags,
    #[command(flatten)]
    as_is: AsIsFlag,
    /// Write the Dockerfile and the files that it copies to this folder, with a subfolder for each
    /// matrix entry [default: print only the Dockerfile]
    #[arg(long, value_name = "DIR", value_parser = expand_home)]
    out: Option<PathBuf>,
    /// Do not pin package versions, even if there is a lock file
    #[arg(long)]
    no_lock: bool,
    #[command(flatten)]
    force: ForceFlag,
}

#[derive(Serialize)]
pub struct RenderJson {
    dockerfile: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
}

impl RecipeJson for RenderJson {}

pub async fn run(
    args: &RenderArgs,
    terminal: &Terminal,
) -> Result<Outcome<MatrixJson<RenderJson>>> {
    let file = args.recipe.file();
    let new_renderer =
        || DockerfileRenderer::new(&file, !args.no_lock, args.out.as_deref(), args.force.is_set);
    if args.out.is_none() {
        let mut recipe = file.load_single()?;
        recipe.as_is = args.as_is.is_set;
        return Ok(render(&new_renderer()?, &recipe, terminal)
            .await?
            .map(MatrixJson::Single));
    }

    let matrix = Matrix::with_as_is(file.load_all()?, args.as_is.is_set, terminal);
    let renderer = new_renderer()?;
    let mut results = Vec::new();
    for recipe in matrix.possible_recipes() {
        // An entry's path is not printed here, because the matrix's summary table shows it.
        let terminal = match recipe.entry_name() {
            Some(name) => terminal.with_subject(Some(name)).without_results(),
            None => terminal.clone(),
        };
        results.push(render(&renderer, recipe, &terminal).await);
    }
    summarize(&matrix, results, "rendered", terminal)
}

/// Renders a recipe, and prints the Dockerfile's path, or its text if it was not written.
async fn render(
    renderer: &DockerfileRenderer<'_>,
    recipe: &Recipe,
    terminal: &Terminal,
) -> Result<Outcome<RenderJson>> {
    let output = renderer.render(recipe, terminal).await?;
    let path = output.path.map(|path| path.display().to_string());
    terminal.print_result(path.as_ref().unwrap_or(&output.text));
    let summary = path.clone().unwrap_or_default();
    Ok(Outcome::success(RenderJson {
        dockerfile: output.text,
        path,
    })
    .with_summary(summary))
}
