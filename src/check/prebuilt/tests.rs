use proptest::prelude::*;

use super::*;
use crate::model::version::{GlibcVersion, PythonVersion};
use crate::tests::seeded;

const TAGS: &str = "cp311-cp311-linux_x86_64.whl";

fn wheel(path: &str) -> PrebuiltWheel {
    let file = if path.ends_with(".whl") {
        path.into()
    } else {
        format!("{path}-{TAGS}")
    };
    let address = RedactedUrl::from_trusted("https://wheels.test/").join(&file);
    PrebuiltWheel::parse(&address).expect(path)
}

fn target_with(torch: Option<ImageTorch>) -> WheelTarget {
    WheelTarget {
        platform: Platform {
            python: PythonVersion::new(&[3, 11]),
            arch: Arch::Amd64,
            glibc: GlibcVersion::new(&[2, 36]),
        },
        toolkit: Some(CudaVersion::new(&[12, 9, 1])),
        torch,
    }
}

fn target(torch: &str) -> WheelTarget {
    let version = torch.parse().unwrap();
    target_with(Some(ImageTorch::from_index(&version, None, Arch::Amd64)))
}

/// Returns the path of the best wheel, or the reason why there is none.
fn best(paths: &[&str], versions: &str, target: &WheelTarget) -> String {
    let wheels = Vec::from_iter(paths.iter().map(|path| wheel(path)));
    match fitting_wheels(&wheels, &versions.parse().unwrap(), None, target) {
        Ok(fitting) => fitting[0]
            .address
            .file_name()
            .replace(&format!("-{TAGS}"), ""),
        Err(no_fit) => no_fit.reason,
    }
}

#[test]
fn the_naming_schemes_of_real_projects_are_read() {
    for (path, expected) in [
        (
            "v2.8.3/flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE",
            "12 2.8 true",
        ),
        (
            "flash_attn-2.3.2+cu118torch2.1cxx11abiFALSE",
            "11.8 2.1 false",
        ),
        (
            "flash_attn-2.8.3+cu130torch2.9.0cxx11abiTRUE",
            "13.0 2.9 true",
        ),
        (
            "mamba_ssm-2.3.2.post1+cu13torch2.10cxx11abiTRUE",
            "13 2.10 true",
        ),
        (
            "causal_conv1d-1.6.0+cu11torch2.7cxx11abiTRUE",
            "11 2.7 true",
        ),
        ("v0.9.0/flash_attn-2.8.3+cu128torch2.10", "12.8 2.10 -"),
        (
            "torch-2.4.0+cu124/torch_scatter-2.1.2+pt24cu124",
            "12.4 2.4 -",
        ),
        ("torch_scatter-2.1.0+pt112cu113", "11.3 1.12 -"),
        ("torch_scatter-2.1.2+pt210cu128", "12.8 2.10 -"),
        ("torch-1.12.0+cu102/torch_scatter-2.0.9", "10.2 1.12 -"),
        ("gsplat-1.5.3+pt20cu118", "11.8 2.0 -"),
        ("natten-0.21.1+torch280cu128", "12.8 2.8 -"),
        ("natten-0.21.7+torch2130cu132", "13.2 2.13 -"),
        ("natten-0.17.1+torch210cu121", "12.1 2.1 -"),
        ("natten-0.17.1+torch200cu118", "11.8 2.0 -"),
        ("torch210-cxx11-cu128/ops-1.0", "12.8 2.10 -"),
        ("mmcv/dist/cu118/torch2.1.0/mmcv-2.1.0", "11.8 2.1 -"),
        ("py310_cu121_pyt230/pytorch3d-0.7.6", "12.1 2.3 -"),
        (
            "artifacts/f688c852/flash_attn-2.8.3.post1+cu.12.8.torch.2.9",
            "12.8 2.9 -",
        ),
        ("vllm-0.26.0+cu129", "12.9 - -"),
        ("cu121/torch2.1/ops-1.0+cu128torch2.9", "12.8 2.9 -"),
        ("crypt256/ops-1.0", "- - -"),
        ("natten-0.17.4+torch250cpu", "refused"),
        ("cu118/mmcv/dist/cpu/torch2.1.0/mmcv-2.1.0", "refused"),
        ("ops-1.0+rocm6.2torch2.8", "refused"),
        ("ops-1.0+cu12torch210", "refused"),
        ("ops-1.0+cu128torch2.9.0andhigher", "refused"),
        ("ops-1.0+cu128torch2.9.sm80", "refused"),
        ("ops-1.0+cu128torch2.9.dev20250601", "refused"),
        ("cu126-cu128/torch2.9/ops-1.0", "refused"),
    ] {
        let described = wheel(path).label.map_or("refused".into(), |label| {
            let fields = [
                label.cuda.map(|cuda| cuda.to_string()),
                label.torch.map(|[major, minor]| format!("{major}.{minor}")),
                label.cxx11_abi.map(|abi| abi.to_string()),
            ];
            fields.map(|field| field.unwrap_or("-".into())).join(" ")
        });
        assert_eq!(described, expected, "{path}");
    }
}

