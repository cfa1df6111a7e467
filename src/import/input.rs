//! Detects what kind of file was given to `cudabox import`. A known format that cannot be converted
//! is refused, so that the file is not mistaken for a bug report.
//!
//! A capture is the output of cudabox's script that describes a machine or an image.

use std::path::Path;

use super::dockerfile;
use crate::model::{Error, Result, pattern};
use crate::recipe::NO_CONDA_HINT;

/// The kinds of file that `import` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportFormat {
    Dockerfile,
    /// A pip requirements file.
    Requirements,
    /// A `pyproject.toml`.
    Project,
    /// A capture, or any pasted text such as a bug report.
    Report,
}

impl ImportFormat {
    /// Detects the format from the file's name and text.
    pub fn of(path: &Path, text: &str) -> Result<Self> {
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        // Skip comments, Markdown code fences and blank lines.
        let lines: Vec<_> = text
            .split(['\n', '\r'])
            .filter(|line| !pattern!(r"\A\s*(#|```|\z)").is_match(line))
            .collect();
        if dockerfile::is_dockerfile(path, text) {
            return Ok(Self::Dockerfile);
        }
        if name == "pyproject.toml" {
            return Ok(Self::Project);
        }
        if let Some((kind, fix)) = unsupported_format(&name, &lines) {
            let display_name = if name == "-" {
                "this".into()
            } else {
                path.display().to_string()
            };
            return Err(Error::input(
                format!("{display_name} is {kind}, which import does not read"),
                fix,
            ));
        }
        Ok(if is_requirements(path, &lines) {
            Self::Requirements
        } else {
            Self::Report
        })
    }
}

/// Recognises a format that `import` does not read. Returns its name and what to do instead.
fn unsupported_format(name: &str, lines: &[&str]) -> Option<(&'static str, &'static str)> {
    const CONVERT_BY_HAND: &str = "start from `cudabox init`, and write its packages \
                                   under `apt` and `pip`, and its commands as `steps`";
    let any_line_starts_with = |start: &str| lines.iter().any(|line| line.starts_with(start));
    // Matches a line of conda's `environment.yml`: indented, a list item, or a known key.
    let environment_line =
        pattern!(r"\A(\s|-|(name|channels|dependencies|variables|prefix|platforms):)");
    let is_conda_environment = any_line_starts_with("dependencies:")
        && lines.iter().all(|line| environment_line.is_match(line));
    // Matches a line of `conda list --export`, such as `numpy=2.0.1=py312_0`.
    let package_list_line = pattern!(r"\A\s*[\w.-]+=[\w.+!*]+=\S+\s*\z");
    let is_conda_package_list = any_line_starts_with("@EXPLICIT")
        || (!lines.is_empty() && lines.iter().all(|line| package_list_line.is_match(line)));
    if is_conda_environment
        || is_conda_package_list
        || ["pixi.toml", "pixi.lock", "conda-lock.yml"].contains(&name)
    {
        return Some(("a conda environment", NO_CONDA_HINT));
    }

    match name {
        "setup.py" | "setup.cfg" | "pipfile" | "pipfile.lock" => Some((
            "a Python project's build file",
            "write its requirements into a requirements.txt, and import that",
        )),
        "uv.lock" | "poetry.lock" | "pdm.lock" => {
            Some(("a project's lock", "import the pyproject.toml beside it"))
        }
        "cog.yaml" => Some(("a Cog configuration", CONVERT_BY_HAND)),
        _ if lines.first()?.to_lowercase().starts_with("bootstrap:") => {
            Some(("an Apptainer definition", CONVERT_BY_HAND))
        }
        _ => None,
    }
}

fn is_requirements(path: &Path, lines: &[&str]) -> bool {
    // Matches an option, a path, a URL, or a requirement such as `ruff` or `fsspec[s3]>=2024`.
    let pip_line = pattern!(
        r"\A\s*(--?[a-zA-Z]|\.\.?(/|\[|\s*\z)|git\+|https?://)",
        r"\A\s*[A-Za-z0-9][\w.-]*\s*(\[[^\]]*\])?\s*(\z|\(?[<>~!=]=|\(?[<>]|[;@#\\])"
    );
    let count = lines.iter().filter(|line| pip_line.is_match(line)).count();
    // For example `requirements-dev.txt`, `reqs.in` or `requirements/dev.txt`.
    let usual_name = pattern!(r"(?i)(requirements|\breqs)[^/\\]*([/\\][^/\\]*)?\.(txt|in|pip)\z");
    if usual_name.is_match(&path.to_string_lossy()) {
        // With such a file name, it is enough that most lines look like requirements.
        return count * 2 > lines.len();
    }
    // The output of `pip freeze` describes an existing setup, so it counts as a report.
    let is_pip_freeze_output = lines
        .iter()
        .all(|line| pattern!(r"\A\s*[\w.-]+==[\w.+!]+\s*\z").is_match(line));
    // Matches a name with a version, such as `numpy>=2`, or the name of a framework.
    let clearly_a_requirement =
        pattern!(r"\A\s*([\w.-]+(\[.*\])? *[<>~!=]=? *\d|(torch|tensorflow|jax)\b)");
    count == lines.len()
        && !is_pip_freeze_output
        && lines
            .iter()
            .any(|line| clearly_a_requirement.is_match(line))
}

#[cfg(test)]
mod tests {
    use super::ImportFormat::{self, Report, Requirements};

    #[test]
    fn requirements_are_distinguished_from_a_report() {
        for (name, text, expected) in [
            ("requirements.txt", "numpy==2.0\n", Requirements),
            (
                "requirements/Dev.TXT",
                "# tools\r\nruff\r\nmypy\r\nnot a requirement\r\n",
                Requirements,
            ),
            (
                "-",
                "torch\nfsspec[s3]==2024.10.0 \\\n  --hash=sha256:00\n-e .\n",
                Requirements,
            ),
            ("freeze.txt", "torch==2.5.1\nnumpy==2.0\n", Report),
            (
                "requirements.txt",
                "Package  Version\ntorch    2.5.1\n",
                Report,
            ),
            ("report.txt", "It fails with:\ntorch>=2.5\n", Report),
            (
                "report.txt",
                "My file is\ndependencies:\n  - pytorch=2.4\n",
                Report,
            ),
            ("report.txt", "hello\n", Report),
            ("report.txt", "", Report),
        ] {
            assert_eq!(
                ImportFormat::of(name.as_ref(), text).unwrap(),
                expected,
                "{text}"
            );
        }
    }
}
