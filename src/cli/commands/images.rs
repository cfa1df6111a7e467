//! `cudabox images` lists the images that cudabox built here, or that are published in a
//! repository. A stack is the set of OS, CUDA, cuDNN, Python and framework versions in an image.

use indicatif::DecimalBytes;
use jiff::Timestamp;
use serde::Serialize;

use crate::cli::outcome::Outcome;
use crate::cli::output::table::{print_table, single_line_cell};
use crate::host::{Context, Terminal};
use crate::model::{ImageRef, Result, pluralize};
use crate::workflow::images::{ImageSearch, ListedImage, PackageQuery};

#[derive(clap::Args)]
pub struct ImagesArgs {
    /// A repository, such as registry.example/team/cuda [default: the images that were built here]
    #[arg(value_name = "REPOSITORY", value_parser = parse_repository)]
    repository: Option<ImageRef>,
    /// List only the images that have this package, as in --has 'openssl<3.0.16'
    #[arg(long, value_name = "SPEC")]
    has: Option<PackageQuery>,
    /// Connect to the registry without TLS. This is automatic for a registry on this machine
    #[arg(long, requires = "repository")]
    plain_http: bool,
}

fn parse_repository(text: &str) -> Result<ImageRef, &'static str> {
    (text.trim().trim_end_matches('/').parse()).map_err(
        |_| "write a repository in lower case and with no scheme, as in registry.example/team/cuda",
    )
}

#[derive(Serialize)]
pub struct ImagesJson {
    images: Vec<ListedImage>,
}

pub async fn run(args: &ImagesArgs, terminal: &Terminal) -> Result<Outcome<ImagesJson>> {
    // `false` is `offline`: the network may be used.
    let context = Context::new(terminal, false)?;
    let search = ImageSearch {
        context: &context,
        name: args.repository.as_ref(),
        query: args.has.as_ref(),
        plain_http: args.plain_http,
    };
    let mut images = search.run().await?;
    let searched = pluralize(images.len(), "image");
    images.retain(|image| image.matches.as_ref().is_none_or(|it| !it.is_empty()));

    if !images.is_empty() {
        let last_column = if args.has.is_some() { "has" } else { "stack" };
        let heading = ["image", "arch", "size", "age", "checks", last_column].map(String::from);
        let rows: Vec<_> = images
            .iter()
            .map(|image| row(image, context.started))
            .collect();
        print_table(terminal, &heading, &rows);
    }
    if args.has.is_some() {
        terminal.print_result(format!("Found in {} of {searched}", images.len()));
    } else if images.is_empty() {
        terminal.print_result("No images");
    }
    Ok(Outcome::success(ImagesJson { images }))
}

fn row(image: &ListedImage, now: Timestamp) -> Vec<String> {
    let last_cell = match &image.matches {
        None => image.headline.clone(),
        Some(matches) => {
            let packages = matches
                .iter()
                .map(|it| format!("{} {}", it.name, it.version));
            packages.collect::<Vec<_>>().join(", ")
        }
    };
    let cells = [
        image.reference.clone(),
        image.arch.clone(),
        DecimalBytes(image.size).to_string(),
        age(now.as_second() - image.created.as_second()),
        image.verification.to_string(),
        last_cell,
    ];
    cells.iter().map(|cell| single_line_cell(cell)).collect()
}

fn age(seconds: i64) -> String {
    let minutes = usize::try_from(seconds / 60).unwrap_or_default();
    match (minutes / (24 * 60), minutes / 60) {
        (0, 0) => pluralize(minutes, "minute"),
        (0, hours) => pluralize(hours, "hour"),
        (days, _) => pluralize(days, "day"),
    }
}
