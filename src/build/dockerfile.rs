//! The Dockerfile builder: two builds under BuildKit, first the packages with no network, then the recipe's steps.

use std::collections::HashMap;
use std::time::Instant;

use super::inputs::{self, Hashed, Times};
use super::secrets::proxy_passwords;
use super::{Built, Cost, KEY_LABEL, Order, bootstrap, downloads, labelled, layers, packages_tag, proxies};
use crate::host::docker::{BuildRequest, Image, Network};
use crate::host::store::{Download, blocking};
use crate::model::{CacheKey, ImageRef, MAX_LAYERS, Result};
use crate::plan::dockerfile::{self, Rendered, stored, syntax};
use crate::plan::lock::Deb;
use crate::recipe::EnvValue;

pub(super) async fn build(order: &Order<'_>) -> Result<Built> {
    let (&Order { context, plan, outputs, options, tag }, started) = (order, Instant::now());
    let base_key = match &plan.bootstrap {
        Some(bootstrap) => inputs::key(&bootstrap_dockerfile(), &bootstrap::inputs(&bootstrap.debs))?,
        None => {
            let layers = plan.base.as_ref().map(|base| &base.layers);
            CacheKey::new("base image", (layers, order.base_configuration().await?))
        }
    };
    let packages = Stage::new(dockerfile::packages(plan, outputs), base_key).await?;
    let mut steps = dockerfile::steps(plan, outputs);
    let labels: Vec<_> = plan.labels.iter().map(|(name, value)| (name.clone(), EnvValue::text(value))).collect();
    steps.dockerfile += &syntax::pairs("\nLABEL", &labels);
    let whole = Stage::new(steps, packages.key).await?;
    let base_depth = plan.base.as_ref().map_or(1, |base| base.layers.len());
    if base_depth + packages.rendered.titles.len() + whole.rendered.titles.len() > MAX_LAYERS {
        // A Dockerfile cannot merge its layers.
        return layers::build(order, None).await;
    }
    // BuildKit neither dates copied files after an earlier step's, nor runs a step again when their order has changed.
    let mixes_copy_and_run = plan.copies().next().is_some() && plan.runs_commands();
    // The engine's API has no way to give BuildKit a secret, nor to enter the container of a step.
    // Nor could BuildKit's layers be searched for a proxy's password.
    let has_secrets = plan.secrets().next().is_some() || (plan.runs_commands() && !proxy_passwords().is_empty());
    let by_layers = has_secrets || options.shell_on_failure || mixes_copy_and_run;
    if let Some(built) = order.fresh(whole.key).await? {
        return Ok(built);
    }

    // It is kept, so that editing a step does not send the engine every package again.
    let packages_tag = packages_tag(&if by_layers { ImageRef::known(format!("{tag}-below")) } else { tag.clone() });
    let kept = labelled(context, &packages_tag, packages.key).await?;
    let below = match kept.clone() {
        Some(image) => image,
        None => {
            let base = order.base().await?;
            let missing = downloads(context, plan, base.as_ref().map(|(_, image)| image)).await?;
            context.store.fetch_all(missing).await?;
            let base = match (base, &plan.bootstrap) {
                (Some((name, _)), _) => name,
                (None, Some(bootstrap)) => bootstrapped(order, &bootstrap.debs, base_key).await?,
                (None, None) => unreachable!("a plan with a lock has a base or is bootstrapped"),
            };
            packages.build(order, &base, &packages_tag, Network::None).await?
        }
    };
    if by_layers {
        let plan = &plan.after_packages();
        let outputs = &outputs.after_packages();
        return layers::build(&Order { plan, outputs, ..*order }, Some(below)).await;
    }
    let missing = plan.downloads().filter(|(_, blob)| !context.store.has(blob));
    context.store.fetch_all(missing.map(|(from, blob)| Download::new(blob, from.clone())).collect()).await?;
    let (seconds, started) = (started.elapsed().as_secs_f64(), Instant::now());
    let image = whole.build(order, &packages_tag, tag, order.network()).await?;
    let added = image.size.saturating_sub(below.size);
    let costs = vec![
        Cost { title: "The base and the packages".into(), bytes: below.size, seconds, was_kept: kept.is_some() },
        Cost {
            title: "The recipe's steps".into(),
            bytes: added,
            seconds: started.elapsed().as_secs_f64(),
            was_kept: false,
        },
    ];
    Ok(Built { image, was_fresh: false, costs })
}

