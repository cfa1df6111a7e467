//! Finds `apt` packages that would install an NVIDIA driver into the image. Install guides often
//! list them, but a container must use its host's driver.

use crate::model::{Cause, Finding, Span, installs_driver};
use crate::recipe::Recipe;

/// Returns an error for each package under `apt` that installs a driver.
pub fn check_driver_packages(recipe: &Recipe) -> Vec<Finding> {
    let mut findings = Vec::new();
    for package in recipe
        .apt
        .iter()
        .filter(|package| installs_driver(&package.name))
    {
        let message = format!(
            "`{}` would put a driver in the image, where it clashes with the host's",
            package.name
        );
        findings.push(
            Finding::error(Cause::DriverInImage, message)
                .with_span(package_span(recipe, &package.name)),
        );
    }
    findings
}

/// Returns the location of the package in the recipe's `apt` list, or else that of the `apt` key.
fn package_span(recipe: &Recipe, name: &str) -> Option<Span> {
    let mentions_package = |item: &Span| {
        let text = item.source.text.get(item.range.clone());
        text.is_some_and(|text| {
            text.split([' ', ',', '=', '"', '\'', '\n'])
                .any(|word| word == name)
        })
    };
    let mut items = (0..).map_while(|index| recipe.span_of(&format!("apt.{index}")));
    items
        .find(mentions_package)
        .or_else(|| recipe.span_of("apt"))
}
