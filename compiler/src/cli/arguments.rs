//! The commands and their flags.

use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use flowc_runtime::run::flags::{FileFlags, Format, InputFlags, RunFlags};

use super::state::{ShowFlags, StateCommand, StatusFlags};
use crate::explain;
use crate::optimize::Stage;

/// Compiles an Estuary Flow catalog to a native program that is right after every update
#[derive(Parser)]
#[command(
    name = "flowc",
    version,
    after_help = "Example:\n  flowc init shop && cd shop && flowc test"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a small working project, with a fixture and a test
    #[command(after_help = "Example:\n  flowc init shop")]
    Init {
        #[arg(value_name = "DIR", default_value = ".")]
        folder: PathBuf,
    },
    /// Report every error and warning in the catalog
    #[command(after_help = "Example:\n  flowc check flow.yaml --format json")]
    Check {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        only: NameFlags,
        /// Also check the types of each TypeScript module, with `deno check`
        #[arg(long)]
        types: bool,
        /// `json` goes to standard output, for editors and agents
        #[arg(long, value_enum, default_value_t)]
        format: TextOrJson,
    },
    /// Run the catalog's tests
    #[command(
        after_help = "Examples:\n  flowc test\n  flowc test --name shop/tests/spending --engine native"
    )]
    Test {
        #[command(flatten)]
        catalog: CatalogFlags,
        /// Only this test, or only the steps that verify this collection. Repeatable
        #[arg(long = "name", visible_alias = "test", value_name = "NAME")]
        names: Vec<String>,
        /// `native` builds the pipeline first
        #[arg(long, value_enum, default_value = "sqlite")]
        engine: Engine,
        #[command(flatten)]
        lowering: LoweringFlags,
    },
    /// Print what the lambdas publish, before reduction, as Estuary would run them
    #[command(mut_arg("as_written", |argument| argument.hide(true)))]
    #[command(
        after_help = "Example:\n  flowc preview --source flow.yaml --name shop/spending --fixture fixture.jsonl"
    )]
    Preview {
        #[command(flatten)]
        catalog: CatalogFlags,
        /// How to show the documents
        #[arg(long, value_enum, default_value_t)]
        format: Format,
        #[command(flatten)]
        input: InputFlags,
    },
    /// Show what is a table or a log and why, the operators, and the state that each keeps
    #[command(after_help = "Examples:\n  flowc explain flow.yaml --name shop/spending\n  \
        flowc explain --analyze --fixture fixture.jsonl")]
    Explain {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[arg(long, value_enum, default_value_t)]
        format: explain::Format,
        /// Show the catalog as it is after this stage of the compiler
        #[arg(long, value_enum, default_value = "plan")]
        stage: Stage,
        /// Run the input through the pipeline, and show each operator's rows, time and state
        #[arg(long)]
        analyze: bool,
        #[command(flatten)]
        input: InputFlags,
    },
    /// Build the pipeline, and print the path of its binary
    #[command(after_help = "Example:\n  flowc build flow.yaml -o pipeline")]
    Build {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        only: NameFlags,
        #[command(flatten)]
        lowering: LoweringFlags,
        /// Put the binary here
        #[arg(short, long, value_name = "BINARY")]
        output: Option<PathBuf>,
        /// Only write the generated crate, into this folder
        #[arg(long, value_name = "DIR", conflicts_with = "output")]
        emit: Option<PathBuf>,
    },
    /// Replay files through the pipeline or run it live, building it first if need be
    #[command(after_help = "Examples:\n  flowc run --fixture fixture.jsonl --format table\n  \
        flowc run --input shop/orders=orders.jsonl.gz --out results\n  \
        flowc run --live --state state")]
    Run {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        lowering: LoweringFlags,
        /// `sqlite` is the interpreter: the same result, without rustc
        #[arg(long, value_enum, default_value_t)]
        engine: Engine,
        #[command(flatten)]
        flags: Box<RunFlags>,
    },
    /// Say how far a state's sources and destinations have got, and what it holds
    #[command(after_help = "Examples:\n  flowc status --state state\n  \
        flowc status --state state --wait --format json")]
    Status(StatusFlags),
    /// Print the rows of a source or a derivation, as of a state's last commit
    #[command(after_help = "Example:\n  flowc show shop/spending --state state --key 7")]
    Show(ShowFlags),
    /// Check a state, copy it, or retire it
    #[command(subcommand, after_help = "Example:\n  flowc state check --state state")]
    State(StateCommand),
    /// Run the compiled pipeline and the interpreter, and compare them commit by commit
    #[command(after_help = "Example:\n  flowc verify --fixture fixture.jsonl")]
    Verify {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        lowering: LoweringFlags,
        #[command(flatten)]
        input: InputFlags,
    },
    /// Count and show the rows that Estuary's event-at-a-time execution leaves wrong
    #[command(mut_arg("as_written", |argument| argument.hide(true)))]
    #[command(after_help = "Example:\n  flowc drift --fixture fixture.jsonl")]
    Drift {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        input: InputFlags,
    },
    /// Print the specs of collections, for sample files or for a catalog's PostgreSQL captures
    #[command(
        after_help = "Examples:\n  flowc discover orders.csv shop/customers=people.parquet > sources.flow.yaml\n  \
        flowc discover flow.yaml > tables.flow.yaml"
    )]
    Discover {
        /// Files or folders of data, each perhaps as COLLECTION=FILE; or one catalog [default: flow.yaml]
        #[arg(value_name = "FILE")]
        paths: Vec<PathBuf>,
        /// The catalog, as flowctl names it
        #[arg(long, value_name = "PATH", conflicts_with = "paths")]
        source: Option<PathBuf>,
        /// It has no effect here, but every command that takes a catalog takes it.
        #[arg(long, hide = true)]
        as_written: bool,
        #[command(flatten)]
        files: FileFlags,
        /// Only this capture
        #[arg(long, visible_alias = "capture", value_name = "CAPTURE")]
        name: Option<String>,
    },
    /// Write the types of the TypeScript and Python derivations for an editor, and any module that is missing
    #[command(mut_arg("as_written", |argument| argument.hide(true)))]
    #[command(after_help = "Example:\n  flowc generate flow.yaml")]
    Generate {
        #[command(flatten)]
        catalog: CatalogFlags,
    },
    /// Skills that teach a coding agent to write derivations
    #[command(subcommand, after_help = "Example:\n  flowc skills install")]
    Skills(SkillsCommand),
    /// Show what the cache of builds holds, or clean it
    #[command(after_help = "Examples:\n  flowc cache\n  flowc cache clean")]
    Cache {
        #[command(subcommand)]
        command: Option<CacheCommand>,
    },
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  flowc completions bash > ~/.local/share/bash-completion/completions/flowc"
    )]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Remove the built pipelines and the compiled crates
    Clean,
}

