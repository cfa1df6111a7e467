//! Draws progress and findings on stderr and results on stdout, and keeps the findings for `--json`.

use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use anstyle::{AnsiColor, Style};
use indicatif::{DecimalBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::model::{Finding, Severity, credentials, escaped_json, plain};

#[derive(Clone, Default)]
pub struct Terminal {
    json: bool,
    verbose: bool,
    quiet: bool,
    /// What each message starts with.
    subject: String,
    bars: MultiProgress,
    findings: Arc<Mutex<Vec<Finding>>>,
}

impl Terminal {
    pub fn new(json: bool, verbose: bool) -> Self {
        Self { json, verbose, ..Self::default() }
    }

    /// For work on the side: its findings are its own, and without `--verbose` it shows only bars.
    pub fn aside(&self) -> Self {
        Self { quiet: !self.verbose, findings: Arc::default(), ..self.clone() }
    }

    /// For work on one of several things, which its messages then name.
    pub fn about(&self, subject: Option<&str>) -> Self {
        Self { subject: subject.map(|subject| format!("[{}] ", plain(subject))).unwrap_or_default(), ..self.clone() }
    }

    /// For a command whose result is something else: results go nowhere, as under `--json`.
    pub fn without_results(&self) -> Self {
        Self { json: true, ..self.clone() }
    }

    fn stderr(&self, line: &str) {
        if self.quiet {
            return;
        }
        let mut stderr = anstream::stderr();
        // A closed pipe is the reader's choice, not a failure.
        self.bars.suspend(|| match stderr.current_choice() {
            // Left to strip the styles itself, the stream makes a system call for each piece between them.
            anstream::ColorChoice::Never => {
                stderr.into_inner().write_all(format!("{}\n", anstream::adapter::strip_str(line)).as_bytes()).ok()
            }
            _ => writeln!(stderr, "{line}").ok(),
        });
    }

    pub fn status(&self, verb: &str, rest: impl AsRef<str>) {
        let style = AnsiColor::Green.on_default().bold();
        self.stderr(&format!("{style}{verb:>11}{style:#} {}{}", self.subject, plain(rest.as_ref())));
    }

    /// Another program's output, shown only with `--verbose`.
    pub fn detail(&self, output: &str) {
        if self.verbose {
            let style = Style::new().dimmed();
            plain(output).lines().for_each(|line| self.stderr(&format!("{style}{:11} {line}{style:#}", "")));
        }
    }

    /// A result for people; `--json` replaces these.
    pub fn result(&self, text: impl AsRef<str>) {
        self.styled_result(Style::new(), "", text);
    }

    pub fn styled_result(&self, style: Style, lead: &str, text: impl AsRef<str>) {
        if !self.json {
            let line = format!("{style}{lead}{style:#}{}", plain(text.as_ref()));
            self.bars.suspend(|| writeln!(anstream::stdout(), "{}", line.trim_end()).ok());
        }
    }

    /// What the user's own command printed, untouched. `--json` keeps stdout for itself.
    pub fn relay_stdout(&self, bytes: &[u8]) -> std::io::Result<()> {
        if self.json {
            return self.relay_stderr(bytes);
        }
        std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush())
    }

    pub fn relay_stderr(&self, bytes: &[u8]) -> std::io::Result<()> {
        std::io::stderr().write_all(bytes)
    }

    pub fn json(&self, object: &serde_json::Value) {
        if self.json {
            writeln!(std::io::stdout(), "{}", escaped_json(&format!("{object:#}"))).ok();
        }
    }

    /// Shows a finding, unless the same one has been shown.
    pub fn emit(&self, mut finding: Finding) {
        finding.message.insert_str(0, &self.subject);
        let mut findings = self.findings.lock().unwrap_or_else(PoisonError::into_inner);
        if !findings.iter().any(|told| told.message == finding.message) {
            self.stderr(&draw(&finding));
            findings.push(finding);
        }
    }

    /// Emits the findings that are at least as severe as `threshold`. If there are errors, the last
    /// one is returned and not emitted.
    pub fn emit_or_fail(&self, findings: &[Finding], threshold: Severity) -> crate::model::Result<()> {
        let (mut errors, others): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.is_error());
        let last = errors.pop();
        for finding in others.into_iter().filter(|finding| finding.severity <= threshold).chain(errors) {
            self.emit(finding.clone());
        }
        last.map_or(Ok(()), |error| Err(error.clone().into()))
    }

    /// Everything told so far, errors first.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = self.findings.lock().unwrap_or_else(PoisonError::into_inner).clone();
        findings.sort_by_key(|finding| finding.severity);
        findings
    }

    fn bar(&self, bar: ProgressBar, template: &str, label: &str) -> ProgressBar {
        let style = ProgressStyle::with_template(template).expect("templates are literals").progress_chars("=> ");
        self.bars.add(
            bar.with_style(style)
                .with_message(self.subject.clone() + &plain(label))
                .with_finish(ProgressFinish::AndClear),
        )
    }

    /// Turns on a terminal until it is dropped.
    pub fn spinner(&self, label: &str) -> ProgressBar {
        let bar = self.bar(ProgressBar::new_spinner(), "{spinner:>11.cyan} {wide_msg} {elapsed}", label);
        bar.enable_steady_tick(Duration::from_millis(120));
        bar
    }

    pub fn transfer(&self, name: &str, size: u64) -> Transfer {
        /// Smaller files pass too quickly to be worth a bar or a line.
        const NOTABLE: u64 = 5_000_000;
        let template = "{msg:>36!} [{bar:20.cyan}] {decimal_bytes}/{decimal_total_bytes}";
        let notable = size >= NOTABLE;
        let bar = if notable { self.bar(ProgressBar::new(size), template, name) } else { ProgressBar::hidden() };
        let line = (notable && !std::io::stderr().is_terminal()).then(|| format!("{name} ({})", DecimalBytes(size)));
        Transfer { terminal: self.clone(), bar, line }
    }
}

