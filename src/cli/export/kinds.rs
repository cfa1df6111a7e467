//! The kinds of export, and the flags of each.

use std::path::PathBuf;

use crate::cli::image::BuildArgs;
use crate::cli::{AsIsArgs, ForceArgs, RecipeArgs};
use crate::model::ImageRef;
use crate::publish::export::{github, lmod, slurm};

#[derive(clap::Subcommand)]
pub enum Kind {
    /// One file from which `build --bundle` builds with no network
    Bundle {
        #[command(flatten)]
        made: Made,
        /// Leave out the nvcc that `verify` needs for a `runtime` image
        #[arg(long)]
        no_verify: bool,
    },
    /// The image as an OCI layout, with the digest that `publish` gives it
    Oci(Made),
    /// The image's CycloneDX bill of materials
    Sbom {
        #[command(flatten)]
        made: Made,
        /// Build nothing, and so leave out the base's packages and what steps install
        #[arg(long)]
        from_lock: bool,
    },
    /// A SIF image
    Apptainer(Made),
    /// A tree of modules, for `module load cuda/12.9`
    Lmod {
        #[command(flatten)]
        made: Made,
        /// End the module's version with this, as in cuda/12.9-torch
        #[arg(long)]
        suffix: Option<lmod::Suffix>,
    },
    /// A batch script that runs the checks or a command on a GPU node, and its SIF
    Slurm {
        #[command(flatten)]
        made: Made,
        /// Use this SIF or `docker://` image, and build nothing
        #[arg(long, value_name = "SIF|URL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        image: Option<String>,
        #[command(flatten)]
        job: slurm::Job,
    },
    /// A devcontainer.json that asks for the GPU
    Devcontainer(Starter),
    /// A compose.yaml that asks for the GPU
    Compose(Starter),
    /// A GitHub workflow with a job for each entry of the matrix
    Github {
        #[command(flatten)]
        text: Text,
        #[command(flatten)]
        workflow: github::Workflow,
    },
}

/// For the kinds that are made from a lock.
#[derive(clap::Args)]
pub struct Made {
    #[command(flatten)]
    pub(super) recipe: RecipeArgs,
    /// Where to write it
    #[arg(long, value_name = "PATH", value_parser = crate::files::typed_path)]
    pub(super) out: PathBuf,
    #[command(flatten)]
    pub(super) leniency: AsIsArgs,
    #[command(flatten)]
    pub(super) building: BuildArgs,
    #[command(flatten)]
    pub(super) force: ForceArgs,
}

/// For those that need only the recipe.
#[derive(clap::Args)]
pub struct Text {
    #[command(flatten)]
    pub(super) recipe: RecipeArgs,
    /// Where to write it. Without this, it is printed
    #[arg(long, value_name = "PATH", value_parser = crate::files::typed_path)]
    pub(super) out: Option<PathBuf>,
    #[command(flatten)]
    pub(super) force: ForceArgs,
}

#[derive(clap::Args)]
pub struct Starter {
    #[command(flatten)]
    pub(super) text: Text,
    /// Name this published image, in place of the one that `build` makes
    #[arg(long, value_name = "REFERENCE")]
    pub(super) image: Option<ImageRef>,
}
