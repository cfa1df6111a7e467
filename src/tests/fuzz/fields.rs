//! Injects quotes, commands and line breaks into each key and value of a recipe and of a lock. Each
//! must either be rejected or remain inert text in the Dockerfile.

use serde_json::{Value, json};

use super::{dockerfile_of, sample_lock};
use crate::check;
use crate::files::write_atomically;
use crate::import::dockerfile::parse::{Keyword, parse, split_words};
use crate::import::dockerfile::words::{DockerfileVariables, ExpansionMode, expand};
use crate::model::pattern;
use crate::plan::lock::Lock;
use crate::recipe::{Recipe, schema};

/// The word that every payload contains, by which it is found in the Dockerfile.
const MARKER: &str = "planted";
const PAYLOADS: [&str; 8] = [
    "'planted",
    "\"planted",
    "$(planted)",
    "`planted`",
    ";planted",
    "\nRUN planted",
    "planted\\",
    "${planted}",
];

/// A recipe that uses every key but `conda`.
const FULL_RECIPE: &str = r"
format: 1
extends: base.yaml
name: team/a:1
os: noble
arch: amd64
base: ubuntu:24.04
cuda:
  version: [12.9, {version: 12.6.3, from: runfile, file: 'https://example.com/a/cuda.run'}]
  from: nvidia
  profile: devel
  static: true
  compat: true
  tools: [nsys]
cudnn: {version: 9.11, from: redist, file: 'https://example.com/a/cudnn.tar.xz'}
nccl: latest
tensorrt: 10
gcc: 13
python: {version: 3.12, project: a, extras: [a], groups: [a], install-project: true, constraints: [a<2], overrides: [a<2], resolve: loose, install-last: [b]}
frameworks: {torch: {version: 2.9, variant: cu126}}
targets: [{gpu: L4, driver: 580.95.05}]
archs: [8.9]
apt: [git=1.0]
apt-sources:
  a: {url: 'https://example.com/a', suite: a, components: [a], key: 6084F3CF814B57C1CF12EFD515CF4D18AF4F7421, key-url: 'https://example.com/a/key'}
pip:
  - b[a]>=1; python_version > '3.9'
  - -r a/requirements.txt
  - c @ git+https://example.com/a.git@a#subdirectory=a
  - d @ https://example.com/a/d.tar.gz
  - {name: e, from: source, index: a, build-isolation: false, build-requires: [a], env: {A: a}}
  - {name: g, wheels: 'https://example.com/a/wheels.html'}
  - {name: f, path: a/f, compiler: gcc}
jit: true
env: {A: a}
stages: {a: {env: {B: a}, steps: [{run: a}]}}
steps:
  - {download: 'https://example.com/a/a', to: /a/a, owner: a, executable: true}
  - {copy: a, to: /a, mode: '600'}
  - {copy: /a, from: a, to: /a}
  - {copy: /a, from: 'a:1', to: /a}
  - {run: a, secrets: [a]}
image:
  workdir: /a
  user: a
  entrypoint: [a]
  cmd: [a]
  expose: [80]
  labels: {a: a}
  healthcheck: {run: [a], interval: 1, timeout: 1, start-period: 1, retries: 1}
checks: [{name: a, run: a, gpus: 1, timeout: 1}]
waivers: {a: a}
run: {groups: [a], ports: [80], volumes: ['./a:/a'], env: {A: a}}
tasks: {a: {run: a}}
matrix: {nccl: [latest], exclude: []}
";

const CONDA_RECIPE: &str = r"
os: noble
cuda: 12.9
conda:
  packages: [a=1=a, 'a::c']
  channels: [a, 'https://example.com/a/a']
  channel-priority: strict
  exclude-newer: 2024-06-01
  explicit: [a/linux-64/d-1-0.conda]
  file: a/pixi.toml
  environment: default
";

/// Returns every variant of `value` that has `payload` in one key or scalar, each with the path of
/// that field.
fn inject(value: &Value, payload: &str) -> Vec<(String, Value)> {
    let inject_into_child = |key: Value, inner: &Value| {
        let replace = |(path, new): (String, Value)| {
            let mut whole = value.clone();
            match key.as_str() {
                Some(name) => whole[name] = new,
                None => whole[key.as_u64().unwrap() as usize] = new,
            }
            (
                format!("/{}{path}", key.as_str().unwrap_or_default()),
                whole,
            )
        };
        Vec::from_iter(inject(inner, payload).into_iter().map(replace))
    };
    match value {
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(index, item)| inject_into_child(json!(index), item))
            .collect(),
        Value::Object(entries) => {
            let renamed = entries.keys().map(|key| {
                let mut entries = entries.clone();
                let inner = entries.remove(key).unwrap();
                entries.insert(format!("{key}{payload}"), inner);
                (format!("/{key} as a key"), entries.into())
            });
            renamed
                .chain(
                    entries
                        .iter()
                        .flat_map(|(key, inner)| inject_into_child(json!(key), inner)),
                )
                .collect()
        }
        _ => {
            let text = value.as_str().map_or(value.to_string(), String::from);
            let variants = [
                format!("{text}{payload}"),
                text.replacen("/a/", &format!("/a{payload}/"), 1),
                text.replacen("9'", &format!("9{payload}'"), 1),
            ];
            variants
                .into_iter()
                .filter(|new| *new != text)
                .map(|new| (String::new(), new.into()))
                .collect()
        }
    }
}

