//! The keys that each part of a recipe takes.

pub struct Keys {
    pub known: &'static [&'static str],
    /// Names for what cudabox does not do, each with what to do instead.
    pub reserved: &'static [(&'static str, &'static str)],
}

const fn only(known: &'static [&'static str]) -> Keys {
    Keys { known, reserved: &[] }
}

pub const TOP: Keys = Keys {
    known: &[
        "format",
        "extends",
        "name",
        "os",
        "arch",
        "base",
        "cuda",
        "cudnn",
        "nccl",
        "tensorrt",
        "gcc",
        "python",
        "frameworks",
        "targets",
        "archs",
        "apt",
        "apt-sources",
        "pip",
        "env",
        "steps",
        "stages",
        "image",
        "checks",
        "matrix",
    ],
    reserved: &[("conda", NO_CONDA), ("channels", NO_CONDA), ("dependencies", NO_CONDA)],
};

pub const NO_CONDA: &str = "cudabox installs no conda environment: write its Python as `python`, cudatoolkit as `cuda`, \
    pytorch under `frameworks`, other Python packages under `pip` and programs under `apt`";

pub const CUDA: Keys = only(&["version", "from", "file", "profile", "static", "compat", "tools"]);
/// cuDNN, or one of several toolkits.
pub const SOURCED: Keys = only(&["version", "from", "file"]);
pub const PYTHON: Keys = only(&["version", "from", "project", "extras", "constraints", "overrides"]);
pub const FRAMEWORK: Keys = only(&["version", "variant", "from"]);
pub const PIP: Keys = only(&["name", "index", "from", "build-isolation", "build-requires", "env"]);
pub const APT_SOURCE: Keys = only(&["url", "suite", "components", "key", "key-url"]);
pub const TARGET: Keys = only(&["gpu", "driver"]);
pub const STEP: Keys = only(&["run", "secrets", "copy", "from", "download", "executable", "to", "owner", "mode"]);
pub const IMAGE: Keys = only(&["workdir", "user", "entrypoint", "cmd", "expose", "labels", "healthcheck"]);
pub const HEALTHCHECK: Keys = only(&["run", "interval", "timeout", "start-period", "retries"]);
pub const CHECK: Keys = only(&["name", "run", "gpus", "timeout"]);

/// The keys whose items `extends` appends.
pub const LISTS: [&str; 10] =
    ["targets", "archs", "apt", "pip", "steps", "checks", "tools", "expose", "constraints", "overrides"];
