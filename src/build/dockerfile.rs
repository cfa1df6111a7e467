//! Builds an image from generated Dockerfiles, with BuildKit. The first build installs the packages
//! with no network. The second runs the steps, which are the user's own `run` and `copy`
//! instructions.
//!
//! A plan lists the layers and steps of one image. A key is a hash of everything that determines an
//! image. Whatever BuildKit cannot do is passed to the layer builder, cudabox's default, which
//! writes layers itself. To bootstrap is to create the base image from debs instead of pulling it.
//! A `blob` is the hash and size of a file.

use std::collections::HashMap;
use std::time::Instant;

use super::disk_space::{self, SpaceNeeds};
use super::inputs::{self, CopyTimes, FileHashes};
use super::secrets::proxy_passwords;
use super::{
    BuildCost, BuildRequest, BuiltImage, KEY_LABEL, bootstrap, find_image_with_key, layers,
    missing_downloads, proxy_variables, title_in_sentence, unfinished_tag,
};
use crate::host::docker::{self, DockerImage, NetworkAccess};
use crate::host::machine;
use crate::host::store::{Download, run_blocking};
use crate::model::certificates::{TRUST_SCRIPT, TRUST_SCRIPT_INPUT};
use crate::model::{CacheKey, Cause, Error, ImageRef, MAX_LAYERS, Result};
use crate::plan::dockerfile::{self, RenderedDockerfile, cached, syntax};
use crate::plan::layers::{ACTIVATION_FILE, Activation};
use crate::plan::lock::Deb;
use crate::recipe::EnvValue;

pub(super) async fn build(request: &BuildRequest<'_>) -> Result<BuiltImage> {
    let BuildRequest {
        context,
        plan,
        outputs,
        tag,
        ..
    } = *request;
    if context.engine().await?.is_podman() {
        return Err(Error::refused(
            Cause::Docker,
            "`--builder dockerfile` needs BuildKit, which Podman does not have",
            "drop `--builder`, or run `cudabox render` and build its Dockerfile with `podman build`",
        ));
    }
    let packages_started = Instant::now();

    let base_key = base_key(request).await?;
    let mut packages =
        BuildKitStage::new(dockerfile::render_packages(plan, outputs), base_key).await?;
    let mut rendered_steps = dockerfile::render_steps(plan, outputs);
    let labels: Vec<_> = plan
        .labels
        .iter()
        .map(|(name, value)| (name.clone(), EnvValue::text(value)))
        .collect();
    rendered_steps.dockerfile += &syntax::pairs("\nLABEL", &labels);
    let mut steps = BuildKitStage::new(rendered_steps, packages.key).await?;

    // A base that is bootstrapped from debs has one layer. Each title is one instruction.
    let base_layer_count = plan.base.as_ref().map_or(1, |base| base.layers.len());
    if base_layer_count + packages.rendered.titles.len() + steps.rendered.titles.len() > MAX_LAYERS
    {
        tracing::debug!("using the layer builder, because a Dockerfile cannot merge its layers");
        return layers::build(request, None).await;
    }
    if let Some(built) = request.find_up_to_date(steps.key).await? {
        return Ok(built);
    }

    // The packages' image is kept, so that editing a step does not send every package again.
    let needs_layer_builder = steps_need_layer_builder(request);
    // The layer builder uses `unfinished_tag(tag)` itself, so the packages then need another tag.
    let packages_image_tag = if needs_layer_builder {
        unfinished_tag(&ImageRef::new_unchecked(format!("{tag}-below")))
    } else {
        unfinished_tag(tag)
    };
    let cached = find_image_with_key(context, &packages_image_tag, packages.key).await?;
    let was_cached = cached.is_some();
    let mut packages_image = match cached {
        Some(image) => image,
        None => {
            let base = prepare_base_and_packages(request, base_key).await?;
            if let Some(conda) = plan.conda() {
                let inputs = &mut packages.rendered.inputs;
                layers::conda::link_inputs(&context.store, conda, inputs).await?;
            }
            packages
                .build(request, &base, &packages_image_tag, NetworkAccess::None)
                .await?
        }
    };
    if plan.conda().is_some() {
        let variables = activate_conda(request, &mut packages_image).await?;
        steps.rendered.set_variables(&variables)?;
    }
    if needs_layer_builder {
        tracing::debug!("using the layer builder for the recipe's steps");
        // `after_packages` leaves out the packages and wheels that `packages_image` already has.
        let plan = &plan.after_packages();
        let outputs = &outputs.after_packages();
        return layers::build(
            &BuildRequest {
                plan,
                outputs,
                ..*request
            },
            Some(packages_image),
        )
        .await;
    }

    let missing = plan
        .downloads()
        .filter(|(_, blob)| !context.store.has(blob));
    context
        .store
        .fetch_all(
            missing
                .map(|(url, blob)| Download::new(blob, url.clone()))
                .collect(),
        )
        .await?;
    let packages_cost = BuildCost {
        title: "The base and the packages".into(),
        bytes: packages_image.size,
        seconds: packages_started.elapsed().as_secs_f64(),
        was_cached,
    };

    let steps_started = Instant::now();
    let image = steps
        .build(request, &packages_image_tag, tag, request.network())
        .await?;
    let steps_cost = BuildCost {
        title: "The recipe's steps".into(),
        bytes: image.size.saturating_sub(packages_image.size),
        seconds: steps_started.elapsed().as_secs_f64(),
        was_cached: false,
    };
    Ok(BuiltImage {
        image,
        was_up_to_date: false,
        costs: vec![packages_cost, steps_cost],
    })
}

