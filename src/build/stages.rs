//! Builds everything that one image needs, in order: its stages, its extensions, and then the image
//! itself.
//!
//! A stage is a helper image from which files are copied, as in a multi-stage Dockerfile. An
//! extension is a Python package with CUDA code, which is compiled into a wheel in a separate
//! compiler image. A plan lists the layers and steps to build. A step is one of the user's own
//! instructions, such as `run` or `copy`.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use super::{
    BuildCost, BuildOptions, BuildRequest, Builder, BuiltImage, SharedCache, copy_from, dockerfile,
    extensions, layers, local, preloaded_tag, shared_cache, unfinished_tag,
};
use crate::host::Context;
use crate::host::docker::{DockerImage, helper_tag};
use crate::model::{CacheKey, Ident, ImageRef, Result};
use crate::plan::lock::{Lock, Wheel, error_in_stage};
use crate::plan::{
    BuildPlan, Compilation, ImageBuild, ImageCopy, ImagePlan, PlannedStep, StageOutputs,
};
use crate::recipe::{CopyOrigin, EXTENSIONS_STAGE};
use crate::resolve;

/// One attempt to build a plan.
pub struct PlanBuilder<'a> {
    pub context: &'a Context,
    pub plan: &'a BuildPlan,
    pub tag: &'a ImageRef,
    pub options: &'a BuildOptions,
    pub shared_cache: Option<&'a dyn SharedCache>,
    /// The phases that really ran for stages and compiler images.
    pub helper_costs: Mutex<Vec<BuildCost>>,
}

/// The tag and image of each stage that has been built.
type BuiltStages = BTreeMap<Ident, (ImageRef, DockerImage)>;

