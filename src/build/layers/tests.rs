//! Tests the comparison of file listings, and the unpacking of debs and wheels.

use std::io::{self, Write};

use tempfile::TempDir;

use super::deb::{DebInput, SplitOptions};
use super::entry_points::launchers;
use super::tree::FileTree;
use super::wheel::WheelGroup;
use crate::formats::deb::read_member;
use crate::formats::tar_entries::{self, TarEntry};
use crate::host::Terminal;
use crate::host::store::{Http, Store};
use crate::model::Blob;

/// Builds a listing from lines of the form `type mode size/mtime ctime path`. A file whose name
/// ends in `linked` has two hard links.
fn tree(lines: &[&str]) -> FileTree {
    let record = |line: &&str| {
        let [kind, mode, written, changed, path] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let link_count = if path.ends_with("linked") { 2 } else { 1 };
        let written = written.replace('/', " ");
        format!("{kind} {mode} 0 0 {written} {changed} {link_count} 7\0\0{path}\0")
    };
    FileTree::read(lines.iter().map(record).collect::<String>().as_bytes()).unwrap()
}

fn texts<'a>(names: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<&'a str> {
    names
        .into_iter()
        .map(|name| str::from_utf8(name).unwrap())
        .collect()
}

#[test]
fn changes_are_found_by_comparing_two_listings() {
    let before = tree(&[
        "d 755 0/1 1 etc",
        "f 644 5/1 1 etc/same",
        "f 644 5/1 1 etc/opened",
        "f 644 5/1 1 etc/mode",
        "f 644 5/1 1 etc/gone",
        "f 644 5/1 1 linked",
        "d 755 0/1 1 marked",
        "d 755 0/1 1 old",
        "f 644 5/1 1 old/file",
        "d 755 0/1 1 was-folder",
        "f 644 5/1 1 was-folder/file",
    ]);
    let after = tree(&[
        "d 755 0/2 2 etc",
        "f 644 5/1 1 etc/same",
        "f 644 5/1 2 etc/opened",
        "f 600 5/1 2 etc/mode",
        "s 755 0/2 2 etc/socket",
        "f 644 5/1 2 linked",
        "d 755 0/1 2 marked",
        "f 644 5/1 2 newly-linked",
        "f 644 5/2 2 was-folder",
    ]);
    let changes = after.changes_since(&before);
    assert_eq!(
        texts(&changes.written),
        ["etc/mode", "linked", "newly-linked", "was-folder"]
    );
    assert_eq!(texts(&changes.only_metadata), ["etc/mode", "linked"]);
    assert_eq!(texts(&changes.removed), ["etc/gone", "old"]);
    assert_eq!(texts(&changes.unconfirmed), ["etc/opened", "marked"]);
}

#[test]
fn only_scripts_among_entry_points_get_launchers() {
    let scripts = launchers(
        "[plugins]\r\na = b:c\r\n\r\n[gui_scripts]\r\n# x\r\nshow=app.ui : Main.run [qt]\r\n",
        "/opt/venv",
    )
    .unwrap();
    let [(name, text)] = &scripts[..] else {
        panic!("{scripts:?}")
    };
    assert!(
        name == "show"
            && text.contains("from app.ui import Main\n")
            && text.contains("exit(Main.run())")
    );
    for invalid in ["../a = b:c", "a = b", "a = os;evil:c", "= b:c", "/a = b:c"] {
        assert!(
            launchers(&format!("[console_scripts]\n{invalid}"), "/opt/venv").is_err(),
            "{invalid}"
        );
    }
}

/// Stores a deb of folders (whose paths end in a slash) and zero-filled files, all with this mtime.
fn deb(store: &Store, time: u64, paths: &[(&str, u64)]) -> Blob {
    let archive = |paths: &[(&str, u64)]| {
        let mut tar = Vec::new();
        for (path, size) in paths {
            let mut entry = path
                .strip_suffix('/')
                .map_or(TarEntry::file(*path, *size, false), |folder| {
                    TarEntry::folder(folder, 0o755)
                });
            entry.header.set_mtime(time);
            entry.write(&mut tar, io::repeat(0)).unwrap();
        }
        tar_entries::write_end(&mut tar).unwrap();
        tar
    };
    let mut ar = ar::Builder::new(Vec::new());
    for (name, tar) in [
        ("control.tar", archive(&[("./md5sums", 1)])),
        ("data.tar", archive(paths)),
    ] {
        ar.append(&ar::Header::new(name.into(), tar.len() as u64), &tar[..])
            .unwrap();
    }
    let mut writer = store.writer().unwrap();
    writer.write_all(&ar.into_inner().unwrap()).unwrap();
    writer.finish().unwrap()
}

