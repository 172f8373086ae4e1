//! What an audit reports.

use std::fmt;

use serde::{Serialize, Serializer};

use super::step::{Phase, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    /// One tenant can read or change another's rows, or no tenant can work.
    Grave,
    /// Isolation rests on something else going right, or is slow.
    Warning,
    /// A limit of the chosen set-up, which does not fail the check.
    Note,
}

/// In the order of the report, which is one in which the fixes can be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    TransactionPooler,
    PrivilegedRole,
    OwningRole,
    SealNotInstalled,
    SealKeyMismatch,
    SealKeyReadable,
    SharedSchema,
    NoTenantTable,
    ForeignKeyWithoutTenant,
    UniqueWithoutTenant,
    NoTenantIndex,
    NoRowSecurity,
    UnprotectedPartition,
    NotForced,
    NoPolicy,
    OpenPolicy,
    ForgeablePolicy,
    ImmutableHelper,
    TruncateGrant,
    TriggerGrant,
    BypassingView,
    MaterializedView,
    SecurityDefiner,
    ForeignRowsSeen,
    RowsSeenWithoutTenant,
    ProbeInconclusive,
    UnrefreshableView,
    MayCreate,
    NotHardened,
    OutdatedSchema,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Finding {
    pub kind: Kind,
    /// Among the findings of one kind, the fixes of those with a lower order go first.
    #[serde(skip)]
    pub(super) order: usize,
    /// As SQL would name it.
    pub object: String,
    pub severity: Severity,
    pub problem: String,
    /// SQL that mends it; a step that is no SQL stands in a comment.
    pub fix: String,
    /// How the script of `landlord adopt` mends it: none if it cannot, and no step if other steps do.
    #[serde(skip)]
    pub(super) steps: Option<Vec<Step>>,
}

impl Finding {
    /// Whether `landlord adopt` has steps for it.
    pub(crate) fn is_scripted(&self) -> bool {
        self.steps.iter().flatten().any(|step| step.phase >= Phase::Preflight)
    }

    pub(super) fn by(self, steps: impl IntoIterator<Item = Step>) -> Self {
        Self { steps: Some(steps.into_iter().collect()), ..self }
    }
}

impl Kind {
    pub(super) fn found(
        self,
        severity: Severity,
        object: &str,
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) -> Finding {
        let (object, problem, fix) = (object.to_owned(), problem.into(), fix.into());
        Finding { kind: self, order: 0, severity, object, problem, fix, steps: None }
    }
}

impl Severity {
    pub(super) fn grave_if(is_exploitable: bool) -> Self {
        if is_exploitable { Self::Grave } else { Self::Warning }
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Grave => "grave",
            Self::Warning => "warning",
            Self::Note => "note",
        })
    }
}

impl Serialize for Severity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
