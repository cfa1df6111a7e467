//! Quotes, commands and new lines in each key and value of a recipe are refused, or stay text in its Dockerfile.

use serde_json::{Value, json};

use crate::check;
use crate::import::dockerfile::parse::{Keyword, parse, split};
use crate::import::dockerfile::words::{Reader, Variables, expand};
use crate::model::pattern;
use crate::plan::lock::Lock;
use crate::recipe::{Recipe, schema};

const MARK: &str = "planted";
const ODD: [&str; 8] =
    ["'planted", "\"planted", "$(planted)", "`planted`", ";planted", "\nRUN planted", "planted\\", "${planted}"];

const WHOLE: &str = r"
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
python: {version: 3.12, project: a, extras: [a], constraints: [a<2], overrides: [a<2]}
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
matrix: {nccl: [latest], exclude: []}
";

/// `value` with `odd` in one of its keys or texts, in every way, each with the keys that lead there.
fn planted(value: &Value, odd: &str) -> Vec<(String, Value)> {
    let within = |key: Value, inner: &Value| {
        let replace = |(path, new): (String, Value)| {
            let mut whole = value.clone();
            match key.as_str() {
                Some(name) => whole[name] = new,
                None => whole[key.as_u64().unwrap() as usize] = new,
            }
            (format!("/{}{path}", key.as_str().unwrap_or_default()), whole)
        };
        Vec::from_iter(planted(inner, odd).into_iter().map(replace))
    };
    match value {
        Value::Array(items) => items.iter().enumerate().flat_map(|(at, item)| within(json!(at), item)).collect(),
        Value::Object(entries) => {
            let renamed = entries.keys().map(|key| {
                let mut entries = entries.clone();
                let inner = entries.remove(key).unwrap();
                entries.insert(format!("{key}{odd}"), inner);
                (format!("/{key} as a key"), entries.into())
            });
            renamed.chain(entries.iter().flat_map(|(key, inner)| within(json!(key), inner))).collect()
        }
        _ => {
            let text = value.as_str().map_or(value.to_string(), String::from);
            let ways = [
                format!("{text}{odd}"),
                text.replacen("/a/", &format!("/a{odd}/"), 1),
                text.replacen("9'", &format!("9{odd}'"), 1),
            ];
            ways.into_iter().filter(|new| *new != text).map(|new| (String::new(), new.into())).collect()
        }
    }
}

/// Reads the Dockerfile as Docker and a shell would.
fn assert_is_text(dockerfile: &str, odd: &str, field: &str) {
    for instruction in parse(dockerfile).unwrap().instructions.iter().filter(|it| it.text.contains(MARK)) {
        let words = instruction
            .list()
            .unwrap_or_else(|| split(&instruction.text, '\\').into_iter().map(String::from).collect());
        let mut marked = words.iter().filter(|word| word.contains(MARK));
        let is_text = match instruction.keyword {
            // The one expansion that a recipe has.
            _ if odd == "${planted}" && field.contains("/env/") => true,
            Keyword::Run if field.ends_with("steps//run") => {
                words.join(" ").contains(odd) && !instruction.text.starts_with(MARK)
            }
            Keyword::Run => {
                let is_quoted = pattern!(r"\A([\w/.+=:~%@,-]|'[^']*'|\\')+[;)]?\z");
                words[0] != MARK && marked.all(|word| is_quoted.is_in(word))
            }
            Keyword::Cmd | Keyword::Entrypoint | Keyword::Healthcheck => {
                instruction.text.contains(&json!(format!("a{odd}")).to_string())
            }
            _ => marked
                .all(|word| expand(word, &Variables::new(), Reader::Docker('\\')).is_ok_and(|it| it.contains(odd))),
        };
        assert!(is_text, "{odd:?} in {field} gives {} {}", instruction.keyword, instruction.text);
    }
}

#[test]
fn odd_text_is_refused_or_stays_text_in_every_field() {
    let folder = tempfile::tempdir().unwrap();
    let write =
        |name: &str, text: &str| crate::files::write_atomically(&folder.path().join(name), text.as_bytes()).unwrap();
    write("base.yaml", "os: noble");
    write("a/requirements.txt", "tqdm");
    write("a/pyproject.toml", "[project]\nname = 'own'\noptional-dependencies = {a = []}");
    let rendered = |recipe: &Value| {
        let path = folder.path().join("r.yaml");
        std::fs::write(&path, recipe.to_string()).unwrap();
        let recipe = Recipe::load_all(&path, &[], &[])?.remove(0);
        super::dockerfile_of(&recipe, &check::check(&recipe).stack, None)
    };
    let whole: Value = serde_saphyr::from_str(WHOLE).unwrap();
    rendered(&whole).unwrap();
    let schema: Value = serde_json::from_str(&schema()).unwrap();
    let parts = schema["definitions"].as_object().unwrap().iter().filter(|(name, _)| *name != "frameworks");
    for keys in parts.map(|(_, part)| part).chain([&schema]).filter_map(|part| part["properties"].as_object()) {
        keys.keys().for_each(|key| assert!(WHOLE.contains(&format!("{key}:")), "this test lacks `{key}`"));
    }
    let mut reached = 0;
    for odd in ODD {
        for (field, recipe) in planted(&whole, odd) {
            let Ok(dockerfile) = rendered(&recipe) else { continue };
            reached += usize::from(dockerfile.contains(MARK));
            assert_is_text(&dockerfile, odd, &field);
        }
    }
    println!("{reached} reached the Dockerfile");
    assert!(reached > ODD.len(), "only {reached} reached the Dockerfile");
}

#[test]
fn the_same_holds_for_a_lock() {
    let (recipe, text) = super::locked();
    let whole: Value = toml::from_str(&text).unwrap();
    let mut taken = 0;
    for odd in ["'$(planted)", "\nRUN planted"] {
        for (field, lock) in planted(&whole, odd) {
            let Ok(lock) = serde_json::from_value::<Lock>(lock) else { continue };
            let Ok(dockerfile) = super::dockerfile_of(&recipe, &lock.verdict(&recipe).stack, Some(&lock)) else {
                continue;
            };
            taken += 1;
            assert_is_text(&dockerfile, odd, &field);
        }
    }
    assert!(taken > 0);
}
