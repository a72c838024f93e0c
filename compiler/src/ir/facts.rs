//! What can be told of an expression or a relation without running it.

use std::ops::{BitOr, Sub};

use flowc_runtime::json::{Format, Types};
use flowc_runtime::spec::Coercion;
use flowc_runtime::sql::{Affinity, Collation};

use super::{Binding, ColumnId, Facts, Function, Literal, Operator, Query, Scalar, Step, defined};

/// A set of SQLite's storage classes, with reals told apart by what they can be equal to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Classes(u8);

impl Classes {
    pub const NONE: Classes = Classes(0);
    pub const NULL: Classes = Classes(1);
    pub const INTEGER: Classes = Classes(2);
    /// A real that no integer equals.
    pub const FRACTION: Classes = Classes(4);
    /// A real that an integer equals.
    const WHOLE: Classes = Classes(64);

    pub const REAL: Classes = Classes(4 | 64);
    pub const NUMBER: Classes = Classes(2 | Classes::REAL.0);
    pub const TEXT: Classes = Classes(8);
    pub const BLOB: Classes = Classes(16);
    /// Text with the JSON subtype.
    pub const JSON: Classes = Classes(32);
    pub const ANY: Classes = Classes(127);

    pub fn overlaps(self, other: Classes) -> bool {
        self.0 & other.0 != 0
    }

    /// Whether every value is NULL or one of `other`.
    pub fn within(self, other: Classes) -> bool {
        !(self - Classes::NULL).overlaps(Classes::ANY - other)
    }

    /// Whether two values can be equal and yet differ, as 1 and 1.0 do, or 'a' and 'A' under NOCASE.
    /// The sign of a zero does not count, or no extreme of floats could be kept up to date.
    pub fn has_ties(self, collation: Collation) -> bool {
        self.overlaps(Classes::INTEGER) && self.overlaps(Classes::WHOLE)
            || collation != Collation::Binary && self.overlaps(Classes::TEXT | Classes::JSON)
    }

    fn when(self, condition: bool) -> Classes {
        if condition { self } else { Classes::NONE }
    }
}

impl BitOr for Classes {
    type Output = Classes;

    fn bitor(self, other: Classes) -> Classes {
        Classes(self.0 | other.0)
    }
}

impl Sub for Classes {
    type Output = Classes;

    fn sub(self, other: Classes) -> Classes {
        Classes(self.0 & !other.0)
    }
}

impl Facts {
    /// The classes that the field is bound as, unless it is coerced.
    pub fn classes(&self) -> Classes {
        let has = |types| self.types.overlaps(types);
        // An integer past 64 bits is a real however it is written.
        let reals = if self.settled { Classes::FRACTION } else { Classes::REAL };
        Classes::NULL.when(has(Types::NULL) || !self.certain)
            | Classes::INTEGER.when(has(Types::BOOLEAN | Types::INTEGER))
            | reals.when(has(Types::NUMBER))
            | Classes::TEXT.when(has(Types::STRING | Types::ARRAY | Types::OBJECT))
    }

    /// Whether it can be a string that looks like an array or an object, which publishing parses.
    pub fn may_look_like_json(&self) -> bool {
        self.types.overlaps(Types::STRING)
            && !matches!(
                self.format,
                Some(Format::Uuid | Format::Date | Format::DateTime | Format::Time)
            )
    }
}

impl Binding {
    /// Whether its value is just the text between the field's quotes, if the field is not null.
    pub fn only_unquotes(&self) -> bool {
        let is_string = self.facts.types - Types::NULL == Types::STRING;
        is_string && !self.facts.may_look_like_json() && self.coercion == Coercion::None
    }

    fn classes(&self) -> Classes {
        let coerced = match self.coercion {
            Coercion::None => Classes::NONE,
            Coercion::Integer => Classes::INTEGER,
            Coercion::Real => Classes::REAL | Classes::NULL,
            Coercion::Base64 => Classes::BLOB,
        };
        self.facts.classes() | coerced.when(self.facts.types.overlaps(Types::STRING))
    }
}

impl Scalar {
    /// The classes that the value can have.
    pub fn classes(&self) -> Classes {
        self.classes_given(&|_| Classes::ANY)
    }

