//! Lowers a list of steps, and chooses the order of its joins.
//!
//! Nothing is known of sizes, so it goes by keys. A join that finds at most one row comes before one
//! that may find many, and tables that are looked up are joined to one another first. A change to a
//! table of facts then passes through few joins.

use std::collections::BTreeMap;

use flowc_runtime::sql::Value;

use super::links::Link;
use super::{Lowering, Stream};
use crate::ir::{ColumnSet, Function, Lowered, Scalar, Step};
use crate::lower::stream;
use crate::rel::{Match, Matching, Rel};
use crate::simplify::conjuncts;

/// A VALUES with at most this many rows is looped over for each input row, rather than joined.
const FEW_ROWS: usize = 32;

/// Whether a step gives rows that depend on no others.
fn is_relation(step: &Step) -> bool {
    match step {
        Step::Filter(_) | Step::Let { .. } | Step::Optional(_) => false,
        Step::Union { branches, .. }
            if branches.len() <= FEW_ROWS
                && !step.scans()
                && branches.iter().all(|each| !each.multiplies()) =>
        {
            false
        }
        _ => step.free().is_empty() && (step.multiplies() || step.scans()),
    }
}

/// Whether a step costs little and cannot add rows.
fn is_light(step: &Step) -> bool {
    match step {
        Step::Filter(condition) => !condition.scans(),
        Step::Let { value, .. } => !value.may_fail(),
        _ => false,
    }
}

fn is_semi_join(step: &Step) -> bool {
    matches!(step, Step::Filter(condition) if matches!(condition.call_of(&Function::Coalesce), Some([Scalar::Subquery(_), _])))
}

fn disjuncts(condition: &Scalar) -> Vec<Vec<Scalar>> {
    match condition.call_of(&Function::Or) {
        Some(parts) => parts.iter().flat_map(disjuncts).collect(),
        None => vec![conjuncts(condition.clone())],
    }
}

/// The streams of a block that are not joined yet, and the steps that are not applied yet.
struct Block {
    streams: Vec<Stream>,
    /// Each with the columns that it needs.
    pending: Vec<(Step, ColumnSet)>,
}

/// The links between each two streams, both ways round, with their places among the pending steps.
type Links = BTreeMap<[usize; 2], Vec<(usize, Link)>>;

impl Block {
    fn home(&self, columns: &ColumnSet) -> Option<usize> {
        self.streams.iter().position(|rows| columns.is_subset(&rows.columns))
    }

    /// Takes the first step of some kind that one stream has all the columns for, with that stream.
    fn take_step(&mut self, is_wanted: fn(&Step) -> bool) -> Option<(usize, Step)> {
        let mut wanted = self.pending.iter().enumerate().filter(|(_, (step, _))| is_wanted(step));
        let (at, home) = wanted.find_map(|(at, (_, needed))| Some((at, self.home(needed)?)))?;
        Some((home, self.pending.remove(at).0))
    }

    /// Derives conditions from an OR over several streams: those that all its branches share, and
    /// one for each stream that every branch restricts.
    fn implied(&self, condition: &Scalar) -> Vec<Scalar> {
        let mut branches = disjuncts(condition);
        if branches.len() == 1 || self.home(&condition.free()).is_some() {
            return Vec::new();
        }
        branches.iter_mut().for_each(|parts| parts.retain(|part| !part.may_fail()));
        let common = branches[0]
            .iter()
            .filter(|part| branches.iter().all(|other| other.contains(part)))
            .cloned();
        let of_each = self.streams.iter().filter_map(|rows| {
            let own = branches.iter().map(|parts| {
                let own: Vec<_> = parts
                    .iter()
                    .filter(|part| part.free().is_subset(&rows.columns))
                    .cloned()
                    .collect();
                (!own.is_empty()).then(|| Scalar::all(own))
            });
            own.collect::<Option<Vec<_>>>().map(Scalar::any)
        });
        common.chain(of_each).collect()
    }

    fn links(&self) -> Links {
        let mut links = Links::new();
        for (at, (step, _)) in self.pending.iter().enumerate() {
            let Some(link) =
                (if let Step::Filter(condition) = step { Link::of(condition) } else { None })
            else {
                continue;
            };
            if let [Some(a), Some(b)] = link.sides.each_ref().map(|side| {
                Some(side.free()).filter(|used| !used.is_empty()).and_then(|used| self.home(&used))
            }) && a != b
            {
                links.entry([a, b]).or_default().push((at, link.clone()));
                links.entry([b, a]).or_default().push((at, link.flipped()));
            }
        }
        links
    }

