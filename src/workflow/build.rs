//! Locks and builds the images of a recipe file or a bundle, as `cudabox build` does.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An entry is
//! possible if it breaks no compatibility rule. A bundle is one archive with everything that an
//! offline build needs.

use std::path::{Path, PathBuf};

use super::bundle;
use super::docker_hosts::DockerHosts;
use super::matrix::Matrix;
use super::session::BuildSession;
use super::verification::{GpuOptions, Verifier};
use crate::build::BuiltImage;
use crate::host::Context;
use crate::host::docker::DockerHost;
use crate::model::{ImageRef, Result};
use crate::plan::LockedRecipe;
use crate::recipe::ImageName;

/// The locked entries that `cudabox build` is about to build, and the hosts that will build them.
pub struct PreparedBuild {
    /// The opened bundle, which is held so that its unpacked files last until the builds are done.
    _unpacked_bundle: Option<bundle::OpenedBundle>,
    pub matrix: Matrix,
    pub hosts: DockerHosts,
    pub verifier: Verifier,
    /// The locked recipe of each possible entry.
    pub entries: Vec<Result<LockedRecipe>>,
    session: BuildSession,
    bundle_path: Option<PathBuf>,
}

impl PreparedBuild {
    /// Reads the session's recipes, or the one in `bundle`, connects to Docker, and locks every
    /// possible entry.
    pub async fn new(
        mut session: BuildSession,
        bundle: Option<&Path>,
        hosts: &[DockerHost],
        gpu: GpuOptions,
    ) -> Result<Self> {
        if hosts.is_empty() {
            session.context.connect_in_background();
        }
        let bundle_path = bundle.map(Path::to_owned);
        let mut bundle = match bundle {
            Some(path) => Some(bundle::open(&mut session.context, path).await?),
            None => None,
        };
        let context = &session.context;
        // `mark_locked` lets a bundle's locked versions take precedence over the compatibility
        // rules.
        let recipes = match &bundle {
            Some(opened) => vec![opened.lock.mark_locked(opened.recipe.clone())],
            None => session.load(hosts).await?,
        };
        let matrix = Matrix::with_as_is(recipes, session.as_is, &context.terminal);
        matrix.refuse_impossible_unless_matrix(&context.terminal)?;

        // Docker is contacted first, because locking and fetching are wasted without it.
        let (hosts, mut verifier) = tokio::try_join!(
            DockerHosts::connect(context, hosts),
            Verifier::new(context, gpu)
        )?;
        let entries = match &mut bundle {
            Some(opened) => {
                verifier.use_bundled_compilers(std::mem::take(&mut opened.compilers));
                let recipes = matrix.possible_recipes().into_iter();
                recipes
                    .map(|recipe| Ok(LockedRecipe::new(recipe.clone(), opened.lock.clone())))
                    .collect()
            }
            None => session.locker()?.lock_all(&hosts, &matrix).await?,
        };
        Ok(Self {
            matrix,
            hosts,
            verifier,
            entries,
            session,
            bundle_path,
            _unpacked_bundle: bundle,
        })
    }

    /// Builds one entry, and returns its name and its image. `tag` replaces the recipe's name.
    pub async fn build(
        &self,
        context: &Context,
        locked: &LockedRecipe,
        tag: Option<&ImageName>,
    ) -> Result<(ImageRef, BuiltImage)> {
        let mut build = self.session.named_build(locked)?;
        if let Some(path) = &self.bundle_path {
            build.trust = Some(self.session.file.trust_of(path)?);
            build.history = None;
        }
        if let Some(tag) = tag {
            build.tag = match locked.recipe.entry_name() {
                Some(entry) => tag.for_matrix_entry(entry)?.reference().clone(),
                None => tag.reference().clone(),
            };
            // The user chose this name, so the recipe needs no permission to use it.
            build.trust = None;
        }

        let built = build.run(context).await?;
        if tag.is_some() {
            context
                .record_user_tagged_image(&built.image.id, &build.tag)
                .await?;
        }
        Ok((build.tag, built))
    }
}
