//! The IR as text, for `explain`.

use flowc_runtime::spec::dataflow::{Bound, Framed, Reducer};
use flowc_runtime::sql::{Affinity, Aggregate, Collation, SortKey};

use super::{
    AggregateCall, ColumnId, Columns, Comparison, Function, Literal, Operator, Query, Scalar, Step,
    WindowCalls,
};

fn infix(function: &Function) -> Option<&'static str> {
    Some(match function {
        Function::And | Function::Between => "AND",
        Function::Or => "OR",
        Function::Operator(operator) => match operator {
            Operator::Add => "+",
            Operator::Subtract => "-",
            Operator::Multiply => "*",
            Operator::Divide => "/",
            Operator::Remainder => "%",
            Operator::BitAnd => "&",
            Operator::BitOr => "|",
            Operator::ShiftLeft => "<<",
            Operator::ShiftRight => ">>",
            Operator::Concatenate => "||",
            Operator::BitNot => return None,
        },
        Function::Compare(comparison, _) => match comparison {
            Comparison::Equal => "=",
            Comparison::NotEqual => "!=",
            Comparison::Less => "<",
            Comparison::LessOrEqual => "<=",
            Comparison::Greater => ">",
            Comparison::GreaterOrEqual => ">=",
            Comparison::Is => "IS",
        },
        Function::Sql(name) if name == "->" => "->",
        Function::Sql(name) if name == "->>" => "->>",
        _ => return None,
    })
}

/// The name of an enum's variant, in snake case.
fn name_of(value: &impl std::fmt::Debug) -> String {
    heck::AsSnakeCase(format!("{value:?}").split(['(', ' ']).next().unwrap_or_default()).to_string()
}

pub fn show_reducer(how: &Reducer) -> String {
    match how {
        Reducer::Merge(named, others) => {
            let member = |(name, own): &(String, Reducer)| {
                format!("{}: {}, ", name.escape_debug(), show_reducer(own))
            };
            format!(
                "merge({}*: {})",
                String::from_iter(named.iter().map(member)),
                show_reducer(others)
            )
        }
        Reducer::MinBy(key, ties) | Reducer::MaxBy(key, ties) => {
            let extreme = if let Reducer::MinBy(..) = how { "min" } else { "max" };
            let key: Vec<_> =
                key.iter().map(|part| part.to_string().escape_debug().to_string()).collect();
            format!("{extreme} by {} then {}", key.join(" and "), show_reducer(ties))
        }
        Reducer::Total(function) => name_of(function),
        simple => format!("{simple:?}").to_lowercase(),
    }
}

impl Columns {
    pub fn list(&self, scalars: &[Scalar]) -> String {
        scalars.iter().map(|scalar| self.show(scalar)).collect::<Vec<_>>().join(", ")
    }

    pub fn names(&self, columns: &[ColumnId]) -> String {
        columns.iter().map(|column| self[*column].name.as_str()).collect::<Vec<_>>().join(", ")
    }

    fn operand(&self, scalar: &Scalar) -> String {
        match scalar {
            Scalar::Call(function, _) if infix(function).is_some() => {
                format!("({})", self.show(scalar))
            }
            _ => self.show(scalar),
        }
    }

    pub fn show(&self, scalar: &Scalar) -> String {
        match scalar {
            Scalar::Literal(Literal::Null) => "NULL".into(),
            Scalar::Literal(Literal::Integer(integer)) => integer.to_string(),
            Scalar::Literal(Literal::Real(bits)) => format!("{:?}", f64::from_bits(*bits)),
            Scalar::Literal(Literal::Text(text)) => {
                format!("'{}'", String::from_utf8_lossy(text).escape_debug())
            }
            Scalar::Literal(Literal::Json(text)) => String::from_utf8_lossy(text).into_owned(),
            Scalar::Literal(Literal::Blob(blob)) if blob.len() > 32 => {
                format!("{} bytes", blob.len())
            }
            Scalar::Literal(Literal::Blob(blob)) => {
                format!("x'{}'", hex::encode(blob))
            }
            Scalar::Column(column) => self[*column].name.escape_debug().to_string(),
            Scalar::Subquery(query) => format!("({})", self.show_query(query)),
            Scalar::Call(function, arguments) => self.show_call(function, arguments),
        }
    }