#[derive(Subcommand)]
pub enum SkillsCommand {
    /// Copy the skills into a project
    #[command(
        after_help = "Examples:\n  flowc skills install\n  flowc skills install .agents/skills"
    )]
    Install {
        /// A project, whose .claude/skills gets them, or itself a folder named `skills`
        #[arg(value_name = "DIR", default_value = ".")]
        folder: PathBuf,
        /// Replace skills that have been edited, or are of another version
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct CatalogFlags {
    /// The catalog [default: flow.yaml]
    #[arg(value_name = "CATALOG")]
    path: Option<PathBuf>,
    /// The catalog, as flowctl names it
    #[arg(long, value_name = "PATH", conflicts_with = "path")]
    source: Option<PathBuf>,
    /// Read every source as a log, as Estuary does
    #[arg(long)]
    pub as_written: bool,
}

impl CatalogFlags {
    pub fn at(path: &Path) -> CatalogFlags {
        CatalogFlags { path: Some(path.into()), source: None, as_written: false }
    }

    pub fn path(&self) -> &Path {
        self.path.as_deref().or(self.source.as_deref()).unwrap_or(Path::new("flow.yaml"))
    }
}

#[derive(Args)]
pub struct NameFlags {
    /// Only this derived collection, and the work it needs. Repeatable
    #[arg(long = "name", value_name = "COLLECTION")]
    pub names: Vec<String>,
}

#[derive(Args)]
pub struct LoweringFlags {
    /// Fail, giving the reason, if a derivation needs the SQLite operator
    #[arg(long)]
    pub native_only: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Engine {
    #[default]
    Native,
    Sqlite,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum TextOrJson {
    #[default]
    Text,
    Json,
}
