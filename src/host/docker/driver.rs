//! Finds the device nodes and libraries of this machine's NVIDIA driver, to mount them into a
//! container.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use tracing::debug;

use super::GpuSelection;
use crate::files::folder_entries;
use crate::model::LogIoError;

/// The nodes in `/dev` that are not tied to one GPU.
const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];
/// The name prefixes of the driver libraries for compute, debugging and video. Graphics would need
/// more than mounted files.
const LIBRARY_PREFIXES: [&str; 12] = [
    "libcuda.so",
    "libcudadebugger.so",
    "libnvcuvid.so",
    "libnvidia-allocator.so",
    "libnvidia-cfg.so",
    "libnvidia-encode.so",
    "libnvidia-gpucomp.so",
    "libnvidia-ml.so",
    "libnvidia-nvvm",
    "libnvidia-opencl.so",
    "libnvidia-ptxjitcompiler.so",
    "libnvidia-tileiras.so",
];

/// The parts of the driver that a container needs.
#[derive(Debug)]
pub(super) struct HostDriver {
    /// The paths of the device nodes.
    pub nodes: Vec<String>,
    /// The files to mount. Each key is a path in the container, and its value is the path on this
    /// machine.
    pub files: BTreeMap<String, PathBuf>,
}

impl HostDriver {
    /// Finds the driver for these GPUs. The error says what is missing.
    pub fn find(gpus: &GpuSelection) -> Result<Self, String> {
        let nodes = nodes(Path::new("/dev"), gpus)?;
        let module_version = fs::read_to_string("/sys/module/nvidia/version")
            .ok_if_exists("read the NVIDIA module's version")
            .unwrap_or_default();
        let mut files = libraries(&library_folders(), module_version.trim())?;
        let mut program_folders = folders_in_variable("PATH")
            .into_iter()
            .chain(["/usr/local/nvidia/bin".into()]);
        let nvidia_smi =
            program_folders.find_map(|folder| folder.join("nvidia-smi").canonicalize().ok());
        if let Some(nvidia_smi) = nvidia_smi {
            files.insert("/usr/bin/nvidia-smi".into(), nvidia_smi);
        }
        debug!(?nodes, files = files.len(), "found the NVIDIA driver");
        Ok(Self { nodes, files })
    }
}

fn folders_in_variable(variable: &str) -> Vec<PathBuf> {
    env::split_paths(&env::var_os(variable).unwrap_or_default()).collect()
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    folder_entries(folder).filter_map(|entry| entry.file_name().into_string().ok())
}

/// Returns the dynamic loader's default folders: that of Debian and Ubuntu, and that of Red Hat.
fn system_folders() -> [String; 2] {
    [
        format!("/usr/lib/{}-linux-gnu", env::consts::ARCH),
        "/usr/lib64".into(),
    ]
}

/// Returns the folders that may hold `libcuda.so.1`, in order of preference.
fn library_folders() -> Vec<PathBuf> {
    // The loader's cache ends in a table of NUL-terminated paths.
    let cache = fs::read("/etc/ld.so.cache")
        .ok_if_exists("read the loader's cache")
        .unwrap_or_default();
    let cached = cache
        .split(|byte| *byte == 0)
        .filter_map(|path| str::from_utf8(path).ok()?.strip_suffix("/libcuda.so.1"));
    let well_known = [
        "/usr/local/nvidia/lib64",
        "/home/kubernetes/bin/nvidia/lib64",
        "/run/opengl-driver/lib",
    ];
    // The default folders come first, because the cache also lists 32-bit libraries.
    let system = system_folders().map(PathBuf::from);
    system
        .into_iter()
        .chain(cached.chain(well_known).map(PathBuf::from))
        .chain(folders_in_variable("LD_LIBRARY_PATH"))
        .collect()
}

/// Returns the control nodes in `dev` and the nodes of the chosen GPUs.
fn nodes(dev: &Path, gpus: &GpuSelection) -> Result<Vec<String>, String> {
    // The number of `/dev/nvidia3` is 3.
    let mut device_numbers: Vec<u32> = names_in(dev)
        .filter_map(|name| name.strip_prefix("nvidia")?.parse().ok())
        .collect();
    device_numbers.sort_unstable();
    if device_numbers.is_empty() {
        return Err("this machine has no NVIDIA device in /dev".into());
    }
    // GPU 0 is the lowest node that exists, which may be `/dev/nvidia3`.
    let device_number_of = |id: &str| {
        let device_number = id
            .parse()
            .ok()
            .and_then(|index: usize| device_numbers.get(index).copied());
        device_number.ok_or_else(|| {
            format!(
                "there is no GPU {id}: this machine's are numbered 0 to {}",
                device_numbers.len() - 1
            )
        })
    };
    let chosen: Vec<u32> = match gpus {
        GpuSelection::All => device_numbers.clone(),
        GpuSelection::Count(count) => (0..*count)
            .map(|index| device_number_of(&index.to_string()))
            .collect::<Result<_, _>>()?,
        GpuSelection::Chosen(ids) => ids
            .iter()
            .map(|id| device_number_of(id))
            .collect::<Result<_, _>>()?,
    };
    let control = CONTROL_NODES
        .iter()
        .map(|name| dev.join(name))
        .filter(|node| node.exists());
    let all = control.chain(
        chosen
            .iter()
            .map(|device_number| dev.join(format!("nvidia{device_number}"))),
    );
    Ok(all.map(|node| node.display().to_string()).collect())
}

