//! Decides, as a run starts, which collections a checkpoint restores and which are computed again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::{Manifest, Saver, Share};
use crate::dataflow::Compiled;
use crate::dataflow::source::Layout;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::spec::dataflow::{Outline, View};
use crate::spec::{CollectionId, Kind};
use crate::state::PageFile;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    /// A hash of the collection's definition, and of all that it reads.
    definition: u128,
    /// A hash of how its state is laid out.
    plan: u128,
}

/// What a restart does with each collection. Each list is indexed by collection.
pub struct Recovery {
    /// Whether the run starts from a checkpoint at all.
    pub resumes: bool,
    /// True for a collection whose operators start empty. For a source, the stored input is then
    /// read from its start.
    pub is_computed: Vec<bool>,
    /// The numbers of the operators of each that give all their rows, unless they are computed.
    pub dumping: Vec<Vec<usize>>,
    /// True for a collection whose sinks get all its rows, and not only new changes.
    pub is_written: Vec<bool>,
    pub saver: Saver,
    shares: Mutex<Vec<Share>>,
}

fn hash(value: &impl Serialize) -> u128 {
    xxh3_128(json!(value).to_string().as_bytes())
}

/// The outline of each collection. A source's has only its layout, as its code.
fn outlines(run: &Run, compiled: &Compiled) -> Vec<Outline> {
    let mut all = vec![Outline::default(); run.pipeline.collections.len()];
    for source in (compiled.sources)() {
        let id = source.id;
        (all[id].code, all[id].dumping) = (Layout::new(source, run).describe_rows(), vec![1]);
    }
    let derived: Vec<Outline> = serde_json::from_str(compiled.outlines).expect("flowc wrote them");
    for mut outline in derived {
        let id = outline.id;
        outline.shares_with.retain(|other| run.selection.needed[*other]);
        all[id] = outline;
    }
    all
}

fn inputs(run: &Run, id: CollectionId) -> impl Iterator<Item = CollectionId> {
    let sources = run.collection(id).transforms().iter().map(|transform| transform.source);
    sources.filter(move |source| *source != id)
}

fn fingerprints(run: &Run, outlines: &[Outline]) -> Vec<Fingerprint> {
    let mut all: Vec<Fingerprint> = Vec::new();
    for (id, (collection, outline)) in run.pipeline.collections.iter().zip(outlines).enumerate() {
        // An edit elsewhere may change these, but not a row.
        let mut own = collection.clone();
        own.keeps_history = false;
        own.derivation
            .iter_mut()
            .flat_map(|own| &mut own.transforms)
            .for_each(|own| own.source = 0);
        let read = Vec::from_iter(inputs(run, id).map(|input| all[input].definition.to_string()));
        let sharers =
            Vec::from_iter(outline.shares_with.iter().map(|id| &run.collection(*id).name));
        let plan = hash(&(&outline.code, sharers, run.sets_failures_aside()));
        all.push(Fingerprint { definition: hash(&(own, read)), plan });
    }
    all
}

/// The collections that are computed again, and those that are dumped.
#[derive(Clone, PartialEq)]
struct Marks {
    computed: Vec<bool>,
    dumped: Vec<bool>,
    /// Those whose rows may differ from what their readers took in before. Stateless operators give
    /// the same rows again, but stateful ones need not, as with `random()`.
    unsettled: Vec<bool>,
}