#[test]
fn the_newest_release_with_the_nearest_cuda_wins() {
    let wheels = [
        "a-2.0+cu126torch2.9",
        "a-2.0+cu128torch2.9",
        "a-2.0+cu129torch2.9",
        "a-1.0+cu128torch2.9",
        "a-2.1+cu128torch2.8",
        "a-3.0b1+cu128torch2.9",
    ];
    assert_eq!(best(&wheels, "", &target("2.9.1")), "a-2.0+cu128torch2.9");
    assert_eq!(
        best(&wheels, "", &target("2.9.1+cu126")),
        "a-2.0+cu126torch2.9"
    );
    assert_eq!(
        best(&wheels, "==1.0", &target("2.9.1")),
        "a-1.0+cu128torch2.9"
    );
    assert_eq!(
        best(&wheels, "<=2.0", &target("2.9.1")),
        "a-2.0+cu128torch2.9"
    );
    assert_eq!(
        best(&wheels, ">=3.0b1", &target("2.9.1")),
        "a-3.0b1+cu128torch2.9"
    );

    let wheels = wheels.map(wheel);
    let locked = "1.0".parse().unwrap();
    let fitting = fitting_wheels(
        &wheels,
        &VersionSpecifiers::empty(),
        Some(&locked),
        &target("2.9.1"),
    );
    assert_eq!(fitting.unwrap()[0].address, wheels[3].address);
}

#[test]
fn the_abi_follows_the_build_of_torch() {
    for (torch, series, abi) in [
        ("2.5.1", "2.5", "FALSE"),
        ("2.6.0", "2.6", "FALSE"),
        ("2.6.0+cu126", "2.6", "TRUE"),
        ("2.7.1", "2.7", "TRUE"),
    ] {
        let name = |abi| format!("a-1+cu12torch{series}cxx11abi{abi}");
        assert_eq!(
            best(&[&name("TRUE"), &name("FALSE")], "", &target(torch)),
            name(abi)
        );
    }
    // This wheel's CUDA would run, but it was built against the torch with the old ABI.
    assert!(!wheel("a-1+pt26cu124").fits(&target("2.6.0+cu126")));
    assert!(!wheel("a-1+cu12torch2.6").fits(&target("2.6.0")));
}

#[test]
fn a_torch_that_was_not_locked_counts_only_if_its_build_is_known() {
    let fits = |version: &str, variant, path| {
        let torch = ImageTorch::preinstalled(&version.parse().unwrap(), variant, Arch::Amd64);
        wheel(path).fits(&target_with(Some(torch)))
    };
    assert!(fits("2.5.1+cu124", None, "a-1+pt25cu124"));
    assert!(fits("2.8.0", Some("cu128"), "a-1+pt28cu128"));
    assert!(!fits("2.5.1", Some("cu124"), "a-1+pt25cu124"));
    assert!(!fits("2.8.0", None, "a-1+pt28cu128"));
    assert!(!fits(
        "2.8.0a0+5228986c39.nv25.6",
        Some("cu129"),
        "a-1+pt28cu128"
    ));
    assert!(!wheel("a-1+pt28cu128").fits(&target("2.8.0+cpu")));
}

