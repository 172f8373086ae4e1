//! The things that code may do, as a set. [`super::Reach`] explains those that callers see.

use std::ops::{BitAnd, BitOr, BitOrAssign};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Effects(u64);

impl Effects {
    pub const NONE: Self = Self(0);
    pub const SETS_BUILT_IN: Self = Self(1 << 0);
    pub const SETS_ROLE: Self = Self(1 << 1);
    pub const SETS_CUSTOM: Self = Self(1 << 2);
    pub const SETS_COMPUTED_NAME: Self = Self(1 << 3);
    pub const SETS_COMPUTED_NAME_LOCALLY: Self = Self(1 << 4);
    pub const SETS_PARAMETER_NAME: Self = Self(1 << 5);
    /// The statement's own PREPARE or choice of a tenant, which the session follows by itself.
    pub const VISIBLE_STATE: Self = Self(1 << 6);
    pub const TEMP_OBJECT: Self = Self(1 << 7);
    pub const SESSION_LOCK: Self = Self(1 << 8);
    pub const HELD_CURSOR: Self = Self(1 << 9);
    pub const LISTENS: Self = Self(1 << 10);
    pub const FREES: Self = Self(1 << 11);
    pub const SEEDS: Self = Self(1 << 12);
    pub const SETS_TENANT: Self = Self(1 << 13);
    pub const SETS_TENANT_LOCALLY: Self = Self(1 << 14);
    pub const OPAQUE: Self = Self(1 << 15);
    pub const DYNAMIC_SQL: Self = Self(1 << 16);
    pub const PROCESS_MEMORY: Self = Self(1 << 17);
    pub const NOTIFIES: Self = Self(1 << 18);
    pub const WRITES: Self = Self(1 << 19);
    pub const CHANGES_SCHEMA: Self = Self(1 << 20);
    pub const PRIVATE_PLAN: Self = Self(1 << 21);
    pub const CACHES_PRIVATE_PLANS: Self = Self(1 << 22);
    pub const USES_SEQUENCES: Self = Self(1 << 23);
    pub const READS_SEQUENCES: Self = Self(1 << 24);
    /// Code sets `search_path`, for however long.
    pub const CHANGES_PATH: Self = Self(1 << 25);
    /// Reads a table or a setting, or calls a function that is not immutable.
    pub const VARIES: Self = Self(1 << 26);
    pub const READS_SETTING: Self = Self(1 << 27);
    pub const READS_TENANT: Self = Self(1 << 28);
    /// Reaches a table that holds tenants' rows.
    pub const TENANT_ROWS: Self = Self(1 << 29);
    /// Reads the tenant without verifying its seal.
    pub const READS_TENANT_UNSEALED: Self = Self(1 << 30);
    /// What it reaches depends on the value of one of its constants.
    pub const READS_CONSTANT: Self = Self(1 << 31);
    /// Takes an advisory lock that ends with the transaction.
    pub const TRANSACTION_LOCK: Self = Self(1 << 32);
    /// Code that commits or rolls back.
    pub const ENDS_TRANSACTION: Self = Self(1 << 33);

    /// Code sets the role, for however long.
    pub const CHANGES_ROLE: Self = Self(1 << 40);
    pub const UNKNOWN_NAME: Self = Self(1 << 41);
    /// Code is sure to set the tenant, if it runs.
    pub const SURELY_SETS_TENANT: Self = Self(1 << 42);
    /// Code sets the tenant and then restores it or commits, so that a check afterwards comes too late.
    pub const HIDES_TENANT: Self = Self(1 << 43);
    /// The statement's own choice of a tenant, for however long.
    pub const CHOOSES_TENANT: Self = Self(1 << 44);
    pub const CONNECTS: Self = Self(1 << 45);
    pub const DISCONNECTS: Self = Self(1 << 46);
    /// Runs a function that keeps its plans, with their constants as they were first read.
    pub const KEEPS_PLANS: Self = Self(1 << 47);
    /// Changes one of [`CONSTANT_SETTINGS`](super::CONSTANT_SETTINGS), for however long.
    pub const CHANGES_CONSTANTS: Self = Self(1 << 48);
    /// CALL, DO or EXECUTE, which otherwise run in a block as they do outside one.
    pub const RUNS_CODE: Self = Self(1 << 49);

    /// Code that cannot be read.
    pub const UNREADABLE: Self =
        Self::union(&[Self::OPAQUE, Self::WRITES, Self::VARIES, Self::USES_SEQUENCES, Self::READS_SEQUENCES]);

    /// SQL that is put together when it runs.
    pub const DYNAMIC: Self = Self::union(&[Self::UNREADABLE, Self::DYNAMIC_SQL]);

    /// A name that the model does not have, which may even be an IMMUTABLE function's.
    pub const UNKNOWN: Self = Self::union(&[Self::UNREADABLE, Self::PRIVATE_PLAN, Self::UNKNOWN_NAME]);

    pub const CHANGES_VIEWER: Self = Self::union(&[Self::CHANGES_PATH, Self::CHANGES_ROLE]);

    /// What pins a client on suspicion, since the server cannot be asked about it.
    pub const PINS_UNSEEN: Self = Self::union(&[Self::SETS_COMPUTED_NAME, Self::SEEDS, Self::CONNECTS]);

    /// What stays in a server where no probe finds it.
    pub const UNDETECTABLE: Self =
        Self::union(&[Self::PROCESS_MEMORY, Self::CACHES_PRIVATE_PLANS, Self::KEEPS_PLANS]);

    /// Code in a language such as PL/Perl, which may also run any SQL.
    pub const INTERPRETED: Self = Self::union(&[Self::DYNAMIC, Self::PROCESS_MEMORY, Self::ENDS_TRANSACTION]);

    /// State that cannot move to another server.
    pub const HOLDS: Self =
        Self::union(&[Self::TEMP_OBJECT, Self::SESSION_LOCK, Self::HELD_CURSOR, Self::LISTENS]);

    /// Everything that makes a statement other than inert.
    pub const CHANGES_SESSION: Self = Self::union(&[
        Self::SETS_BUILT_IN,
        Self::SETS_ROLE,
        Self::SETS_CUSTOM,
        Self::SETS_COMPUTED_NAME,
        Self::SETS_PARAMETER_NAME,
        Self::SETS_TENANT,
        Self::VISIBLE_STATE,
        Self::HOLDS,
        Self::FREES,
        Self::SEEDS,
        Self::OPAQUE,
        Self::PROCESS_MEMORY,
    ]);

    /// Every way in which code is seen to be able to set the tenant.
    pub const MAY_CHOOSE_TENANT: Self = Self::union(&[
        Self::SETS_TENANT,
        Self::SETS_TENANT_LOCALLY,
        Self::SETS_COMPUTED_NAME,
        Self::SETS_COMPUTED_NAME_LOCALLY,
    ]);

    const fn union(sets: &[Self]) -> Self {
        match sets {
            [] => Self::NONE,
            [first, rest @ ..] => Self(first.0 | Self::union(rest).0),
        }
    }

    /// Whether it has any of `other`.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

impl BitOr for Effects {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Effects {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOrAssign for Effects {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
