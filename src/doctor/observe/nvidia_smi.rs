//! The driver and its cards, from each layout of nvidia-smi and from the programs and people that quote it.

use std::collections::BTreeSet;

use super::{Observed, agreed_version};
use crate::model::facts::{Gpu, Sm};
use crate::model::pattern;

pub fn read(text: &str, observed: &mut Observed) {
    let rows = csv_rows(text);
    let reported = pattern!(
        r"(?:Driver|KMD|DRIVER|Nvidia driver) [Vv]ersion *: *(\d{3}\.\d+(?:\.\d+)?)",
        r"<(?:driver|kmd)_version>(\d{3}\.[\d.]+)<"
    );
    let stated = pattern!(
        r"(?i)\b(?:drivers?|NVIDIA-SMI)(?:[ _]version)?<is>v?(\d{3}\.\d+(?:\.\d+)?)",
        r"(?i)\bnvidia[ -]driver(?: version)?(?:<is>|-)([3-7]\d\d(?:\.\d+)*)\b",
        r"NVRM version:.*? (\d{3}\.\d+(?:\.\d+)?) ",
        r"NVML library version: <version>",
        r"modinfo .*nvidia.*\n\s*(?:version: +)?(\d{3}\.[\d.]+)$",
        r"kernel (?:reported )?version is: <version>"
    );
    let listed = rows.iter().filter_map(|row| row.driver);
    let reported: Vec<_> = reported.values(text).chain(listed).collect();
    observed.driver = if reported.is_empty() { agreed_version(stated.values(text)) } else { agreed_version(reported) };
    let level = pattern!(r"CUDA (?:UMD [Vv]|V)ersion *: *(\d\d?\.\d)\b", r"<cuda_version>(\d\d?\.\d)<");
    observed.driver_cuda = agreed_version(level.values(text));

    rows.iter().for_each(|row| add_card(observed, row.name, row.sm));
    cards(text, observed);
}

fn cards(text: &str, observed: &mut Observed) {
    let numbered = pattern!(
        r"\| +(\d+) +(\S.*?) +(?:On|Off|WDDM|TCC|MCDM) *\| +[0-9A-Fa-f]+:",
        r"\bGPU (\d+): ((?:NVIDIA|GeForce|Tesla|Quadro|TITAN|GRID|[A-Z]\d+)[\w .()-]*?)(?: \(UUID.*)?$"
    );
    let mut numbers = BTreeSet::new();
    for card in numbered.groups(text) {
        numbers.insert(card[0]);
        add_card(observed, card[1], None);
    }
    let is_whole = pattern!(r"(?i)\| (compute )?processes:|^GPU 0: .*UUID|^Nvidia driver version").is_in(text);
    let attached = pattern!(r"Attached GPUs +: (\d+)", r"<attached_gpus>(\d+)").value(text);
    observed.gpu_count =
        attached.and_then(|it| it.parse().ok()).or(Some(numbers.len()).filter(|it| is_whole && *it > 0));

    let with_capability = pattern!(
        r"^[ \t]*((?:NVIDIA|GeForce|Tesla|Quadro|[A-Z]\d+)[\w -]*) with CUDA capability (sm_\d+)",
        r"Found GPU\d+ (.+?) which is of (?:cuda|compute) capability (?:\(CC\) )?(\d+\.\d)",
        r"\b((?:NVIDIA|GeForce|Tesla|Quadro) [\w -]+?)(?: \(| with CUDA capability )(sm_\d+)",
        r"name: ([\w -]+), pci bus id: \S+ compute capability: (\d+\.\d)",
        r"Device \d+: ([\w -]+), compute capability (\d+\.\d)"
    );
    for card in with_capability.groups(text) {
        add_card(observed, card[0], card[1].parse().ok());
    }
    let printed = pattern!(r"Product Name +: (.+)", r"<product_name>(.+)<", r"^Device \d+: (NVIDIA [\w -]+)");
    printed.values(text).for_each(|name| add_card(observed, name, None));
    if observed.gpu_names.is_empty() {
        let spoken = pattern!(
            r"(?i)\b((?:GeForce |Quadro )?[RG]TX ?(?:PRO |A)?\d{3,4}(?: ?Ti)?(?: SUPER)?(?: Laptop GPU| Ada Generation)?)\b",
            r"\b((?:Tesla )?(?:[AHB][1-8]00|GH200|GB10|V100|P100|P40|K80|K40[cm]|M40|L40S?|A10G|A40|H20)(?:-(?:SXM|PCIE)[\w-]*)?)\b",
            r"\b(Tesla [A-Z]\d+\w?|TITAN (?:RTX|Xp|V)|Quadro [KMPT]\d+M?|(?:GeForce )?GT \d{3,4})\b",
            r"(?:GPU|NVIDIA):? (T4|L4|A10|A30)\b"
        );
        spoken.values(text).for_each(|name| add_card(observed, name, None));
    }
}

/// A capability that was printed outranks the tables'.
pub fn add_card(observed: &mut Observed, name: &str, sm: Option<Sm>) {
    /// More kinds than one machine has.
    const MOST: usize = 16;
    let name = name.trim().trim_start_matches("NVIDIA ");
    if observed.gpu_names.len() >= MOST || observed.gpus.len() >= MOST {
        return;
    }
    let stem = |name: &str| name.trim_end_matches(['.', ' ']).to_lowercase();
    let is_cut_from = |cut: &str, whole: &str| cut.ends_with("...") && stem(whole).starts_with(&stem(cut));
    if !observed.gpu_names.iter().any(|known| known.eq_ignore_ascii_case(name) || is_cut_from(name, known)) {
        observed.gpu_names.retain(|known| !is_cut_from(known, name));
        observed.gpu_names.push(name.into());
    }
    let mut like = Gpu::matching(name);
    if name.ends_with("...") {
        like = Gpu::all().iter().filter(|gpu| is_cut_from(name, gpu.short_name())).collect();
    }
    let listed = like.first().filter(|first| sm.map_or(like.iter().all(|it| it.sm == first.sm), |sm| sm == first.sm));
    let gpu = listed.map(|gpu| (*gpu).clone()).or(sm.map(Gpu::of_sm));
    observed.gpus.extend(gpu.filter(|gpu| !observed.gpus.contains(gpu)));
}

struct Row<'a> {
    name: &'a str,
    driver: Option<&'a str>,
    sm: Option<Sm>,
}

/// Of `--query-gpu`, whose columns are named by a heading or by the command.
fn csv_rows(text: &str) -> Vec<Row<'_>> {
    let heading = pattern!(r"--query-gpu=([\w.,]+)", r"^((?:[\w. \[\]%]+, )*(?:name|driver_version)(?:, .*)?)$");
    let (mut columns, mut rows) = (Vec::new(), Vec::new());
    for line in text.lines().filter(|line| line.contains(',')) {
        if let Some(names) = heading.value(line) {
            columns = names.split(',').map(|name| name.trim().trim_start_matches("gpu_")).collect();
            continue;
        }
        let cells: Vec<_> = line.split(',').map(str::trim).collect();
        let cell = |name| columns.iter().position(|it| *it == name).and_then(|at| cells.get(at).copied());
        let is_card = |name: &&str| pattern!(r"^(NVIDIA|GeForce|Tesla|Quadro|TITAN|GRID|[A-Z]\d+)\b").is_in(name);
        if let Some(name) = cell("name").filter(|_| cells.len() >= columns.len()).filter(is_card) {
            let driver = cell("kmd_version").or(cell("driver_version"));
            rows.push(Row { name, driver, sm: cell("compute_cap").and_then(|it| it.parse().ok()) });
        }
    }
    rows
}
