//! Warns of what is valid, but goes wrong on Estuary or is seldom what was meant.

mod fields;
mod formats;
mod growth;
mod meant;
mod reads;
mod state;
mod values;

use flowc_runtime::spec::{self, CollectionId, Parameter};

use crate::bind::Bound;
use crate::catalog::{Catalog, Statement, TransformDefinition};
use crate::diagnostic::{Diagnostic, Report, Span};
use crate::ir::{Binding, Function, Query, Scalar};
use crate::plan::Plan;
use fields::Fields;
use meant::Meant;

/// One statement of a lambda, in all its forms.
struct Use<'c> {
    transform: &'c TransformDefinition,
    reading: &'c spec::Transform,
    source: &'c spec::Collection,
    written: &'c Statement,
    resolved: &'c spec::Statement,
    /// The bound statement, or `None` if only SQLite can run it.
    bound: Option<Bound>,
}

impl Use<'_> {
    fn query(&self) -> Option<&Query> {
        self.bound.as_ref()?.query.as_ref()
    }

    fn warning(&self, message: impl std::fmt::Display) -> Diagnostic {
        Diagnostic::warning(message).at(&self.written.span)
    }

    /// The first use of the parameter that is `field`, or else the whole statement.
    fn span_of(&self, field: Option<&Binding>) -> &Span {
        let is_field = |parameter: &Parameter| {
            let Parameter::Field(own, _) = parameter else { return false };
            field.is_some_and(|field| own.pointer.to_string() == field.pointer)
        };
        let mut parameters = self.written.parameters.iter().zip(&self.resolved.parameters);
        parameters
            .find(|(_, parameter)| is_field(parameter))
            .map_or(&self.written.span, |((_, span), _)| span)
    }

    fn queries(&self) -> Vec<Query> {
        let write = self.bound.iter().flat_map(|bound| &bound.write).map(|write| write.to_query());
        write.chain(self.bound.iter().flat_map(|bound| bound.query.clone())).collect()
    }
}

/// The field that `scalar` reads, ignoring conversions.
fn field_of(scalar: &Scalar) -> Option<&Binding> {
    match scalar {
        Scalar::Call(Function::Bind(binding), _) => Some(binding),
        Scalar::Call(Function::Cast(_) | Function::Plain | Function::Store(_), inner) => {
            field_of(&inner[0])
        }
        _ => None,
    }
}

fn uses_of(catalog: &Catalog, id: CollectionId) -> Vec<Use<'_>> {
    let transforms =
        catalog.transforms(id).iter().zip(catalog.pipeline.collections[id].transforms());
    let mut uses = Vec::new();
    for ((transform, reading), bound) in transforms.zip(crate::lower::bind_each(catalog, id).0) {
        let source = &catalog.pipeline.collections[reading.source];
        let statements = transform.lambda.statements.iter().zip(&reading.statements).zip(bound);
        uses.extend(statements.map(|((written, resolved), bound)| Use {
            transform,
            reading,
            source,
            written,
            resolved,
            bound,
        }));
    }
    uses
}

/// Adds every warning to `report`. It also works on a catalog that has errors.
pub fn find(catalog: &Catalog, report: &mut Report) {
    for (id, collection) in catalog.collections.iter().enumerate() {
        let Some(derive) = collection.derive.as_ref().filter(|own| own.view.is_none()) else {
            continue;
        };
        let uses = uses_of(catalog, id);
        let (definition, fields) = (&collection.definition, Fields::of(&uses));
        let warnings = [
            state::find(&derive.tables, &uses, &fields),
            values::find(definition, &uses, &fields),
            reads::find(definition, &derive.tables, &Meant { catalog, id, uses: &uses }, &fields),
            formats::find(definition, &uses, &fields),
        ];
        warnings.into_iter().flatten().for_each(|warning| report.add(warning));
    }
}

pub fn find_in_plan(catalog: &Catalog, plan: &Plan, report: &mut Report) {
    for derivation in &plan.derivations {
        growth::find(catalog, derivation).into_iter().for_each(|warning| report.add(warning));
        if let Some(view) =
            catalog.view(derivation.id).filter(|_| derivation.findings.has_cross_product)
        {
            let name = &catalog.pipeline.collections[derivation.id].name;
            let warning = Diagnostic::warning(format!(
                "`{name}` pairs every row of one table with every row of another"
            ));
            report.add(warning.at(&view.span).help(
                "a change costs all the rows of the other table; join them by `=`, or by a range",
            ));
        }
        for early in &derivation.findings.early {
            let (id, uses) = (derivation.id, uses_of(catalog, derivation.id));
            for statement in
                uses.iter().filter(|each| std::ptr::eq(each.written, catalog.statement(id, *early)))
            {
                report.add(Meant { catalog, id, uses: &uses }.help(
                    statement,
                    statement.warning(
                        "this side of a join also publishes rows whose match has not come yet",
                    ),
                    "such a row stays, unless the other side overwrites it under the same key",
                ));
            }
        }
    }
}
