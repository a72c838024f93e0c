//! Finds the equalities by which a scan's rows can be looked up.

use flowc_runtime::sql::{Affinity, Collation};

use crate::bind::converted;
use crate::catalog::Table;
use crate::ir::{ColumnId, ColumnSet, Comparison, Function, Scalar, Step};

/// `inner = outer`, where only `inner` uses the scan. Both are converted as the comparison does.
#[derive(Clone)]
pub struct Equality {
    pub inner: Scalar,
    pub outer: Scalar,
    pub collation: Collation,
    /// The column that `inner` is, if the comparison tells its values apart just as the table does.
    pub column: Option<usize>,
}

/// The conditions on a scan, grouped by the columns that they use.
#[derive(Clone, Default)]
pub struct Conditions {
    pub equalities: Vec<Equality>,
    /// The conditions that use only the scan's columns.
    pub inner: Vec<Scalar>,
    /// The conditions that use only columns which are known before the scan.
    pub outer: Vec<Scalar>,
    pub others: Vec<Scalar>,
    /// The conditions that `equalities` came from.
    pub matched: Vec<Scalar>,
}

pub fn filters(steps: &[Step]) -> impl Iterator<Item = &Scalar> {
    steps
        .iter()
        .filter_map(|step| if let Step::Filter(condition) = step { Some(condition) } else { None })
}

impl Conditions {
    /// Sorts `conditions`, given the scan's columns and a test for those whose values are known.
    pub fn of<'c>(
        table: &Table,
        columns: &[ColumnId],
        conditions: impl Iterator<Item = &'c Scalar>,
        is_known: impl Fn(&ColumnSet) -> bool,
    ) -> Conditions {
        let own: ColumnSet = columns.iter().copied().collect();
        let is_inner = |scalar: &Scalar| {
            !scalar.scans() && !scalar.free().is_empty() && scalar.free().is_subset(&own)
        };
        let is_outer = |scalar: &Scalar| {
            !scalar.scans() && scalar.free().is_disjoint(&own) && is_known(&scalar.free())
        };
        let mut sorted = Conditions::default();
        for condition in conditions {
            let equality = match condition {
                Scalar::Call(Function::Compare(Comparison::Equal, rules), sides) => {
                    [(&sides[0], &sides[1]), (&sides[1], &sides[0])]
                        .into_iter()
                        // Looking up evaluates both sides for every row, which SQLite might not.
                        .find(|(inner, outer)| {
                            is_inner(inner) && is_outer(outer) && !inner.may_fail()
                        })
                        .map(|(inner, outer)| {
                            let column =
                                columns.iter().position(|column| inner.column() == Some(*column));
                            let declared = column.and_then(|column| table.columns.get(column));
                            let keeps = |own: Affinity| {
                                rules.affinity == Affinity::Blob
                                    || rules.affinity == own
                                    || rules.affinity.is_numeric() && own.is_numeric()
                            };
                            let unchanged = column.is_some()
                                && declared.is_none_or(|declared| keeps(declared.affinity));
                            Equality {
                                inner: if unchanged {
                                    inner.clone()
                                } else {
                                    converted(inner, rules.affinity)
                                },
                                outer: converted(outer, rules.affinity),
                                collation: rules.collation,
                                column: column.filter(|_| {
                                    unchanged
                                        && declared.is_none_or(|declared| {
                                            declared.collation == rules.collation
                                        })
                                }),
                            }
                        })
                }
                _ => None,
            };
            match equality {
                Some(equality) => {
                    sorted.equalities.push(equality);
                    sorted.matched.push(condition.clone());
                }
                None if is_outer(condition) => sorted.outer.push(condition.clone()),
                None if is_inner(condition) => sorted.inner.push(condition.clone()),
                None => sorted.others.push(condition.clone()),
            }
        }
        sorted
    }

    /// The value that `column` must equal.
    pub fn pinned(&self, column: usize) -> Option<&Scalar> {
        self.equalities
            .iter()
            .find(|equality| equality.column == Some(column))
            .map(|equality| &equality.outer)
    }

    /// Whether at most one row can match. The column after the table's own is where it was written.
    pub fn are_unique(&self, table: &Table) -> bool {
        self.pinned(table.columns.len()).is_some()
            || table.keys.iter().any(|key| key.iter().all(|column| self.pinned(*column).is_some()))
    }

    /// The key of the scan's rows, and the key that they are looked up by.
    pub fn keys(&self) -> [Scalar; 2] {
        let collations = || self.equalities.iter().map(|equality| equality.collation).collect();
        let (inner, outer) = self
            .equalities
            .iter()
            .map(|equality| (equality.inner.clone(), equality.outer.clone()))
            .unzip();
        [inner, outer].map(|values| Scalar::Call(Function::MatchKey(collations()), values))
    }
}

/// Adds `b = x` wherever `a = x` and `a = b`, for columns `a` and `b` of scans that compare alike.
pub fn spread_equalities(tables: &[Table], steps: &mut Vec<Step>) {
    let declared = |steps: &[Step], scalar: &Scalar| {
        steps.iter().find_map(|step| {
            let Step::Scan { table, columns } = step else { return None };
            let column = tables[*table]
                .columns
                .get(columns.iter().position(|column| scalar.column() == Some(*column))?)?;
            Some((column.affinity, column.collation))
        })
    };
    loop {
        let pairs = filters(steps).filter_map(|condition| match condition {
            Scalar::Call(Function::Compare(Comparison::Equal, rules), sides) => {
                Some([(&sides[0], &sides[1], *rules), (&sides[1], &sides[0], *rules)])
            }
            _ => None,
        });
        let pairs: Vec<_> = pairs.flatten().collect();
        let scanned: ColumnSet = steps
            .iter()
            .filter(|step| matches!(step, Step::Scan { .. }))
            .flat_map(Step::defines)
            .collect();
        let alike = pairs.iter().filter(|(a, b, rules)| {
            declared(steps, a).is_some_and(|own| {
                own.1 == Collation::Binary
                    && rules.collation == own.1
                    && declared(steps, b) == Some(own)
            })
        });
        let mut implied = alike.flat_map(|&(a, b, _)| {
            let scanned = &scanned;
            let pins = pairs.iter().filter(move |(column, value, _)| {
                *column == a && value.free().is_disjoint(scanned) && !value.has_subquery()
            });
            pins.map(move |(_, value, rules)| (b, *value, *rules))
        });
        let Some((column, value, rules)) = implied.find(|pair| !pairs.contains(pair)) else {
            return;
        };
        steps.push(Step::Filter(
            column.clone().with(Function::Compare(Comparison::Equal, rules), value.clone()),
        ));
    }
}
