//! Merges the sides of a symmetric join.
//!
//! When each transform mirrors its source and then runs the same inner join for its own row, every
//! combination of rows is published exactly once: by whichever of them is read last. That is the
//! join itself, with no restriction by position.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::sql::{Affinity, Collation};

use super::access::read_own_rows;
use super::model::{Models, assigned};
use crate::bind::converted;
use crate::ir::{Attribute, Classes, Comparison, Function, Query, Scalar, Step};
use crate::lower::determine::origin;
use crate::lower::publisher::{Publisher, publisher};
use crate::lower::reading::source_key;
use crate::lower::reads::{position, read_time};
use crate::lower::reduction::{check_publication_order, choose_reduction};
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::lower::stream;
use crate::rel::{RelId, StatementId};

/// A query as a join of the transforms' own documents.
#[derive(PartialEq)]
struct Canonical {
    transforms: BTreeSet<usize>,
    /// Sets of values that are all equal.
    classes: BTreeSet<BTreeSet<Scalar>>,
    conditions: BTreeSet<Scalar>,
    outputs: Vec<Scalar>,
}

/// A value as an equality sees it: a numeric column turns 1.0 into 1, which is equal to it.
fn compared(value: Scalar) -> Scalar {
    match &value {
        Scalar::Call(Function::Store(Affinity::Numeric), stored)
            if stored[0].classes().within(Classes::NUMBER | Classes::NULL) =>
        {
            stored[0].clone()
        }
        _ => value,
    }
}

pub fn symmetric_join(
    scope: &mut Scope,
    models: &Models,
    queries: &[(&Statement, Query)],
) -> Option<Publisher> {
    let ((first, _), [_, _, ..]) = (queries.first()?, queries) else { return None };
    let sides: BTreeSet<_> = queries.iter().map(|(statement, _)| statement.transform).collect();
    let shape = |statement: &Statement| {
        &scope.transform(statement.transform).statements[statement.index].shape
    };
    let is_level = queries.iter().all(|(side, _)| {
        scope.rank(side.transform) == scope.rank(first.transform) && shape(side) == shape(first)
    });
    (is_level
        && sides.len() == queries.len()
        && scope.is_table()
        && !scope.collection().has_delay())
    .then_some(())?;

    let forms: Vec<_> = queries
        .iter()
        .map(|(statement, query)| canonical(scope, models, statement, query.clone()))
        .collect::<Option<_>>()?;
    let join = forms
        .first()
        .filter(|first| first.transforms == sides && forms.iter().all(|form| form == *first))?;
    // Starting from the side whose key fixes the most others keeps every intermediate result small.
    let trees = sides.iter().filter_map(|root| {
        let mut unjoined = &sides - &BTreeSet::from([*root]);
        let mut used = BTreeSet::new();
        let stream = join_tree(scope, *root, join, &mut unjoined, &mut used);
        unjoined.is_empty().then_some((stream, *root, used))
    });
    let (stream, root, used) = Vec::from_iter(trees)
        .into_iter()
        .min_by_key(|(stream, ..)| !stream::is_ordered(scope.graph, *stream))?;

    let pairs = join.classes.iter().flat_map(|class| {
        class.iter().flat_map(|a| class.iter().map(move |b| (a, b))).filter(|(a, b)| a < b)
    });
    let unjoined = pairs
        .filter(|(a, b)| !used.contains(&((*a).clone(), (*b).clone())))
        .map(|(a, b)| a.clone().equals(b.clone()));
    let steps = unjoined.chain(join.conditions.iter().cloned()).map(Step::Filter).collect();
    let (statement, _) = queries.iter().find(|(statement, _)| statement.transform == root)?;
    let mut publisher =
        publisher(scope, statement, stream, Query { steps, outputs: join.outputs.clone() }).ok()?;

    let last = |values: Vec<Scalar>| Scalar::Call(Function::Greatest(Collation::Binary), values);
    let arrivals: Vec<Scalar> =
        sides.iter().map(|side| scope.column(*side, Attribute::Arrival).into()).collect();
    let clocks = sides.iter().zip(&arrivals).rev().flat_map(|(side, arrival)| {
        [arrival.clone().equals(last(arrivals.clone())), read_time(scope, *side)]
    });
    let clock = Scalar::Call(Function::Case, clocks.chain([Scalar::NULL]).collect());
    publisher.cause = Some([last(arrivals), clock]);
    publisher.read_at =
        Some(last(sides.iter().map(|side| position(scope, *side).scalar()).collect()));
    publisher.is_merged = true;
    let reduce = choose_reduction(scope, std::slice::from_ref(&publisher));
    check_publication_order(scope, &publisher, &reduce).ok()?;
    scope.note(format!("the {} transforms are the sides of one inner join", sides.len()));
    Some(publisher)
}

/// The statements of a join that was not merged which publish even when their match is yet to come.
pub fn early_sides(
    scope: &Scope,
    models: &Models,
    queries: &[(&Statement, Query)],
) -> Vec<StatementId> {
    let mirrors = |table: usize, side: &Statement| {
        models.lasting_mirror(table).is_some_and(|mirror| mirror.transform == side.transform)
    };
    let is_early = |(side, query): &&(&Statement, Query)| {
        let is_required = |table: usize| {
            query
                .steps
                .iter()
                .any(|step| matches!(step, Step::Scan { table: own, .. } if *own == table))
        };
        queries.iter().any(|(other, answer)| {
            other.transform != side.transform
                && answer.tables().into_iter().any(|table| mirrors(table, side))
                && query
                    .tables()
                    .into_iter()
                    .any(|table| mirrors(table, other) && !is_required(table))
        })
    };
    let sides = queries.iter().filter(|_| scope.is_table());
    sides.filter(is_early).map(|(side, _)| side.id()).collect()
}