impl Marks {
    /// Adds what follows from the marks of derivation `id`, and from those of its neighbours.
    fn spread(&mut self, run: &Run, id: CollectionId, outline: &Outline) {
        let collection = run.collection(id);
        let has_unsettled_input = inputs(run, id).any(|input| self.unsettled[input]);
        // An exception may not come again, so each run asks the module anew.
        let may_have_raised = run.sets_failures_aside() && collection.module().is_some();
        self.computed[id] |= has_unsettled_input
            || may_have_raised
            || outline.cannot_be_saved
            || self.dumped[id] && outline.passes_on.is_none()
            || outline.shares_with.iter().any(|other| self.computed[*other]);
        self.dumped[id] |= outline.shares_with.iter().any(|other| self.dumped[*other]);
        self.unsettled[id] = has_unsettled_input || self.computed[id] && outline.has_state;

        let needs_past = collection.kind == Kind::Log || collection.keeps_history;
        let wanted: Vec<_> = match (self.computed[id], self.dumped[id]) {
            (true, _) => {
                let transforms = collection.transforms().iter();
                transforms.map(|each| (each.source, needs_past || !each.reads_rows)).collect()
            }
            (false, true) => {
                let passed = outline.passes_on.iter().flatten();
                passed.map(|(input, view)| (*input, *view == View::Documents)).collect()
            }
            (false, false) => Vec::new(),
        };
        for (input, with_its_past) in wanted {
            (if with_its_past { &mut self.computed } else { &mut self.dumped })[input] = true;
        }
    }
}

impl Recovery {
    /// For a run whose sinks want all the rows of the `written` collections.
    pub fn new(
        run: &Run,
        compiled: &Compiled,
        checkpoint: Option<(Manifest, BTreeMap<u64, Arc<PageFile>>)>,
        written: Vec<bool>,
    ) -> Recovery {
        let keeps_state = run.flags.live.state.is_some();
        let outlines = if keeps_state { outlines(run, compiled) } else { Vec::new() };
        let prints = fingerprints(run, &outlines);
        let named =
            run.needed().filter_map(|(id, each)| Some((each.name.clone(), *prints.get(id)?)));
        let all = vec![true; written.len()];
        let mut recovery = Recovery {
            resumes: checkpoint.is_some(),
            is_computed: all.clone(),
            dumping: vec![Vec::new(); written.len()],
            is_written: all,
            saver: Saver::new(compiled.build_id(), named.collect()),
            shares: Mutex::default(),
        };
        let Some((manifest, files)) = checkpoint else { return recovery };

        let is_edited = |id: CollectionId| {
            run.selection.needed[id]
                && manifest.collections.get(&run.collection(id).name) != Some(&prints[id])
        };
        let (mut computed, mut is_laid_out_anew) = (Vec::new(), Vec::<bool>::new());
        for (id, outline) in outlines.iter().enumerate() {
            let has_new_input = inputs(run, id).any(|input| is_laid_out_anew[input]);
            computed.push(is_edited(id) || has_new_input && outline.stores_input);
            is_laid_out_anew.push(is_edited(id) || has_new_input);
        }
        let mut marks =
            Marks { computed, dumped: written.clone(), unsettled: vec![false; written.len()] };
        loop {
            let before = marks.clone();
            for (id, _) in run.needed().filter(|(_, each)| each.derivation.is_some()) {
                marks.spread(run, id, &outlines[id]);
            }
            if marks == before {
                break;
            }
        }
        if is_laid_out_anew.contains(&true) {
            announce(run, &marks.computed);
        }
        recovery.is_written = written.iter().zip(&marks.computed).map(|(a, b)| a | b).collect();
        let dumping = |(outline, is_dumped): (Outline, bool)| {
            if is_dumped { outline.dumping } else { Vec::new() }
        };
        recovery.dumping = outlines.into_iter().zip(marks.dumped).map(dumping).collect();
        recovery.is_computed = marks.computed;
        let share = |operators| Share { operators, files: files.clone() };
        recovery.shares = Mutex::new(manifest.workers.into_iter().map(share).collect());
        recovery
    }

    pub(super) fn take_share(&self, worker: usize) -> Share {
        lock(&self.shares).get_mut(worker).map(std::mem::take).unwrap_or_default()
    }
}

fn announce(run: &Run, computed: &[bool]) {
    let shown = run.needed().filter(|(id, each)| computed[*id] && !each.is_internal);
    let names: Vec<_> = shown.map(|(_, each)| format!("`{}`", each.name)).collect();
    if !names.is_empty() {
        run.remark(format_args!(
            "note: the catalog has changed; computing again {}",
            names.join(", ")
        ));
    }
}
