//! Reads package lists from pip, conda and dpkg, and the versions of Python and of frameworks
//! wherever they are stated.
//!
//! Each `read` function stores what it finds in an `ObservedSetup`, the description of a machine or
//! image.
//!
//! In a pattern, `<version>` captures a dotted version, and `<is>` matches what separates a name
//! from its value, such as `: `, `=` or ` is `.

use std::ptr;

use super::{ObservedSetup, PythonPackage, unanimous_version};
use crate::model::facts::Framework;
use crate::model::pattern;
use crate::model::version::CudaVersion;

pub fn read(text: &str, observed: &mut ObservedSetup) {
    read_package_lists(text, observed);
    read_pip_output(text, observed);
    read_frameworks(text, observed);
    read_torch_cuda(text, observed);

    // Matches `Python 3.12.3`, `python version: 3.12`, or Python's row in `conda list`.
    let stated = pattern!(
        r"(?i)\bpython(?: version)?(?: \(.*\))?<is>(?:python )?([23]\.\d+(?:\.\d+)?)",
        r"^python +([23]\.\d+\.\d+) +\w"
    );
    let collect_env_python = pattern!(r"^[ \t]*Python version: ([23]\.\d+(?:\.\d+)?)");
    observed.python = unanimous_version(collect_env_python.values(text))
        .or_else(|| unanimous_version(stated.values(text)));
}

/// Reads the package lists of pip, conda, dpkg and apt.
fn read_package_lists(text: &str, observed: &mut ObservedSetup) {
    // Matches `torch==2.9.1`, also after `[pip3] `, `+ ` or `- `.
    let pip_freeze_row =
        pattern!(r"^(?:\[pip3?\] |\+ |- )?([A-Za-z][\w.-]*)(?:\[[\w,-]+\])?==(\d[\w.+!]*)$");
    // Matches `torch   2.9.1`, and captures a third column such as conda's build string.
    let table_row = pattern!(
        r"^(?:\[conda\] |\[pip3?\] )?([A-Za-z_][\w.-]*) +(\d+\.[\w.+!]*|\d{4,})(?: +(\S+))?(?: +\S+)?$"
    );
    // Matches `- numpy=1.26.4=py312h2809609_0`.
    let conda_export_row = pattern!(r"^(?:- )?([a-z_][\w.-]*)=(\d[\w.+!]*)=(\w\S*)$");
    // Matches `ii  libcudnn8  8.9.7` from `dpkg -l`, or a row of `apt list --installed`.
    let deb_row = pattern!(
        r"^[ih]i +([a-z0-9][a-z0-9.+-]+)(?::\w+)? +(\d\S*)",
        r"^([a-z0-9.+-]+)/\S+ (\d\S*) \w+ \[installed"
    );
    let heading =
        pattern!(r"^Package +Version|^# Name +Version|^# packages in|(pip3?|conda) (list|freeze)");
    // A name followed by a version counts as a package only under a list's heading, or if the name
    // is a well-known package.
    let known_prefix = pattern!(r"^(\[conda\]|\[pip|nvidia-\S+-cu\d|cudatoolkit|cudnn  )");
    // `report_prefixes` are the starts of the package names that belong to a framework.
    let prefixes: Vec<_> = Framework::all()
        .flat_map(|framework| framework.spec().report_prefixes)
        .collect();
    let is_known_package = |line: &str| {
        known_prefix.is_match(line) || prefixes.iter().any(|prefix| line.starts_with(*prefix))
    };

    let mut is_under_list_heading = false;
    for line in text.lines().map(str::trim) {
        if let Some([name, version]) = deb_row.groups(line).next().as_deref() {
            observed.debs.insert((*name).into(), (*version).into());
            continue;
        }
        let mut row = pip_freeze_row
            .groups(line)
            .next()
            .or_else(|| conda_export_row.groups(line).next());
        if row.is_none() && (is_under_list_heading || is_known_package(line)) {
            row = table_row.groups(line).next();
        }
        match row.as_deref() {
            Some([name, version, rest @ ..]) => {
                // The third column may instead be a path or a placeholder in angle brackets. conda
                // prints `pypi_0` for a package that pip installed.
                let is_conda_build =
                    |cell: &&&str| !cell.contains(['/', '\\', '<']) && **cell != "pypi_0";
                add_package(
                    observed,
                    name,
                    version,
                    rest.first().filter(is_conda_build).copied(),
                );
            }
            _ => {
                let continues_list =
                    line.is_empty() || line.starts_with(['-', '#']) && !line.starts_with("##");
                let is_unparsed_row = line.contains("  ") && !line.contains([':', '|']);
                is_under_list_heading = heading.is_match(line)
                    || (is_under_list_heading && (continues_list || is_unparsed_row));
            }
        }
    }
}