/// Adds the activation that was recorded in `image` to its configuration, and returns the variables
/// that this changes.
async fn activate_conda(
    request: &BuildRequest<'_>,
    image: &mut DockerImage,
) -> Result<Vec<(String, String)>> {
    let engine = request.context.engine().await?;
    let container = engine.create_unstarted(&image.id).await?;
    let recorded = container.read_file(ACTIVATION_FILE).await?;
    let environment = image.config.env.get_or_insert_default();
    let before = environment.clone();
    Activation::parse(&recorded.unwrap_or_default()).apply(environment);
    let changed = environment.iter().filter(|line| !before.contains(line));
    let pairs = changed.filter_map(|line| line.split_once('='));
    Ok(pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect())
}

/// Returns the key of the base image, whether it is pulled or bootstrapped from debs.
async fn base_key(request: &BuildRequest<'_>) -> Result<CacheKey> {
    if let Some(bootstrap) = &request.plan.bootstrap {
        return inputs::key(bootstrap_dockerfile(), &bootstrap::inputs(&bootstrap.debs));
    }
    let layers = request.plan.base.as_ref().map(|base| &base.layers);
    Ok(CacheKey::new(
        "base image",
        (layers, request.base_configuration().await?),
    ))
}

/// Returns whether the recipe's steps need something that BuildKit cannot do.
fn steps_need_layer_builder(request: &BuildRequest<'_>) -> bool {
    let plan = request.plan;
    // BuildKit does not make copied files newer than an earlier step's, and does not rerun a step
    // when the order of their mtimes changes.
    let mixes_copy_and_run = plan.copies().next().is_some() && plan.runs_commands();
    // Docker's API cannot give BuildKit a secret or open a shell in a step's container, and
    // BuildKit's layers cannot be searched for a proxy password.
    let has_secrets =
        plan.secrets().next().is_some() || (plan.runs_commands() && !proxy_passwords().is_empty());
    has_secrets || request.options.shell_on_failure || mixes_copy_and_run
}

/// Downloads the plan's files, pulls or bootstraps its base, and returns the base's name.
async fn prepare_base_and_packages(
    request: &BuildRequest<'_>,
    base_key: CacheKey,
) -> Result<ImageRef> {
    let BuildRequest { context, plan, .. } = *request;
    let base = request.base().await?;
    let missing = missing_downloads(context, plan, base.as_ref().map(|(_, image)| image)).await?;
    let packages = missing.iter().map(|download| download.blob);
    disk_space::check(context, SpaceNeeds::of_packages(&context.store, packages)).await?;
    context.store.fetch_all(missing).await?;
    match (base, &plan.bootstrap) {
        (Some((name, _)), _) => Ok(name),
        (None, Some(bootstrap)) => {
            build_bootstrapped_base(request, &bootstrap.debs, base_key).await
        }
        (None, None) => unreachable!("a plan with a lock has a base or is bootstrapped"),
    }
}

fn bootstrap_dockerfile() -> String {
    let mount = format!(
        "--mount=type=bind,source=debs,target={}/debs",
        cached::MOUNT_DIR
    );
    let install = syntax::run(Some(&mount), &bootstrap::commands());
    format!(
        "FROM scratch AS installing\nCOPY files/ /\n{install}\n\
         FROM scratch\nCOPY --from=installing / /\nCMD [\"bash\"]\n"
    )
}