    fn show_call(&self, function: &Function, arguments: &[Scalar]) -> String {
        match (function, arguments) {
            (_, [left, right]) if let Some(operator) = infix(function) => {
                let rules = match function {
                    Function::Compare(_, rules) if rules.collation != Collation::Binary => {
                        format!(" COLLATE {}", name_of(&rules.collation))
                    }
                    _ => String::new(),
                };
                format!("{} {operator} {}{rules}", self.operand(left), self.operand(right))
            }
            (Function::Bind(binding) | Function::BindJson(binding), _)
                if binding.pointer.is_empty() =>
            {
                "$flow_document".into()
            }
            (Function::Bind(binding) | Function::BindJson(binding), _) => {
                binding.pointer.replace('/', "$").escape_debug().to_string()
            }
            (Function::Not, [inner]) => match inner.call_of(&Function::IsNull) {
                Some([value]) => format!("{} IS NOT NULL", self.operand(value)),
                _ => format!("NOT {}", self.operand(inner)),
            },
            (Function::IsNull, [value]) => format!("{} IS NULL", self.operand(value)),
            (Function::Is(truth), [value]) => {
                format!("{} IS {}", self.operand(value), truth.to_string().to_uppercase())
            }
            (Function::Cast(to), [value]) => {
                format!("CAST({} AS {})", self.show(value), name_of(to).to_uppercase())
            }
            (
                Function::Plain
                | Function::Within(_)
                | Function::Summand
                | Function::Summed
                | Function::Publish
                | Function::PublishDocument
                | Function::Embed
                | Function::Decode(_)
                | Function::Store(Affinity::Blob),
                [value],
            ) => self.show(value),
            (Function::Rounded, [field]) => format!("${}", self.show(field)),
            (Function::Child(token), [value]) => {
                format!("{}/{}", self.show(value), token.escape_debug())
            }
            (Function::Splice(names), [base, fields @ ..]) => {
                let base = (*base != Scalar::json(&serde_json::json!({})))
                    .then(|| format!("..{}", self.show(base)));
                let members =
                    names.iter().zip(fields).map(|(name, field)| match self.show(field) {
                        shown if shown == *name => shown,
                        shown => format!("{}: {shown}", name.escape_debug()),
                    });
                format!("{{{}}}", base.into_iter().chain(members).collect::<Vec<_>>().join(", "))
            }
            (Function::Position(_), _) => "position".into(),
            (Function::MatchKey(_), _) => format!("key({})", self.list(arguments)),
            (Function::Fail(message), _) => format!("fail({message:?})"),
            (Function::Sql(name) | Function::Volatile(name), _) => {
                format!("{name}({})", self.list(arguments))
            }
            (Function::Operator(operator), _) => {
                format!("{}({})", name_of(operator), self.list(arguments))
            }
            _ => format!("{}({})", name_of(function), self.list(arguments)),
        }
    }

    fn show_query(&self, query: &Query) -> String {
        let steps = query.steps.iter().map(|step| self.show_step(step));
        steps.chain([format!("give {}", self.list(&query.outputs))]).collect::<Vec<_>>().join("; ")
    }

    /// A line for each step of each query, and one for the outputs that are not NULL.
    pub fn show_queries(&self, queries: &[Query]) -> Vec<String> {
        let mut lines = Vec::new();
        for query in queries {
            lines.extend(query.steps.iter().map(|step| self.show_step(step)));
            let outputs = query.outputs.iter().filter(|output| **output != Scalar::NULL);
            let outputs = self.list(&Vec::from_iter(outputs.cloned()));
            lines.extend((!outputs.is_empty()).then(|| format!("give {outputs}")));
        }
        lines
    }

    fn show_keys<'a>(&self, keys: impl Iterator<Item = (&'a Scalar, &'a SortKey)>) -> String {
        keys.map(|(key, order)| self.show(key) + if order.descending { " DESC" } else { "" })
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn show_aggregate(&self, function: Aggregate, arguments: &[Scalar]) -> String {
        format!("{}({})", name_of(&function), self.list(arguments))
    }

