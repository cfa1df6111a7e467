//! Imports environment variables, symbolic links and the dynamic loader's directories. These cause
//! most of the problems that no version mismatch explains.

use serde_json::{Value, json};

use super::{ExistingSetup, ImportDraft, ImportMode, stack};
use crate::check::variables::CudaFolder;
use crate::check::{self, Stack};
use crate::doctor::capture::CapturedLibrary;
use crate::model::version::CudnnVersion;
use crate::model::{Result, pattern};
use crate::plan::layers;
use crate::recipe::InstallMethod;

const CUDA_HOME: &str = "/usr/local/cuda";
const PATH_WITHOUT_NVCC: &str =
    "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The variables that only tune how CUDA runs. `--fixed` keeps them.
const TUNING_VARIABLES: [&str; 5] = [
    "CUDA_DEVICE_ORDER",
    "CUDA_MODULE_LOADING",
    "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_CUDA_ALLOC_CONF",
    "XLA_FLAGS",
];

/// Adds the setup's variables to the draft, and steps that recreate its links.
pub fn describe(setup: &ExistingSetup, draft: &mut ImportDraft) -> Result<()> {
    let stack = check::check(&draft.recipe()?).stack;
    let mut paths = PathImporter {
        setup,
        stack: &stack,
        draft,
    };
    paths.link_toolkit_homes();
    paths.select_nvcc();
    paths.recreate_library_links();
    for (name, value) in &setup.observed.env {
        paths.import_variable(name, value);
    }
    Ok(())
}

/// Returns whether `text` is an absolute path with no characters that are special to a shell.
fn is_safe_path(text: &str) -> bool {
    pattern!(r"\A(/+[A-Za-z0-9_+-][A-Za-z0-9._+-]*|/+\.[A-Za-z0-9_][A-Za-z0-9._+-]*)+/?\z")
        .is_match(text)
        && text.len() < 500
}

/// Returns whether the OS or a package installs libraries into `folder`.
fn is_packaged(folder: &str) -> bool {
    pattern!(
        r"\A(/usr)?/lib(64|/[a-z0-9_]+-linux-gnu)?\z",
        r"\A/usr/local/cuda[-0-9.]*/(lib|lib64|targets/[^/]+/lib)\z"
    )
    .is_match(folder)
}

/// Returns whether `name` is a variable that affects CUDA, and `value` is safe to copy into a
/// recipe.
fn is_safe_value(name: &str, value: &str) -> bool {
    let is_plain_text = || pattern!(r"\A[A-Za-z0-9 ,.;:+_=-]{0,200}\z").is_match(value);
    match name {
        "CUDA_HOME" | "CUDA_PATH" | "CUDA_ROOT" => value.is_empty() || is_safe_path(value),
        "CUDACXX" => is_safe_path(value) && value.ends_with("/bin/nvcc"),
        "CC" | "CXX" | "CUDAHOSTCXX" | "NVCC_CCBIN" => {
            pattern!(r"\A(/usr/bin/)?(gcc|g\+\+|cc|c\+\+)(-[0-9]{1,2})?\z").is_match(value)
        }
        // Only known options pass, because others can name a program for nvcc to run.
        "NVCC_PREPEND_FLAGS" | "NVCC_APPEND_FLAGS" => {
            let options = pattern!(
                r"\A( *--?(allow-unsupported-compiler|(arch|std)[ =][a-z0-9_+]+|ccbin[ =](/usr/bin/)?g(cc|\+\+)(-[0-9]{1,2})?))* *\z"
            );
            options.is_match(value)
        }
        // A UUID identifies a GPU only on the original machine.
        "CUDA_VISIBLE_DEVICES" => {
            is_plain_text() && !value.contains("GPU-") && !value.contains("MIG-")
        }
        "CUDAARCHS"
        | "TORCH_CUDA_ARCH_LIST"
        | "CUDA_FORCE_PTX_JIT"
        | "CUDA_DISABLE_PTX_JIT"
        | "JAX_PLATFORMS"
        | "NVIDIA_VISIBLE_DEVICES"
        | "NVIDIA_DRIVER_CAPABILITIES" => is_plain_text(),
        _ => TUNING_VARIABLES.contains(&name) && is_plain_text(),
    }
}

