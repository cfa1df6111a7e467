//! Compiles the Python modules of unpacked wheels into a layer of bytecode.
//!
//! That needs the image's Python and the modules, but none of the wheels' large libraries. It can
//! therefore run ahead of its task, before Docker has loaded the wheels' layers.
//!
//! A task is one unit of a build, such as installing a group of packages. A payload is a layer of
//! files that were unpacked from packages. `Store` is cudabox's cache on disk.

use std::collections::{BTreeMap, HashMap};
use std::convert::identity;
use std::io::{self, Read, Seek};
use std::rc::Rc;
use std::sync::Arc;

use futures::channel::{mpsc, oneshot};
use futures::future::{LocalBoxFuture, try_join_all};
use futures::{FutureExt, StreamExt};

use super::snapshotter::nul_terminated;
use super::unpack::{PackageLayer, UnpackJob, UnpackOutput};
use super::wheel::write_new_ancestors;
use crate::build::inputs::append_text;
use crate::formats::tar_entries::{self, TarEntry};
use crate::host::docker::{BuildContainer, ExecOptions, TarWriter, step_failure, upload_error};
use crate::host::store::Store;
use crate::model::shell::shell;
use crate::model::{CacheKey, IoContext, LogError, OutputTail, Result};
use crate::plan::dockerfile::cached::MOUNT_DIR;

/// The compilation of one task's modules.
pub struct BytecodeJob<'a> {
    /// A container that has the environment's Python. Its other files do not affect the result.
    pub container: SharedContainer<'a>,
    /// The key of the task, which names the job's own folder in the container.
    pub task: CacheKey,
    /// The variables for Python, each as `NAME=VALUE`.
    pub env: Vec<String>,
    pub python_dir: &'static str,
    /// The folder of the modules, without a leading slash.
    pub site_packages: String,
    pub wheels: Vec<UnpackJob>,
}

/// Returns the paths of a payload's Python modules.
pub fn modules<'a>(
    payload: &'a PackageLayer,
    site_packages: &str,
) -> impl Iterator<Item = &'a String> {
    let paths = payload.files.iter();
    paths.filter(move |path| is_module(path.as_bytes(), site_packages))
}

fn is_module(path: &[u8], site_packages: &str) -> bool {
    path.starts_with(site_packages.as_bytes()) && path.ends_with(b".py")
}

/// A container with a volume at [`MOUNT_DIR`], which several jobs use. They write only there.
pub type SharedContainer<'a> = Rc<BuildContainer<'a>>;

/// A layer of bytecode, and the container that made it.
pub type Bytecode<'a> = (UnpackOutput, SharedContainer<'a>);

/// The compilations that have started before their tasks, by the keys of those tasks.
pub struct Compilations<'a> {
    work: mpsc::UnboundedSender<LocalBoxFuture<'a, ()>>,
    results: HashMap<CacheKey, oneshot::Receiver<Result<Bytecode<'a>>>>,
}

impl<'a> Compilations<'a> {
    /// Also returns the future that runs the compilations. It ends after they have been dropped.
    pub fn new() -> (Self, impl Future<Output = ()>) {
        let (work, queue) = mpsc::unbounded();
        let results = HashMap::new();
        // They run one at a time, because each uses every core and the earliest is needed first.
        (Self { work, results }, queue.for_each(identity))
    }

    pub fn has(&self, task: CacheKey) -> bool {
        self.results.contains_key(&task)
    }

    pub fn start(&mut self, store: &'a Store, job: BytecodeJob<'a>) {
        let (sender, receiver) = oneshot::channel();
        self.results.insert(job.task, receiver);
        let work = async move {
            if sender.send(job.run(store).await).is_err() {
                tracing::debug!("no task needs the compiled bytecode");
            }
        };
        self.work
            .unbounded_send(work.boxed_local())
            .log_error("start a compilation");
    }

    /// Waits for a task's compilation. Returns `None` if it was not started.
    pub async fn finish(&mut self, task: CacheKey) -> Option<Result<Bytecode<'a>>> {
        let result = self.results.remove(&task)?.await;
        result.ok_or_log("wait for a compilation")
    }
}

