//! A derivation that is a program: all that it takes to run it, in either language.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::Pointer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Language {
    Python,
    TypeScript,
}

impl std::fmt::Display for Language {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Module {
    pub language: Language,
    /// The user's files by their paths within the project, and the one that has the `Derivation`.
    pub files: BTreeMap<String, String>,
    pub entry: String,
    /// The source of the generated types, and the name that they are imported by.
    pub types: String,
    pub types_name: String,
    pub methods: Vec<Method>,
    /// Python's packages, as pip takes them.
    pub requirements: Vec<String>,
    /// True if the module has a method that is called at the end of a commit.
    pub keeps_state: bool,
    /// How long the module may spend on one document.
    pub timeout: Duration,
    /// The number of processes that flowc.toml asks for.
    pub workers: Option<NonZeroU16>,
    /// What its constructor is given. Each secret is a place in that, and the variable that fills it.
    pub config: Value,
    pub secrets: Vec<(Pointer, String)>,
    /// Variables that are set for it.
    pub environment: BTreeMap<String, String>,
    /// All that a TypeScript module may reach.
    pub hosts: Vec<String>,
    pub variables: Vec<String>,
}

/// How a module takes one transform's reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Method {
    pub name: String,
    /// The type of what it is given.
    pub read: String,
    /// Reads that agree on these fields go to one worker. With none, any worker will do.
    pub shuffle: Vec<Pointer>,
    /// The transform's `lambda`.
    pub resource: Value,
}
