//! Gives back the recipe and the lock of an image that is still as cudabox built it. The image is
//! neither pulled nor run.

use super::{ImportJob, ImportSummary};
use crate::host::{Context, Terminal};
use crate::import::EmbeddedRecipe;
use crate::model::{
    Cause, Finding, ImageRef, LogError, Result, escaped_json, join_words, strip_control_codes,
};
use crate::plan::lock::Lock;
use crate::recipe::{EXTENSIONS_STAGE, Recipe};
use crate::workflow::stored_recipe::{self, RemoteImage};
use crate::{build, files};

impl ImportJob<'_> {
    /// Writes the image's recipe and lock. Returns `None` if the image must be examined instead.
    pub(super) async fn restore(
        &self,
        reference: &ImageRef,
        terminal: &Terminal,
    ) -> Result<Option<ImportSummary>> {
        if self.fixed || !self.gpus.is_empty() || self.driver.is_some() {
            return Ok(None);
        }
        let context = Context::new(terminal, false)?;
        let Some(EmbeddedRecipe {
            recipe: stored,
            lock: Some(mut lock),
        }) = unchanged_records(&context, reference).await?
        else {
            return Ok(None);
        };
        // The other kind of import removes credentials.
        if (stored.refuse_credentials().ok_or_log("restore the recipe")).is_none() {
            return Ok(None);
        }
        let lock_path = Lock::path_for(self.out);
        files::refuse_to_overwrite(&lock_path, self.force)?;

        let (yaml, omissions) = stored.restored_yaml();
        let mut text = format!("# Written by `cudabox import`: the recipe of {reference}.\n");
        for omission in &omissions {
            let comment = escaped_json(&strip_control_codes(omission));
            text += &format!("# not carried: {comment}\n");
        }
        text += &yaml;
        let recipe = Recipe::from_text("the imported recipe", &text)?;
        if let Some(stages) = lock.asked.get_mut("stages") {
            stages.retain(|name| name == EXTENSIONS_STAGE);
        }
        lock.asked.retain(|_, values| !values.is_empty());

        files::write_atomically(&lock_path, lock.to_text().as_bytes())?;
        files::write_atomically(self.out, text.as_bytes())?;
        terminal.status("Wrote", lock_path.display().to_string());
        for omission in omissions {
            let note = Finding::note(Cause::NotCarried, format!("not carried: {omission}"));
            terminal.emit(note.with_fix("take it from the project that the image was built from"));
        }
        let keys = keys_to_review(&recipe);
        if !keys.is_empty() {
            let message = format!(
                "the recipe has commands or files that the image's author chose, in {}",
                join_words(keys, "and")
            );
            let warning = Finding::warning(Cause::UntrustedRecipe, message);
            terminal.emit(warning.with_fix("read them first, unless you trust the image"));
        }
        Ok(Some(ImportSummary {
            source: self.source.to_owned(),
            stack: lock.verdict(&recipe).stack,
            needs_as_is: lock.stack.as_is,
        }))
    }
}

/// Returns the keys by which a recipe runs its author's code, in a build or in a container.
fn keys_to_review(recipe: &Recipe) -> Vec<&'static str> {
    let image = &recipe.image;
    let keys = [
        ("`steps`", !recipe.steps.is_empty()),
        (
            "`stages`",
            recipe.stages.iter().any(|it| !it.recipe.steps.is_empty()),
        ),
        ("`checks`", !recipe.checks.is_empty()),
        ("`image.entrypoint`", image.entrypoint.is_some()),
        ("`image.cmd`", image.cmd.is_some()),
        ("`image.healthcheck`", image.healthcheck.is_some()),
        ("`apt-sources`", !recipe.apt_sources.is_empty()),
        ("`pip`", !recipe.extensions.is_empty()),
    ];
    let present = keys.into_iter().filter(|(_, is_present)| *is_present);
    present.map(|(key, _)| key).collect()
}

/// Returns the image's recipe and lock, unless something was added after cudabox built it.
async fn unchanged_records(
    context: &Context,
    reference: &ImageRef,
) -> Result<Option<EmbeddedRecipe>> {
    if let Some(image) = stored_recipe::find_local(context, reference).await? {
        if !build::is_built_by_cudabox(context, &image).await? {
            return Ok(None);
        }
        return stored_recipe::of_local(context, &image).await;
    }
    match stored_recipe::find_unpulled(context, reference).await? {
        Some(RemoteImage { registry, image }) => {
            stored_recipe::of_published(&registry, &image).await
        }
        None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_of_an_imported_recipe_is_pointed_out() {
        for (keys, expected) in [
            ("", None),
            ("steps: [{run: date}]", Some("`steps`")),
            ("image: {entrypoint: [date]}", Some("`image.entrypoint`")),
            ("image: {cmd: [date]}", Some("`image.cmd`")),
            (
                "image: {healthcheck: {run: date}}",
                Some("`image.healthcheck`"),
            ),
        ] {
            let text = format!("os: ubuntu 24.04\ncuda: 12.9\n{keys}");
            let recipe = Recipe::from_text("cudabox.yaml", &text).unwrap();
            assert_eq!(keys_to_review(&recipe), Vec::from_iter(expected), "{keys}");
        }
    }
}