impl<'a> BytecodeJob<'a> {
    /// Compiles the modules. The result has no payload if none of them compiles.
    pub async fn run(self, store: &Store) -> Result<Bytecode<'a>> {
        let container = self.container;
        let wheels = try_join_all(self.wheels).await?;
        let folder = format!("{MOUNT_DIR}/{}", self.task);
        let (owned_store, name) = (store.clone(), self.task.to_string());
        let send = move |tar: &mut TarWriter| {
            send_inputs(tar, &name, &owned_store, &wheels, &self.site_packages)
        };
        container.upload_tar(MOUNT_DIR, send).await?;
        tracing::debug!("sent the modules to compile");

        let script = shell!(
            "packages.sh",
            compile_sent_modules,
            folder = folder,
            python_dir = self.python_dir
        )
        .text();
        let exec_options = ExecOptions {
            env: self.env,
            folder: Some("/".into()),
            is_strict: true,
            skips_syncs: false,
        };
        let mut output = OutputTail::default();
        let status = container
            .run(&script, &exec_options, |bytes| output.push(bytes))
            .await?;
        tracing::debug!(status, "compiled bytecode");
        if status != 0 {
            let (status, output) = (status.to_string(), output.text());
            return Err(step_failure("Python's bytecode", &script, &status, &output));
        }

        let store = store.clone();
        let command = shell!("packages.sh", archive_bytecode, folder = folder).text();
        let read = move |archive: &mut dyn Read| write_layer(archive, &store);
        let payload = container.pipe(Vec::new(), &command, read).await?;
        let output = UnpackOutput {
            payload,
            ..UnpackOutput::default()
        };
        Ok((output, container))
    }
}

/// Writes the inputs of `compile_sent_modules` into `folder`.
fn send_inputs(
    tar: &mut TarWriter,
    folder: &str,
    store: &Store,
    wheels: &[Arc<UnpackOutput>],
    site_packages: &str,
) -> Result<()> {
    let mut list = Vec::new();
    for output in wheels {
        let Some(payload) = &output.payload else {
            continue;
        };
        let count_before = list.len();
        list.extend(modules(payload, site_packages).map(|path| format!("/{path}")));
        if list.len() == count_before {
            continue;
        }
        let layer = store.open(&payload.layer, "an unpacked package")?;
        copy_modules(layer, tar, &format!("{folder}/sources/"), site_packages)
            .map_err(upload_error)?;
    }
    let list = String::from_utf8_lossy(&nul_terminated(list)).into_owned();
    append_text(tar, &format!("{folder}/modules"), &list, false)?;
    let script = include_str!("compile_modules.py");
    append_text(tar, &format!("{folder}/compile.py"), script, false)
}

fn copy_modules(
    layer: impl Read + Seek,
    tar: &mut TarWriter,
    prefix: &str,
    site_packages: &str,
) -> io::Result<()> {
    for entry in tar::Archive::new(layer).entries_with_seek()? {
        let entry = entry?;
        let path = entry.path_bytes().into_owned();
        if is_module(&path, site_packages) && entry.header().entry_type().is_file() {
            // The entry has the mtime that the module has in the image, which bytecode records.
            TarEntry::file([prefix.as_bytes(), &path].concat(), entry.size(), false)
                .write(tar.get_mut(), entry)?;
        }
    }
    Ok(())
}

/// Turns the archive of the bytecode into a layer.
fn write_layer(archive: &mut dyn Read, store: &Store) -> Result<Option<PackageLayer>> {
    let mut layer = store.writer()?;
    let mut folders = BTreeMap::new();
    let mut files = Vec::new();
    let copied = tar_entries::for_each_entry(archive, |entry, data| {
        if !entry.kind().is_file() {
            return Ok(());
        }
        let path = String::from_utf8_lossy(&entry.path).into_owned();
        write_new_ancestors(&path, &mut folders, &mut layer)?;
        files.push(path);
        TarEntry::file(entry.path.clone(), entry.size(), false).write(&mut layer, data)
    });
    copied
        .and_then(|()| tar_entries::write_end(&mut layer))
        .io_context("write a layer in", store.root())?;
    if files.is_empty() {
        return Ok(None);
    }
    Ok(Some(PackageLayer {
        earlier_parts: Vec::new(),
        layer: layer.finish()?,
        folders,
        files,
    }))
}