/// Adds the steps and variables of one setup to a draft.
struct PathImporter<'a> {
    setup: &'a ExistingSetup<'a>,
    stack: &'a Stack,
    draft: &'a mut ImportDraft,
}

impl PathImporter<'_> {
    fn add_step(&mut self, command: String) {
        self.draft.push("steps", json!({"run": command}));
    }

    fn export(&mut self, name: &str, value: &str) {
        self.draft.keys.entry("env").or_insert(json!({}))[name] = value.into();
    }

    fn unset(&mut self, name: &str) {
        if let Some(Value::Object(env)) = self.draft.keys.get_mut("env") {
            env.remove(name);
        }
    }

    /// Makes each toolkit that was installed in an unusual place available at that path too.
    fn link_toolkit_homes(&mut self) {
        if self.draft.mode != ImportMode::Faithful {
            return;
        }
        for toolkit in stack::toolkits(self.setup.observed) {
            let is_usual =
                |home: &&str| pattern!(r"\A/usr(/local/cuda[-0-9.]*|/lib/.*)?/?\z").is_match(home);
            if let Some(home) = toolkit
                .home
                .as_deref()
                .filter(|home| is_safe_path(home) && !is_usual(home))
            {
                let home = home.trim_end_matches('/');
                let series = toolkit.version.series();
                self.add_step(format!(
                    "mkdir -p '{0}' && {{ ! rmdir '{0}' || ln -s {CUDA_HOME}-{series} '{0}'; }}",
                    home
                ));
            }
        }
    }

    /// Reproduces which nvcc is first on `PATH`, if any. The rest of `PATH` is not imported,
    /// because it names directories that the image does not have.
    fn select_nvcc(&mut self) {
        let Some(capture) = self.setup.capture else {
            return;
        };
        let toolkits = stack::toolkits(self.setup.observed);
        let Some(first) = toolkits.first() else {
            return;
        };
        let is_hidden = toolkits.iter().any(|toolkit| toolkit.has_nvcc)
            && capture.lines("nvcc").any(|line| line == "(no nvcc)");
        let linked = capture.field("alternatives", "/usr/local/cuda ->");
        let other = toolkits[1..]
            .iter()
            .find(|toolkit| linked.is_some() && toolkit.home.as_deref() == linked);
        match (self.draft.mode, other) {
            (ImportMode::Fixed, _) if is_hidden => {
                self.unset("PATH");
                self.draft.note_change("nvcc is on PATH");
            }
            (ImportMode::Faithful, _) if is_hidden => self.export("PATH", PATH_WITHOUT_NVCC),
            (ImportMode::Faithful, Some(other)) => {
                self.export(
                    "PATH",
                    &format!("{CUDA_HOME}-{}/bin:$PATH", first.version.series()),
                );
                self.add_step(format!(
                    "update-alternatives --set cuda {CUDA_HOME}-{}",
                    other.version.series()
                ));
            }
            _ => {}
        }
        if self.draft.mode == ImportMode::Faithful
            && !self.setup.observed.env.contains_key("CUDA_HOME")
        {
            self.draft.note_omission(
                "that CUDA_HOME is unset: an image always has it, so `unset` it in the shell",
            );
        }
    }

    /// Recreates the libraries that were linked or copied by hand, or notes why they are left out.
    fn recreate_library_links(&mut self) {
        let search = self
            .setup
            .observed
            .env
            .get("LD_LIBRARY_PATH")
            .map_or("", String::as_str);
        let has_stub = self.stack.toolkit().from != InstallMethod::Wheels
            && self.stack.toolkit().gcc.is_some();
        for library in self
            .setup
            .capture
            .map(|capture| capture.libraries())
            .unwrap_or_default()
        {
            let CapturedLibrary { folder, name, .. } = library;
            let Some(command) = self.link_command(&library) else {
                continue;
            };
            if !is_safe_path(folder)
                || !pattern!(r"\Alib(cuda|cudart|cublas|cudnn|nccl|nvJitLink)\.so(\.[0-9]+)+\z")
                    .is_match(name)
            {
                self.draft
                    .note_omission("a library whose path has unusual characters");
            } else if self.draft.mode == ImportMode::Fixed {
                let what = if library.is_stub {
                    "is the link-time stub"
                } else {
                    "was put there by hand"
                };
                self.draft
                    .note_change(format!("{folder}/{name} is left out: it {what}"));
            } else if library.is_stub && !has_stub {
                self.draft.note_omission(format!(
                    "{folder}/{name}, a stub that this toolkit does not come with"
                ));
            } else {
                if name.starts_with("libcudnn.") {
                    self.keep_cudnn_apart();
                }
                self.add_step(format!("mkdir -p '{folder}' && {command}"));
                if !search
                    .split(':')
                    .any(|entry| entry.trim_end_matches('/') == folder)
                    && !is_packaged(folder)
                {
                    self.add_step(format!(
                        "echo '{folder}' >> /etc/ld.so.conf.d/00-imported.conf && ldconfig"
                    ));
                }
            }
        }
    }

    /// Keeps cuDNN as a separate install. If a wheel of the same version replaced it, links to its
    /// files would dangle.
    fn keep_cudnn_apart(&mut self) {
        let Some(cudnn) = self
            .stack
            .cudnn
            .as_ref()
            .filter(|cudnn| cudnn.file.is_none())
        else {
            return;
        };
        let wheel = self
            .setup
            .observed
            .python_packages
            .get(&layers::cudnn_wheel(self.stack));
        if wheel
            .and_then(|wheel| CudnnVersion::parse_prefix(&wheel.version))
            .is_some_and(|version| cudnn.admits(&version))
        {
            self.draft.set(
                "cudnn",
                json!({"version": cudnn.wanted.to_string(), "from": cudnn.from.to_string()}),
            );
        }
    }

    /// Returns the command that recreates a library which no package would install there. The
    /// caller must validate the library's directory and name.
    fn link_command(
        &self,
        CapturedLibrary {
            folder,
            name,
            real_path: real,
            is_stub,
        }: &CapturedLibrary,
    ) -> Option<String> {
        let (real_folder, real_name) = real.rsplit_once('/')?;
        if *is_stub {
            return Some(format!(
                "ln -sf {CUDA_HOME}/lib64/stubs/libcuda.so '{folder}/{name}'"
            ));
        }
        // The driver's libraries come from the host, and wheels bring their own.
        if name.starts_with("libcuda.")
            || name.starts_with("libnvidia")
            || real.contains("-packages/")
        {
            return None;
        }
        if is_packaged(real_folder) {
            let is_by_hand = !is_packaged(folder) || !real_name.starts_with(name);
            return (is_by_hand && is_safe_path(real))
                .then(|| format!("ln -sf '{real}' '{folder}/{name}'"));
        }
        // If cuDNN was unpacked into its own directory, link to the image's copy of that version.
        let cudnn = self
            .stack
            .cudnn
            .as_ref()
            .filter(|cudnn| real_name == format!("libcudnn.so.{}", cudnn.version.truncated(3)));
        let installed = match self.stack.toolkit().from {
            InstallMethod::Nvidia | InstallMethod::LocalDeb => {
                format!("/usr/lib/{}-linux-gnu", self.stack.arch.uname())
            }
            _ => "/usr/local/lib".into(),
        };
        if cudnn.is_none() || *folder == installed {
            return None;
        }
        Some(format!("ln -sf {installed}/libcudnn*.so.* '{folder}'"))
    }

    /// Copies a variable into `env` if its value is safe, and otherwise notes that it is left out.
    fn import_variable(&mut self, name: &str, value: &str) {
        if self.is_set_automatically(name, value) {
            return;
        }
        let is_fixing = self.draft.mode == ImportMode::Fixed;
        let value = match name {
            "LD_LIBRARY_PATH" if is_fixing => return self.fix_library_path(value),
            "LD_LIBRARY_PATH" | "LIBRARY_PATH" | "CPATH" => self.translate_search_path(name, value),
            _ if is_safe_value(name, value) => value.to_owned(),
            _ => return self.draft.note_omission(format!("the variable {name:.60}")),
        };
        if is_fixing && !TUNING_VARIABLES.contains(&name) {
            self.unset(name);
            self.draft
                .note_change(format!("{name}={value} is left out"));
            return;
        }

        // A variable that names a gcc version needs that compiler installed.
        if !name.ends_with("PATH")
            && let Some(gcc) = pattern!(r"\bg(?:cc|\+\+)-([0-9]{1,2})\b").value(&value)
            && self
                .stack
                .os
                .gcc_available
                .iter()
                .any(|available| available.to_string() == gcc)
        {
            self.draft.push("apt", format!("g++-{gcc}").into());
        }
        self.export(name, &value);
    }

    /// Returns whether the image or the container runtime sets this variable without being asked.
    fn is_set_automatically(&self, name: &str, value: &str) -> bool {
        match (name, value) {
            ("PATH" | "VIRTUAL_ENV" | "CONDA_PREFIX", _)
            | ("CUDA_HOME", CUDA_HOME)
            | ("NVIDIA_VISIBLE_DEVICES", "all")
            | ("LIBRARY_PATH", "/usr/local/cuda/lib64/stubs")
            | ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
            | (
                "CC" | "CXX" | "CUDAHOSTCXX",
                "/usr/local/cuda/bin/gcc" | "/usr/local/cuda/bin/g++",
            ) => true,
            // In a running container, the runtime has set these.
            ("NVIDIA_VISIBLE_DEVICES" | "NVIDIA_DRIVER_CAPABILITIES", _) => !self
                .setup
                .capture
                .is_some_and(|capture| capture.is_of_image()),
            ("CUDAARCHS" | "TORCH_CUDA_ARCH_LIST", _) => self
                .setup
                .embedded
                .is_some_and(|embedded| embedded.sets_archs()),
            _ => false,
        }
    }

    /// Imports `LD_LIBRARY_PATH` without CUDA's directories, and without those in which the capture
    /// found a CUDA library.
    fn fix_library_path(&mut self, value: &str) {
        const NAME: &str = "LD_LIBRARY_PATH";
        let libraries = self
            .setup
            .capture
            .map(|capture| capture.libraries())
            .unwrap_or_default();
        let does_harm = |folder: &&str| {
            let holds_library = libraries
                .iter()
                .any(|library| library.folder == folder.trim_end_matches('/'));
            is_safe_path(folder) && (holds_library || CudaFolder::of(folder).is_some())
        };
        let mut folders: Vec<_> = value.split(':').collect();
        for folder in folders.extract_if(.., |folder| does_harm(&*folder)) {
            self.draft
                .note_change(format!("{folder} is left out of {NAME}"));
        }
        match self
            .translate_search_path(NAME, &folders.join(":"))
            .as_str()
        {
            "" => self.unset(NAME),
            rest => self.export(NAME, rest),
        }
    }

    /// Returns the plain absolute entries of a search path. Entries inside a Python environment are
    /// moved to the image's environment.
    fn translate_search_path(&mut self, name: &str, value: &str) -> String {
        // A pasted `export` line refers to the variable's earlier value, which is empty in the
        // image.
        let entries = value
            .split(':')
            .filter(|entry| !entry.is_empty() && !entry.contains(name));
        let (kept, rejected): (Vec<_>, Vec<_>) = entries.partition(|entry| is_safe_path(entry));
        if !rejected.is_empty() {
            self.draft.note_omission(format!(
                "the entries of {name} that are not plain absolute paths"
            ));
        }
        let moved = |entry: &&str| match (entry.split_once("-packages/"), &self.stack.python) {
            (Some((_, rest)), Some(python)) => {
                format!(
                    "/opt/venv/lib/python{}/site-packages/{rest}",
                    python.version.series()
                )
            }
            _ => entry.to_string(),
        };
        kept.iter()
            .take(100)
            .map(moved)
            .collect::<Vec<_>>()
            .join(":")
    }
}