/// Parses the Dockerfile as Docker and a shell would, and asserts that `payload` is only data.
fn assert_is_inert(dockerfile: &str, payload: &str, field: &str) {
    for instruction in parse(dockerfile)
        .unwrap()
        .instructions
        .iter()
        .filter(|instruction| instruction.text.contains(MARKER))
    {
        let words = instruction.list().unwrap_or_else(|| {
            split_words(&instruction.text, '\\')
                .into_iter()
                .map(String::from)
                .collect()
        });
        let mut marked = words.iter().filter(|word| word.contains(MARKER));
        let is_inert = match instruction.keyword {
            // Recipes deliberately expand `${NAME}` in the values of `env`.
            _ if payload == "${planted}" && field.contains("/env/") => true,
            Keyword::Run if field.ends_with("steps//run") => {
                words.join(" ").contains(payload) && !instruction.text.starts_with(MARKER)
            }
            Keyword::Run => {
                let is_quoted = pattern!(r"\A([\w/.+=:~%@,-]|'[^']*'|\\')+[;)]?\z");
                words[0] != MARKER && marked.all(|word| is_quoted.is_match(word))
            }
            // A channel's address is percent-encoded.
            Keyword::Arg if field.starts_with("/conda/") => {
                marked.all(|word| pattern!(r"\A[\w/.=:%-]+\z").is_match(word))
            }
            Keyword::Cmd | Keyword::Entrypoint | Keyword::Healthcheck => instruction
                .text
                .contains(&json!(format!("a{payload}")).to_string()),
            _ => marked.all(|word| {
                expand(
                    word,
                    &DockerfileVariables::new(),
                    ExpansionMode::Docker('\\'),
                )
                .is_ok_and(|expanded| expanded.contains(payload))
            }),
        };
        assert!(
            is_inert,
            "{payload:?} in {field} gives {} {}",
            instruction.keyword, instruction.text
        );
    }
}

#[test]
fn injected_text_in_a_recipe_is_rejected_or_inert() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        write_atomically(&folder.path().join(name), text.as_bytes()).unwrap()
    };
    write("base.yaml", "os: noble");
    write("a/requirements.txt", "tqdm");
    write(
        "a/pyproject.toml",
        "[project]\nname = 'own'\noptional-dependencies = {a = []}\n[dependency-groups]\na = []",
    );
    write("a/f/setup.py", "setup(name='f')");
    let render = |recipe: &Value| {
        let path = folder.path().join("r.yaml");
        std::fs::write(&path, recipe.to_string()).unwrap();
        let recipe = Recipe::load_all(&path, &[], &[])?.remove(0);
        dockerfile_of(&recipe, &check::check(&recipe).stack, None)
    };
    write(
        "a/pixi.toml",
        "[workspace]\nchannels = ['a']\nplatforms = ['linux-64']",
    );
    let recipes = [FULL_RECIPE, CONDA_RECIPE];
    let wholes = recipes.map(|text| serde_saphyr::from_str::<Value>(text).unwrap());
    for whole in &wholes {
        render(whole).unwrap();
    }

    // The recipe must use every key of the schema, so that new keys are tested too.
    let schema: Value = serde_json::from_str(&schema()).unwrap();
    let definitions = schema["definitions"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(name, _)| *name != "frameworks");
    for keys in definitions
        .map(|(_, definition)| definition)
        .chain([&schema])
        .filter_map(|definition| definition["properties"].as_object())
    {
        for key in keys.keys() {
            assert!(
                recipes.concat().contains(&format!("{key}:")),
                "the recipes lack the key `{key}`"
            );
        }
    }

    let mut reached = 0;
    for payload in PAYLOADS {
        for (field, recipe) in wholes.iter().flat_map(|whole| inject(whole, payload)) {
            let Ok(dockerfile) = render(&recipe) else {
                continue;
            };
            reached += usize::from(dockerfile.contains(MARKER));
            assert_is_inert(&dockerfile, payload, &field);
        }
    }
    println!("{reached} reached the Dockerfile");
    assert!(
        reached > PAYLOADS.len(),
        "only {reached} reached the Dockerfile"
    );
}

#[test]
fn injected_text_in_a_lock_is_rejected_or_inert() {
    let (recipe, text) = sample_lock();
    let whole: Value = toml::from_str(&text).unwrap();
    let mut accepted = 0;
    for payload in ["'$(planted)", "\nRUN planted"] {
        for (field, lock) in inject(&whole, payload) {
            let Ok(lock) = serde_json::from_value::<Lock>(lock) else {
                continue;
            };
            let Ok(dockerfile) = dockerfile_of(&recipe, &lock.verdict(&recipe).stack, Some(&lock))
            else {
                continue;
            };
            accepted += 1;
            assert_is_inert(&dockerfile, payload, &field);
        }
    }
    assert!(accepted > 0);
}
