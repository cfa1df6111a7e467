//! Tests that an image and its frameworks share one copy of cuDNN.

use tempfile::TempDir;

use crate::project::{Project, sh};
use crate::skip::lacks_docker;
use crate::{nvidia, python};

const LINKS: &str = "cp -sf /opt/venv/lib/python*/site-packages/nvidia/cudnn/";

/// Creates a project in which the package `app` stands in for a framework, and NVIDIA's repository
/// has cuDNN 9.10.2 and 9.14.0.
fn project() -> Project {
    let project =
        Project::with_stand_ins("cuda: {version: 12.9, profile: compiler}\ncudnn: 9\npip: [app]");
    nvidia::publish_all(&project.server);
    python::publish(
        &project.server,
        "simple",
        "app",
        "1.0",
        &["nvidia-cudnn-cu12"],
    );
    project
}

#[test]
fn the_cudnn_wheel_is_shared_where_the_recipe_allows_it_and_a_lock_keeps_its_choice() {
    let project = project();
    python::publish(
        &project.server,
        "simple",
        "nvidia-cudnn-cu12",
        "9.10.2.21",
        &[],
    );
    let cudnn_debs = || project.locked_packages("deb", "libcudnn9-cuda");

    let report = project.run("lock --json").exits(0).json();
    assert_eq!(report["stack"]["cudnn"], "9.10.2.21");
    assert_eq!(report["findings"][0]["cause"], "cudnn-shared");
    assert_eq!(cudnn_debs(), [""; 0]);
    let rendered = project
        .run("render")
        .exits(0)
        .says(&format!("{LINKS}include/*.h"))
        .text;
    // The links follow cuDNN's wheel, and are not made again when another package changes.
    let links = format!("{LINKS}lib/");
    let order = ["-r /tmp/pip-cuda.txt", &links, "-r /tmp/pip.txt"];
    assert!(
        order.map(|text| rendered.find(text).unwrap()).is_sorted(),
        "{rendered}"
    );
    assert!(!rendered.contains("libcudnn9"), "{rendered}");

    let lock_with = |arguments: &str| {
        let report = project
            .run(&format!("lock --json {arguments}"))
            .exits(0)
            .json();
        std::fs::rename(
            project.path(report["lock"].as_str().unwrap()),
            project.path("cudabox.yaml.lock"),
        )
        .unwrap();
    };
    // The recipe's version wins, and its deb stays locked when the recipe allows any version again.
    lock_with("--set cudnn=9.14");
    assert_eq!(cudnn_debs(), ["libcudnn9-cuda-12 9.14.0.64-1"]);
    assert!(!project.read("cudabox.yaml.lock").contains("cudnn-shared"));
    project.run("lock").exits(0).says("stays as it is locked");
    assert!(
        !project
            .run("render")
            .exits(0)
            .says("libcudnn9-cuda-12=9.14.0.64-1")
            .text
            .contains(LINKS)
    );
    project
        .run("lock --update")
        .exits(0)
        .says("| `libcudnn9-cuda-12` | deb | `9.14.0.64-1` |  |");

    for opt_out in ["cudnn.from=nvidia", "cuda.version=13.0", "pip="] {
        lock_with(&format!("--update --set {opt_out}"));
        assert_eq!(cudnn_debs().len(), 1, "{opt_out}");
    }
}

#[test]
fn programs_load_cudnn_and_its_sublibraries_from_the_wheel() {
    if lacks_docker() {
        return;
    }
    let project = project();
    let tree = TempDir::new().unwrap();
    // As in the real wheel, the library needs another library in the same folder.
    let libraries = r#"
        mkdir -p nvidia/cudnn/lib nvidia/cudnn/include && cd nvidia/cudnn && touch lib/__init__.py
        echo '#define CUDNN_MAJOR 9' > include/cudnn.h
        library() { name=$1; shift; cc -shared -fPIC -xc - -xnone -o lib/$name -Wl,-soname,$name "$@"; }
        echo 'int part(void) { return 91002; }' | library libcudnn_graph.so.9
        echo 'int part(void); int cudnnGetVersion(void) { return part(); }' |
            library libcudnn.so.9 lib/libcudnn_graph.so.9 '-Wl,-rpath,$ORIGIN'"#;
    sh(tree.path(), libraries);
    python::publish_with_files(
        &project.server,
        "simple",
        "nvidia-cudnn-cu12",
        "9.10.2.21",
        &[],
        &tree,
    );
    project.run("build --no-verify").exits(0);
    let program = r#"
        printf '#include <cudnn.h>\nint cudnnGetVersion(void);\nint main() { return cudnnGetVersion() / 10000 != CUDNN_MAJOR; }' |
            cc -xc - -o /tmp/a -lcudnn && /tmp/a && ls /usr/local/include /usr/local/lib | grep -e cudnn -e init"#;
    assert_eq!(
        project.run_in_image("", program),
        "cudnn.h\nlibcudnn.so\nlibcudnn.so.9\nlibcudnn_graph.so\nlibcudnn_graph.so.9\n"
    );
    // The stand-in's nvcc compiles nothing, so other checks fail.
    let report = project.run("verify --json").json();
    let check = report["images"][0]["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == "cudnn");
    assert!(
        check.unwrap()["detail"]
            .as_str()
            .unwrap()
            .contains("libcudnn.so.9 loads"),
        "{report:#}"
    );
}