/// Reads requirement lines, and the output of `pip show` and `pip install`.
fn read_pip_output(text: &str, observed: &mut ObservedSetup) {
    // Captures the name from a requirement that is not a plain pin, such as `flax>=0.9`,
    // `fsspec[s3]` or `git+URL#egg=name`.
    let requirement = pattern!(
        r"^[ \t]*([A-Za-z][\w.-]*)(?:\[[\w, -]+\](?:[<>~!=]=?\d\S*)?|(?:[<>~!]=|[<>])\d\S*|==\d\S* ?;.*| @ \S+://\S+)$",
        r"^[ \t]*(?:-e )?git\+\S+#egg=([\w.-]+)"
    );
    observed
        .requirements
        .extend(requirement.values(text).map(String::from));
    for fields in pattern!(r"^Name: (\S+)\n+Version: (\d\S*)").groups(text) {
        add_package(observed, fields[0], fields[1], None);
    }
    for installed in pattern!(r"^Successfully installed (.*)")
        .values(text)
        .flat_map(str::split_whitespace)
    {
        if let Some((name, version)) = installed.rsplit_once('-') {
            add_package(observed, name, version, None);
        }
    }
}

/// Records a Python package. If it appears several times, the first version is kept.
fn add_package(observed: &mut ObservedSetup, name: &str, version: &str, build: Option<&str>) {
    let name = name.to_lowercase().replace(['_', '.'], "-");
    // conda calls the package `pytorch`.
    let name = if name == "pytorch" {
        "torch".into()
    } else {
        name
    };
    let new = || PythonPackage {
        version: version.into(),
        conda_build: None,
    };
    let package = observed.python_packages.entry(name).or_insert_with(new);
    if package.version == version && package.conda_build.is_none() {
        package.conda_build = build.map(String::from);
    }
}

/// Reads the versions of torch, TensorFlow and jax from anywhere in the text.
fn read_frameworks(text: &str, observed: &mut ObservedSetup) {
    // Matches `PyTorch version: 2.9.1+cu128`, or `torch.__version__` followed by its value.
    let torch = pattern!(
        r#"(?i)\b(?:py)?torch(?:[ _]version|\.__version__\)?)(?: \(GPU\?\))?<is>['"]?(\d+\.\d+[\w.+]*\w|\d\.\d)"#
    );
    // Matches a three-part version without the word "version", such as `torch 2.9.1`.
    let loose_torch = pattern!(
        r"(?i)(?:^|[ ,(])(?:py)?torch(?: *[:|] *| +|-)([012]\.\d+\.\d[\w.+]*\w|[012]\.\d+\.\d)"
    );
    // Matches `TensorFlow version: 2.15` or `tensorflow-gpu 1.14`.
    let tensorflow = pattern!(
        r#"(?i)\b(?:tensorflow|tf)(?:[ _]version|\.__version__\)?)(?: \(.*\))?<is>['"]?(?:tf ?|tensorflow )?v?([12]\.\d+(?:\.\d+)?)"#,
        r"(?i)\btensorflow(?:-gpu)?:? +v?([12]\.\d+(?:\.\d+)?)"
    );
    let jax = pattern!(r"(?i)\bjax(?: version)?: +(0\.\d+\.\d+)");
    for (name, stated) in [
        ("torch", torch),
        ("tensorflow", tensorflow),
        ("jax", jax),
        ("torch", loose_torch),
    ] {
        let Some(version) = stated.value(text) else {
            continue;
        };
        add_package(observed, name, version, None);
        // The version that torch itself prints includes the `+cu121` that pip's list omits.
        if ptr::eq(stated, torch)
            && let Some(package) = observed.python_packages.get_mut(name)
        {
            package.version = version.into();
        }
    }
}

/// Reads the CUDA version that torch was built with, from its own output or from its version tag.
fn read_torch_cuda(text: &str, observed: &mut ObservedSetup) {
    let built_with = pattern!(
        r"CUDA used to build PyTorch *: <version>",
        r"used to compile\s+PyTorch \(<version>\)",
        r#"torch\.version\.cuda\)?<is>['"]?<version>"#,
        r"Pytorch binaries were compiled with Cuda <version>",
        r"PyTorch has CUDA [Vv]ersion[= ]<version>"
    );
    observed.torch_cuda = built_with
        .value(text)
        .and_then(CudaVersion::parse_prefix)
        .map(|cuda| cuda.series())
        .or_else(|| {
            let torch = observed.python_packages.get("torch")?;
            let tags = format!(
                "{} {}",
                torch.version,
                torch.conda_build.as_deref().unwrap_or_default()
            );
            // Captures 12 and 1 from `+cu121`, or from a conda build such as `py3.10_cuda12.1_0`.
            let tag = pattern!(r"(?:\+cu|cuda)(\d\d?)\.?(\d)(?:\b|_)")
                .groups(&tags)
                .next()?;
            tag.join(".").parse().ok()
        });
}