    /// Whether the equalities among `links` find at most one row of stream `other`.
    fn is_lookup(&self, other: usize, links: &[(usize, Link)]) -> bool {
        let pinned = links
            .iter()
            .filter(|(_, link)| link.is_equality())
            .map(|(_, link)| link.sides[1].free());
        let pinned: ColumnSet = pinned.filter(|used| used.len() == 1).flatten().collect();
        self.streams[other].key.as_ref().is_some_and(|key| key.is_subset(&pinned))
    }

    fn best_equijoin(&self, links: &Links) -> Option<[usize; 2]> {
        let equal =
            || links.iter().rev().filter(|(_, all)| all.iter().any(|(_, link)| link.is_equality()));
        let looks_up: Vec<_> = equal()
            .filter(|([_, other], all)| self.is_lookup(*other, all))
            .map(|(pair, _)| *pair)
            .collect();
        let merit = |[own, other]: &[usize; 2]| {
            let is_last = !looks_up.iter().any(|[from, to]| from == other && to != own);
            (looks_up.contains(&[*own, *other]), is_last, self.streams[*other].is_filtered)
        };
        equal().map(|(pair, _)| *pair).max_by_key(merit)
    }

    /// Two streams that no equality links: if possible, ones that some step needs together.
    fn next_pair(&self, links: &Links) -> [usize; 2] {
        let homes = |needed: &ColumnSet| {
            Vec::from_iter(
                (0..self.streams.len())
                    .filter(|at| !needed.is_disjoint(&self.streams[*at].columns)),
            )
        };
        let needed =
            self.pending.iter().find_map(|(_, needed)| homes(needed).first_chunk().copied());
        links.keys().next().copied().or(needed).unwrap_or([0, 1])
    }
}

/// The bounds that the second stream puts on one value of the first, lower and upper. Two are preferred to one.
fn interval(links: &[Link]) -> [Option<&Link>; 2] {
    let bounds = |point: &Link| {
        let on_point = |link: &&Link| {
            (&link.sides[0], link.rules) == (&point.sides[0], point.rules)
                && !link.sides.iter().any(Scalar::scans)
        };
        [false, true].map(|is_upper| {
            links.iter().filter(on_point).find(|link| link.is_upper_bound() == Some(is_upper))
        })
    };
    links.iter().map(bounds).max_by_key(|found| found.iter().flatten().count()).unwrap_or_default()
}

impl Lowering<'_, '_> {
    /// Applies `steps` to `input`.
    pub(super) fn block(&mut self, input: Stream, steps: Vec<Step>) -> Lowered<Stream> {
        self.find_rank_limits(&steps);
        let (relations, others): (Vec<_>, Vec<_>) = steps.into_iter().partition(is_relation);
        let mut streams = Vec::from_iter(
            Some(input).filter(|input| !self.is_unit(input) || relations.is_empty()),
        );
        for relation in relations {
            let start = self.unit();
            streams.push(self.apply(start, relation)?);
        }
        let mut block = Block { streams, pending: Vec::new() };
        for step in others {
            let implied = if let Step::Filter(condition) = &step {
                block.implied(condition)
            } else {
                Vec::new()
            };
            block.pending.extend(
                implied
                    .into_iter()
                    .map(Step::Filter)
                    .chain([step])
                    .map(|step| (step.clone(), step.free())),
            );
        }
        loop {
            let mut next = block.take_step(is_light).or_else(|| block.take_step(is_semi_join));
            let links = if next.is_none() { block.links() } else { Links::new() };
            let equijoin = block.best_equijoin(&links);
            next = next.or_else(|| equijoin.is_none().then(|| block.take_step(|_| true)).flatten());
            match next {
                Some((home, step)) => {
                    block.streams[home] = self.apply(block.streams[home].clone(), step)?
                }
                None if block.streams.len() == 1 => return Ok(block.streams.remove(0)),
                None => {
                    let pair = equijoin.unwrap_or_else(|| block.next_pair(&links));
                    self.join_pair(&mut block, pair, links)?;
                }
            }
        }
    }