/// Returns the driver libraries to mount, keyed by their path in the container.
///
/// They come from the folder whose libcuda has the same version as the loaded kernel module. If no
/// version matches, the first libcuda that is not a stub or a compatibility library is used.
fn libraries(
    folders: &[PathBuf],
    module_version: &str,
) -> Result<BTreeMap<String, PathBuf>, String> {
    let is_driver = |file: &Path| {
        !file
            .iter()
            .any(|component| ["stubs", "compat"].iter().any(|other| component == *other))
    };
    let (folder, libcuda) = folders
        .iter()
        .filter_map(|folder| Some((folder, folder.join("libcuda.so.1").canonicalize().ok()?)))
        .filter(|(_, file)| is_driver(file))
        // `false` sorts first, so a file with the module's version is preferred.
        .min_by_key(|(_, file)| !file.ends_with(format!("libcuda.so.{module_version}")))
        .ok_or(
            "this machine has a GPU, but its libcuda.so.1 was not found: add its folder to \
                LD_LIBRARY_PATH",
        )?;
    let mut files = BTreeMap::new();
    // Debian keeps the libraries in a subfolder and links only some of them, so search both.
    for folder in libcuda.parent().into_iter().chain([folder.as_path()]) {
        for name in names_in(folder).filter(|name| {
            LIBRARY_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
        }) {
            if let Some(file) = folder
                .join(&name)
                .canonicalize()
                .ok()
                .filter(|file| is_driver(file))
            {
                files.extend(
                    system_folders().map(|container_folder| {
                        (format!("{container_folder}/{name}"), file.clone())
                    }),
                );
            }
        }
    }
    Ok(files)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn install(folder: &Path, version: &str) -> PathBuf {
        fs::create_dir_all(folder).unwrap();
        for name in ["libcuda", "libnvidia-ml", "libcudart"] {
            fs::write(folder.join(format!("{name}.so.{version}")), "").unwrap();
            std::os::unix::fs::symlink(
                format!("{name}.so.{version}"),
                folder.join(format!("{name}.so.1")),
            )
            .unwrap();
        }
        folder.canonicalize().unwrap()
    }

    #[test]
    fn the_libraries_are_those_of_the_loaded_module() {
        let root = tempfile::tempdir().unwrap();
        let folders = [
            ("stubs", "0"),
            ("compat", "590.1"),
            ("old", "535.1"),
            ("new", "580.1"),
        ]
        .map(|(name, version)| install(&root.path().join(name), version));
        let container_path = |name: &str| format!("/usr/lib64/{name}");

        let files = libraries(&folders, "580.1").unwrap();
        assert_eq!(
            files[&container_path("libcuda.so.1")],
            folders[3].join("libcuda.so.580.1")
        );
        assert!(files.contains_key(&container_path("libnvidia-ml.so.580.1")));
        assert!(!files.contains_key(&container_path("libcudart.so.1")));
        assert_eq!(
            libraries(&folders, "").unwrap()[&container_path("libcuda.so.1")],
            folders[2].join("libcuda.so.535.1")
        );
        assert!(libraries(&folders[..2], "").is_err());
    }

    #[test]
    fn a_gpu_index_is_a_position_among_the_existing_device_nodes() {
        let dev = tempfile::tempdir().unwrap();
        assert!(nodes(dev.path(), &GpuSelection::All).is_err());
        for name in ["nvidiactl", "nvidia-uvm", "nvidia10", "nvidia3"] {
            fs::write(dev.path().join(name), "").unwrap();
        }
        let names = |gpus: &str| {
            let result = nodes(dev.path(), &gpus.parse().unwrap());
            result.map(|nodes| {
                nodes
                    .join(" ")
                    .replace(&format!("{}/", dev.path().display()), "")
            })
        };
        assert_eq!(
            names("all").unwrap(),
            "nvidiactl nvidia-uvm nvidia3 nvidia10"
        );
        assert_eq!(names("1").unwrap(), "nvidiactl nvidia-uvm nvidia3");
        assert_eq!(names("device=1").unwrap(), "nvidiactl nvidia-uvm nvidia10");
        assert_eq!(
            names("3").unwrap_err(),
            "there is no GPU 2: this machine's are numbered 0 to 1"
        );
    }
}
