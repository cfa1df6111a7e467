//! Evaluates PEP 508 environment markers, such as `; sys_platform == 'linux'`, for an image that
//! has not been built yet.
//!
//! The image's Python may be known exactly (3.12.4), only as a series (a major and minor version,
//! such as 3.12), or not at all.

use std::cell::OnceCell;

use pep508_rs::{ExtraName, MarkerEnvironment, MarkerEnvironmentBuilder, MarkerTree};

use crate::model::facts::Arch;
use crate::model::version::PythonVersion;

/// The limit on nested parentheses. The marker parser recurses once for each level.
const MAX_PARENTHESIS_DEPTH: i32 = 16;
/// The highest patch number that any Python series has reached.
const HIGHEST_PYTHON_PATCH: u32 = 25;

/// The properties of an image that markers can test.
pub struct MarkerContext {
    arch: Arch,
    python: Option<PythonVersion>,
    /// One marker environment for each Python release that the image could have.
    environments: OnceCell<Vec<MarkerEnvironment>>,
}

impl MarkerContext {
    /// Describes an image. `python` may be a full release, a series or unknown.
    pub fn new(arch: Arch, python: Option<&PythonVersion>) -> Self {
        // A bare `3` counts as unknown.
        let python = python.filter(|version| version.parts().len() > 1).cloned();
        Self {
            arch,
            python,
            environments: OnceCell::new(),
        }
    }

    /// Evaluates a marker with the given extras. Returns `None` if the result depends on a part of
    /// the Python version that is not known yet.
    pub fn evaluate(&self, marker: &MarkerTree, extras: &[ExtraName]) -> Option<bool> {
        if marker.is_true() {
            return Some(true);
        }
        let environments = self
            .environments
            .get_or_init(|| self.possible_environments());
        let first_result = marker.evaluate(&environments[0], extras);
        environments
            .iter()
            .all(|environment| marker.evaluate(environment, extras) == first_result)
            .then_some(first_result)
    }

    /// Returns whether the marker is true for at least one Python that the image could have.
    pub fn may_be_true(&self, marker: &MarkerTree, extras: &[ExtraName]) -> bool {
        self.evaluate(marker, extras) != Some(false)
    }

    /// Returns everything that is known about the image as one marker, such as
    /// `sys_platform == 'linux' and …`. Callers use the result to simplify other markers.
    pub fn as_marker(&self) -> MarkerTree {
        let mut marker = format!(
            "sys_platform == 'linux' and platform_system == 'Linux' and os_name == 'posix' \
             and platform_machine == '{}' \
             and implementation_name == 'cpython' and platform_python_implementation == 'CPython' \
             and python_version >= '3.8'",
            self.arch.uname()
        );
        if let Some(python) = &self.python {
            marker += &format!(" and python_version == '{}'", python.series());
        }
        marker
            .parse()
            .expect("the text built above is always a valid marker")
    }

    /// Returns an environment for each possible Python. An unknown Python may be 3.8 to 3.20.
    fn possible_environments(&self) -> Vec<MarkerEnvironment> {
        let minors = self
            .python
            .as_ref()
            .map_or(8..=20, |python| python.minor()..=python.minor());
        let patch = self
            .python
            .as_ref()
            .and_then(|python| python.parts().get(2));
        let patches = patch.map_or(0..=HIGHEST_PYTHON_PATCH, |patch| *patch..=*patch);
        minors
            .flat_map(|minor| {
                patches
                    .clone()
                    .map(move |patch| self.environment_for(minor, patch))
            })
            .collect()
    }

    fn environment_for(&self, minor: u32, patch: u32) -> MarkerEnvironment {
        let version = format!("3.{minor}.{patch}");
        let values = MarkerEnvironmentBuilder {
            implementation_name: "cpython",
            implementation_version: &version,
            os_name: "posix",
            platform_machine: self.arch.uname(),
            platform_python_implementation: "CPython",
            platform_system: "Linux",
            // These describe the host's kernel. uv also leaves them empty when it resolves for an
            // image.
            platform_release: "",
            platform_version: "",
            python_full_version: &version,
            python_version: &format!("3.{minor}"),
            sys_platform: "linux",
        };
        values
            .try_into()
            .expect("numbers joined by dots are always a valid version")
    }
}

/// Parses a marker from an untrusted file. Returns `None` if it is invalid or nested too deeply.
pub fn parse(text: &str) -> Option<MarkerTree> {
    let mut depths = text.bytes().scan(0, |depth, byte| {
        *depth += i32::from(byte == b'(') - i32::from(byte == b')');
        Some(*depth)
    });
    if depths.any(|depth| depth > MAX_PARENTHESIS_DEPTH) {
        None
    } else {
        text.parse().ok()
    }
}
