//! How every command comes by a recipe's image.

use std::time::Instant;

use indicatif::DecimalBytes;

use super::RecipeArgs;
use super::lock::LockArgs;
use crate::build::{self, BuildOptions, Built, parse_secret};
use crate::host::{Context, Terminal};
use crate::model::{ImageRef, Result};
use crate::plan::lock::Lock;
use crate::recipe::{Recipe, Trust};
use crate::workflow::history::History;

/// The flags of every command that may build.
#[derive(clap::Args)]
pub struct BuildArgs {
    #[command(flatten)]
    pub strictness: LockArgs,
    /// Give `run` steps a secret: id=NAME,src=FILE or id=NAME,env=VARIABLE
    #[arg(long, value_name = "SECRET")]
    secret: Vec<String>,
}

impl BuildArgs {
    pub fn context(&self, terminal: &Terminal) -> Result<Context> {
        Context::new(terminal, self.strictness.offline)
    }

    pub fn options(&self) -> Result<BuildOptions> {
        let secrets = self.secret.iter().map(|text| parse_secret(text)).collect::<Result<_>>()?;
        Ok(BuildOptions { secrets, ..BuildOptions::default() })
    }
}

/// One image to build, under one name.
pub struct Request<'a> {
    pub options: BuildOptions,
    pub recipe: &'a Recipe,
    pub lock: &'a Lock,
    pub tag: ImageRef,
    /// Absent where the user or cudabox has chosen the name, and not the recipe.
    pub trust: Option<Trust>,
    /// Absent for a bundle's recipe, which has no file.
    pub history: Option<History>,
}

impl RecipeArgs {
    pub(super) fn history(&self, recipe: &Recipe) -> Result<History> {
        History::of(&self.recipe, &self.overrides.set, recipe)
    }

    /// The usual build of one of this file's recipes, under its own name.
    pub(super) fn request<'a>(&self, recipe: &'a Recipe, lock: &'a Lock, options: BuildOptions) -> Result<Request<'a>> {
        Ok(Request {
            options,
            recipe,
            lock,
            tag: recipe.name.reference().clone(),
            trust: Some(self.overrides.trust.of(&self.recipe)?),
            history: Some(self.history(recipe)?),
        })
    }
}

impl Request<'_> {
    /// Builds, says what came of it, and records the image as its recipe's.
    pub async fn build(&self, context: &Context) -> Result<Built> {
        let Self { options, recipe, lock, tag, trust, history } = self;
        let started = Instant::now();
        if let Some(trust) = trust
            && build::is_someone_elses(context, tag).await?
        {
            trust.allow_image_name(tag.as_str()).map_err(|error| error.at(recipe.place("name")))?;
        }
        // The sources are read first: a file that changes during the build then leaves the image stale.
        let sources = match history {
            Some(history) => Some((history, history.sources(context, recipe, lock).await?)),
            None => None,
        };
        let built = crate::workflow::pipeline::build(
            context,
            &crate::plan::LockedRecipe::new((*recipe).clone(), (*lock).clone()),
            tag,
            options,
        )
        .await?;
        if let Some((history, sources)) = sources {
            history.add(&context.store, recipe, sources, tag, &built.image)?;
        }
        super::costs::show(&context.terminal, &built.costs);
        if built.was_fresh {
            context.terminal.status("Fresh", format!("{tag}: nothing has changed"));
        } else {
            let size = DecimalBytes(built.image.size);
            context.terminal.status("Built", format!("{tag} ({size}) in {} s", started.elapsed().as_secs()));
        }
        Ok(built)
    }
}
