//! Tests the tables that `list` prints.

use insta::assert_snapshot;
use serde_json::json;

use crate::Folder;

#[test]
fn tables_are_narrowed_by_their_flags() {
    let run = |line: &str| {
        format!(
            "=== {line}\n{}\n",
            Folder::new().transcript(&line.split(' ').collect::<Vec<_>>())
        )
    };
    let lines = [
        "list cuda --gpu V100 --os noble",
        "list cuda --gpu RTX5090 --driver 570.86.10",
        "list cudnn 9.10 --cuda 11",
        "list gpus rtx 4090",
        "list gpus volta --cuda 13",
        "list torch 2.9 --gpu B200 --driver 575",
        "list tensorflow --python 3.8",
        "list jax 0.7 --cuda 13",
        "list os --cuda 11.8",
        "list os --python 3.12",
        "list cuda --gpu H1000",
        "list cuda --driver new",
    ];
    assert_snapshot!(lines.map(run).concat());
}

#[test]
fn rows_are_json_with_null_for_unknown() {
    let expected = json!([{
        "version": "2.6.0", "variant": "cu118", "index": "pytorch", "cuda": "11.8",
        "oldest-python": "3.9", "newest-python": "3.13", "kernels": null, "ptx": null,
    }]);
    assert_eq!(
        Folder::new().json(&["list", "torch", "2.6", "--cuda", "11"])["rows"],
        expected
    );
}