/// One download: a bar on a terminal, and a line when it ends elsewhere.
pub struct Transfer {
    terminal: Terminal,
    bar: ProgressBar,
    line: Option<String>,
}

impl Transfer {
    pub fn reached(&self, bytes: u64) {
        self.bar.set_position(bytes);
    }

    pub fn done(self) {
        if let Some(line) = &self.line {
            self.terminal.status("Downloaded", line);
        }
    }
}

pub fn draw(finding: &Finding) -> String {
    let level = match finding.severity {
        Severity::Error => Level::ERROR,
        Severity::Warning => Level::WARNING,
        Severity::Note => Level::NOTE,
    };
    let mut group = Group::with_title(level.secondary_title(plain(&finding.message)));
    let place = finding.place.as_ref().filter(|place| place.source.text.get(place.range.clone()).is_some());
    // A log must not get a credential that stands on the same line as a mistake.
    if let Some(place) = place.filter(|place| credentials::in_text(place.whole_lines()).is_some()) {
        group = group.element(Origin::path(plain(&place.source.name)).line(place.line()));
    } else if let Some(place) = place {
        let underline = AnnotationKind::Primary.span(place.range.clone());
        group =
            group.element(Snippet::source(&place.source.text).path(plain(&place.source.name)).annotation(underline));
    }
    // The renderer draws a source's ASCII controls as pictures, and passes on the others.
    let mut text = Renderer::styled().render(&[group]).replace(|c: char| c.is_control() && !c.is_ascii(), "\u{fffd}");
    for line in &finding.output {
        text += &format!("\n  | {}", plain(line));
    }
    if !finding.fix.is_empty() {
        let style = AnsiColor::Cyan.on_default().bold();
        text += &format!("\n{style}hint{style:#}: {}", plain(&finding.fix));
    }
    text
}
