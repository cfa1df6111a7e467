//! Defines the groups of flags that several commands share.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::build::{BuildOptions, parse_secret};
use crate::host::docker::{AttachMethod, DockerHost};
use crate::host::{Context, Terminal};
use crate::model::Result;
use crate::workflow::recipe_file::{RecipeFile, default_recipe};
use crate::workflow::session::BuildSession;
use crate::workflow::verification::GpuOptions;

#[derive(Args)]
pub struct RecipeFlags {
    /// The recipe file [default: cudabox.yaml, in this folder or above]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    overrides: OverrideFlags,
}

impl RecipeFlags {
    pub fn file(&self) -> RecipeFile {
        self.overrides.apply_to(self.recipe.as_deref())
    }
}

/// The flags of the commands that read the lock of a recipe or of an image.
#[derive(Args)]
pub struct LockedSubjectFlags {
    /// A locked recipe, or an image that cudabox built, here or in a registry
    /// [default: cudabox.yaml, in this folder or above]
    #[arg(value_name = "RECIPE|IMAGE")]
    recipe_or_image: Option<PathBuf>,
    #[command(flatten)]
    overrides: OverrideFlags,
}

impl LockedSubjectFlags {
    pub fn file(&self) -> RecipeFile {
        self.overrides.apply_to(self.recipe_or_image.as_deref())
    }
}

#[derive(Args)]
struct OverrideFlags {
    /// Override a key of the recipe, as in --set cuda.version=12.9
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Use only the matrix entries with this value or name, as in --only cuda=12.9
    #[arg(long, value_name = "KEY=VALUE")]
    only: Vec<String>,
    #[command(flatten)]
    trust: TrustFlag,
}

impl OverrideFlags {
    fn apply_to(&self, recipe: Option<&Path>) -> RecipeFile {
        let recipe = recipe.map_or_else(default_recipe, Path::to_owned);
        RecipeFile::new(&recipe, &self.set, &self.only, self.trust.is_set)
    }
}

#[derive(Args)]
pub struct TrustFlag {
    /// Allow the recipe to use the files, volumes and variables outside its project that it names,
    /// to open its ports, and to take the name of an existing image. cudabox remembers this permission
    #[arg(id = "trust", long = "trust")]
    pub is_set: bool,
}

#[derive(Args)]
pub struct ForceFlag {
    /// Overwrite a file even if cudabox did not write it, or it has been edited since
    #[arg(id = "force", long = "force")]
    pub is_set: bool,
}

#[derive(Args)]
pub struct AsIsFlag {
    /// Treat the errors of `cudabox check` as warnings, for example to reproduce a broken setup
    #[arg(id = "as_is", long = "as-is")]
    pub is_set: bool,
}

#[derive(Args)]
pub struct LockFlags {
    /// Fail if the lock file is missing or out of date, and never change it
    #[arg(long)]
    pub locked: bool,
    /// Use only the cache, and not the network
    #[arg(long)]
    pub offline: bool,
}

/// The flags of every command that may build an image.
#[derive(Args)]
pub struct BuildFlags {
    #[command(flatten)]
    lock: LockFlags,
    /// Make a secret available to `run` steps: id=NAME,src=FILE or id=NAME,env=VARIABLE
    #[arg(long, value_name = "SECRET")]
    secret: Vec<String>,
}

impl BuildFlags {
    /// Loads the settings and parses `--secret`, so that a mistake in either is reported before any
    /// work starts.
    pub fn session(
        &self,
        file: RecipeFile,
        as_is: bool,
        terminal: &Terminal,
    ) -> Result<BuildSession> {
        let context = Context::new(terminal, self.lock.offline)?;
        let secrets = self
            .secret
            .iter()
            .map(|text| parse_secret(text))
            .collect::<Result<_>>()?;
        let options = BuildOptions {
            secrets,
            ..BuildOptions::default()
        };
        Ok(BuildSession {
            context,
            file,
            options,
            require_lock: self.lock.locked,
            as_is,
        })
    }
}

/// The flags of the commands that take either a recipe or an image.
#[derive(Args)]
pub struct RecipeOrImageFlags {
    /// A recipe or any image. A recipe is locked and built first if its image is out of date
    /// [default: cudabox.yaml, in this folder or above]
    #[arg(value_name = "RECIPE|IMAGE")]
    recipe_or_image: Option<PathBuf>,
    #[command(flatten)]
    session: SessionFlags,
}

impl RecipeOrImageFlags {
    pub fn session(&self, terminal: &Terminal) -> Result<BuildSession> {
        self.session.open(self.recipe_or_image.as_deref(), terminal)
    }
}

/// The flags of a command whose argument is something else than its recipe.
#[derive(Args)]
pub struct RecipeOptionFlags {
    /// The recipe file [default: cudabox.yaml, in this folder or above]
    #[arg(long, value_name = "FILE", value_parser = crate::files::expand_home)]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    session: SessionFlags,
}

impl RecipeOptionFlags {
    pub fn session(&self, terminal: &Terminal) -> Result<BuildSession> {
        self.session.open(self.recipe.as_deref(), terminal)
    }
}

#[derive(Args)]
struct SessionFlags {
    #[command(flatten)]
    overrides: OverrideFlags,
    #[command(flatten)]
    as_is: AsIsFlag,
    #[command(flatten)]
    build: BuildFlags,
}

impl SessionFlags {
    fn open(&self, recipe: Option<&Path>, terminal: &Terminal) -> Result<BuildSession> {
        let file = self.overrides.apply_to(recipe);
        self.build.session(file, self.as_is.is_set, terminal)
    }
}

#[derive(Args)]
pub struct GpuFlags {
    /// Exit 1 if the checks cannot run on a GPU
    #[arg(long)]
    require_gpu: bool,
    /// Attach the GPU with this method only
    #[arg(long, value_name = "METHOD", ignore_case = true)]
    gpu_via: Option<AttachMethod>,
    /// Send the image to this Docker host, and run the checks there
    #[arg(long, value_name = "HOST")]
    gpu_host: Option<DockerHost>,
}

impl GpuFlags {
    pub fn options(&self) -> GpuOptions {
        GpuOptions {
            is_required: self.require_gpu,
            via: self.gpu_via,
            host: self.gpu_host.clone(),
        }
    }
}

#[derive(Args)]
pub struct HostFlags {
    /// Use this Docker host, given as in DOCKER_HOST or as a Docker context. Repeat the flag to
    /// spread a matrix over several hosts
    #[arg(id = "host", long = "host", value_name = "HOST")]
    pub list: Vec<DockerHost>,
}
