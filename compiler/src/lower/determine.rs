//! Works out what a key determines: which values are the same in any two rows that agree on it.

use flowc_runtime::json::{Format, Types};
use flowc_runtime::spec::Coercion;
use flowc_runtime::sql::Affinity;

use crate::ir::{Binding, Classes, ColumnSet, Function, Literal, Scalar};

/// The innermost expression that `scalar` is a one-to-one function of, taking an absent field
/// and a null one to be the same, and equal numbers too.
pub fn origin(scalar: &Scalar) -> &Scalar {
    let Scalar::Call(function, arguments) = scalar else { return scalar };
    let one_to_one = match (function, &arguments[..]) {
        // Text that is published as an array or an object is no valid key.
        // A blob could meet the text of its base64, but only where some expression makes blobs.
        (Function::Publish | Function::Embed, [value]) => {
            value.column().is_some()
                || !value.classes().overlaps(Classes::BLOB)
                || !value.classes().overlaps(Classes::TEXT)
        }
        (Function::Plain | Function::Rounded | Function::Within(_), _) => true,
        (Function::Bind(Binding { coercion: Coercion::None, facts, .. }), _) => {
            let mixes = |a, b| facts.types.overlaps(a) && facts.types.overlaps(b);
            !mixes(Types::BOOLEAN, Types::INTEGER)
                && !mixes(Types::STRING, Types::ARRAY | Types::OBJECT)
        }
        (Function::Coalesce, [_, Scalar::Literal(Literal::Json(null))]) => null == b"null",
        (Function::Store(affinity), [Scalar::Call(Function::Bind(Binding { facts, .. }), _)]) => {
            match (affinity, facts.types - Types::NULL) {
                (Affinity::Integer | Affinity::Numeric, Types::STRING) => {
                    facts.format == Some(Format::Uuid)
                }
                (Affinity::Integer | Affinity::Numeric, types) => Types::NUMBER.contains(types),
                // As text, 1 and 1.0 differ.
                (Affinity::Text, types) => types == Types::INTEGER && facts.settled,
                _ => false,
            }
        }
        _ => false,
    };
    if one_to_one { origin(&arguments[0]) } else { scalar }
}

/// Rows that agree on `key` agree on `columns`.
#[derive(Clone)]
pub struct Dependency {
    pub key: Vec<Scalar>,
    pub columns: ColumnSet,
    /// True if `columns` are computed from `key`. They may then differ for keys that only compare
    /// equal, such as 1 and 1.0.
    pub is_function: bool,
}

/// What is known of the rows of a stream.
#[derive(Default)]
pub struct Dependencies {
    /// A stream's row is joined from several rows. For each of those, this is the key that
    /// identifies it, if there is one.
    pub rows: Vec<Option<Dependency>>,
    pub derived: Vec<Dependency>,
    pub equal: Vec<(Scalar, Scalar)>,
}

impl Dependencies {
    pub fn given(&self, values: &[Scalar], columns: ColumnSet) -> Known {
        Known::new(
            values,
            columns,
            &self.rows.iter().flatten().chain(&self.derived).cloned().collect::<Vec<_>>(),
            &self.equal,
        )
    }
}

#[derive(Default)]
pub struct Known {
    values: Vec<Scalar>,
    columns: ColumnSet,
}

impl Known {
    /// What follows from `values` and `columns`, given `dependencies` and pairs that are equal.
    pub fn new(
        values: &[Scalar],
        columns: ColumnSet,
        dependencies: &[Dependency],
        equal: &[(Scalar, Scalar)],
    ) -> Known {
        let mut known =
            Known { values: values.iter().map(|value| origin(value).clone()).collect(), columns };
        loop {
            let before = (known.values.len(), known.columns.len());
            for (from, to) in equal.iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
                if known.has(from) && !known.has(to) {
                    known.values.push(origin(to).clone());
                }
            }
            for Dependency { key, columns, is_function } in dependencies {
                if key.iter().all(|part| {
                    if *is_function { known.has_exactly(part) } else { known.has(part) }
                }) {
                    known.columns.extend(columns);
                }
            }
            if before == (known.values.len(), known.columns.len()) {
                return known;
            }
        }
    }

    /// Whether `scalar` is known to compare equal in the two rows, as 1 and 1.0 do.
    pub fn has(&self, scalar: &Scalar) -> bool {
        self.values.contains(origin(scalar)) || self.has_exactly(scalar)
    }

    pub fn has_exactly(&self, scalar: &Scalar) -> bool {
        !scalar.is_volatile() && scalar.free().is_subset(&self.columns)
    }

    pub fn has_columns(&self, columns: &ColumnSet) -> bool {
        columns.is_subset(&self.columns)
    }
}
