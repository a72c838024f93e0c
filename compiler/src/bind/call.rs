//! Binds function calls.

use flowc_runtime::sql::{Aggregate, Collation, decimal};
use sqlparser::ast::{
    self, DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments,
};

use super::expression::{call, derived, selection};
use super::{Binder, Subtype, Typed, name_of};
use crate::ir::{AggregateCall, Function, Lowered, Scalar, Unsupported, unsupported};

/// Deterministic functions that need no special handling in the binder.
const PURE: &str = "abs char concat concat_ws decimal_add decimal_cmp decimal_mul decimal_sub \
    format glob hex instr length like lower ltrim octet_length printf quote \
    replace round rtrim sign soundex sqlite_source_id sqlite_version substr substring trim typeof unhex unicode unistr \
    unistr_quote upper zeroblob ->> json_array_length json_error_position json_pretty json_type json_valid";

/// Functions that return text with the JSON subtype, each with the index of the first argument that
/// it embeds.
const JSON: &[(&str, usize)] = &[
    ("->", usize::MAX),
    ("json", usize::MAX),
    ("json_array", 0),
    ("json_array_insert", 1),
    ("json_extract", usize::MAX),
    ("json_insert", 1),
    ("json_object", 0),
    ("json_patch", usize::MAX),
    ("json_quote", 0),
    ("json_remove", usize::MAX),
    ("json_replace", 1),
    ("json_set", 1),
];

pub(super) fn plain_arguments(arguments: &[FunctionArg]) -> Lowered<Vec<&Expr>> {
    let plain = arguments.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(Ok(expr)),
        FunctionArg::Unnamed(FunctionArgExpr::Wildcard) => None,
        _ => Some(unsupported(format!("`{argument}` is not a plain argument"))),
    });
    plain.collect()
}

pub(super) fn aggregate_named(name: &str, arguments: &[Typed]) -> Option<Aggregate> {
    Some(match (name, arguments.len()) {
        ("count", _) => Aggregate::Count,
        ("sum", _) => Aggregate::Sum,
        ("total", _) => Aggregate::Total,
        ("avg", _) => Aggregate::Average,
        (decimal::SUM, _) => Aggregate::DecimalSum,
        ("min", 1) => Aggregate::Min(collation_of(arguments)),
        ("max", 1) => Aggregate::Max(collation_of(arguments)),
        ("group_concat" | "string_agg", _) => Aggregate::GroupConcat,
        ("json_group_array", _) => Aggregate::JsonArray,
        ("json_group_object", _) => Aggregate::JsonObject,
        _ => return None,
    })
}

/// The collation of the first argument that has one.
fn collation_of(arguments: &[Typed]) -> Collation {
    arguments
        .iter()
        .find(|argument| argument.collation.is_some())
        .map_or(Collation::Binary, Typed::collation)
}