    /// The classes that the value can have, given the classes of its columns.
    pub fn classes_given(&self, of_column: &dyn Fn(ColumnId) -> Classes) -> Classes {
        let (function, arguments) = match self {
            Scalar::Literal(Literal::Null) => return Classes::NULL,
            Scalar::Literal(Literal::Integer(_)) => return Classes::INTEGER,
            Scalar::Literal(Literal::Real(bits)) if f64::from_bits(*bits).fract() != 0.0 => {
                return Classes::FRACTION;
            }
            Scalar::Literal(Literal::Real(_)) => return Classes::WHOLE,
            Scalar::Literal(Literal::Text(_)) => return Classes::TEXT,
            Scalar::Literal(Literal::Json(_)) => return Classes::JSON,
            Scalar::Literal(Literal::Blob(_)) => return Classes::BLOB,
            Scalar::Column(column) => return of_column(*column),
            Scalar::Subquery(query) => {
                return query.outputs[0].classes_given(of_column) | Classes::NULL;
            }
            Scalar::Call(function, arguments) => (function, arguments),
        };
        let each: Vec<Classes> =
            arguments.iter().map(|argument| argument.classes_given(of_column)).collect();
        let all = each.iter().fold(Classes::NONE, |all, classes| all | *classes);
        let null = Classes::NULL.when(all.overlaps(Classes::NULL));
        let plain = (all - Classes::JSON) | Classes::TEXT.when(all.overlaps(Classes::JSON));
        match function {
            Function::Bind(binding) => binding.classes(),
            Function::BindJson(binding) => binding.classes() | Classes::JSON,
            Function::Operator(Operator::Concatenate) => Classes::TEXT | null,
            Function::Operator(_) => Classes::NUMBER | Classes::NULL,
            Function::Compare(..)
            | Function::And
            | Function::Between
            | Function::Or
            | Function::Not
            | Function::Cast(Affinity::Integer) => Classes::INTEGER | null,
            Function::IsNull | Function::Is(_) => Classes::INTEGER,
            Function::Cast(Affinity::Real) => Classes::REAL | null,
            Function::Cast(Affinity::Text) => {
                Classes::TEXT | Classes::JSON.when(all.overlaps(Classes::JSON)) | null
            }
            Function::Case => each
                .iter()
                .skip(1)
                .step_by(2)
                .chain(each.last())
                .fold(Classes::NONE, |all, classes| all | *classes),
            Function::Coalesce => {
                all - Classes::NULL
                    .when(each.iter().any(|classes| !classes.overlaps(Classes::NULL)))
            }
            Function::Plain | Function::Store(Affinity::Blob) => plain,
            Function::Store(Affinity::Text) => (plain - Classes::NUMBER) | Classes::TEXT,
            Function::Store(Affinity::Real) => (plain - Classes::NUMBER) | Classes::REAL,
            Function::Store(_) => (plain - Classes::NUMBER) | Classes::INTEGER | Classes::FRACTION,
            Function::Fail(_) => Classes::NONE,
            Function::Within(classes) => *classes,
            Function::Position(_) | Function::SortKey(_) | Function::List => Classes::BLOB,
            Function::Summand | Function::Summed if all.within(Classes::NUMBER) => all,
            Function::Summand | Function::Summed => Classes::NUMBER | Classes::NULL,
            Function::Least(_) | Function::Greatest(_) => all,
            Function::MatchKey(_) => Classes::BLOB | null,
            Function::Publish | Function::PublishDocument | Function::Embed | Function::Key => {
                Classes::JSON
            }
            Function::Rounded | Function::Mixed(_) => all,
            Function::Sql(name) if name == "json" => Classes::JSON | null,
            Function::Sql(name) if matches!(name.as_str(), "json_array" | "json_object") => {
                Classes::JSON
            }
            Function::Sql(name) if matches!(name.as_str(), "lower" | "upper") => {
                Classes::TEXT | null
            }
            Function::Sql(name)
                if matches!(name.as_str(), "date" | "datetime" | "strftime" | "time") =>
            {
                Classes::TEXT | Classes::NULL
            }
            Function::Sql(name) if name == "round" => Classes::REAL | null,
            _ => Classes::ANY,
        }
    }

    pub fn may_be_null(&self) -> bool {
        self.classes().overlaps(Classes::NULL)
    }

    pub fn is_volatile(&self) -> bool {
        self.has(|part| matches!(part, Scalar::Call(Function::Volatile(_), _)))
    }

    /// The field that it is, as bound or as stored.
    fn binding(&self) -> Option<&Binding> {
        match self {
            Scalar::Call(Function::Bind(binding), _) => Some(binding),
            Scalar::Call(Function::Store(_), value) => value[0].binding(),
            _ => None,
        }
    }

