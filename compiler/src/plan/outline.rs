//! What a restart has to know of a derivation's operators, to decide what it computes again.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::spec::dataflow::{Outline, View};
use flowc_runtime::spec::{Collection, CollectionId, Kind};

use super::{DerivationPlan, Node, NodeId, Op, Plan};

/// Whether it has state, but cannot give its past output again.
fn forgets(op: &Op, kind: Kind) -> bool {
    match op {
        Op::AsOf { .. } | Op::Versions { .. } => kind == Kind::Log,
        _ => matches!(op, Op::History | Op::Sequence(_) | Op::LambdaLog),
    }
}

fn has_state(op: &Op) -> bool {
    match op {
        Op::MapOnce(_)
        | Op::Arrange
        | Op::Join(_)
        | Op::LeftJoin(_)
        | Op::RangeJoin(_)
        | Op::TopK(_)
        | Op::Window { .. }
        | Op::Iterate { .. }
        | Op::Unit
        | Op::Reduce(_)
        | Op::AsOf { .. }
        | Op::Versions { .. }
        | Op::History
        | Op::Release { .. }
        | Op::Sequence(_)
        | Op::SqliteTable(_)
        | Op::ModuleTable(_)
        | Op::LambdaLog
        | Op::Valve { .. } => true,
        Op::Get { .. }
        | Op::Filter(_)
        | Op::FlatMap { .. }
        | Op::MapAndReduce { .. }
        | Op::Concat
        | Op::Exchange
        | Op::RequireClock { .. }
        | Op::Part(_)
        | Op::Screen(_)
        | Op::Attempt
        | Op::FaultsOf
        | Op::Export(_)
        | Op::Write { .. } => false,
    }
}

/// The nodes whose output reaches the derivation's rows through stateless operators alone, and that
/// are not such operators themselves.
fn origins(derivation: &DerivationPlan) -> impl Iterator<Item = (NodeId, &Node)> {
    let is_output =
        |id: &NodeId| matches!(derivation.nodes[*id].op, Op::Write { .. } | Op::Export(View::Rows));
    let mut pending: BTreeSet<_> = (0..derivation.nodes.len()).filter(is_output).collect();
    std::iter::from_fn(move || {
        loop {
            let (id, node) = pending.pop_last().map(|id| (id, &derivation.nodes[id]))?;
            if node.inputs.is_empty() || has_state(&node.op) {
                return Some((id, node));
            }
            pending.extend(&node.inputs);
        }
    })
}

/// What holds of the operators that derivations share.
pub struct Sharing {
    /// For each shared operator, the derivations that use it.
    owners: BTreeMap<usize, BTreeSet<CollectionId>>,
    origins: BTreeSet<usize>,
}

impl Sharing {
    pub fn of(plan: &Plan) -> Sharing {
        let mut owners = BTreeMap::<_, BTreeSet<_>>::new();
        for derivation in &plan.derivations {
            let shared = derivation.nodes.iter().filter_map(|node| node.shared);
            shared.for_each(|number| _ = owners.entry(number).or_default().insert(derivation.id));
        }
        let origins = plan.derivations.iter().flat_map(origins).filter_map(|(_, node)| node.shared);
        Sharing { owners, origins: origins.collect() }
    }
}

/// `code` is the hash of the derivation's generated code.
pub fn outline(
    sharing: &Sharing,
    derivation: &DerivationPlan,
    collection: &Collection,
    code: String,
) -> Outline {
    let has = |test: &dyn Fn(&Op) -> bool| derivation.nodes.iter().any(|node| test(&node.op));
    let shared = derivation.nodes.iter().filter_map(|node| node.shared);
    let sharers: BTreeSet<_> =
        shared.flat_map(|number| &sharing.owners[&number]).copied().collect();
    let own_origins: BTreeSet<_> = origins(derivation).map(|(id, _)| id + 1).collect();
    let is_dumping = |(number, node): &(usize, &Node)| {
        own_origins.contains(number)
            || node.shared.is_some_and(|shared| sharing.origins.contains(&shared))
    };
    let read_by = |(_, node): (_, &Node)| match node.op {
        Op::Get { collection, view } => Some((collection, view)),
        _ => None,
    };
    Outline {
        id: derivation.id,
        code,
        has_state: has(&has_state),
        stores_input: has(&|op| {
            matches!(op, Op::MapOnce(_) | Op::Release { .. } | Op::Sequence(_) | Op::Valve { .. })
        }),
        cannot_be_saved: has(&|op| matches!(op, Op::SqliteTable(_) | Op::LambdaLog))
            && collection.uses_connection()
            || has(&|op| matches!(op, Op::Iterate { .. })),
        shares_with: sharers.into_iter().filter(|other| *other != derivation.id).collect(),
        dumping: (1..)
            .zip(&derivation.nodes)
            .filter(is_dumping)
            .map(|(number, _)| number)
            .collect(),
        passes_on: (!origins(derivation).any(|(_, node)| forgets(&node.op, collection.kind)))
            .then(|| origins(derivation).filter_map(read_by).collect()),
    }
}
