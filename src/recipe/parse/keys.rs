//! Lists the keys that each section of a recipe (an image's YAML description) accepts.

/// The keys of one section.
pub struct SectionKeys {
    pub known: &'static [&'static str],
    /// Keys for features that cudabox does not have, each with advice on what to do instead.
    pub unsupported: &'static [(&'static str, &'static str)],
}

const fn accepting(known: &'static [&'static str]) -> SectionKeys {
    SectionKeys {
        known,
        unsupported: &[],
    }
}

pub const TOP_LEVEL: SectionKeys = SectionKeys {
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
        "jit",
        "targets",
        "archs",
        "apt",
        "apt-sources",
        "conda",
        "pip",
        "env",
        "steps",
        "stages",
        "image",
        "checks",
        "waivers",
        "run",
        "tasks",
        "matrix",
    ],
    unsupported: &[
        ("channels", CONDA_FILE_HINT),
        ("dependencies", CONDA_FILE_HINT),
    ],
};

/// The advice for a conda environment file in a place that expects another kind of file.
pub const CONDA_FILE_HINT: &str = "name a conda environment in a recipe as \
    `conda: {file: environment.yml}`, or let `cudabox import` make a recipe of it";

pub const CONDA: SectionKeys = accepting(&[
    "packages",
    "channels",
    "channel-priority",
    "exclude-newer",
    "explicit",
    "file",
    "environment",
]);
pub const CUDA: SectionKeys = accepting(&[
    "version", "from", "file", "profile", "static", "compat", "tools",
]);
/// The keys of `cudnn`, and of one toolkit in a list of several.
pub const TOOLKIT_OR_CUDNN: SectionKeys = accepting(&["version", "from", "file"]);
pub const PYTHON: SectionKeys = accepting(&[
    "version",
    "from",
    "project",
    "extras",
    "groups",
    "install-project",
    "constraints",
    "overrides",
    "resolve",
    "install-last",
]);
pub const FRAMEWORK: SectionKeys = accepting(&["version", "variant", "from"]);
/// The keys of one item of `pip` that is written as a map.
pub const PIP: SectionKeys = accepting(&[
    "name",
    "path",
    "compiler",
    "index",
    "from",
    "wheels",
    "build-isolation",
    "build-requires",
    "env",
]);
pub const APT_SOURCE: SectionKeys = accepting(&["url", "suite", "components", "key", "key-url"]);
pub const TARGET: SectionKeys = accepting(&["gpu", "driver"]);
pub const STEP: SectionKeys = accepting(&[
    "run",
    "secrets",
    "copy",
    "from",
    "download",
    "executable",
    "to",
    "owner",
    "mode",
]);
pub const IMAGE: SectionKeys = accepting(&[
    "workdir",
    "user",
    "entrypoint",
    "cmd",
    "expose",
    "labels",
    "healthcheck",
]);
pub const HEALTHCHECK: SectionKeys =
    accepting(&["run", "interval", "timeout", "start-period", "retries"]);
pub const RUN: SectionKeys = accepting(&["groups", "ports", "volumes", "env"]);
pub const TASK: SectionKeys = accepting(&["run", "ports", "volumes", "env"]);
pub const CHECK: SectionKeys = accepting(&["name", "run", "gpus", "timeout"]);

/// The lists that are inherited through `extends`. A recipe's items are appended to its parent's.
pub const APPENDED_LISTS: [&str; 14] = [
    "packages",
    "channels",
    "targets",
    "archs",
    "apt",
    "pip",
    "steps",
    "checks",
    "tools",
    "expose",
    "constraints",
    "overrides",
    "ports",
    "volumes",
];