    fn join_pair(&mut self, block: &mut Block, mut pair: [usize; 2], links: Links) -> Lowered<()> {
        let between = |pair: [usize; 2]| links.get(&pair).cloned().unwrap_or_default();
        let bare = |pair| Vec::from_iter(between(pair).into_iter().map(|(_, link)| link));
        let bounds = |pair| interval(&bare(pair)).iter().flatten().count();
        let (is_lookup, is_looping) =
            (block.is_lookup(pair[1], &between(pair)), pair.map(|at| block.streams[at].is_looping));
        let has_equality = bare(pair).iter().any(Link::is_equality);
        let may_use_range = is_looping == [false; 2] && !(has_equality && is_lookup);
        let is_swapped =
            is_looping[1] || may_use_range && bounds([pair[1], pair[0]]) > bounds(pair);
        is_swapped.then(|| pair.reverse());
        let (is_lookup, uses_range) =
            (is_lookup && !is_swapped, may_use_range && bounds(pair) > usize::from(has_equality));

        let (places, equalities): (Vec<_>, Vec<_>) =
            between(pair).into_iter().filter(|(_, link)| link.is_equality()).unzip();
        places.into_iter().rev().for_each(|at| drop(block.pending.remove(at)));
        let (mut sides, mut keys) =
            (pair.map(|at| block.streams[at].clone()), self.keys(&equalities));
        for (side, key) in sides.iter_mut().zip(&mut keys) {
            self.resolve_all(side, [key])?;
        }
        let is_single = |rows: &Stream| rows.key == Some(ColumnSet::new());
        self.scope.findings.has_cross_product |=
            !has_equality && !uses_range && !sides.iter().any(is_single);

        let order = if pair[0] < pair[1] { [0, 1] } else { [1, 0] }
            .map(|side| sides[side].order.clone())
            .concat();
        let (all, [left, right]) = (bare(pair), sides);
        let joined = match interval(&all) {
            ends @ ([Some(point), _] | [_, Some(point)]) if uses_range => {
                let end = |at: usize, open: &[u8]| {
                    ends[at].map_or(Value::Blob(open).into(), |link| self.ranked(link, 1))
                };
                let kind = Matching::Range {
                    point: self.ranked(point, 0),
                    interval: [end(0, &[]), end(1, &[0xff])],
                };
                self.matched(left, right, keys, kind)
            }
            _ => self.inner_join(left, right, keys, is_lookup),
        };
        pair.sort_unstable();
        block.streams[pair[0]] = Stream { order, ..joined };
        block.streams.remove(pair[1]);
        Ok(())
    }

    /// The stream of `rel`, which joins `left` to `right`.
    fn joined(
        &self,
        rel: crate::rel::RelId,
        left: Stream,
        right: Stream,
        is_lookup: bool,
    ) -> Stream {
        Stream {
            order: [left.order, right.order].concat(),
            key: if is_lookup {
                left.key
            } else {
                left.key.zip(right.key).map(|(left, right)| &left | &right)
            },
            is_filtered: left.is_filtered || right.is_filtered,
            is_looping: left.is_looping,
            ..self.stream(rel)
        }
    }

    fn matched(
        &mut self,
        left: Stream,
        right: Stream,
        keys: [Scalar; 2],
        kind: Matching,
    ) -> Stream {
        let name = format!("with_{}", self.scope.graph.name(right.rel));
        let rel = self.scope.graph.add(
            name,
            None,
            Rel::Match(Box::new(Match { sides: [left.rel, right.rel], keys, kind })),
        );
        self.joined(rel, left, right, false)
    }

    pub(super) fn inner_join(
        &mut self,
        left: Stream,
        right: Stream,
        keys: [Scalar; 2],
        is_lookup: bool,
    ) -> Stream {
        if self.is_unit(&left) {
            return right;
        } else if left.is_looping {
            return self.matched(left, right, keys, Matching::Inner);
        }
        let [left_key, right_key] = keys;
        let rel = stream::join(
            self.scope.graph,
            None,
            [(left.rel, left_key), (right.rel, right_key)],
            is_lookup,
        );
        self.joined(rel, left, right, is_lookup)
    }

    pub(super) fn left_join(&mut self, left: Stream, right: Stream, keys: [Scalar; 2]) -> Stream {
        Stream { is_filtered: left.is_filtered, ..self.matched(left, right, keys, Matching::Left) }
    }

    /// A left join to rows that each have a key of their own.
    pub(super) fn look_up(&mut self, left: Stream, right: Stream, keys: [Scalar; 2]) -> Stream {
        self.left_join(
            left,
            Stream { order: Vec::new(), key: Some(ColumnSet::new()), ..right },
            keys,
        )
    }
}
