mod applications;
mod composing;
mod keys;
mod matrix;
mod projects;
mod properties;
mod schema;
mod typing;

use std::fmt::Display;
use std::fs;

use tempfile::TempDir;

use super::*;

const LEAST: &str = "os: ubuntu 24.04\ncuda: 12.9\n";

/// The least recipe with more lines.
fn with(lines: &str) -> Result<Recipe> {
    Recipe::from_text("r.yaml", &format!("{LEAST}{lines}\n"))
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        crate::files::write_atomically(&folder.path().join(name), text.as_bytes()).unwrap();
    }
    folder
}

/// Loads the first of `files`.
fn load(files: &[(&str, &str)]) -> Result<Recipe> {
    Recipe::load(&folder(files).path().join(files[0].0), &[])
}

fn every_key() -> Recipe {
    Recipe::load(Path::new("tests/fixtures/formats/recipe-1.yaml"), &[]).unwrap()
}

fn texts(items: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

#[track_caller]
fn assert_refused(result: Result<Recipe>, words: &str) {
    let error = result.map(|recipe| meaning(&recipe)).unwrap_err();
    let said = format!("{}; {}", error.finding.message, error.finding.fix);
    assert!(said.contains(words), "no `{words}` in: {said}");
    assert_eq!(error.fault, crate::model::ExitClass::Input);
}

/// All that a recipe says, without where it says it.
fn meaning(recipe: &Recipe) -> String {
    fn or_none(value: Option<impl Display>) -> String {
        value.map_or("none".into(), |value| value.to_string())
    }
    let Recipe {
        name,
        os,
        arch,
        base,
        cuda: Cuda { toolkits, profile, keep_static, compat, tools },
        cudnn,
        nccl,
        gcc,
        python,
        frameworks,
        targets,
        archs,
        apt,
        pip,
        env,
        steps,
        checks,
        tensorrt,
        python_from_base,
        apt_sources,
        constraints,
        overrides,
        indexes,
        extensions,
        stages,
        image,
        notes: _,
        reading: _,
        is_locked: _,
        entry: _,
        as_is: _,
        tree: _,
    } = recipe;
    let file = |file: &Option<FileLocation>| or_none(file.as_ref().map(FileLocation::file_name));
    let mut lines = vec![format!("{} on {os} {arch}, base {base:?}", name.reference())];
    lines.extend(toolkits.iter().map(|it| format!("cuda {} from {}, file {}", it.version, it.from, file(&it.file))));
    lines.push(format!("{profile}, static {keep_static}, compat {compat}, tools {:?}", texts(tools)));
    lines.extend(
        cudnn.iter().map(|it| format!("cudnn {} from {}, file {}", it.version, or_none(it.from), file(&it.file))),
    );
    lines.push(format!(
        "nccl {}, gcc {}, python {}",
        or_none(nccl.as_ref()),
        or_none(gcc.as_ref()),
        or_none(python.as_ref())
    ));
    lines.extend(frameworks.iter().map(|(name, it)| format!("{name}{} {:?} {:?}", it.version, it.variant, it.extras)));
    lines.extend(
        targets.iter().map(|it| format!("{}, driver {}", or_none(it.gpu.as_ref()), or_none(it.driver.as_ref()))),
    );
    lines.push(format!("archs {:?}, apt {:?}, pip {:?}", texts(archs), texts(apt), texts(pip)));
    lines.extend(env.iter().map(|(name, value)| format!("{name} = {:?}", value.0)));
    lines.extend(steps.iter().map(|step| match step {
        Step::Run { script, secrets } => {
            format!("run {script:?}{}", texts(secrets).iter().map(|it| format!(" with {it}")).collect::<String>())
        }
        other => other.to_string(),
    }));
    lines.extend(tensorrt.iter().map(|version| format!("tensorrt {version}")));
    lines.extend(python_from_base.then(|| "python from base".into()));
    lines.extend(frameworks.iter().filter(|(_, it)| it.from_base).map(|(name, _)| format!("{name} from base")));
    lines.extend(apt_sources.iter().map(|it| format!("{}: {} by {}", it.name, it.line(), it.fingerprint)));
    lines.extend(constraints.iter().map(|it| format!("constraint {it}")));
    lines.extend(overrides.iter().map(|it| format!("override {it}")));
    lines.extend(indexes.iter().map(|(name, role)| format!("{name} from the index {role}")));
    lines.extend(extensions.iter().map(|it| {
        let env = texts(it.env.iter().map(|(name, value)| format!("{name}={value}")));
        format!("extension {it}, isolated {}, {env:?}, {:?}", it.is_isolated, texts(&it.build_requires))
    }));
    lines.extend((*image != ImageSettings::default()).then(|| format!("{image:?}")));
    lines.extend(stages.iter().map(|it| format!("stage {}: {}", it.name, meaning(&it.recipe).replace('\n', "\n  "))));
    lines.extend(checks.iter().map(|check| format!("{check:?}")));
    lines.join("\n")
}