fn bootstrap_dockerfile() -> String {
    let mount = format!("--mount=type=bind,source=debs,target={}/debs", stored::MOUNT);
    let install = syntax::run(Some(&mount), &bootstrap::commands());
    format!(
        "FROM scratch AS installing\nCOPY files/ /\n{install}\nFROM scratch\nCOPY --from=installing / /\nCMD [\"bash\"]\n"
    )
}

async fn bootstrapped(order: &Order<'_>, debs: &[Deb], key: CacheKey) -> Result<ImageRef> {
    let (context, os) = (order.context, order.plan.os);
    let tag = ImageRef::known(format!("cudabox-base:{}-{}", os.codename, key.short()));
    if labelled(context, &tag, key).await?.is_none() {
        let title = |name: &str| name.contains("] RUN").then(|| bootstrap::title(os));
        let request = BuildRequest { tag: &tag, network: Network::None, arguments: HashMap::new(), title: &title };
        let (store, debs) = (context.store.clone(), debs.to_vec());
        let built = context.engine().await?.build(request, &context.terminal, move |tar| {
            inputs::text(tar, "Dockerfile", &labelling(&bootstrap_dockerfile(), key), false)?;
            inputs::write(tar, &store, &bootstrap::inputs(&debs))?;
            bootstrap::lay_out(tar.get_mut(), "files/", &store, debs.iter().map(|deb| deb.blob))
        });
        context.claim(&built.await?.id, &tag).await?;
    }
    Ok(tag)
}

/// One build, and the hash of it and of everything below it.
struct Stage {
    rendered: Rendered,
    key: CacheKey,
    hashed: Hashed,
}

impl Stage {
    async fn new(rendered: Rendered, below: CacheKey) -> Result<Self> {
        let instructions = (layers::LAYOUT, below, rendered.dockerfile.clone());
        blocking(move || {
            let (key, hashed) = inputs::key_and_files(&instructions, &rendered.inputs)?;
            Ok(Self { rendered, key, hashed })
        })
        .await
    }

    async fn build(self, order: &Order<'_>, base: &ImageRef, tag: &ImageRef, network: Network) -> Result<Image> {
        let context = order.context;
        // The lock is newer than the base, whose bytecode must not pass for that of a copied file.
        let times = Times::All(order.plan.created.as_second().unsigned_abs());
        let Rendered { dockerfile, titles, inputs, .. } = self.rendered;
        let arguments = proxies(network).chain([("BASE".to_owned(), base.to_string())]).collect();
        let title =
            |name: &str| titles.get(step_number(name)?.checked_sub(2)?).filter(|title| !title.is_empty()).cloned();
        let request = BuildRequest { tag, network, arguments, title: &title };
        let (store, dockerfile) = (context.store.clone(), labelling(&dockerfile, self.key));
        let built = context.engine().await?.build(request, &context.terminal, move |tar| {
            inputs::text(tar, "Dockerfile", &dockerfile, false)?;
            inputs::write_hashed(tar, &store, &inputs, &self.hashed, times)
        });
        built.await
    }
}

fn labelling(dockerfile: &str, key: CacheKey) -> String {
    format!("{dockerfile}\nLABEL {KEY_LABEL}={key}\n")
}

/// BuildKit names a step `[stage-0 3/9] RUN …`, counting `FROM` as the first.
fn step_number(name: &str) -> Option<usize> {
    name.split_once(']')?.0.split_once('/')?.0.rsplit(['[', ' ']).next()?.parse().ok()
}