impl Binder<'_> {
    pub(super) fn function(&mut self, function: &ast::Function) -> Lowered<Typed> {
        let name = name_of(&function.name)?;
        let FunctionArguments::List(list) = &function.args else {
            return unsupported(format!("it calls `{name}` without a list of arguments"));
        };
        let arguments = self.expressions(plain_arguments(&list.args)?)?;
        let filter =
            function.filter.as_ref().map_or(Ok(Scalar::TRUE), |filter| self.scalar(filter))?;
        match (&function.over, aggregate_named(&name, &arguments)) {
            (Some(window), _) => self.window_function(&name, &arguments, filter, window),
            (None, Some(aggregate)) => self.aggregate(&name, aggregate, &arguments, list, filter),
            (None, None) => self.scalar_function(&name, arguments),
        }
    }

    pub(super) fn check_subtypes(&mut self, embedded: &[Typed]) -> Lowered<()> {
        if embedded.iter().any(|argument| argument.subtype == Subtype::Unknown) {
            return Err(Unsupported::new(
                "whether a `value` of `json_each` is still JSON after a subquery or GROUP BY depends \
                 on SQLite's plan",
            )
            .rewrite("write `json(value)` to embed it, or `value || ''` to quote it"));
        }
        let is_passed = |argument: &&Typed| {
            argument.subtype != Subtype::Never
                && !matches!(argument.scalar, Scalar::Call(Function::Sql(_), _))
        };
        self.embeddings += embedded.iter().filter(is_passed).count();
        Ok(())
    }

    pub(super) fn scalar_function(
        &mut self,
        name: &str,
        mut arguments: Vec<Typed>,
    ) -> Lowered<Typed> {
        let collation = collation_of(&arguments);
        let scalars = |arguments: &[Typed]| {
            arguments.iter().map(|argument| argument.scalar.clone()).collect()
        };
        let is_time = crate::sql::time_argument(name).is_some();
        Ok(match name {
            "coalesce" | "ifnull" => selection(Function::Coalesce, &arguments),
            "iif" | "if" => {
                arguments.resize(arguments.len() | 1, Scalar::NULL.into());
                selection(Function::Case, &arguments)
            }
            "likely" | "unlikely" | "likelihood" => selection(Function::Coalesce, &arguments[..1]),
            "nullif" => selection(Function::NullIf(collation), &arguments),
            "min" => selection(Function::Least(collation), &arguments),
            "max" => selection(Function::Greatest(collation), &arguments),
            "random" | "randomblob" => self.volatile_call(name, scalars(&arguments))?.into(),
            _ if is_time && self.volatile => derived(
                self.volatile_call(name, scalars(&arguments))?,
                &arguments.iter().collect::<Vec<_>>(),
            ),
            _ if is_time || PURE.split_whitespace().any(|pure| pure == name) => {
                call(Function::Sql(name.into()), &arguments)
            }
            _ if let Some((_, embedded)) =
                JSON.iter().find(|(known, _)| *known == name.replacen("jsonb", "json", 1)) =>
            {
                self.check_subtypes(arguments.get(*embedded..).unwrap_or_default())?;
                let subtype =
                    if name.starts_with("jsonb") { Subtype::Never } else { Subtype::FromFunction };
                Typed { subtype, ..call(Function::Sql(name.into()), &arguments) }
            }
            "changes" => Scalar::Call(Function::Volatile(name.into()), Vec::new()).into(),
            _ => return unsupported(format!("it calls `{name}`")),
        })
    }

    fn aggregate(
        &mut self,
        name: &str,
        function: Aggregate,
        arguments: &[Typed],
        list: &ast::FunctionArgumentList,
        filter: Scalar,
    ) -> Lowered<Typed> {
        let order = match &list.clauses[..] {
            [] => Vec::new(),
            [FunctionArgumentClause::OrderBy(terms)] => self.order_terms(terms, &[])?,
            _ => return unsupported(format!("`{name}` has a clause that only SQLite knows")),
        };
        // An aggregate of an outer query's columns alone belongs to that query.
        let used: Vec<_> = arguments
            .iter()
            .map(|argument| &argument.scalar)
            .chain([&filter])
            .flat_map(Scalar::free)
            .collect();
        let (own, outer) = self.scopes.split_last().map_or((false, false), |(own, outer)| {
            let uses =
                |scope: &super::Scope| used.iter().any(|column| scope.local.contains(column));
            (uses(own), outer.iter().any(uses))
        });
        if outer && !own {
            return unsupported(format!("`{name}` aggregates over an enclosing query"));
        }
        let subtype = match function {
            Aggregate::JsonArray | Aggregate::JsonObject => {
                self.check_subtypes(arguments).map(|()| Subtype::FromFunction)?
            }
            Aggregate::Min(_) | Aggregate::Max(_) => arguments[0].subtype,
            _ => Subtype::Never,
        };
        let distinct = (list.duplicate_treatment == Some(DuplicateTreatment::Distinct))
            .then(|| collation_of(arguments));
        if distinct.is_some_and(|own| {
            order.iter().any(|(key, order)| *key != arguments[0].scalar || order.collation != own)
        }) {
            return unsupported(format!("`{name}` has DISTINCT, and is ordered by something else"));
        }
        let column = self.columns.add(name);
        let scalars = arguments.iter().map(|argument| argument.scalar.clone()).collect();
        self.scope().aggregates.push(AggregateCall {
            column,
            function,
            arguments: scalars,
            distinct,
            filter,
            order,
        });
        Ok(Typed { subtype, ..derived(column.into(), &arguments.iter().collect::<Vec<_>>()) })
    }
}
