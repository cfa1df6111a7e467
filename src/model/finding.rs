//! One thing worth telling: what it is, where, and what to do.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

/// Scripts match on these ids, so none is ever renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    // The stack.
    AptKeyRotated,
    AptSourceConflict,
    ArchMismatch,
    CompatLibraryMismatch,
    ContainerRuntimeMissing,
    ContainerWithoutGpu,
    CudaHomeUnset,
    CudaLibraryMissing,
    CudaUnavailable,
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
    LibraryShadowed,
    MacosUnsupported,
    MixedInstall,
    MsvcMissing,
    NcclVersionMismatch,
    NoKernelImage,
    NothingFits,
    NotInTables,
    NvccNotOnPath,
    ProgramFault,
    PtxNewerThanDriver,
    PythonUnsupported,
    StubLibraryLoaded,
    TensorrtVersionMismatch,
    ToolUnavailable,
    Unexplained,
    UvmUnavailable,
    WindowsTensorflowUnsupported,
    WrongNvccOnPath,
    // Locking, building and verifying.
    BaseMismatch,
    CheckFailed,
    Credential,
    CudnnShared,
    Culprit,
    LockStale,
    NotLocked,
    NotTested,
    PackageConflict,
    PackageNotFound,
    StepFailed,
    // Publishing.
    ImageDiffers,
    NotPublished,
    RegistryDenied,
    // Importing.
    Guessed,
    NotCarried,
    Repaired,
    // Input and surroundings.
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

/// A file that a person wrote.
#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
}

/// Bytes of a [`Source`] to underline.
#[derive(Clone, Debug)]
pub struct Span {
    pub source: Arc<Source>,
    pub range: Range<usize>,
}

impl Span {
    pub fn line(&self) -> usize {
        self.source.text.get(..self.range.start).unwrap_or_default().matches('\n').count() + 1
    }

    /// The lines that the range touches.
    pub fn whole_lines(&self) -> &str {
        let text = &self.source.text;
        let start = text[..self.range.start].rfind('\n').unwrap_or(0);
        let end = text[self.range.end..].find('\n').map_or(text.len(), |length| self.range.end + length);
        &text[start..end]
    }
}

impl Serialize for Span {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::json!({"file": self.source.name, "line": self.line()}).serialize(serializer)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<Span>,
    /// Lines that another program printed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
    /// The fix as values for `--set`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub set: Vec<String>,
}

impl Finding {
    pub fn new(severity: Severity, cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, severity, message: message.into(), fix: String::new(), place: None, output: vec![], set: vec![] }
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

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..self }
    }

    pub fn at(self, place: impl Into<Option<Span>>) -> Self {
        Self { place: place.into(), ..self }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}
