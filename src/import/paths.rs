//! Variables, links and the loader's folders, where most faults that no version explains are.

use serde_json::{Value, json};

use super::{Aim, Draft, Found, stack};
use crate::check::variables::CudaFolder;
use crate::check::{self, Stack};
use crate::doctor::capture::Library;
use crate::model::version::CudnnVersion;
use crate::model::{Result, pattern};
use crate::plan::layers;
use crate::recipe::InstallMethod;

const HOME: &str = "/usr/local/cuda";
const PLAIN_PATH: &str = "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn describe(found: &Found, draft: &mut Draft) -> Result<()> {
    let stack = check::check(&draft.recipe()?).stack;
    let mut paths = Paths { found, stack: &stack, draft };
    paths.homes();
    paths.nvcc();
    paths.links();
    found.seen.env.iter().for_each(|(name, value)| paths.variable(name, value));
    Ok(())
}

/// Absolute, and of characters that mean nothing to a shell.
fn is_path(text: &str) -> bool {
    pattern!(r"\A(/+[A-Za-z0-9_+-][A-Za-z0-9._+-]*|/+\.[A-Za-z0-9_][A-Za-z0-9._+-]*)+/?\z").is_in(text)
        && text.len() < 500
}

/// One that the OS or a package fills.
fn is_packaged(folder: &str) -> bool {
    pattern!(
        r"\A(/usr)?/lib(64|/[a-z0-9_]+-linux-gnu)?\z",
        r"\A/usr/local/cuda[-0-9.]*/(lib|lib64|targets/[^/]+/lib)\z"
    )
    .is_in(folder)
}

struct Paths<'a> {
    found: &'a Found<'a>,
    stack: &'a Stack,
    draft: &'a mut Draft,
}

