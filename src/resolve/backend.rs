//! Asks the build backend of an sdist what it requires, where no file of the sdist says. That runs its code, so it
//! happens in a container of the image's own OS and Python, with no network.

use serde::{Deserialize, Serialize};

use super::sdists::declared_tools;
use super::{Locker, surveyed};
use crate::build::{self, BackendAnswer};
use crate::formats::wheel::{Metadata, Platform, Toolchain};
use crate::host::docker::Image;
use crate::model::{CacheKey, Cause, ImageRef, Result};
use crate::plan::lock::LockedExtension;
use crate::recipe::Extension;

/// What the store remembers of an answer.
#[derive(Default, Serialize, Deserialize)]
struct Answer {
    requires: Vec<String>,
    /// Beyond those that it declares.
    build_requires: Vec<String>,
}

impl Locker<'_> {
    pub(super) async fn ask_backend(
        &self,
        extension: &Extension,
        locked: &LockedExtension,
        metadata: &mut Metadata,
        platform: &Platform,
    ) -> Result<()> {
        let store = &self.context.store;
        let key = CacheKey::of_text(format!("requirements of {} for {platform}", locked.blob.sha256));
        let answer: Answer = match store.get_record(key) {
            Some(answer) => answer,
            None => {
                let name = &extension.name;
                self.context.terminal.status("Asking", format!("{name} what it requires, in a container"));
                let tag = ImageRef::known(format!("cudabox-python:{}", key.short()));
                let _turn = store.lock_key(key).await?;
                let image = self.python_image(metadata.toolchain, platform, &tag).await?;
                let answer = self.ask_in(&image, extension, locked, metadata.clone(), platform).await;
                self.context.engine().await?.untag(&tag).await;
                let answer = answer.map_err(|mut error| {
                    if error.is(Cause::StepFailed) {
                        error.finding.fix = format!("choose a version of {name} that has a wheel for {platform}");
                    }
                    error
                })?;
                store.put_record(key, &answer)?;
                answer
            }
        };
        metadata.requires = Some(answer.requires);
        metadata.build_requires.extend(answer.build_requires);
        Ok(())
    }

    async fn ask_in(
        &self,
        image: &Image,
        extension: &Extension,
        locked: &LockedExtension,
        mut metadata: Metadata,
        platform: &Platform,
    ) -> Result<Answer> {
        let mut build_requires = Vec::new();
        // A backend names its further tools first, and answers once it has them.
        loop {
            let requirements = [declared_tools(extension, &metadata)?, extension.own_tools()].concat();
            let tools = self.tools(&extension.name, requirements, Vec::new(), platform).await?;
            let source = LockedExtension { tools, ..locked.clone() };
            let has_all_tools = !build_requires.is_empty();
            match build::ask_backend(self.context, image, &source, &metadata.backend, has_all_tools, platform).await? {
                BackendAnswer::Tools(more) => {
                    metadata.build_requires.extend(more.iter().cloned());
                    build_requires = more;
                }
                BackendAnswer::Metadata(text) => {
                    return Ok(Answer {
                        requires: Metadata::of_wheel(&text).requires.unwrap_or_default(),
                        build_requires,
                    });
                }
            }
        }
    }

    async fn python_image(&self, toolchain: Toolchain, platform: &Platform, tag: &ImageRef) -> Result<Image> {
        let mut bare = self.recipe.python_alone(&platform.python);
        if toolchain > Toolchain::Python {
            bare.add_gcc();
        }
        let lock =
            Box::pin(surveyed(self.context, &bare, self.previous, self.update, None, Default::default())).await?;
        Ok(Box::pin(build::build(self.context, &bare, &lock, tag)).await?.image)
    }
}