fn deb_input(blob: Blob) -> DebInput {
    DebInput {
        name: "big".parse().unwrap(),
        blob,
        split: Some(SplitOptions::new(blob.size, false)),
    }
}

#[test]
fn a_deb_is_split_into_the_same_bytes_in_every_release() {
    const LARGE: u64 = 300_000;
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), Http::new(true), Terminal::default());
    let long = format!("./usr/lib/{}", "n".repeat(120));
    let paths = [
        ("./usr/", 0),
        ("./usr/lib/", 0),
        ("./usr/lib/large", LARGE),
        (&long, LARGE),
        ("./usr/lib/small", 9),
        ("./usr/lib/x/libcublas_static.a", LARGE),
        ("./lib/", 0),
        ("./lib/large", LARGE),
    ];
    let [first, second] = [1, 2].map(|time| {
        deb_input(deb(&store, time, &paths))
            .unpack(&store, &drop)
            .unwrap()
    });
    let payload = first.payload.unwrap();
    assert_eq!(payload.files, ["usr/lib/large", &long[2..]]);
    assert_eq!(payload.layer, second.payload.unwrap().layer);
    // If this must change, so must `LAYOUT`.
    assert_eq!(
        payload.layer.sha256.to_string(),
        "ca5086239cacbee0beeefdf8eb1e5c45751da2a997faef3ecc37aec3e7d2a9f5"
    );

    let mut sizes = Vec::new();
    let mut record_size = |entry: TarEntry, _: &mut dyn io::Read| {
        sizes.push(entry.size());
        Ok(())
    };
    let stripped = store
        .open(&first.stripped_deb.unwrap(), "the stripped deb")
        .unwrap();
    read_member(stripped, "data.tar", |tar| {
        tar_entries::for_each_entry(tar, &mut record_size)
    })
    .unwrap();
    assert_eq!(sizes, [0, 0, 0, 0, 9, 0, 0, LARGE]);
}

#[test]
fn a_deb_with_a_path_out_of_the_image_or_a_whiteout_is_refused() {
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), Http::new(true), Terminal::default());
    for path in ["./usr/../../etc/passwd", "./etc/.wh.passwd"] {
        let error = deb_input(deb(&store, 1, &[(path, 1)]))
            .unpack(&store, &drop)
            .err()
            .unwrap();
        assert_eq!(
            error.finding.message,
            format!("cannot unpack big: it holds the forbidden path {path}")
        );
    }
    assert_eq!(
        store.root().join("unfinished").read_dir().unwrap().count(),
        0
    );
}

#[test]
fn a_wheel_with_a_path_out_of_its_environment_is_refused() {
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), Http::new(true), Terminal::default());
    for path in [
        "../../../../etc/passwd",
        "a-1.data/scripts/../../../bin/sh",
        "a/.wh.pip",
    ] {
        let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for name in [
            "a-1.dist-info/METADATA",
            "a-1.dist-info/WHEEL",
            "a-1.dist-info/RECORD",
            path,
        ] {
            zip.start_file(name, zip::write::SimpleFileOptions::default())
                .unwrap();
        }
        let mut writer = store.writer().unwrap();
        writer.write_all(zip.finish().unwrap().get_ref()).unwrap();
        let Blob { size, sha256 } = writer.finish().unwrap();
        let locked = serde_json::json!({
            "name": "a", "version": "1", "layer": "pip",
            "file": "a-1-py3-none-any.whl", "size": size, "sha256": sha256
        });
        let group = WheelGroup::new(
            &[&serde_json::from_value(locked).unwrap()],
            &"3.12".parse().unwrap(),
        );
        let message = group.install(&store).err().unwrap().finding.message;
        assert_eq!(
            message,
            format!("cannot unpack a-1-py3-none-any.whl: it holds the forbidden path {path}")
        );
    }
}
