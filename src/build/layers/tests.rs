use std::io::{self, Write};

use tempfile::TempDir;

use super::deb::{DebInput, Placing};
use super::tree::Tree;
use super::wheel::{WheelGroup, launchers};
use crate::formats::deb::read_member;
use crate::formats::tar_entries::{self, Member};
use crate::host::Terminal;
use crate::host::store::{Http, Store};
use crate::model::Blob;

/// Each line is `kind mode size/written changed path`. A file whose name ends in `linked` has several names.
fn tree(lines: &[&str]) -> Tree {
    let record = |line: &&str| {
        let [kind, mode, written, changed, path] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let names = if path.ends_with("linked") { 2 } else { 1 };
        let written = written.replace('/', " ");
        format!("{kind} {mode} 0 0 {written} {changed} {names} 7\0\0{path}\0")
    };
    Tree::read(lines.iter().map(record).collect::<String>().as_bytes()).unwrap()
}

fn texts<'a>(names: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<&'a str> {
    names.into_iter().map(|name| str::from_utf8(name).unwrap()).collect()
}

#[test]
fn changes_are_told_from_two_listings() {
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
    assert_eq!(texts(&changes.written), ["etc/mode", "linked", "newly-linked", "was-folder"]);
    assert_eq!(texts(&changes.only_metadata), ["etc/mode", "linked"]);
    assert_eq!(texts(&changes.removed), ["etc/gone", "old"]);
    assert_eq!(texts(&changes.doubtful), ["etc/opened", "marked"]);
}

#[test]
fn only_scripts_among_entry_points_get_launchers() {
    let found =
        launchers("[plugins]\r\na = b:c\r\n\r\n[gui_scripts]\r\n# x\r\nshow=app.ui : Main.run [qt]\r\n").unwrap();
    let [(name, text)] = &found[..] else { panic!("{found:?}") };
    assert!(name == "show" && text.contains("from app.ui import Main\n") && text.contains("exit(Main.run())"));
    for odd in ["../a = b:c", "a = b", "a = os;evil:c", "= b:c", "/a = b:c"] {
        assert!(launchers(&format!("[console_scripts]\n{odd}")).is_err(), "{odd}");
    }
}

/// A deb of folders (which end in a slash) and files of zeros, all with this time.
fn deb(store: &Store, time: u64, paths: &[(&str, u64)]) -> Blob {
    let archive = |paths: &[(&str, u64)]| {
        let mut tar = Vec::new();
        for (path, size) in paths {
            let mut member =
                path.strip_suffix('/').map_or(Member::file(*path, *size, false), |it| Member::folder(it, 0o755));
            member.header.set_mtime(time);
            member.write(&mut tar, io::repeat(0)).unwrap();
        }
        tar_entries::end(&mut tar).map(|()| tar).unwrap()
    };
    let mut ar = ar::Builder::new(Vec::new());
    for (name, tar) in [("control.tar", archive(&[("./md5sums", 1)])), ("data.tar", archive(paths))] {
        ar.append(&ar::Header::new(name.into(), tar.len() as u64), &tar[..]).unwrap();
    }
    let mut writer = store.writer().unwrap();
    writer.write_all(&ar.into_inner().unwrap()).unwrap();
    writer.finish().unwrap()
}

fn order(blob: Blob) -> DebInput {
    DebInput { name: "big".parse().unwrap(), blob, placing: Some(Placing { keeps_static: false }) }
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
    let [one, other] = [1, 2].map(|time| order(deb(&store, time, &paths)).split(&store).unwrap());
    let payload = one.payload.unwrap();
    assert_eq!(payload.files, ["usr/lib/large", &long[2..]]);
    assert_eq!(payload.layer, other.payload.unwrap().layer);
    // If this must change, so must `LAYOUT`.
    assert_eq!(payload.layer.sha256.to_string(), "ca5086239cacbee0beeefdf8eb1e5c45751da2a997faef3ecc37aec3e7d2a9f5");

    let mut sizes = Vec::new();
    let mut note = |member: Member, _: &mut dyn io::Read| {
        sizes.push(member.size());
        Ok(())
    };
    let rest = store.open(&one.rest.unwrap(), "the rest").unwrap();
    read_member(rest, "data.tar", |tar| tar_entries::each(tar, &mut note)).unwrap();
    assert_eq!(sizes, [0, 0, 0, 0, 9, 0, 0, LARGE]);
}

#[test]
fn a_deb_with_a_path_out_of_the_image_or_a_whiteout_is_refused() {
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), Http::new(true), Terminal::default());
    for path in ["./usr/../../etc/passwd", "./etc/.wh.passwd"] {
        let error = order(deb(&store, 1, &[(path, 1)])).split(&store).err().unwrap();
        assert_eq!(error.finding.message, format!("cannot unpack big: it holds the forbidden path {path}"));
    }
    assert_eq!(store.root().join("unfinished").read_dir().unwrap().count(), 0);
}

#[test]
fn a_wheel_with_a_path_out_of_its_environment_is_refused() {
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), Http::new(true), Terminal::default());
    for path in ["../../../../etc/passwd", "a-1.data/scripts/../../../bin/sh", "a/.wh.pip"] {
        let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for name in ["a-1.dist-info/METADATA", "a-1.dist-info/WHEEL", "a-1.dist-info/RECORD", path] {
            zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        }
        let mut writer = store.writer().unwrap();
        writer.write_all(zip.finish().unwrap().get_ref()).unwrap();
        let Blob { size, sha256 } = writer.finish().unwrap();
        let locked = serde_json::json!({
            "name": "a", "version": "1", "layer": "pip", "file": "a-1-py3-none-any.whl", "size": size, "sha256": sha256
        });
        let order = WheelGroup::new(&[&serde_json::from_value(locked).unwrap()], &"3.12".parse().unwrap());
        let said = order.install(&store).err().unwrap().finding.message;
        assert_eq!(said, format!("cannot unpack a-1-py3-none-any.whl: it holds the forbidden path {path}"));
    }
}