    /// A blob cannot be published, nor text that is not UTF-8, nor JSON that nests too deep.
    fn is_publishable(&self, parses_json: bool) -> bool {
        let is_safe = |binding: &Binding| {
            let may_nest = binding.facts.may_look_like_json() || binding.pointer.is_empty();
            binding.coercion != Coercion::Base64 && !(parses_json && may_nest)
        };
        self.binding().is_some_and(is_safe) || self.classes().within(Classes::NUMBER)
    }

    /// Whether evaluating it can stop the run. Binding is checked apart, before any statement.
    pub fn may_fail(&self) -> bool {
        const SAFE: &[&str] = &[
            "date",
            "datetime",
            "instr",
            "julianday",
            "length",
            "lower",
            "ltrim",
            "round",
            "rtrim",
            "substr",
            "trim",
            "typeof",
            "unixepoch",
            "upper",
        ];
        self.has(|part| match part {
            Scalar::Call(Function::Sql(name), arguments) if name == "json" => {
                let Scalar::Call(Function::BindJson(binding), _) = &arguments[0] else {
                    return true;
                };
                binding.facts.types.overlaps(Types::STRING)
            }
            Scalar::Call(Function::Sql(name), _) => !SAFE.contains(&name.as_str()),
            Scalar::Call(Function::Embed, value) => !value[0].is_publishable(false),
            Scalar::Call(Function::Publish | Function::PublishDocument, value) => {
                !value[0].is_publishable(true)
            }
            Scalar::Call(function, _) => matches!(
                function,
                Function::Fail(_)
                    | Function::Summed
                    | Function::OnlyRow
                    | Function::Bindable(_)
                    | Function::Accept(_)
                    | Function::CheckReduced(_)
                    | Function::CheckReadable(_)
            ),
            Scalar::Subquery(_) => true,
            Scalar::Literal(_) | Scalar::Column(_) => false,
        })
    }
}

impl Step {
    /// Whether it can turn one row into several.
    pub fn multiplies(&self) -> bool {
        match self {
            Step::Filter(_) | Step::Let { .. } => false,
            Step::Each { .. }
            | Step::Scan { .. }
            | Step::Unpack { .. }
            | Step::Recursive { .. } => true,
            Step::Union { branches, .. } => {
                branches.len() > 1 || branches.iter().any(Query::multiplies)
            }
            Step::Aggregate { keys, .. } if keys.is_empty() => false,
            Step::Limit { count, .. } if *count == Scalar::TRUE => false,
            _ => self.parts().1.into_iter().flatten().any(Step::multiplies),
        }
    }
}

/// Whether the rows come in the order in which generated code makes them.
pub fn is_ordered(steps: &[Step]) -> bool {
    let loops: Vec<_> = steps.iter().enumerate().filter(|(_, step)| step.multiplies()).collect();
    // A loop cannot be moved outside one whose rows it is made from, nor can a left join.
    let nested = loops.array_windows().all(|[(_, outer), (at, inner)]| {
        let own = defined(std::slice::from_ref(inner));
        let stays_left = matches!(inner, Step::Optional(_))
            && steps[at + 1..]
                .iter()
                .all(|later| !matches!(later, Step::Filter(_)) || later.free().is_disjoint(&own));
        stays_left
            || matches!(inner, Step::Each { .. })
                && outer.defines().iter().any(|column| inner.free().contains(column))
    });
    nested
        && loops.iter().all(|(_, step)| match step {
            Step::Each { .. } | Step::Aggregate { .. } => true,
            Step::Scan { .. } | Step::Window { .. } => false,
            Step::Unpack { ordered, .. } => *ordered,
            _ => step.parts().1.into_iter().all(|input| is_ordered(input)),
        })
}

impl Query {
    pub fn multiplies(&self) -> bool {
        self.steps.iter().any(Step::multiplies)
    }

    /// Whether running it can stop the run. Any loop may, except over an array that has been validated.
    pub fn may_fail(&self) -> bool {
        let is_safe =
            |step: &Step| matches!(step, Step::Each { item: Some(_), .. }) || !step.multiplies();
        self.has(Scalar::may_fail) || !self.steps.iter().all(is_safe)
    }

    /// Whether simplifying has shown that it has no rows.
    pub fn is_empty(&self) -> bool {
        self.steps.contains(&Step::Filter(Scalar::FALSE))
    }
}
