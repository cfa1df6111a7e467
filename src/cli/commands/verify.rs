//! `cudabox verify` runs the checks of an image, or of a recipe's images.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. A check is one test that runs in the image, on a GPU if there
//! is one.

use std::rc::Rc;

use serde::Serialize;

use crate::cli::args::{GpuFlags, HostFlags, RecipeOrImageFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::checks::{self, ImageJson, SharedImages};
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::host::{Context, Terminal};
use crate::model::Result;
use crate::workflow::subject::{self, VerifiedSubject};

#[derive(clap::Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    subject: RecipeOrImageFlags,
    #[command(flatten)]
    gpu: GpuFlags,
    #[command(flatten)]
    hosts: HostFlags,
}

#[derive(Serialize)]
pub struct VerifyJson {
    images: SharedImages,
}

impl RecipeJson for VerifyJson {
    fn images(&self) -> &[Rc<ImageJson>] {
        &self.images
    }
}

pub async fn run(
    args: &VerifyArgs,
    terminal: &Terminal,
) -> Result<Outcome<MatrixJson<VerifyJson>>> {
    let session = args.subject.session(terminal)?;
    let report = |context: &Context, verification| {
        checks::report(&context.terminal, verification).map(|images| VerifyJson { images })
    };
    match subject::verify(&session, &args.hosts.list, args.gpu.options(), report).await? {
        VerifiedSubject::Image(outcome) => Ok(outcome.map(MatrixJson::Single)),
        VerifiedSubject::Recipe(matrix, results) => {
            summarize(&matrix, results, "checked", terminal)
        }
    }
}