    /// A line for each call.
    pub fn show_window_calls(&self, calls: &WindowCalls) -> Vec<String> {
        let bound = |bound: &Bound<Scalar>, unbounded: &str| match bound {
            Bound::Unbounded => unbounded.to_owned(),
            Bound::Rows(distance) => format!("row {distance:+}"),
            Bound::Groups(distance) => format!("group {distance:+}"),
            Bound::Preceding(_) => "an earlier value".to_owned(),
            Bound::Following(_) => "a later value".to_owned(),
        };
        let lines = calls.0.iter().map(|(column, call)| {
            let (name, value) = (self.show(&Scalar::Column(*column)), self.show(&call.value));
            let function = match call.function {
                Framed::RowNumber | Framed::Rank | Framed::DenseRank => {
                    return format!("{name} = {}()", name_of(&call.function));
                }
                Framed::Total(function) => name_of(&function),
                Framed::Nth(number) => format!("value {number} of "),
                other => name_of(&other),
            };
            format!(
                "{name} = {function}({value}) from {} to {}",
                bound(&call.start, "the first row"),
                bound(&call.end, "the last")
            )
        });
        lines.collect()
    }

    fn show_branches(&self, branches: &[Query]) -> String {
        Vec::from_iter(branches.iter().map(|branch| format!("[{}]", self.show_query(branch))))
            .join(" then ")
    }

    pub fn show_step(&self, step: &Step) -> String {
        let within = |input: &[Step]| {
            input.iter().map(|step| self.show_step(step)).collect::<Vec<_>>().join("; ")
        };
        match step {
            Step::Filter(condition) => format!("where {}", self.show(condition)),
            Step::Let { column, value, .. } => {
                format!("let {} = {}", self.show(&Scalar::Column(*column)), self.show(value))
            }
            Step::Each { tree, arguments, .. } => format!(
                "for each of json_{}({})",
                if *tree { "tree" } else { "each" },
                self.list(arguments)
            ),
            Step::Scan { table, .. } => format!("for each of table {table}"),
            Step::Unpack { list, .. } => format!("for each of {}", self.show(list)),
            Step::Optional(input) => format!("left join [{}]", within(input)),
            Step::Union { branches, columns } => {
                format!("for {} in {}", self.names(columns), self.show_branches(branches))
            }
            Step::Recursive { initial, branches, columns, distinct } => format!(
                "for {}{} in {} then, of each so far, {}",
                if distinct.is_some() { "distinct " } else { "" },
                self.names(columns),
                self.show_branches(initial),
                self.show_branches(branches)
            ),
            Step::Window { input, partition, order, calls } => format!(
                "window {} for each ({}) in order of ({}) over [{}]",
                self.show_window_calls(calls).join(", "),
                self.show_keys(partition.iter().map(|key| (&key.0, &key.1))),
                self.show_keys(order.iter().map(|key| (&key.0, &key.1))),
                within(input)
            ),
            Step::Aggregate { input, keys, calls } => {
                let call = |call: &AggregateCall| {
                    format!(
                        "{} = {}",
                        self[call.column].name,
                        self.show_aggregate(call.function, &call.arguments)
                    )
                };
                let by = if keys.is_empty() {
                    String::new()
                } else {
                    format!(" by {}", self.show_keys(keys.iter().map(|key| (&key.1, &key.2))))
                };
                format!(
                    "aggregate {}{by} over [{}]",
                    calls.iter().map(call).collect::<Vec<_>>().join(", "),
                    within(input)
                )
            }
            Step::Distinct { input, values } => format!(
                "distinct {} of [{}]",
                self.show_keys(values.iter().map(|key| (&key.0, &key.1))),
                within(input)
            ),
            Step::Sort { input, keys } => format!(
                "sort [{}] by {}",
                within(input),
                self.show_keys(keys.iter().map(|key| (&key.0, &key.1)))
            ),
            Step::Limit { input, count, offset } => format!(
                "take {} after {} of [{}]",
                self.show(count),
                self.show(offset),
                within(input)
            ),
            Step::Number { input, .. } => within(input),
        }
    }
}
