//! Lists the keys that each section of a recipe accepts.

/// The keys of one section.
pub struct SectionKeys {
    pub known: &'static [&'static str],
    /// Keys for features that cudabox does not have, each with advice on what to do instead.
    pub reserved: &'static [(&'static str, &'static str)],
}

const fn without_reserved(known: &'static [&'static str]) -> SectionKeys {
    SectionKeys {
        known,
        reserved: &[],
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
    reserved: &[
        ("conda", NO_CONDA),
        ("channels", NO_CONDA),
        ("dependencies", NO_CONDA),
    ],
};

/// The advice for a recipe that tries to use a conda environment.
pub const NO_CONDA: &str = "cudabox installs no conda environment: write its Python as \
    `python`, cudatoolkit as `cuda`, pytorch under `frameworks`, other Python \
 packages under `pip` and programs under `apt`";

pub const CUDA: SectionKeys = without_reserved(&[
    "version", "from", "file", "profile", "static", "compat", "tools",
]);
/// The keys of `cudnn`, and of one toolkit in a list of several.
pub const INSTALLABLE: SectionKeys = without_reserved(&["version", "from", "file"]);
pub const PYTHON: SectionKeys = without_reserved(&[
    "version",
    "from",
    "project",
    "extras",
    "constraints",
    "overrides",
]);
pub const FRAMEWORK: SectionKeys = without_reserved(&["version", "variant", "from"]);
pub const PIP: SectionKeys = without_reserved(&[
    "name",
    "index",
    "from",
    "build-isolation",
    "build-requires",
    "env",
]);
pub const APT_SOURCE: SectionKeys =
    without_reserved(&["url", "suite", "components", "key", "key-url"]);
pub const TARGET: SectionKeys = without_reserved(&["gpu", "driver"]);
pub const STEP: SectionKeys = without_reserved(&[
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
pub const IMAGE: SectionKeys = without_reserved(&[
    "workdir",
    "user",
    "entrypoint",
    "cmd",
    "expose",
    "labels",
    "healthcheck",
]);
pub const HEALTHCHECK: SectionKeys =
    without_reserved(&["run", "interval", "timeout", "start-period", "retries"]);
pub const CHECK: SectionKeys = without_reserved(&["name", "run", "gpus", "timeout"]);

/// The keys whose items `extends` appends instead of replacing.
pub const LISTS: [&str; 10] = [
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
];
