//! `cudabox man` prints the manual page, which is generated from the help texts.
//!
//! The page is written in roff, the markup language of `man`.

use std::io;

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use serde::Serialize;

use crate::cli::Cli;
use crate::cli::outcome::Outcome;
use crate::host::Terminal;

/// In roff, `.SH` starts a section, and `.TP` an item whose first line is its label.
const EXIT_STATUS_SECTION: &str = ".SH \"EXIT STATUS\"
.TP\n0\nThe command succeeded.
.TP\n1\nThe stack is impossible, the lock is out of date, or a step or check failed.
.TP\n2\nThe input or the usage is wrong.
.TP\n3\nDocker, the network or the disk failed.
";

#[derive(Serialize)]
pub struct ManJson {
    man: String,
}

pub fn run(terminal: &Terminal) -> Outcome<ManJson> {
    let man = render_page();
    terminal.print_result(&man);
    Outcome::success(ManJson { man })
}

/// Returns the whole page, which has a section for each command.
fn render_page() -> String {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let man = Man::new(cli.clone());
    let head = collect_roff(|out| {
        man.render_title(out)?;
        man.render_name_section(out)?;
        man.render_synopsis_section(out)?;
        man.render_options_section(out)
    });
    head + &cli
        .get_subcommands()
        .map(render_section)
        .collect::<String>()
        + EXIT_STATUS_SECTION
}

/// Returns the roff text of a command, followed by that of its subcommands.
fn render_section(command: &Command) -> String {
    if command.is_hide_set() {
        return String::new();
    }
    let is_common_to_all_commands =
        |argument: &clap::Arg| argument.is_global_set() || argument.get_id() == "help";
    let man = Man::new(command.clone().mut_args(|arg| {
        if is_common_to_all_commands(&arg) {
            arg.hide(true)
        } else {
            arg
        }
    }));
    let body = collect_roff(|out| {
        man.render_synopsis_section(out)?;
        man.render_description_section(out)?;
        man.render_options_section(out)
    });
    // `.SH` starts a heading, and `.PP` a paragraph. The command's own headings, such as OPTIONS,
    // are replaced with paragraph breaks.
    let body = body.lines().map(|line| {
        if line.starts_with(".SH") {
            ".PP\n".into()
        } else {
            format!("{line}\n")
        }
    });
    let title = command
        .get_bin_name()
        .unwrap_or(command.get_name())
        .to_uppercase();
    format!(".SH \"{title}\"\n")
        + &body
            .chain(command.get_subcommands().map(render_section))
            .collect::<String>()
}

/// Returns the text that `render` writes.
fn collect_roff(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut text = Vec::new();
    render(&mut text).expect("writing to memory cannot fail");
    String::from_utf8_lossy(&text).into_owned()
}