#[test]
fn the_reason_names_what_the_nearest_wheels_lack() {
    let far = "a-1+cu12torch2.9cxx11abiTRUE-cp312-cp312-linux_x86_64.whl";
    for (paths, versions, expected) in [
        (&[][..], "", "lists no wheel"),
        (
            &[far],
            ">1.5",
            "are for 1, and none is a release that meets `>1.5`",
        ),
        (
            &[far],
            "",
            "none for Python 3.11 on amd64 with glibc 2.36, only for cp312-linux_x86_64",
        ),
        (&[far, "a-1"], "", "do not show"),
        (&["a-1-py3-none-any.whl"], "", "do not show"),
        (
            &[far, "a-1+pt210cu128", "a-1+pt28cu128"],
            "",
            "for torch 2.8 and 2.10, and the image has torch 2.9.1",
        ),
        (
            &["a-1+pt28cu128", "a-1+pt29cu130"],
            "",
            "for CUDA 13.0, and the image has torch 2.9.1 for CUDA 12.8",
        ),
        (&["a-1+cu12torch2.9cxx11abiFALSE"], "", "has the C++11 ABI"),
    ] {
        let reason = best(paths, versions, &target("2.9.1"));
        assert!(reason.contains(expected), "{reason}");
    }
}

#[test]
fn a_wheel_that_names_no_torch_must_fit_the_toolkit_and_pin_any_torch_that_it_needs() {
    let fits = |path| wheel(path).fits(&target_with(None));
    assert_eq!(
        ["a-1+cu128", "a-1+cu130", "a-1+cu118", "a-1+pt29cu128"].map(fits),
        [true, false, false, false]
    );
    let is_ruled_out = |path, line: &str| {
        let conflict = wheel(path).conflict_with(&line.parse().unwrap(), &target("2.9.1+cu128"));
        conflict.is_some()
    };
    assert!(is_ruled_out("a-1+cu128", "torch>=2"));
    assert!(!is_ruled_out("a-1+cu128", "torch==2.9.*"));
    assert!(!is_ruled_out("a-1+pt29cu128", "torch"));
    assert!(is_ruled_out("a-1+pt29cu128", "torch==2.9.0"));
}

/// Spells a wheel for one published build of torch, in one of the real schemes.
fn spell(scheme: usize, build: usize) -> String {
    let build = &Framework::Torch.builds()[build];
    let [major, minor] = build.series();
    let (variant, cuda) = (&build.variant, build.cuda.series());
    let abi = if has_new_abi(build) { "TRUE" } else { "FALSE" };
    match scheme {
        0 => format!("a-1+{variant}torch{major}.{minor}cxx11abi{abi}"),
        1 => format!("a-1+pt{major}{minor}{variant}"),
        2 => format!("a-1+torch{major}{minor}0{variant}"),
        3 => format!("a-1+cu.{cuda}.torch.{major}.{minor}"),
        _ => format!("{variant}/torch{major}.{minor}.0/a-1"),
    }
}

fn has_new_abi(build: &crate::model::facts::FrameworkBuild) -> bool {
    build.series() >= [2, 7] || build.to_string() == "torch 2.6.0+cu126"
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_wheel_fits_exactly_the_builds_of_torch_that_can_load_it(
        scheme in 0..5usize,
        built_for in 0..Framework::Torch.builds().len(),
        // Neighbours in the table are the builds that are easiest to confuse.
        distance in -4..5isize,
    ) {
        let builds = Framework::Torch.builds();
        let installed = &builds[built_for.saturating_add_signed(distance).min(builds.len() - 1)];
        let built = &builds[built_for];
        let can_load = built.series() == installed.series()
            && built.cuda.major() == installed.cuda.major()
            && built.cuda.minor() <= installed.cuda.minor()
            && has_new_abi(built) == has_new_abi(installed);
        let target = target(&format!("{}+{}", installed.version, installed.variant));
        let path = spell(scheme, built_for);
        prop_assert_eq!(wheel(&path).fits(&target), can_load, "{} on {}", path, installed);
    }

    #[test]
    fn a_label_with_an_unknown_word_never_fits(
        before in "(cu128|torch2\\.9|\\.){0,3}",
        word in "[h-o]{1,4}[0-9]{0,3}",
        after in "(cu128|torch2\\.9|cxx11abitrue){0,3}",
    ) {
        let address = RedactedUrl::from_trusted("https://wheels.test/cu128/torch2.9/")
            .join(&format!("a-1+{before}{word}{after}-{TAGS}"));
        let wheel = PrebuiltWheel::parse(&address);
        prop_assert!(!wheel.is_some_and(|wheel| wheel.fits(&target("2.9.1"))));
    }
}
