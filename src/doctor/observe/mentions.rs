//! Cards and versions as people name them in passing: `a 5070ti`, `cuda10.2`, `TF 1.14`. These are too unsure to be
//! facts, since a sentence may as well be about another machine, or about what a guide asks for.

use crate::model::facts::{Gpu, Sm};
use crate::model::version::{CudaVersion, CudnnVersion, DriverVersion, GccVersion, Kind, Version};
use crate::model::{Pattern, pattern};

/// Each list is in ascending order.
pub struct Mentions {
    pub cards: Vec<Sm>,
    /// What frameworks were built with: `cu118`, `cudatoolkit=10.2`.
    pub builds: Vec<CudaVersion>,
    /// Any other CUDA, but never nvidia-smi's.
    pub toolkits: Vec<CudaVersion>,
    pub cudnns: Vec<CudnnVersion>,
    pub drivers: Vec<DriverVersion>,
    pub gccs: Vec<GccVersion>,
    /// Major and minor.
    pub torch: Vec<[u32; 2]>,
    pub tensorflow: Vec<[u32; 2]>,
}

impl Mentions {
    pub fn read(text: &str) -> Self {
        /// People's own words come first or last, and the lines of a traceback are full of numbers.
        const LINES: usize = 1000;
        let lines: Vec<_> = text.lines().filter(|line| !line.contains(", line ")).collect();
        let (start, rest) = lines.split_at(lines.len().min(LINES));
        let text = &[start, &rest[rest.len().saturating_sub(LINES)..]].concat().join("\n");

        let tags = pattern!(r"(?:\b|_)cu(1[0-3]|[89])(\d)\b", r"(?i)(?:cudatoolkit|pytorch-cuda)[ =]+(\d\d?)\.(\d)");
        let builds = tags.groups(text).filter_map(|parts| parts.join(".").parse().ok());
        let toolkit = pattern!(
            r"Driver Version: [\d.]+ +CUDA Version: [\d.]+",
            r"(?i)\bcuda(?:[ -]?tool ?kit)?(?: ?/ ?cudnn)?(?:[ _]version)?(?:<is>|[ _-]?)(?:cuda ?)?v?((?:[7-9]|1[0-3])\.\d)",
            r"(?i)\bcuda(?: version)?(?: is|: |=)? ?v?([89]|1[0-3])\b"
        );
        let cudnn = pattern!(
            r"(?i)cuda ?/ ?cudnn(?: version)?<is>(?:cuda ?)?v?[\d.]+ ?[/,] ?(?:cudnn ?)?v?([5-9])\b",
            r"(?i)cuda ?/ ?cudnn",
            r"(?i)\bcudnn(?: version)?(?:<is>|[ _-]?)v?([5-9])\b"
        );
        let driver = pattern!(r"(?i)\bdrivers?(?: version)?(?:<is>|[ -]?)v?([3-6]\d\d(?:\.\d+)*)\b");
        let gcc = pattern!(r"(?i)(?:^|[ (,])(?:gcc|g\+\+)(?: version)?(?:<is>|[ -]?)v?([4-9]|1\d)\b");
        let torch = pattern!(r"(?i)\b(?:py)?torch(?: version)?(?: \(.*?\))?(?:<is>|[ -]?)v?([012])\.(\d+)");
        let tensorflow =
            pattern!(r"(?i)\b(?:tensorflow|tf)(?:[ _-]gpu)?(?: version)?(?: \(.*?\))?(?:<is>|[ -]?)v?([12])\.(\d+)");
        Self {
            cards: ascending(cards(text)),
            builds: ascending(builds),
            toolkits: versions(toolkit, text),
            cudnns: versions(cudnn, text),
            drivers: versions(driver, text),
            gccs: versions(gcc, text),
            torch: releases(torch, text),
            tensorflow: releases(tensorflow, text),
        }
    }
}

fn ascending<T: Ord>(values: impl Iterator<Item = T>) -> Vec<T> {
    Vec::from_iter(std::collections::BTreeSet::from_iter(values))
}

fn versions<K: Kind + Ord>(form: &Pattern, text: &str) -> Vec<Version<K>> {
    ascending(form.values(text).filter_map(Version::leading))
}

fn releases(form: &Pattern, text: &str) -> Vec<[u32; 2]> {
    ascending(form.groups(text).filter_map(|parts| Some([parts[0].parse().ok()?, parts[1].parse().ok()?])))
}

fn cards(text: &str) -> impl Iterator<Item = Sm> {
    const KEPLER: Sm = Sm(35);
    let geforce = pattern!(
        r"(?i)(?:[rg]tx|\bgt|geforce|nvidia)[ -]?([1-5]0[3-9x][0x]|16[356]0|[4-9][1-9]0)(?:\D|$)",
        r"(?i)(?:^|[^\w./:=-])([1-5]0[5-9]0|16[56]0|9[5-8]0|7[5-8]0) ?(?:ti|s|m)?(?:$|[^\w./:-]|[.:](?: |$))",
        r"(?i)\b([1-5]0)(?:xx|00|x0)?[ -]?(?:series|系)"
    );
    let named = pattern!(r"(?i)\b([vpahb]100|[hb]200|[pkm]40|k80|gb10|[ah]800|a[456]000|rtx pro 6000)\b");
    let family = pattern!(r"(?i)\b(fermi|kepler|maxwell|pascal|blackwell) (?:gpu|card|arch)", r"(?i)\b(blackwell)\b");
    let of_family = |name: &str| Some(Gpu::all().iter().find(|gpu| gpu.architecture.eq_ignore_ascii_case(name))?.sm);
    let distinct = |form: &Pattern| ascending(form.values(text)).into_iter();
    (distinct(geforce).filter_map(of_geforce))
        .chain(distinct(named).filter_map(|name| Some(Gpu::matching(name).first()?.sm)))
        .chain(pattern!(r"(?i)\b(?:tesla|quadro) k[1-8]\d").is_in(text).then_some(KEPLER))
        .chain(distinct(family).filter_map(of_family))
}

/// By its row in the tables, or else by its series, which is the start of its number.
fn of_geforce(number: &str) -> Option<Sm> {
    let is_geforce = |gpu: &&&Gpu| gpu.name.contains("GeForce");
    let series = if number.len() == 3 { &number[..1] } else { &number[..2] };
    let of_series = match series {
        "4" | "5" => 20,
        "6" | "7" => 30,
        "8" | "9" => 50,
        "10" => 61,
        "16" | "20" => 75,
        "30" => 86,
        "40" => 89,
        "50" => 120,
        _ => return None,
    };
    Some(Gpu::matching(number).iter().find(is_geforce).map_or(Sm(of_series), |gpu| gpu.sm))
}
