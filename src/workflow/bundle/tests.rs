use std::fs;
use std::io::Read;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::open::{Reader, Recipes};
use super::tree::{Entry, Kind, Tree};
use super::{HEAD, MANIFEST, own_files};
use crate::host::Terminal;
use crate::host::store::{Http, Store};
use crate::model::{Blob, ExitClass, Result};
use crate::plan::LocalFiles;
use crate::recipe::Step;

const FIXTURE: &[u8] = include_bytes!("../../../tests/fixtures/formats/bundle-1.tar");

type Members = Vec<(String, Vec<u8>)>;

fn store(folder: &Path) -> Store {
    Store::new(folder, Http::new(true), Terminal::new(true, false))
}

fn read(bytes: &[u8]) -> (Result<Recipes>, TempDir) {
    let folder = TempDir::new().unwrap();
    let reader = Reader { path: folder.path().join("bundle.tar"), store: store(folder.path()) };
    fs::write(&reader.path, bytes).unwrap();
    (reader.read(&folder.path().join("opened")).map(|(recipes, _)| recipes), folder)
}

#[track_caller]
fn refused(bytes: &[u8], words: &str) {
    let error = read(bytes).0.map(drop).unwrap_err();
    assert!(error.fault == ExitClass::Input && error.finding.message.contains(words), "{}", error.finding.message);
}

fn with_members(change: impl FnOnce(&mut Members)) -> Vec<u8> {
    let member = |entry: std::io::Result<tar::Entry<_>>| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    let mut members = tar::Archive::new(FIXTURE).entries().unwrap().map(member).collect();
    change(&mut members);
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        // The tar crate would not write a `..`.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        tar.append(&header, bytes.as_slice()).unwrap();
    }
    tar.into_inner().unwrap()
}

/// The fixture with another manifest, whose hash is right.
fn with_manifest(change: impl FnOnce(&mut Value)) -> Vec<u8> {
    with_members(|members| {
        let mut manifest = serde_json::from_slice(&members[1].1).unwrap();
        change(&mut manifest);
        let text = manifest.to_string().into_bytes();
        members[0] = (HEAD.into(), json!({"format": 1, "manifest": Blob::of(&text)}).to_string().into());
        members[1] = (MANIFEST.into(), text);
    })
}

fn with_recipe(old: &str, new: &str) -> Vec<u8> {
    with_manifest(|manifest| {
        let recipe = manifest["recipe"].as_str().unwrap();
        assert!(recipe.contains(old), "{recipe}");
        manifest["recipe"] = recipe.replace(old, new).into();
    })
}

#[tokio::test]
async fn a_bundle_of_format_1_opens_whole() {
    let (recipes, folder) = read(FIXTURE);
    let (mut recipe, lock) = recipes.unwrap().remove(0);
    crate::resolve::check_up_to_date(&lock, &recipe).await.unwrap();
    assert_eq!(recipe.name.reference().as_str(), "fixture:latest");
    assert_eq!(fs::read_to_string(&own_files(&mut recipe)[0]).unwrap(), "#!/bin/sh\n");
    let layer = lock.base.unwrap().layers[0].trim_start_matches("sha256:").parse().unwrap();
    assert!(store(folder.path()).path(&layer).is_file());

    let copies = recipe.steps.iter().map(|step| match step {
        Step::Copy { from, .. } => format!("{:?}", LocalFiles::gather(from, None).unwrap().entries),
        other => other.to_string(),
    });
    let folder = r#"[("", Folder), ("bin", Folder), ("bin/go", File { mode: 493 }), ("bin/notes", Link("../notes.txt")), ("empty", Folder), ("notes.txt", File { mode: 420 })]"#;
    assert_eq!(copies.collect::<Vec<_>>(), [folder, r#"[("notes.txt", File { mode: 420 })]"#]);
}

#[test]
fn damage_is_named() {
    refused(b"os: debian 12\n", "is not a bundle");
    refused(&with_members(|all| all[0].1 = br#"{"format": 2}"#.into()), "has format 2");
    refused(&with_members(|all| all[1].1.push(b' ')), "its manifest does not have its hash");
    refused(&with_members(|all| all.push(("../escape".into(), vec![]))), "stray `../escape`");
    refused(&with_members(|all| all.push(all[2].clone())), "stray `sha256/");
    for position in 2..6 {
        refused(&with_members(|all| all[position].1[0] ^= 1), "does not have its hash");
        refused(&with_members(|all| all[position].1.push(0)), "does not have its hash");
        refused(&with_members(|all| drop(all.remove(position))), "it lacks");
    }
    refused(&with_manifest(|it| it["base"]["layers"][0] = it["files"][0].clone()), "not the image that is locked");
    refused(&with_manifest(|it| it["base"] = Value::Null), "not the image that is locked");
}

#[test]
fn no_path_leads_out() {
    let with_entry = |entry: Value| with_manifest(|it| it["copies"][0]["entries"].as_array_mut().unwrap().push(entry));
    for path in ["../up", "/absolute", "bin/../../up", "", "."] {
        refused(&with_entry(json!({"path": path, "kind": "folder"})), "leads outside");
    }
    for target in ["/absolute", "../../up", "notes/../..", ""] {
        refused(&with_entry(json!({"path": "bin/link", "kind": "link", "target": target})), "leads outside");
    }
    refused(&with_entry(json!({"path": "bin", "kind": "link", "target": "empty"})), "have one path");
    refused(&with_recipe("steps:\n", "steps:\n- {copy: other, to: /other}\n"), "files that it does not hold");
    refused(&with_recipe("steps:\n", "extends: other.yaml\nsteps:\n"), "`extends` works only");
    refused(&with_recipe("steps:\n", "pip: [-r other.txt]\nsteps:\n"), "`pip` takes requirements");

    // Whatever paths the recipe has, it gets the bundle's files.
    let (recipes, folder) = read(&with_recipe("installers/cuda.run", "../../cuda.run"));
    assert!(own_files(&mut recipes.unwrap()[0].0)[0].starts_with(folder.path().join("opened/0/file-0")));
}

proptest! {
    #![proptest_config(crate::tests::seeded(256))]

    #[test]
    fn a_tree_that_is_accepted_stays_in_its_folder(
        entries in prop::collection::vec(("[ab](/[ab]){0,2}", prop::option::of(r"(\.\.|\.|a|b)(/(\.\.|a|b)){0,2}")), 1..4)
    ) {
        let entry = |(path, target): (_, Option<_>)| Entry { path, kind: target.map_or(Kind::Folder, |target| Kind::Link { target }) };
        let (tree, folder) = (Tree { is_folder: true, entries: entries.into_iter().map(entry).collect(), mode: None }, TempDir::new()?);
        let root = folder.path().canonicalize()?.join("root");
        if tree.check().is_ok() && tree.lay_out(&store(&root), &root).is_ok() {
            let mut ends = tree.entries.iter().flat_map(|entry| root.join(&entry.path).canonicalize());
            prop_assert!(ends.all(|end| end.starts_with(&root)));
        }
        prop_assert!(fs::read_dir(folder.path())?.count() <= 1);
    }

    #[test]
    fn a_bundle_that_is_cut_short_is_refused(length in 0..FIXTURE.len() - 1536) {
        prop_assert!(read(&FIXTURE[..length]).0.is_err_and(|error| error.fault == ExitClass::Input));
    }
}