/// Builds the base from its packages unless Docker already has it, and returns its tag.
async fn build_bootstrapped_base(
    request: &BuildRequest<'_>,
    debs: &[Deb],
    key: CacheKey,
) -> Result<ImageRef> {
    let context = request.context;
    let os = request.plan.os;
    let tag = ImageRef::new_unchecked(format!("cudabox-base:{}-{}", os.codename, key.short()));
    if find_image_with_key(context, &tag, key).await?.is_none() {
        // BuildKit names its steps like `[installing 2/2] RUN …`. Only the `RUN` gets a title.
        let title = |name: &str| name.contains("] RUN").then(|| bootstrap::title(os));
        let build = docker::BuildKitRequest {
            tag: &tag,
            network: NetworkAccess::None,
            arguments: HashMap::new(),
            title: &title,
        };
        let store = context.store.clone();
        let debs = debs.to_vec();
        let built = context
            .engine()
            .await?
            .build(build, &context.terminal, move |tar| {
                inputs::append_text(
                    tar,
                    "Dockerfile",
                    &with_key_label(&bootstrap_dockerfile(), key),
                    false,
                )?;
                inputs::write(tar, &store, &bootstrap::inputs(&debs))?;
                bootstrap::extract_debs(
                    tar.get_mut(),
                    "files/",
                    &store,
                    debs.iter().map(|deb| deb.blob),
                )
            });
        context.record_image(&built.await?.id, &tag).await?;
    }
    Ok(tag)
}

/// One BuildKit build. Its key covers its Dockerfile, its input files and its parent image.
struct BuildKitStage {
    rendered: RenderedDockerfile,
    key: CacheKey,
    /// The hashes of the copied files, to detect a file that changes before it is sent.
    hashes: FileHashes,
}

impl BuildKitStage {
    async fn new(rendered: RenderedDockerfile, parent_key: CacheKey) -> Result<Self> {
        let instructions = (
            layers::LAYER_FORMAT_VERSION,
            parent_key,
            rendered.dockerfile.clone(),
        );
        run_blocking(move || {
            let (key, hashes) = inputs::key_and_file_hashes(&instructions, &rendered.inputs)?;
            Ok(Self {
                rendered,
                key,
                hashes,
            })
        })
        .await
    }

    async fn build(
        self,
        request: &BuildRequest<'_>,
        base: &ImageRef,
        tag: &ImageRef,
        network: NetworkAccess,
    ) -> Result<DockerImage> {
        let context = request.context;
        // Copied files get the date of the lock file as their mtime, which is later than the base's
        // files. Python then cannot mistake the base's bytecode for that of a copied file.
        let times = CopyTimes::Fixed(request.plan.created.as_second().unsigned_abs());
        let RenderedDockerfile {
            dockerfile,
            titles,
            inputs,
            ..
        } = self.rendered;
        let arguments = proxy_variables(network)
            .into_iter()
            .chain([("BASE".to_owned(), base.to_string())])
            .collect();
        let title = |name: &str| {
            // Step 1 is `FROM`, so the first title belongs to step 2.
            let title = titles.get(step_number(name)?.checked_sub(2)?)?;
            (!title.is_empty()).then(|| title_in_sentence(title))
        };
        let build = docker::BuildKitRequest {
            tag,
            network,
            arguments,
            title: &title,
        };
        let store = context.store.clone();
        let dockerfile = with_key_label(&dockerfile, self.key);
        let built = context
            .engine()
            .await?
            .build(build, &context.terminal, move |tar| {
                inputs::append_text(tar, "Dockerfile", &dockerfile, false)?;
                if dockerfile.contains(TRUST_SCRIPT) {
                    inputs::append_text(tar, TRUST_SCRIPT_INPUT, machine::trust_script(), false)?;
                }
                inputs::write_verified(tar, &store, &inputs, &self.hashes, times)
            });
        built.await
    }
}

fn with_key_label(dockerfile: &str, key: CacheKey) -> String {
    format!("{dockerfile}\nLABEL {KEY_LABEL}={key}\n")
}

/// Returns the 3 of a BuildKit step name such as `[stage-0 3/9] RUN …`. `FROM` is step 1.
fn step_number(name: &str) -> Option<usize> {
    name.split_once(']')?
        .0
        .split_once('/')?
        .0
        .rsplit(['[', ' '])
        .next()?
        .parse()
        .ok()
}
