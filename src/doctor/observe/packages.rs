//! Lists from pip, conda and dpkg, and the versions of Python and its frameworks wherever they are stated.

use super::{Observed, PythonPackage, agreed_version};
use crate::model::facts::Framework;
use crate::model::pattern;
use crate::model::version::CudaVersion;

pub fn read(text: &str, observed: &mut Observed) {
    lists(text, observed);
    frameworks(text, observed);
    let stated = pattern!(
        r"(?i)\bpython(?: version)?(?: \(.*\))?<is>(?:python )?([23]\.\d+(?:\.\d+)?)",
        r"^python +([23]\.\d+\.\d+) +\w"
    );
    let collected = pattern!(r"^[ \t]*Python version: ([23]\.\d+(?:\.\d+)?)");
    observed.python = agreed_version(collected.values(text)).or_else(|| agreed_version(stated.values(text)));
}

fn lists(text: &str, observed: &mut Observed) {
    let pinned = pattern!(r"^(?:\[pip3?\] |\+ |- )?([A-Za-z][\w.-]*)(?:\[[\w,-]+\])?==(\d[\w.+!]*)$");
    let columns =
        pattern!(r"^(?:\[conda\] |\[pip3?\] )?([A-Za-z_][\w.-]*) +(\d+\.[\w.+!]*|\d{4,})(?: +(\S+))?(?: +\S+)?$");
    let exported = pattern!(r"^(?:- )?([a-z_][\w.-]*)=(\d[\w.+!]*)=(\w\S*)$");
    let deb =
        pattern!(r"^[ih]i +([a-z0-9][a-z0-9.+-]+)(?::\w+)? +(\d\S*)", r"^([a-z0-9.+-]+)/\S+ (\d\S*) \w+ \[installed");
    let heading = pattern!(r"^Package +Version|^# Name +Version|^# packages in|(pip3?|conda) (list|freeze)");
    // Two words and a number are a package only under a list's heading, or with a name that says so.
    let telling = pattern!(r"^(\[conda\]|\[pip|nvidia-\S+-cu\d|cudatoolkit|cudnn  )");
    let prefixes: Vec<_> = Framework::all().flat_map(|framework| framework.spec().report_prefixes).collect();
    let is_telling = |line: &str| telling.is_in(line) || prefixes.iter().any(|prefix| line.starts_with(*prefix));
    let mut in_list = false;
    for line in text.lines().map(str::trim) {
        if let Some([name, version]) = deb.groups(line).next().as_deref() {
            observed.debs.insert((*name).into(), (*version).into());
            continue;
        }
        let row = pinned.groups(line).next().or_else(|| exported.groups(line).next());
        let row = row.or_else(|| (in_list || is_telling(line)).then(|| columns.groups(line).next())?);
        match row.as_deref() {
            Some([name, version, rest @ ..]) => {
                let is_build = |it: &&&str| !it.contains(['/', '\\', '<']) && **it != "pypi_0";
                add(observed, name, version, rest.first().filter(is_build).copied());
            }
            _ => {
                let goes_on = line.is_empty() || line.starts_with(['-', '#']) && !line.starts_with("##");
                let odd_row = line.contains("  ") && !line.contains([':', '|']);
                in_list = heading.is_in(line) || (in_list && (goes_on || odd_row));
            }
        }
    }
    let asked = pattern!(
        r"^[ \t]*([A-Za-z][\w.-]*)(?:\[[\w, -]+\](?:[<>~!=]=?\d\S*)?|(?:[<>~!]=|[<>])\d\S*|==\d\S* ?;.*| @ \S+://\S+)$",
        r"^[ \t]*(?:-e )?git\+\S+#egg=([\w.-]+)"
    );
    observed.requirements.extend(asked.values(text).map(String::from));
    for shown in pattern!(r"^Name: (\S+)\n+Version: (\d\S*)").groups(text) {
        add(observed, shown[0], shown[1], None);
    }
    for installed in pattern!(r"^Successfully installed (.*)").values(text).flat_map(str::split_whitespace) {
        if let Some((name, version)) = installed.rsplit_once('-') {
            add(observed, name, version, None);
        }
    }
}

fn add(observed: &mut Observed, name: &str, version: &str, build: Option<&str>) {
    let name = name.to_lowercase().replace(['_', '.'], "-");
    // conda's name for it.
    let name = if name == "pytorch" { "torch".into() } else { name };
    let new = || PythonPackage { version: version.into(), conda_build: None };
    let package = observed.python_packages.entry(name).or_insert_with(new);
    if package.version == version && package.conda_build.is_none() {
        package.conda_build = build.map(String::from);
    }
}

fn frameworks(text: &str, observed: &mut Observed) {
    let torch = pattern!(
        r#"(?i)\b(?:py)?torch(?:[ _]version|\.__version__\)?)(?: \(GPU\?\))?<is>['"]?(\d+\.\d+[\w.+]*\w|\d\.\d)"#
    );
    let loose_torch = pattern!(r"(?i)(?:^|[ ,(])(?:py)?torch(?: *[:|] *| +|-)([012]\.\d+\.\d[\w.+]*\w|[012]\.\d+\.\d)");
    let tensorflow = pattern!(
        r#"(?i)\b(?:tensorflow|tf)(?:[ _]version|\.__version__\)?)(?: \(.*\))?<is>['"]?(?:tf ?|tensorflow )?v?([12]\.\d+(?:\.\d+)?)"#,
        r"(?i)\btensorflow(?:-gpu)?:? +v?([12]\.\d+(?:\.\d+)?)"
    );
    let jax = pattern!(r"(?i)\bjax(?: version)?: +(0\.\d+\.\d+)");
    for (name, stated) in [("torch", torch), ("tensorflow", tensorflow), ("jax", jax), ("torch", loose_torch)] {
        let Some(version) = stated.value(text) else { continue };
        add(observed, name, version, None);
        // What the running torch says of itself has the `+cu121` that pip's list leaves out.
        if let Some(package) = observed.python_packages.get_mut(name).filter(|_| std::ptr::eq(stated, torch)) {
            package.version = version.into();
        }
    }
    let built = pattern!(
        r"CUDA used to build PyTorch *: <version>",
        r"used to compile\s+PyTorch \(<version>\)",
        r#"torch\.version\.cuda\)?<is>['"]?<version>"#,
        r"Pytorch binaries were compiled with Cuda <version>",
        r"PyTorch has CUDA [Vv]ersion[= ]<version>"
    );
    observed.torch_cuda = built.value(text).and_then(CudaVersion::leading).map(|it| it.series()).or_else(|| {
        let torch = observed.python_packages.get("torch")?;
        let tags = format!("{} {}", torch.version, torch.conda_build.as_deref().unwrap_or_default());
        let tag = pattern!(r"(?:\+cu|cuda)(\d\d?)\.?(\d)(?:\b|_)").groups(&tags).next()?;
        tag.join(".").parse().ok()
    });
}
