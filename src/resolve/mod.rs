//! Turns a recipe into exact files: the name, version, size and SHA-256 of every deb, wheel and archive.
//!
//! An earlier lock is a set of preferences, so that editing one key moves as few versions as it can.

pub mod apt;
mod backend;
mod base;
mod base_answers;
mod base_pins;
mod base_stack;
mod compiler_stage;
mod cuda_major;
mod cudnn;
mod debs;
mod environment;
mod extensions;
mod files;
mod pins;
pub mod python;
mod recipe_locks;
mod recipes;
mod sdists;
mod sources;
mod staleness;
mod steps;
#[cfg(test)]
mod tests;
mod undeclared;
mod wheels;

use std::collections::BTreeMap;

use futures::future::try_join_all;
use tokio::sync::OnceCell;

pub use backend::{BackendAnswer, BackendQuery, SdistSandbox};
pub use base::{configuration as base_configuration, obtain as obtain_base};
pub use files::{hash_local, publisher_url};
pub use recipe_locks::RecipeLocks;
pub use recipes::{Intent, as_locked, grants, read as read_recipes, recipe_at};
pub use staleness::check_up_to_date;

use crate::check::{self, Verdict};
use crate::formats::deb::Origin;
use crate::formats::wheel::Platform;
use crate::host::Context;
use crate::model::version::{CudaVersion, CudnnVersion, NcclVersion, PythonVersion, TensorrtVersion};
use crate::model::{Result, Severity};
use crate::plan::layers::{self, Component, Files, LayerSpec, VENV_LAYER};
use crate::plan::lock::{BaseStack, FORMAT, FORMAT_WITH_SDISTS, Lock, LockedStack, asked, in_stage};
use crate::recipe::Recipe;
use crate::resolve::python::Uv;

/// What locking needs from outside.
#[derive(Clone, Copy)]
pub struct Resolver<'a> {
    pub context: &'a Context,
    pub sandbox: &'a dyn SdistSandbox,
}

struct Locker<'a> {
    sandbox: &'a dyn SdistSandbox,
    context: &'a Context,
    recipe: &'a Recipe,
    previous: Option<&'a Lock>,
    update: bool,
    present: wheels::Present,
    uv: OnceCell<Uv<'a>>,
}

/// With `update`, the earlier lock counts only for its date.
pub async fn lock(resolver: Resolver<'_>, recipe: &Recipe, earlier: Option<&Lock>, update: bool) -> Result<Lock> {
    let mut lock = cuda_major::lock(resolver, recipe, earlier.filter(|_| !update), update).await?;
    for (name, stage) in recipe.each_stage() {
        let own = earlier.and_then(|earlier| earlier.stages.get(name));
        let preferred = steps::preferences_for_stage(&lock, &stage, own.filter(|_| !update));
        let locked = cuda_major::lock(resolver, &stage, Some(&preferred), update)
            .await
            .map_err(|error| in_stage(name, error))?;
        lock.stages.insert(name.clone(), locked.dated(own));
    }
    compiler_stage::settle(resolver, recipe, &mut lock, earlier, update).await?;
    // A stage has no GPU, so only the image's own variables count.
    lock.stack.env_judged = true;
    if lock.with_stages().any(|it| it.unasked().next().is_some()) {
        lock.format = FORMAT_WITH_SDISTS;
    }
    Ok(lock.dated(earlier))
}

/// A recipe without its stages, or one of them.
async fn one(resolver: Resolver<'_>, recipe: &Recipe, previous: Option<&Lock>, update: bool) -> Result<Lock> {
    let asked = asked(recipe);
    let same_system = |lock: &&Lock| ["os", "arch"].iter().all(|key| lock.asked.get(*key) == asked.get(*key));
    let previous = previous.filter(same_system);
    let (base_stack, present) = match recipe.takes_from_base() {
        true => {
            let (stack, present) =
                base_stack::survey(resolver.context, recipe, previous.and_then(|it| it.base.as_ref()), update).await?;
            (Some(stack), present)
        }
        false => Default::default(),
    };
    let previous = previous.map(|lock| base_stack::yielding_to_base(lock, &present));
    let previous = previous.as_deref();
    surveyed(resolver, recipe, previous, update, base_stack, present).await
}