impl Paths<'_> {
    fn run(&mut self, command: String) {
        self.draft.push("steps", json!({"run": command}));
    }

    fn export(&mut self, name: &str, value: &str) {
        self.draft.keys.entry("env").or_insert(json!({}))[name] = value.into();
    }

    fn unset(&mut self, name: &str) {
        self.draft.keys.get_mut("env").and_then(Value::as_object_mut).map(|env| env.remove(name));
    }

    /// A toolkit that lived elsewhere is found at its old place too.
    fn homes(&mut self) {
        for toolkit in
            stack::toolkits(self.found.seen).into_iter().filter(|_| self.draft.aim == Aim::Faithful).collect::<Vec<_>>()
        {
            let is_usual = |home: &&str| pattern!(r"\A/usr(/local/cuda[-0-9.]*|/lib/.*)?/?\z").is_in(home);
            if let Some(home) = toolkit.home.as_deref().filter(|home| is_path(home) && !is_usual(home)) {
                let (home, series) = (home.trim_end_matches('/'), toolkit.version.series());
                self.run(format!("mkdir -p '{0}' && {{ ! rmdir '{0}' || ln -s {HOME}-{series} '{0}'; }}", home));
            }
        }
    }

    /// Which nvcc wins, if any. The rest of `PATH` names folders that the image does not have.
    fn nvcc(&mut self) {
        let Some(capture) = self.found.capture else { return };
        let toolkits = stack::toolkits(self.found.seen);
        let Some(first) = toolkits.first() else { return };
        let is_hidden = toolkits.iter().any(|it| it.has_nvcc) && capture.lines("nvcc").any(|line| line == "(no nvcc)");
        let linked = capture.field("alternatives", "/usr/local/cuda ->");
        let other = toolkits[1..].iter().find(|it| linked.is_some() && it.home.as_deref() == linked);
        match (self.draft.aim, other) {
            (Aim::Fixed, _) if is_hidden => {
                self.unset("PATH");
                self.draft.changed("nvcc is on PATH");
            }
            (Aim::Faithful, _) if is_hidden => self.export("PATH", PLAIN_PATH),
            (Aim::Faithful, Some(other)) => {
                self.export("PATH", &format!("{HOME}-{}/bin:$PATH", first.version.series()));
                self.run(format!("update-alternatives --set cuda {HOME}-{}", other.version.series()));
            }
            _ => {}
        }
        if self.draft.aim == Aim::Faithful && !self.found.seen.env.contains_key("CUDA_HOME") {
            self.draft.not_carried("that CUDA_HOME is unset: an image always has it, so `unset` it in the shell");
        }
    }

    fn links(&mut self) {
        let search = self.found.seen.env.get("LD_LIBRARY_PATH").map_or("", String::as_str);
        let has_stub = self.stack.toolkit().from != InstallMethod::Wheels && self.stack.toolkit().gcc.is_some();
        for library in self.found.capture.map(|capture| capture.libraries()).unwrap_or_default() {
            let Library { folder, name, .. } = library;
            let Some(command) = self.link(&library) else { continue };
            if !is_path(folder)
                || !pattern!(r"\Alib(cuda|cudart|cublas|cudnn|nccl|nvJitLink)\.so(\.[0-9]+)+\z").is_in(name)
            {
                self.draft.not_carried("a library whose path has unusual characters");
            } else if self.draft.aim == Aim::Fixed {
                let what = if library.is_stub { "is the link-time stub" } else { "was put there by hand" };
                self.draft.changed(format!("{folder}/{name} is left out: it {what}"));
            } else if library.is_stub && !has_stub {
                self.draft.not_carried(format!("{folder}/{name}, a stub that this toolkit does not come with"));
            } else {
                if name.starts_with("libcudnn.") {
                    self.keep_cudnn_apart();
                }
                self.run(format!("mkdir -p '{folder}' && {command}"));
                if !search.split(':').any(|entry| entry.trim_end_matches('/') == folder) && !is_packaged(folder) {
                    self.run(format!("echo '{folder}' >> /etc/ld.so.conf.d/00-imported.conf && ldconfig"));
                }
            }
        }
    }

    /// A link to cuDNN's own files would lead nowhere if a wheel of the same version stood in for them.
    fn keep_cudnn_apart(&mut self) {
        let Some(cudnn) = self.stack.cudnn.as_ref().filter(|cudnn| cudnn.file.is_none()) else { return };
        let wheel = self.found.seen.python_packages.get(&layers::cudnn_wheel(self.stack));
        if wheel.and_then(|wheel| CudnnVersion::leading(&wheel.version)).is_some_and(|it| cudnn.admits(&it)) {
            self.draft.set("cudnn", json!({"version": cudnn.wanted.to_string(), "from": cudnn.from.to_string()}));
        }
    }

    /// The command that puts a library where no package would. The caller checks its folder and name.
    fn link(&self, Library { folder, name, real, is_stub }: &Library) -> Option<String> {
        let (real_folder, real_name) = real.rsplit_once('/')?;
        if *is_stub {
            return Some(format!("ln -sf {HOME}/lib64/stubs/libcuda.so '{folder}/{name}'"));
        }
        // The driver's files are the host's, and wheels bring their own.
        if name.starts_with("libcuda.") || name.starts_with("libnvidia") || real.contains("-packages/") {
            return None;
        }
        if is_packaged(real_folder) {
            let is_by_hand = !is_packaged(folder) || !real_name.starts_with(name);
            return (is_by_hand && is_path(real)).then(|| format!("ln -sf '{real}' '{folder}/{name}'"));
        }
        // A cuDNN that was unpacked into a folder of its own: the image's copy of that version stands in.
        let cudnn = self.stack.cudnn.as_ref().filter(|it| real_name == format!("libcudnn.so.{}", it.version.cut(3)));
        let installed = match self.stack.toolkit().from {
            InstallMethod::Nvidia | InstallMethod::LocalDeb => {
                format!("/usr/lib/{}-linux-gnu", self.stack.arch.machine())
            }
            _ => "/usr/local/lib".into(),
        };
        cudnn.filter(|_| *folder != installed).map(|_| format!("ln -sf {installed}/libcudnn*.so.* '{folder}'"))
    }

    fn variable(&mut self, name: &str, value: &str) {
        let is_of_image = self.found.capture.is_some_and(|capture| capture.is_of_image());
        let is_compiler = || pattern!(r"\A(/usr/bin/)?(gcc|g\+\+|cc|c\+\+)(-[0-9]{1,2})?\z").is_in(value);
        let is_word = || pattern!(r"\A[A-Za-z0-9 ,.;:+_=-]{0,200}\z").is_in(value);
        let mut harms = true;
        let carried = match (name, value) {
            // What every image has of its own.
            ("PATH" | "VIRTUAL_ENV" | "CONDA_PREFIX", _) | ("CUDA_HOME", HOME) | ("NVIDIA_VISIBLE_DEVICES", "all") => {
                return;
            }
            ("LIBRARY_PATH", "/usr/local/cuda/lib64/stubs") | ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility") => {
                return;
            }
            ("CC" | "CXX" | "CUDAHOSTCXX", "/usr/local/cuda/bin/gcc" | "/usr/local/cuda/bin/g++") => return,
            // In a running container, they are the runtime's doing.
            ("NVIDIA_VISIBLE_DEVICES" | "NVIDIA_DRIVER_CAPABILITIES", _) if !is_of_image => return,
            ("CUDAARCHS" | "TORCH_CUDA_ARCH_LIST", _) if self.found.embedded.is_some_and(|it| it.sets_archs()) => {
                return;
            }
            ("LD_LIBRARY_PATH", _) if self.draft.aim == Aim::Fixed => return self.mend_library_path(value),
            ("LD_LIBRARY_PATH" | "LIBRARY_PATH" | "CPATH", _) => Some(self.folders(name, value)),
            ("CUDA_HOME" | "CUDA_PATH" | "CUDA_ROOT", _) => (value.is_empty() || is_path(value)).then(|| value.into()),
            ("CUDACXX", _) => (is_path(value) && value.ends_with("/bin/nvcc")).then(|| value.into()),
            ("CC" | "CXX" | "CUDAHOSTCXX" | "NVCC_CCBIN", _) => is_compiler().then(|| value.into()),
            // Other options can name a program for nvcc to run.
            ("NVCC_PREPEND_FLAGS" | "NVCC_APPEND_FLAGS", _) => {
                let options = pattern!(
                    r"\A( *--?(allow-unsupported-compiler|(arch|std)[ =][a-z0-9_+]+|ccbin[ =](/usr/bin/)?g(cc|\+\+)(-[0-9]{1,2})?))* *\z"
                );
                options.is_in(value).then(|| value.into())
            }
            // A UUID names a card of that machine alone.
            ("CUDA_VISIBLE_DEVICES", _) => {
                (is_word() && !value.contains("GPU-") && !value.contains("MIG-")).then(|| value.into())
            }
            (
                "CUDAARCHS" | "TORCH_CUDA_ARCH_LIST" | "CUDA_FORCE_PTX_JIT" | "CUDA_DISABLE_PTX_JIT" | "JAX_PLATFORMS",
                _,
            )
            | ("NVIDIA_VISIBLE_DEVICES" | "NVIDIA_DRIVER_CAPABILITIES", _) => is_word().then(|| value.into()),
            (
                "CUDA_DEVICE_ORDER"
                | "CUDA_MODULE_LOADING"
                | "CUDA_LAUNCH_BLOCKING"
                | "PYTORCH_CUDA_ALLOC_CONF"
                | "XLA_FLAGS",
                _,
            ) => {
                harms = false;
                is_word().then(|| value.into())
            }
            _ => None,
        };
        match carried {
            None => self.draft.not_carried(format!("the variable {name:.60}")),
            Some(value) if harms && self.draft.aim == Aim::Fixed => {
                self.unset(name);
                self.draft.changed(format!("{name}={value} is left out"));
            }
            Some(value) => {
                let compiler =
                    pattern!(r"\bg(?:cc|\+\+)-([0-9]{1,2})\b").value(&value).filter(|_| !name.ends_with("PATH"));
                let known = compiler.filter(|gcc| self.stack.os.gcc_available.iter().any(|it| it.to_string() == *gcc));
                known.into_iter().for_each(|gcc| self.draft.push("apt", format!("g++-{gcc}").into()));
                self.export(name, &value);
            }
        }
    }

    /// Leaves out CUDA's folders, and those in which the capture found one of CUDA's libraries.
    fn mend_library_path(&mut self, value: &str) {
        const NAME: &str = "LD_LIBRARY_PATH";
        let libraries = self.found.capture.map(|capture| capture.libraries()).unwrap_or_default();
        let does_harm = |folder: &&str| {
            let holds_library = libraries.iter().any(|library| library.folder == folder.trim_end_matches('/'));
            is_path(folder) && (holds_library || CudaFolder::of(folder).is_some())
        };
        let mut folders: Vec<_> = value.split(':').collect();
        for folder in folders.extract_if(.., |folder| does_harm(&*folder)) {
            self.draft.changed(format!("{folder} is left out of {NAME}"));
        }
        match self.folders(NAME, &folders.join(":")).as_str() {
            "" => self.unset(NAME),
            rest => self.export(NAME, rest),
        }
    }

    /// The same folders, with those of the Python environment moved to the image's.
    fn folders(&mut self, name: &str, value: &str) -> String {
        // A pasted `export` line names the variable's earlier value, which in the image is empty.
        let entries = value.split(':').filter(|entry| !entry.is_empty() && !entry.contains(name));
        let (kept, odd): (Vec<_>, Vec<_>) = entries.partition(|entry| is_path(entry));
        if !odd.is_empty() {
            self.draft.not_carried(format!("the entries of {name} that are not plain absolute paths"));
        }
        let moved = |entry: &&str| match (entry.split_once("-packages/"), &self.stack.python) {
            (Some((_, rest)), Some(python)) => {
                format!("/opt/venv/lib/python{}/site-packages/{rest}", python.version.series())
            }
            _ => entry.to_string(),
        };
        kept.iter().take(100).map(moved).collect::<Vec<_>>().join(":")
    }
}
