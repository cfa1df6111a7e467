//! The layer builder. It makes each layer itself, keeps it in the store, and sends the engine those that it lacks.
//!
//! The bulk of an image is wheels and the large files of a few debs. Those are unpacked here, in parallel and while
//! others still download. Everything else is left to the real apt and dpkg, in a container whose changes become layers.

mod bench;
mod chain;
mod config;
mod deb;
mod install;
mod placing;
mod steps;
mod task;
#[cfg(test)]
mod tests;
mod tree;
mod unpack;
mod wheel;

use std::collections::HashMap;
use std::time::Instant;

use super::fetch::downloads_among;
use super::loader::Consignment;
use super::secrets::Secrets;
use super::{Built, Cost, Order};
use crate::docker::Image;
use crate::report::Result;
use crate::store::{Blob, Sha256, blocking};
use chain::Chain;
use install::Installer;
use task::Task;
use unpack::Unpacker;

/// Part of every key. Raise it whenever the same inputs would give other bytes.
pub(super) const LAYOUT: u32 = 1;

/// `below` stands in for the plan's base.
pub(super) async fn build(order: &Order<'_>, below: Option<Image>) -> Result<Built> {
    let Order { context, plan, tag, .. } = *order;
    let drafts = task::drafts(plan);
    let tasks = blocking(move || drafts.into_iter().map(Task::keyed).collect::<Result<Vec<_>>>()).await?;
    let keys: Vec<_> = tasks.iter().map(|task| task.key).collect();
    let bases = (&plan.base, below.as_ref().map(|image| &image.layers));
    let key = Sha256::of(format!("{keys:?} {bases:?} {:?} {:?} {:?}", task::variables(plan), plan.labels, plan.image));
    if let Some(built) = order.fresh(key).await? {
        return Ok(built);
    }

    let mut started = Instant::now();
    let base = if below.is_some() { below } else { order.base().await?.map(|(_, image)| image) };
    let mut chain = Chain::new(context, plan, base.as_ref(), tag).await?;
    let mut costs = Vec::new();
    let mut spent = |title: &str, bytes, was_kept| {
        let seconds = std::mem::replace(&mut started, Instant::now()).elapsed().as_secs_f64();
        costs.push(Cost { title: title.into(), bytes, seconds, was_kept });
    };
    if let Some(base) = &base {
        spent(&format!("The base, {}:{}", plan.base_image.repository(), plan.base_image.tag()), base.size, true);
    }
    let size = |layers: &[Blob]| layers.iter().map(|layer| layer.size).sum();

    let mut tasks = tasks.iter().peekable();
    while let Some((task, layers)) =
        tasks.next_if_map(|task| chain.recall(task).map(|layers| (task, layers)).ok_or(task))
    {
        spent(&task.title, size(&layers), true);
        chain.extend(&task.title, &layers);
    }
    let tasks: Vec<_> = tasks.collect();
    // A secret that is missing is told before anything is built.
    Secrets::read(&context.settings, tasks.iter().flat_map(|task| task.secrets()))?;
    let mut unpacker = start(order, &tasks, base.as_ref()).await?;
    let fetching = unpacker.fetching.clone();
    let loads: Vec<_> =
        tasks.iter().map(|task| Consignment::begin(context, unpacker.layers(task.known_ahead()))).collect();
    let make = async {
        for (task, load) in tasks.iter().zip(loads) {
            let kept = chain.recall(task);
            let layers = match kept.clone() {
                Some(layers) => layers,
                None => {
                    let (chain, unpacker, spinner) = (&mut chain, &mut unpacker, context.terminal.spinner(&task.title));
                    Installer { order, chain, unpacker, task, begun: Some(load), spinner }.make().await?
                }
            };
            spent(&task.title, size(&layers), kept.is_some());
            chain.extend(&task.title, &layers);
        }
        Ok(())
    };
    // A download that fails stops the build at once, not when its turn comes.
    tokio::try_join!(make, fetching.all())?;
    let image = chain.finish(key).await?;
    spent("Loading into Docker", 0, false);
    Ok(Built { image, was_fresh: false, costs })
}

/// Sets the downloading of all that `tasks` need going, in the order in which they need it.
async fn start(order: &Order<'_>, tasks: &[&Task], base: Option<&Image>) -> Result<Unpacker> {
    let Order { context, recipe, lock, plan, .. } = *order;
    context.store.sweep();
    let wanted = tasks.iter().flat_map(|task| task.downloads());
    let turns: HashMap<_, _> = wanted.zip(0..).collect();
    let mut downloads = downloads_among(context, recipe, lock, plan, base, &|blob| turns.contains_key(blob)).await?;
    downloads.sort_by_key(|download| turns[&download.blob]);
    Ok(Unpacker::new(context.store.clone(), context.store.start_fetching(downloads)))
}