impl PlanBuilder<'_> {
    pub async fn build(&self) -> Result<BuiltImage> {
        let started = Instant::now();
        let mut stages = BuiltStages::new();
        for (name, stage) in &self.plan.stages {
            // `entry` is this image's name among several that one recipe file describes.
            // `for_matrix_entry` starts each of the stage's messages with the label.
            let output_label = match &self.plan.entry {
                Some(entry) => format!("{entry} {name}"),
                None => name.to_string(),
            };
            let tag = self.stage_tag(name.as_str());
            let built = self
                .build_with_inputs(
                    &self.context.for_matrix_entry(Some(&output_label)),
                    stage,
                    &tag,
                    &stages,
                )
                .await;
            let image = built.map_err(|error| error_in_stage(name, error))?.image;
            stages.insert(name.clone(), (tag, image));
        }
        let mut built = self
            .build_with_inputs(self.context, &self.plan.image, self.tag, &stages)
            .await?;
        let helper_costs = std::mem::take(&mut *self.helper_costs());
        if !built.was_up_to_date && !helper_costs.is_empty() {
            let seconds = started.elapsed().as_secs_f64();
            include_helper_costs(&mut built.costs, helper_costs, seconds);
        }
        if self
            .plan
            .images()
            .any(|image| !image.compilations.is_empty())
        {
            // The wheels are now in the cache, so the compiler image is no longer needed.
            let compiler_tag = self.stage_tag(EXTENSIONS_STAGE);
            for tag in [
                unfinished_tag(&compiler_tag),
                preloaded_tag(&compiler_tag),
                compiler_tag,
            ] {
                self.context.engine().await?.untag(&tag).await;
            }
        }
        Ok(built)
    }

    fn helper_costs(&self) -> MutexGuard<'_, Vec<BuildCost>> {
        self.helper_costs
            .lock()
            .expect("no holder of the lock panics")
    }

    fn stage_tag(&self, name: &str) -> ImageRef {
        helper_tag(
            "cudabox-stage",
            &format!("{}-{name}", self.tag.as_str().trim_end_matches(":latest")),
        )
    }

    /// Builds an image after compiling its wheels and reading the files that it copies from other
    /// images.
    async fn build_with_inputs(
        &self,
        context: &Context,
        image: &ImageBuild,
        tag: &ImageRef,
        stages: &BuiltStages,
    ) -> Result<BuiltImage> {
        let mut outputs = StageOutputs::default();
        extensions::fetch_from_index(context, &image.plan.group_wheels, &image.plan.platform)
            .await?;
        outputs.group_wheels = image.plan.group_wheels.clone();
        for compilation in &image.compilations {
            let extension = &compilation.extension;
            if let Some(files) = &extension.files {
                let compiler = async || self.compiler_image(context, compilation).await;
                let wheel = local::obtain_wheel(
                    context,
                    compilation,
                    files,
                    self.shared_cache,
                    compiler,
                    self.options.shell_on_failure,
                );
                outputs.local_wheels.push(wheel.await?);
            } else if extension.is_for_groups {
                outputs
                    .group_wheels
                    .push(self.obtain_wheel(context, compilation).await?);
            } else {
                outputs
                    .wheels
                    .push(self.obtain_wheel(context, compilation).await?);
            }
        }
        for step in &image.plan.steps {
            let PlannedStep::CopyFrom {
                from, locked, path, ..
            } = step
            else {
                continue;
            };
            // `obtain_base` gets any image that the lock file pins, not only a base image.
            let source = match (from, locked) {
                (CopyOrigin::Stage(name), _) => stages.get(name).cloned(),
                (CopyOrigin::Image(_), Some(locked)) => {
                    Some(resolve::obtain_base(context, locked, image.plan.arch).await?)
                }
                (CopyOrigin::Image(_), None) => None,
            };
            let (source_tag, source_image) = source.ok_or_else(|| {
                Lock::missing_entry_error(&format!("`{from}`, which a step copies from"))
            })?;
            let files = copy_from::read_files(context, from, &source_image, path).await?;
            outputs.add_copy(
                from,
                path,
                ImageCopy {
                    image: source_tag,
                    files,
                },
            );
        }
        self.build_image(context, &image.plan, &outputs, tag).await
    }

    /// Returns an extension's wheel from the local or the shared cache, or else downloads or
    /// compiles it.
    async fn obtain_wheel(&self, context: &Context, compilation: &Compilation) -> Result<Wheel> {
        let Compilation {
            extension,
            key,
            platform,
            ..
        } = compilation;
        // `lock_key` takes a file lock. A second process waits here for the first, and then finds
        // the wheel in the cache.
        let _guard = context.store.lock_key(*key).await?;
        if let Some(wheel) = extensions::cached_wheel(context, extension, *key) {
            return Ok(wheel);
        }
        // This comes before any download, because a hit needs neither the source nor the compiler.
        let shared = self.shared_cache.filter(|_| extension.spec.is_shared());
        if let Some(found) = shared_cache::take(context, shared, compilation, *key, None).await {
            return Ok(found.wheel);
        }
        extensions::fetch_extension(context, extension, platform).await?;
        // If the download was a prebuilt wheel, there is nothing to compile.
        if let Some(wheel) = extensions::cached_wheel(context, extension, *key) {
            return Ok(wheel);
        }
        let image = self.compiler_image(context, compilation).await?;
        let wheel =
            extensions::compile(context, extension, &image, self.options.shell_on_failure).await?;
        context.store.put_record(*key, &wheel)?;
        Ok(wheel)
    }

    async fn compiler_image(
        &self,
        context: &Context,
        compilation: &Compilation,
    ) -> Result<DockerImage> {
        let tag = self.stage_tag(EXTENSIONS_STAGE);
        let outputs = StageOutputs::default();
        Ok(self
            .build_image(context, &compilation.compiler, &outputs, &tag)
            .await?
            .image)
    }

    /// Builds one image with the chosen builder.
    async fn build_image(
        &self,
        context: &Context,
        plan: &ImagePlan,
        outputs: &StageOutputs,
        tag: &ImageRef,
    ) -> Result<BuiltImage> {
        let request = BuildRequest {
            context,
            plan,
            outputs,
            options: self.options,
            tag,
        };
        // Two builds of one tag would remove each other's unfinished image.
        let key = CacheKey::of_text(format!("{} {tag}", context.engine().await?.host()));
        let _guard = context.store.lock_key(key).await?;
        let mut built = match self.options.builder {
            Builder::Layers => layers::build(&request, None).await?,
            Builder::Dockerfile => dockerfile::build(&request).await?,
        };
        request.record_and_clean_up(&built.image).await?;
        if tag != self.tag {
            let ran = built.costs.drain(..).filter(|cost| !cost.was_cached);
            self.helper_costs().extend(ran);
        }
        Ok(built)
    }
}

/// Makes an image's `costs` add up to the `seconds` of the whole build. A layer that a helper image
/// has just put into the cache gets the time that it took there.
fn include_helper_costs(costs: &mut Vec<BuildCost>, helper_costs: Vec<BuildCost>, seconds: f64) {
    for ran in helper_costs {
        let shared = costs
            .iter_mut()
            .find(|cost| cost.was_cached && cost.title == ran.title && cost.bytes == ran.bytes);
        if let Some(shared) = shared {
            *shared = ran;
        }
    }
    let accounted: f64 = costs.iter().map(|cost| cost.seconds).sum();
    costs.push(BuildCost {
        title: "Stages and compiling".into(),
        bytes: 0,
        seconds: (seconds - accounted).max(0.0),
        was_cached: false,
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_that_a_compiler_image_built_is_not_called_cached() {
        let cost = |title: &str, bytes, seconds| BuildCost {
            title: title.into(),
            bytes,
            seconds,
            was_cached: seconds == 0.0,
        };
        let mut costs = vec![
            cost("base", 1, 0.0),
            cost("CUDA", 2, 0.0),
            cost("pip", 3, 0.0),
        ];
        let helper_costs = vec![cost("CUDA", 2, 30.0), cost("pip", 4, 5.0)];
        include_helper_costs(&mut costs, helper_costs, 100.0);
        let times = Vec::from_iter(costs.iter().map(|cost| (cost.seconds, cost.was_cached)));
        assert_eq!(
            times,
            [(0.0, true), (30.0, false), (0.0, true), (70.0, false)]
        );
    }
}
