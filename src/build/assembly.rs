//! One image, after what it is made from: its extensions, and the stages and images that it copies from.

use std::collections::BTreeMap;

use super::secrets::refuse_copying;
use super::{Builder, Built, Order, dockerfile, extensions, helper_tag, layers, taken};
use crate::host::Context;
use crate::host::docker::Image;
use crate::model::{CacheKey, Ident, ImageRef, Result, Severity};
use crate::plan::layers::{Asset, EXTENSIONS_LAYER};
use crate::plan::lock::{self, Lock, Wheel};
use crate::plan::{self, Layer, PROGRAMS, Plan, Step};
use crate::recipe::{CopyOrigin, EXTENSIONS_STAGE, Recipe};
use crate::resolve;

/// The build of a recipe with its stages.
pub struct Assembly<'a> {
    pub builder: Builder,
    pub context: &'a Context,
    pub recipe: &'a Recipe,
    pub lock: &'a Lock,
    pub tag: &'a ImageRef,
}

type Stages = BTreeMap<Ident, (ImageRef, Image)>;

impl Assembly<'_> {
    pub async fn build(&self) -> Result<Built> {
        let Self { context, recipe, lock, tag, .. } = *self;
        // Every plan is made first, so that a missing file is not found after an hour of compiling.
        let stack = resolve::accept(lock.verdict(recipe), &context.terminal, Severity::Warning)?;
        let (plan, planned) = (plan::plan(recipe, &stack, Some(lock), None)?, plan::stages(recipe, Some(lock), None)?);
        let plans = || planned.iter().map(|(_, plan)| plan).chain([&plan]);
        plans().flat_map(Plan::notes).for_each(|note| context.terminal.emit(note));
        refuse_copying(&context.settings, plans())?;
        let mut stages = Stages::new();
        for (name, plan) in planned.into_iter().filter(|(name, _)| name.as_str() != EXTENSIONS_STAGE) {
            let (stage, tag) = (recipe.stage(name.as_str()).expect("it was planned"), self.stage_tag(name.as_str()));
            let mut context = context.clone();
            context.terminal = context.terminal.about(Some(&format!("{}{name}", self.lead())));
            let built = self.complete(&context, (&stage, lock.stage(&name)?), plan, &tag, &stages).await;
            stages.insert(name.clone(), (tag, built.map_err(|error| lock::in_stage(&name, error))?.image));
        }
        let built = self.complete(context, (recipe, lock), plan, tag, &stages).await?;
        if lock.with_stages().any(|it| !it.extensions.is_empty()) {
            // Its wheels are in the store, and the image has those of its layers that it needs.
            let compiler = self.stage_tag(EXTENSIONS_STAGE);
            for tag in [super::packages_tag(&compiler), compiler] {
                context.engine().await?.untag(&tag).await;
            }
        }
        Ok(built)
    }

    fn lead(&self) -> String {
        self.recipe.entry_name().map(|entry| format!("{entry} ")).unwrap_or_default()
    }

    fn stage_tag(&self, name: &str) -> ImageRef {
        helper_tag("cudabox-stage", &format!("{}-{name}", self.tag.as_str().trim_end_matches(":latest")))
    }

    async fn complete(
        &self,
        context: &Context,
        (recipe, lock): (&Recipe, &Lock),
        mut plan: Plan,
        tag: &ImageRef,
        stages: &Stages,
    ) -> Result<Built> {
        let mut layer = Layer { wheels: self.wheels(context, (recipe, lock), &plan).await?, ..Layer::default() };
        (layer.part.layer, layer.part.title) = (EXTENSIONS_LAYER.into(), "The extensions".into());
        plan.layers.extend((!layer.wheels.is_empty()).then_some(layer));
        let mut programs = Vec::new();
        for step in &mut plan.steps {
            let Step::CopyFrom { from, path, to, taken } = step else { continue };
            let (name, image) = match &*from {
                CopyOrigin::Stage(name) => {
                    stages.get(name).cloned().ok_or_else(|| Lock::lacks(&format!("the stage `{name}`")))?
                }
                CopyOrigin::Image(image) => resolve::obtain_base(context, lock.image(image)?, recipe.arch).await?,
            };
            programs.extend(taken::programs(taken.insert(taken::take(context, from, &image, path).await?), to));
            *from = CopyOrigin::Image(name);
        }
        let content = programs.iter().map(|path| format!("{path}\n")).collect();
        plan.records.extend((!programs.is_empty()).then_some(Asset {
            path: PROGRAMS.into(),
            content,
            executable: false,
        }));
        self.make(&Order { context, recipe, lock, plan: &plan, tag }).await
    }

    async fn wheels(&self, context: &Context, own: (&Recipe, &Lock), plan: &Plan) -> Result<Vec<Wheel>> {
        let (stage, mut wheels) = (self.lock.compiler_stage(self.recipe), Vec::new());
        for extension in &plan.extensions {
            let (recipe, lock) = match stage.as_ref().filter(|_| extension.wanted.in_stage) {
                Some(stage) => (stage, self.lock.stage(&Ident::known(EXTENSIONS_STAGE))?),
                None => own,
            };
            let key = extensions::key(extension, recipe, lock);
            // Whoever comes second waits for the first, and compiles nothing.
            let _turn = context.store.lock_key(key).await?;
            if extensions::ready(context, extension, key).is_none() {
                extensions::fetch(context, extension, &recipe.platform(&plan.python)).await?;
            }
            wheels.push(match extensions::ready(context, extension, key) {
                Some(wheel) => wheel,
                None => {
                    extensions::compile(context, extension, &self.compiler(context, recipe, lock).await?, key).await?
                }
            });
        }
        Ok(wheels)
    }

    /// The recipe's packages alone.
    async fn compiler(&self, context: &Context, recipe: &Recipe, lock: &Lock) -> Result<Image> {
        let mut bare = recipe.clone();
        (bare.steps, bare.env) = Default::default();
        let plan = plan::plan(&bare, &lock.verdict(recipe).stack, Some(lock), None)?;
        let plan = &Plan { steps: Vec::new(), image: Default::default(), ..plan };
        Ok(self.make(&Order { context, recipe, lock, plan, tag: &self.stage_tag(EXTENSIONS_STAGE) }).await?.image)
    }

    async fn make(&self, order: &Order<'_>) -> Result<Built> {
        let Order { context, tag, .. } = *order;
        // Two builds of one name would take each other's unfinished image away.
        let _turn =
            context.store.lock_key(CacheKey::of_text(format!("{} {tag}", context.engine().await?.host()))).await?;
        let built = match self.builder {
            Builder::Layers => layers::build(order, None).await?,
            Builder::Dockerfile => dockerfile::build(order).await?,
        };
        order.tidy(self.builder, &built.image).await.map(|()| built)
    }
}
