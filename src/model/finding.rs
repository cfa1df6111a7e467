//! Defines findings: the errors, warnings and notes that say what is wrong, where, and what to do.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

/// How serious a finding is. The most serious sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

/// The stable id of a finding. Scripts match on these ids, so never rename a variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    // Problems with the GPU, the driver, CUDA or the frameworks.
    AptKeyRotated,
    AptSourceConflict,
    ArchMismatch,
    BuildIsolation,
    CdiSpecStale,
    CompatLibraryMismatch,
    CompilerCrashed,
    ContainerRuntimeMissing,
    ContainerWithoutGpu,
    CudaHomeUnset,
    CudaLibraryMissing,
    CudaUnavailable,
    CudaWheelsMixed,
    CudnnMissing,
    CudnnVersionMismatch,
    DriverInImage,
    DriverLibraryMismatch,
    DriverNotLoaded,
    DriverTooNew,
    DriverTooOld,
    FabricManagerMissing,
    FrameworkConflict,
    FrameworkCpuBuild,
    FrameworkToolkitMismatch,
    FrameworkUnavailable,
    GlibcTooNew,
    GlibcTooOld,
    GpuHidden,
    GpuTooNewForFramework,
    GpuTooNewForToolkit,
    GpuTooOldForCudnn,
    GpuTooOldForFramework,
    GpuTooOldForToolkit,
    HeldBack,
    Harmless,
    HostCompilerUnsupported,
    JitToolchainMissing,
    JitUnavailable,
    JobWithoutGpu,
    LibraryShadowed,
    MacosUnsupported,
    MixedInstall,
    MsvcMissing,
    NcclTransportFailed,
    NcclVersionMismatch,
    NoKernelImage,
    NothingFits,
    NotInTables,
    NumpyMismatch,
    NvccNotOnPath,
    ProgramFault,
    PtxNewerThanDriver,
    PythonUnsupported,
    ShmTooSmall,
    StubLibraryLoaded,
    TensorrtVersionMismatch,
    SymbolMissing,
    SystemLibraryMissing,
    ToolUnavailable,
    TorchMklMismatch,
    UvmUnavailable,
    WindowsTensorflowUnsupported,
    WrongNvccOnPath,
    // Problems in locking, building and verifying.
    BaseMismatch,
    CheckFailed,
    Credential,
    CudnnShared,
    Culprit,
    ImportFailed,
    LargeCopy,
    LockStale,
    NotLocked,
    NotTested,
    PackageConflict,
    PackageNotFound,
    StepFailed,
    // Problems in publishing.
    ImageDiffers,
    NotPublished,
    RegistryDenied,
    Redistribution,
    // Notes on importing.
    Guessed,
    NotCarried,
    Repaired,
    // Problems with the input or the machine.
    Apptainer,
    BadInput,
    Disk,
    Docker,
    HashMismatch,
    Network,
    NoGpu,
    NotOnMirror,
    UntrustedIndex,
    UntrustedRecipe,
    Uv,
}

/// The name and text of an input file that findings can point into.
#[derive(Debug)]
pub struct SourceText {
    pub name: String,
    pub text: String,
}

/// A range of bytes in a source file, which a finding underlines.
#[derive(Clone, Debug)]
pub struct Span {
    pub source: Arc<SourceText>,
    pub range: Range<usize>,
}

impl Span {
    /// Returns the number of the line on which the span starts, counting from 1.
    pub fn line(&self) -> usize {
        self.source
            .text
            .get(..self.range.start)
            .unwrap_or_default()
            .matches('\n')
            .count()
            + 1
    }

    /// Returns the whole lines that the span touches.
    pub fn whole_lines(&self) -> &str {
        let text = &self.source.text;
        let start = text[..self.range.start].rfind('\n').unwrap_or(0);
        let end = text[self.range.end..]
            .find('\n')
            .map_or(text.len(), |length| self.range.end + length);
        &text[start..end]
    }
}

impl Serialize for Span {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::json!({"file": self.source.name, "line": self.line()}).serialize(serializer)
    }
}

/// An error, a warning or a note for the user.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub severity: Severity,
    pub message: String,
    /// What the user can do about the problem. It is empty if there is no advice.
    pub fix: String,
    #[serde(rename = "place", skip_serializing_if = "Option::is_none")]
    pub span: Option<Span>,
    /// The lines of another program's output that explain the finding.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
    /// The arguments that apply the fix when passed to `--set`, the flag that overrides a key of
    /// the user's recipe file.
    #[serde(rename = "set", skip_serializing_if = "Vec::is_empty")]
    pub suggested_overrides: Vec<String>,
}

impl Finding {
    pub fn new(severity: Severity, cause: Cause, message: impl Into<String>) -> Self {
        Self {
            cause,
            severity,
            message: message.into(),
            fix: String::new(),
            span: None,
            output: vec![],
            suggested_overrides: vec![],
        }
    }

    pub fn error(cause: Cause, message: impl Into<String>) -> Self {
        Self::new(Severity::Error, cause, message)
    }

    pub fn warning(cause: Cause, message: impl Into<String>) -> Self {
        Self::new(Severity::Warning, cause, message)
    }

    pub fn note(cause: Cause, message: impl Into<String>) -> Self {
        Self::new(Severity::Note, cause, message)
    }

    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: fix.into(),
            ..self
        }
    }

    /// Points the finding at a part of a source file.
    pub fn with_span(self, span: impl Into<Option<Span>>) -> Self {
        Self {
            span: span.into(),
            ..self
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}