fn canonical(
    scope: &mut Scope,
    models: &Models,
    statement: &Statement,
    mut query: Query,
) -> Option<Canonical> {
    read_own_rows(scope, models, statement, &mut query);
    let (mut transforms, mut values, mut conditions) =
        (BTreeSet::from([statement.transform]), BTreeMap::new(), Vec::new());
    for step in &query.steps {
        match step {
            Step::Filter(condition) if step.tables().is_empty() => {
                conditions.push(condition.clone())
            }
            Step::Scan { table, columns } => {
                let mirror = models.lasting_mirror(*table)?;
                transforms.insert(mirror.transform).then_some(())?;
                values.extend(assigned(columns, &mirror.values));
                conditions.extend(mirror.guards.iter().cloned());
            }
            _ => return None,
        }
    }
    (query.tables().len() + 1 == transforms.len()).then_some(())?;

    let (mut classes, mut others) = (Vec::<BTreeSet<Scalar>>::new(), BTreeSet::new());
    for condition in conditions.into_iter().flat_map(|condition| {
        crate::simplify::conjuncts(scope.folded(condition.substituted(&values)))
    }) {
        match &condition {
            Scalar::Call(Function::Compare(Comparison::Equal, rules), sides)
                if rules.collation == Collation::Binary
                    && sides.iter().all(|side| side_of(scope, side).is_some()) =>
            {
                let mut class: BTreeSet<_> = sides
                    .iter()
                    .map(|side| compared(scope.folded(converted(side, rules.affinity))))
                    .collect();
                class.extend(
                    classes
                        .extract_if(.., |other| !other.is_disjoint(&class.clone()))
                        .flatten()
                        .collect::<Vec<_>>(),
                );
                classes.push(class);
            }
            _ => drop(others.insert(condition)),
        }
    }
    // A value that equals only itself is just not NULL, and one that equals another is so already.
    for class in classes.extract_if(.., |class| class.len() == 1) {
        others.extend(
            class
                .into_iter()
                .flat_map(|value| crate::simplify::conjuncts(scope.folded(value.not_null()))),
        );
    }
    others.retain(|condition| {
        !classes.iter().flatten().any(|value| {
            super::model::is_never_null(value, [condition].into_iter()) && value.may_be_null()
        })
    });
    // Equal text is the same text, so any member of such a class stands for the others.
    let mut outputs: Vec<_> =
        query.outputs.into_iter().map(|output| scope.folded(output.substituted(&values))).collect();
    for class in classes
        .iter()
        .filter(|class| class.iter().all(|value| value.classes().within(Classes::TEXT)))
    {
        let first = class.first()?;
        outputs.iter_mut().for_each(|output| {
            output.rewrite(&mut |part| {
                if class.contains(part) {
                    *part = first.clone()
                }
            })
        });
    }
    Some(Canonical {
        transforms,
        classes: classes.into_iter().collect(),
        conditions: others,
        outputs,
    })
}

/// The one transform whose document a value comes from.
fn side_of(scope: &Scope, value: &Scalar) -> Option<usize> {
    let owners: BTreeSet<_> = value.free().into_iter().map(|column| scope.owner(column)).collect();
    owners.first().copied().flatten().filter(|_| owners.len() == 1 && !value.may_fail())
}

/// Joins `root` with every side in `unjoined` that it reaches, noting the equalities that are `used`.
fn join_tree(
    scope: &mut Scope,
    root: usize,
    join: &Canonical,
    unjoined: &mut BTreeSet<usize>,
    used: &mut BTreeSet<(Scalar, Scalar)>,
) -> RelId {
    // A side's own conditions go first, since they may be what makes its values safe to compute.
    let own = join
        .conditions
        .iter()
        .filter(|condition| side_of(scope, condition) == Some(root))
        .cloned()
        .map(Step::Filter);
    let mut stream =
        scope.extend(&scope.transform(root).name, None, scope.rows(root), own.collect());
    let mut neighbours = Vec::new();
    for side in unjoined.clone() {
        let member = |class: &BTreeSet<Scalar>, side| {
            class.iter().find(|value| side_of(scope, value) == Some(side)).cloned()
        };
        let pairs: Vec<_> = join
            .classes
            .iter()
            .filter_map(|class| member(class, root).zip(member(class, side)))
            .collect();
        if !pairs.is_empty() {
            unjoined.remove(&side);
            neighbours.push((side, pairs));
        }
    }
    for (side, pairs) in neighbours {
        used.extend(
            pairs.iter().flat_map(|(a, b)| [(a.clone(), b.clone()), (b.clone(), a.clone())]),
        );
        let unique = source_key(scope, side).is_some_and(|key| {
            key.iter().all(|part| pairs.iter().any(|(_, own)| origin(own) == origin(part)))
        });
        let (left, right): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let [left, right] = [left, right].map(|values| {
            Scalar::Call(Function::MatchKey(vec![Collation::Binary; values.len()]), values)
        });
        let other = join_tree(scope, side, join, unjoined, used);
        stream = stream::join(scope.graph, None, [(stream, left), (other, right)], unique);
    }
    stream
}
