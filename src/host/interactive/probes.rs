//! Asks Docker about its host, its GPUs and an image, and remembers the answers.
//!
//! Each question costs about as much time as starting the user's container does.

use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ContainerArgs;
use crate::host::Context;
use crate::host::docker::{
    DockerHostInfo, GpuAttachment, GpuSearchResult, GpuSelection, ImageId, driver_state,
};
use crate::model::{
    CacheKey, Cause, Error, Finding, ImageRef, LogError, Result, last_lines, pattern,
};

/// How long an answer about the machine holds, in case it changes in a way that is not noticed.
const MAX_AGE: Duration = Duration::from_secs(3600);
const VENV: &str = "/opt/venv";
/// The folders by which an image shows that it was set up for root's own home.
const ROOT_HOME_FOLDERS: [&str; 3] = [
    "/root/.cache/huggingface",
    "/root/.cache/torch",
    "/root/.local/lib",
];

/// The record of an answer about the machine. A remote host has none, since a restart of its
/// daemon cannot be seen from here.
struct MachineRecord<'a> {
    context: &'a Context,
    key: Option<CacheKey>,
}

impl<'a> MachineRecord<'a> {
    async fn new(context: &'a Context, question: &str) -> Result<Self> {
        let daemon = context.engine().await?.local_daemon_identity();
        let key = daemon.map(|daemon| CacheKey::of_text(format!("{question} of {daemon}, v2")));
        Ok(Self { context, key })
    }

    fn get<T: DeserializeOwned>(&self) -> Option<T> {
        let (time, answer): (SystemTime, T) = self.context.store.get_record(self.key?)?;
        let is_recent = time.elapsed().is_ok_and(|age| age < MAX_AGE);
        is_recent.then_some(answer)
    }

    fn put(&self, answer: &impl Serialize) {
        if let Some(key) = self.key {
            let store = &self.context.store;
            store
                .put_record(key, &(SystemTime::now(), answer))
                .log_error("remember Docker's answer");
        }
    }
}

pub(super) async fn host_info(context: &Context) -> Result<DockerHostInfo> {
    let record = MachineRecord::new(context, "the configuration").await?;
    if let Some(info) = record.get() {
        return Ok(info);
    }
    let info = context.engine().await?.host_info().await?;
    record.put(&info);
    Ok(info)
}

/// Finds a way to attach the GPUs. Finding none is an error only if the user asked for a GPU.
pub(super) async fn gpu_attachment(
    context: &Context,
    image: &ImageId,
    options: &ContainerArgs,
) -> Result<Option<GpuAttachment>> {
    let gpus = options.gpus.clone().unwrap_or(GpuSelection::All);
    if gpus == GpuSelection::Count(0) {
        return Ok(None);
    }
    let engine = context.engine().await?;
    let is_required = options.gpus.is_some() || options.gpu_via.is_some();
    let question = serde_json::json!({
        "gpus": gpus,
        "via": options.gpu_via,
        "image": image,
        "driver": driver_state(),
    });
    let record = MachineRecord::new(context, &question.to_string()).await?;
    let remembered = match record.get() {
        Some(GpuSearchResult::NotFound(reasons)) if !is_required => Some(Err(reasons)),
        Some(found) => found.into_attachment(&gpus).map(Ok),
        None => None,
    };
    let result = match remembered {
        Some(result) => result,
        None => {
            let result = engine.attach_gpus(image, options.gpu_via, &gpus).await?;
            let result = result
                .map(|(_sandbox, attachment)| attachment)
                .map_err(|no_gpu| no_gpu.reasons());
            record.put(&GpuSearchResult::of(&result));
            result
        }
    };
    match result {
        Ok(attachment) => Ok(Some(attachment)),
        Err(reasons) if is_required => {
            let fix = "check `nvidia-smi` on the Docker host, or pass `--gpus none`";
            let error = Error::external(Cause::NoGpu, "the GPU cannot be attached", fix);
            Err(error.with_output(&reasons))
        }
        Err(reasons) => {
            let note = Finding::note(Cause::NoGpu, "running without a GPU")
                .with_fix("`--gpus none` hides this note, and `--gpus all` searches again");
            context.terminal.emit(Finding {
                output: last_lines(&reasons),
                ..note
            });
            Ok(None)
        }
    }
}

/// What the setup of a container depends on in its image.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ImageTraits {
    /// The image's variables, as `NAME=VALUE`.
    env: Vec<String>,
    /// The image's working directory, if it sets one.
    pub workdir: Option<String>,
    pub passwd: String,
    pub group: String,
    /// The `site-packages` folder of the Python environment that cudabox creates.
    pub site_packages: Option<String>,
    /// Whether root's home has models or Python packages, which another home would hide.
    pub uses_root_home: bool,
}

impl ImageTraits {
    /// Reads the traits once for each image. With `as_root` they include those of root's home, and
    /// otherwise the accounts.
    pub async fn of(context: &Context, image: &ImageId, as_root: bool) -> Result<Self> {
        let key = CacheKey::of_text(format!("the traits of {image}, root {as_root}, v1"));
        if let Some(traits) = context.store.get_record(key) {
            return Ok(traits);
        }
        let traits = Self::read(context, image, as_root).await?;
        context
            .store
            .put_record(key, &traits)
            .log_error("remember an image's traits");
        Ok(traits)
    }

    async fn read(context: &Context, image: &ImageId, as_root: bool) -> Result<Self> {
        let engine = context.engine().await?;
        let inspected = engine
            .inspect_image(&ImageRef::new_unchecked(image.to_string()))
            .await?;
        // Creating the container reports an image that is gone or has no files.
        let Some(inspected) = inspected.filter(|image| !image.layers.is_empty()) else {
            return Ok(Self::default());
        };
        let mut traits = Self {
            env: inspected.config.env.unwrap_or_default(),
            // An empty path or `/` means that the image sets no directory of its own.
            workdir: inspected.config.working_dir.filter(|path| path.len() > 1),
            ..Self::default()
        };
        // Only the names that the setup asks for are kept, because a value may be a credential.
        let used = ["PATH=", "HOME=", "PYTHONUSERBASE="];
        let env = &mut traits.env;
        env.retain(|line| used.iter().any(|name| line.starts_with(name)));

        let container = engine.create_unstarted(image).await?;
        let read = async |path: &str| -> Result<String> {
            let bytes = container.read_file(path).await?.unwrap_or_default();
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let venv_config = read(&format!("{VENV}/pyvenv.cfg")).await?;
        // conda's Python has no such file, but the image's lock has its version.
        let lock = read("/usr/share/cudabox/recipe.yaml.lock").await?;
        traits.site_packages = pattern!(r#"^(?:version(?:_info)? *= *|python = ")(\d+\.\d+)"#)
            .value(&(venv_config + &lock))
            .map(|version| format!("{VENV}/lib/python{version}/site-packages"));
        if as_root {
            for folder in ROOT_HOME_FOLDERS {
                traits.uses_root_home |= container.read_archive(folder, |_| ()).await?.is_some();
            }
        } else {
            traits.passwd = read("/etc/passwd").await?;
            traits.group = read("/etc/group").await?;
        }
        Ok(traits)
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        let mut lines = self.env.iter();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    }
}