/// The same, once it is known what the base has.
async fn surveyed(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    previous: Option<&Lock>,
    update: bool,
    base_stack: Option<BaseStack>,
    present: wheels::Present,
) -> Result<Lock> {
    let Resolver { context, sandbox } = resolver;
    let asked = asked(recipe);
    let recipe = &base_stack.as_ref().map_or_else(|| recipe.clone(), |stack| stack.settle(recipe));
    let mut locker = Locker { sandbox, context, recipe, previous, update, present, uv: OnceCell::new() };

    // The tables refuse what they can before any download; then the sources say what they really have.
    let Verdict { stack, findings } = locker.judge(&[]);
    context.terminal.emit_or_fail(&findings, Severity::Error)?;
    context.terminal.status("Resolving", format!("packages for {}", recipe.os));
    let _spinner = context.terminal.spinner("resolving");
    let parts = layers::parts(recipe, &stack);
    let sources = locker.sources(&stack, &parts).await?;
    let Verdict { mut stack, findings } = locker.judge(&locker.offered(&sources, &parts)?);
    context.terminal.emit_or_fail(&findings, Severity::Note)?;
    let platform = locker.platform(stack.python.as_ref().map_or(&recipe.os.python_default, |python| &python.version));
    let mut sourced = locker.extension_sources(&platform).await?;
    let environment::Environment { wheels: environment, sdists } = locker.environment(&stack, &platform).await?;
    sourced.extend(sdists);
    locker.settle_cudnn(&mut stack, &environment);
    let parts = layers::parts(recipe, &stack);

    let previous = locker.previous.map_or(&[][..], |lock| &lock.debs);
    let mut debs = debs::Request {
        recipe,
        stack: &stack,
        parts: &parts,
        index: &sources.index,
        installers: &sources.installers,
        previous,
    }
    .solve()?;
    for deb in debs.iter_mut().filter(|deb| deb.source == Origin::Recipe) {
        deb.repository = sources.repositories.get(&deb.blob).cloned();
    }
    let others = parts.iter().map(async |part| match &part.files {
        Some(Files::Installer(_)) => Ok(Default::default()),
        _ if part.layer == VENV_LAYER => Ok((Default::default(), environment.clone())),
        _ => tokio::try_join!(locker.files(part), locker.wheels(part, &platform)),
    });
    let others = try_join_all(others).await?;

    let shared_cudnn = stack.cudnn.as_ref().filter(|cudnn| cudnn.shared).map(|cudnn| &cudnn.version);
    let mut lock = Lock {
        format: FORMAT,
        date: context.started,
        nvidia_key: sources.nvidia_key,
        apt_keys: sources.apt_keys,
        asked,
        stack: LockedStack {
            cuda: stack.toolkits.iter().map(|toolkit| toolkit.version.clone()).collect(),
            gcc: stack.toolkits.iter().filter_map(|toolkit| toolkit.gcc.clone()).collect(),
            cudnn: shared_cudnn.or(stack.cudnn.as_ref().and_then(|cudnn| cudnn.wanted.version())).cloned(),
            cudnn_shared: shared_cudnn.is_some(),
            python: stack.python.as_ref().map(|python| python.version.clone()),
            base: base_stack,
            ..LockedStack::default()
        },
        base: sources.base,
        debs,
        wheels: Vec::new(),
        files: sources.files,
        extensions: Vec::new(),
        downloads: locker.downloads().await?,
        images: locker.images().await?,
        stages: BTreeMap::new(),
    };
    for (part, (found, wheels)) in parts.iter().zip(others) {
        lock.files.extend(found.files);
        lock.wheels.extend(wheels);
        note_version(&mut lock, part, found.version);
    }
    lock.wheels.sort_by(|a, b| (&a.name, &a.layer).cmp(&(&b.name, &b.layer)));
    lock.files.sort_by(|a, b| (&a.name, &a.layer).cmp(&(&b.name, &b.layer)));
    lock.extensions = locker.extensions(sourced, &environment, &platform).await?;
    lock.record_decisions(recipe, &stack);
    Ok(lock)
}

impl<'a> Locker<'a> {
    /// Prefers each toolkit's earlier release, for as long as the recipe allows it and its source has it.
    fn judge(&self, offered: &check::AvailableToolkits) -> Verdict {
        let free = check::check_among(self.recipe, offered);
        let before = self.previous.map_or(&[][..], |lock| &lock.stack.cuda);
        if before.is_empty() || !free.is_possible() {
            return free;
        }
        let kept = self.recipe.cuda.toolkits.iter().enumerate().map(|(position, wanted)| {
            let offered = offered.get(position).cloned().flatten();
            let still_there = |version: &&CudaVersion| offered.as_ref().is_none_or(|all| all.contains(version));
            let same_place =
                before.get(position).into_iter().chain(before.iter().filter(|_| wanted.version.version().is_some()));
            let earlier = same_place.filter(still_there).find(|version| wanted.version.admits(version));
            earlier.map(|version| vec![version.clone()]).or(offered.clone())
        });
        let steady = check::check_among(self.recipe, &kept.collect::<Vec<_>>());
        if steady.is_possible() { steady } else { free }
    }

    fn platform(&self, python: &PythonVersion) -> Platform {
        self.recipe.platform(python)
    }

    async fn uv(&self) -> Result<&Uv<'a>> {
        self.uv.get_or_try_init(|| Uv::find(self.context)).await
    }
}

/// Records the exact version that a part's packages turned out to have.
fn note_version(lock: &mut Lock, part: &LayerSpec, of_files: Option<String>) {
    let of_deb =
        || lock.debs.iter().find(|deb| Some(deb.name.as_str()) == part.library.as_ref().map(|it| it.names[0].as_str()));
    let asked_wheel = part.wheels.as_ref().and_then(|wheels| wheels.requirements.first()).map(|it| &it.name);
    let of_wheel = || lock.wheels.iter().find(|wheel| wheel.layer == part.layer && Some(&wheel.name) == asked_wheel);
    let version = of_files
        .or_else(|| of_deb().map(|deb| deb.version.to_string()))
        .or_else(|| of_wheel().map(|it| it.version.to_string()));
    let Some(version) = version else { return };
    match (part.provides, &part.files) {
        (Some(Component::Toolkit(position)), _) => {
            lock.stack.cuda[position] = CudaVersion::leading(&version).unwrap_or(lock.stack.cuda[position].clone())
        }
        (Some(Component::Cudnn), _) => lock.stack.cudnn = CudnnVersion::leading(&version),
        (Some(Component::Nccl), _) => lock.stack.nccl = NcclVersion::leading(&version),
        (Some(Component::Tensorrt), _) => lock.stack.tensorrt = TensorrtVersion::leading(&version),
        (None, Some(Files::Python(_))) => lock.stack.python = PythonVersion::leading(&version),
        (None, _) => {}
    }
}
