//! The layer builder. It makes each layer itself, keeps it in the store, and sends the engine those that it lacks.
//!
//! The bulk of an image is wheels and the large files of a few debs. Those are unpacked here, in parallel and while
//! others still download. Everything else is left to the real apt and dpkg, in a container whose changes become layers.

mod bench;
mod chain;
mod config;
mod deb;
mod install;
mod merge;
mod placing;
mod steps;
mod task;
#[cfg(test)]
mod tests;
mod times;
mod tree;
mod unpack;
mod wheel;

use std::collections::HashMap;
use std::time::Instant;

use super::fetch::downloads_among;
use super::loader::PendingLoad;
use super::secrets::Secrets;
use super::{Built, Cost, Order};
use crate::formats::tar_entries::EPOCH;
use crate::host::docker::Image;
use crate::host::store::blocking;
use crate::model::{CacheKey, Result};
use crate::plan::{ImagePlan, Step};
use bench::Made;
use chain::Chain;
use install::Installer;
use task::Task;
use unpack::Unpacker;

/// Part of every key. Raise it whenever the same inputs would give other bytes.
pub const LAYOUT: u32 = 2;

/// `below` stands in for the plan's base.
pub(super) async fn build(order: &Order<'_>, below: Option<Image>) -> Result<Built> {
    let Order { context, plan, tag, .. } = *order;
    let drafts = task::drafts(plan, order.outputs);
    let mut tasks = blocking(move || drafts.into_iter().map(Task::keyed).collect::<Result<Vec<_>>>()).await?;
    let keys: Vec<_> = tasks.iter().map(|task| task.key).collect();
    let bases = (&plan.base, order.base_configuration().await?, below.as_ref().map(|image| &image.layers));
    let key = CacheKey::new("image", (keys, bases, task::variables(plan), &plan.labels, &plan.image));
    // The order of the copied files differs between clones, so it is noted in the store and not in the image.
    let note = seen_order(plan)?.map(|order| CacheKey::new("image with a file order", (key, order)));
    let has_order =
        |built: &Built| note.is_none_or(|it| context.store.get_record(it).as_ref() == Some(&built.image.layers));
    if let Some(built) = order.fresh(key).await?.filter(has_order) {
        return Ok(built);
    }

    let mut started = Instant::now();
    let locked_base = order.base().await?.map(|(_, image)| image);
    let base = below.or(locked_base.clone());
    let mut chain = Chain::new(context, plan, base.as_ref(), tag).await?;
    give_slots(order, &mut tasks, locked_base.as_ref()).await?;
    let mut costs = Vec::new();
    let mut spent = |title: &str, bytes, was_kept| {
        let seconds = std::mem::replace(&mut started, Instant::now()).elapsed().as_secs_f64();
        costs.push(Cost { title: title.into(), bytes, seconds, was_kept });
    };
    if let Some(base) = &base {
        spent(&format!("The base, {}:{}", plan.base_image.repository(), plan.base_image.tag()), base.size, true);
    }
    let size = |made: &Made| made.layers.iter().map(|layer| layer.size).sum();

    let mut tasks = tasks.iter().peekable();
    while let Some((task, made)) = tasks.next_if_map(|task| chain.get_record(task).map(|made| (task, made)).ok_or(task))
    {
        spent(&task.title, size(&made), true);
        chain.extend(task, &made);
    }
    let tasks: Vec<_> = tasks.collect();
    // A secret that is missing is told before anything is built.
    Secrets::read(&order.options.secrets, tasks.iter().flat_map(|task| task.secrets()))?;
    let mut unpacker = start(order, &tasks, base.as_ref()).await?;
    let fetching = unpacker.fetching.clone();
    let loads: Vec<_> =
        tasks.iter().map(|task| PendingLoad::begin(context, unpacker.layers(task.known_ahead()))).collect();
    let make = async {
        for (task, load) in tasks.iter().zip(loads) {
            let kept = chain.get_record(task);
            let was_kept = kept.is_some();
            let made = match kept {
                Some(made) => made,
                None => {
                    let (chain, unpacker, spinner) = (&mut chain, &mut unpacker, context.terminal.spinner(&task.title));
                    Installer { order, chain, unpacker, task, begun: Some(load), spinner }.make().await?
                }
            };
            spent(&task.title, size(&made), was_kept);
            chain.extend(task, &made);
        }
        Ok(())
    };
    // A download that fails stops the build at once, not when its turn comes.
    tokio::try_join!(make, fetching.all())?;
    let image = chain.finish(key).await?;
    if let Some(note) = note {
        context.store.put_record(note, &image.layers)?;
    }
    spent("Loading into Docker", 0, false);
    Ok(Built { image, was_fresh: false, costs })
}

/// A hash of the order of the copied files that a `run` step sees, if one sees any that have an order.
fn seen_order(plan: &ImagePlan) -> Result<Option<CacheKey>> {
    let last_run = plan.steps.iter().rposition(|step| matches!(step, Step::Run { .. })).unwrap_or_default();
    let mut ranks = Vec::new();
    for step in &plan.steps[..last_run] {
        if let Step::Copy { from, .. } = step
            && from.is_folder
        {
            ranks.push(from.ranks()?);
        }
    }
    Ok((!ranks.is_empty()).then(|| CacheKey::new("file order", &ranks)))
}

/// Dates the steps after the base's files, which may be what an earlier build made of the same sources.
async fn give_slots(order: &Order<'_>, tasks: &mut [Task], base: Option<&Image>) -> Result<()> {
    /// An image that cudabox has just built may have files that are a little newer than a lock made on top of it.
    const LEEWAY: u64 = 60;
    let Order { context, plan, .. } = *order;
    let locked = plan.created.as_second().unsigned_abs();
    let mut start = EPOCH;
    if let Some(base) = base.filter(|_| !plan.steps.is_empty()) {
        let key = CacheKey::new("newest file", (&base.layers, locked));
        let newest = match context.store.get_record(key) {
            Some(newest) => newest,
            None => {
                let newest = bench::newest_file(context, &base.id, locked + LEEWAY).await?;
                context.store.put_record(key, &newest).map(|()| newest)?
            }
        };
        start = start.max(newest);
    }
    let counts = Vec::from_iter(tasks.iter().flat_map(|task| &task.source).map(times::Source::count));
    for (task, slot) in tasks.iter_mut().filter(|task| task.source.is_some()).zip(times::slots(start, locked, &counts))
    {
        task.slot = Some(slot);
    }
    Ok(())
}

/// Sets the downloading of all that `tasks` need going, in the order in which they need it.
async fn start(order: &Order<'_>, tasks: &[&Task], base: Option<&Image>) -> Result<Unpacker> {
    let Order { context, plan, .. } = *order;
    context.store.sweep();
    let wanted = tasks.iter().flat_map(|task| task.downloads());
    let turns: HashMap<_, _> = wanted.zip(0..).collect();
    let mut downloads = downloads_among(context, plan, base, &|blob| turns.contains_key(blob)).await?;
    downloads.sort_by_key(|download| turns[&download.blob]);
    Ok(Unpacker::new(context.store.clone(), context.store.start_fetching(downloads)))
}
