//! Programs as Rust functions.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::text;
use proc_macro2::{Ident, Literal, Span, TokenStream};
use quote::quote;

use super::names::Names;
use super::scalar::{bytes, labels};
use super::{Module, number};
use crate::ir::{ColumnId, ColumnSet, Function, Query, Scalar, Step};
use crate::plan::{Emits, Program};

/// One function, while it is being written.
pub struct Body<'m> {
    module: &'m mut dyn FnMut(usize) -> Ident,
    pub reference: fn(usize) -> Literal,
    columns: &'m crate::ir::Columns,
    pub names: Names,
    variables: BTreeMap<ColumnId, Ident>,
    /// Columns that hold an `Outcome`, whose failure counts only where they are used.
    pub deferred: BTreeSet<ColumnId>,
    pub used: ColumnSet,
}

impl Module<'_> {
    /// Adds a function that runs `program`, and gives its name.
    pub fn program(&mut self, name: &str, program: &Program) -> Ident {
        let name = self.names.fresh(name);
        let (columns, mut names) = (&self.plan.columns, self.names.clone());
        names.fresh("value");
        let mut used = ColumnSet::new();
        program
            .queries
            .iter()
            .for_each(|query| query.walk(&mut |_| (), &mut |scalar| used.extend(scalar.column())));
        let mut body = Body {
            reference: self.reference,
            module: &mut |check| self.check_function(check),
            columns,
            names,
            variables: BTreeMap::new(),
            deferred: BTreeSet::new(),
            used,
        };

        let mut reads = Vec::new();
        for (layout, row) in program.inputs.iter().zip([quote!(row), quote!(other)]) {
            let slots =
                layout.slots.iter().enumerate().map(|(place, column)| (*column, Some(place)));
            for (column, place) in slots.chain([(layout.document, None)]) {
                let place = place.map(body.reference);
                let Some(column) = column.filter(|column| body.used.contains(column)) else {
                    continue;
                };
                let (variable, part) = (
                    body.variable(column),
                    place.map_or(quote!(document()), |place| quote!(get(#place))),
                );
                reads.push(quote!(let #variable = #row.#part;));
            }
        }
        let queries = body.queries(&program.queries, program.emits);
        let other = if program.inputs.len() > 1 { quote!(other) } else { quote!(_) };
        let out =
            if program.emits == Emits::Line { quote!(Lines) } else { quote!(Emitter<'_, 'a>) };
        self.items.push(quote! {
            fn #name<'a>(cx: &'a Context, [row, #other]: [Row<'a>; 2], out: &mut #out) -> Outcome<'a, ()> {
                #(#reads)*
                #queries
                Ok(())
            }
        });
        name
    }
}

impl Body<'_> {
    fn variable(&mut self, column: ColumnId) -> Ident {
        self.variables
            .entry(column)
            .or_insert_with(|| self.names.fresh(&self.columns[column].name))
            .clone()
    }

    /// The pattern that binds a column, or `_` if nothing uses it.
    pub fn pattern(&mut self, column: Option<ColumnId>) -> TokenStream {
        let Some(column) = column.filter(|column| self.used.contains(column)) else {
            return quote!(_);
        };
        self.deferred.remove(&column);
        let variable = self.variable(column);
        quote!(#variable)
    }

    pub fn patterns(&mut self, columns: &[ColumnId]) -> Vec<TokenStream> {
        columns.iter().map(|column| self.pattern(Some(*column))).collect()
    }

    pub fn column(&mut self, column: ColumnId) -> TokenStream {
        let (variable, check) =
            (self.variable(column), self.deferred.contains(&column).then(|| quote!(?)));
        quote!(#variable #check)
    }

    pub fn check(&mut self, check: usize) -> Ident {
        (self.module)(check)
    }

    pub fn label(&mut self, name: &str) -> syn::Lifetime {
        syn::Lifetime::new(&format!("'{}", self.names.fresh(name)), Span::call_site())
    }

    /// The steps that all the queries start with are written once.
    fn queries(&mut self, program: &[Query], emits: Emits) -> TokenStream {
        let Some(first) = program.first() else { return quote!() };
        let is_common = |(at, step): &(usize, &Step)| {
            matches!(step, Step::Filter(_) | Step::Let { .. })
                && !step.has_scalar(Scalar::is_volatile)
                && program.iter().all(|query| query.steps.get(*at) == Some(step))
        };
        let common = first.steps.iter().enumerate().take_while(is_common).count();
        self.steps(&first.steps[..common], &mut |body| {
            let rest = |query: &Query| {
                let steps = &query.steps[common..];
                let code = body.steps(steps, &mut |body| body.outputs(&query.outputs, emits));
                let binds = program.len() > 1 && matches!(steps.first(), Some(Step::Let { .. }));
                if binds { quote!({ #code }) } else { code }
            };
            program.iter().map(rest).collect()
        })
    }

    fn outputs(&mut self, outputs: &[Scalar], emits: Emits) -> TokenStream {
        let Some((document, slots)) = outputs.split_last() else { return quote!() };
        if emits == Emits::Line {
            return self.line(&slots[0], document);
        }
        let (slots, document) = (self.scalars(slots), self.scalar(document));
        match (emits, &slots[..]) {
            (Emits::RoutedRow(parts), _) => {
                let (key, slots) = slots.split_at(parts);
                quote!(out.route(|| Ok([#(#key),*])); out.row(&[#(#slots),*], #document);)
            }
            (Emits::KeyedRow, [key, position, slots @ ..]) => {
                quote!(out.keyed([#key, #position], &[#(#slots),*], #document);)
            }
            (Emits::SignedRow, [sign, key, position, slots @ ..]) => {
                quote!(out.signed(#sign, [#key, #position], &[#(#slots),*], #document);)
            }
            _ => quote!(out.row(&[#(#slots),*], #document);),
        }
    }

    /// A document is spliced straight into the output.
    fn line(&mut self, key: &Scalar, document: &Scalar) -> TokenStream {
        let key = match key.call_of(&Function::Key).map(|parts| self.scalars(parts)) {
            Some(parts) => quote!(key_parts(&[#(#parts),*])),
            None => {
                let key = self.scalar(key);
                quote!(key(#key))
            }
        };
        if let Scalar::Call(Function::Splice(names), parts) = document {
            let (values, fields) = (self.scalars(&parts[1..]), (0..names.len()).map(number));
            let leads =
                names.iter().map(|name| bytes(&[b",", &text::label(name)[..], b":"].concat()));
            let (variable, labels) = (self.names.fresh("fields"), labels(names));
            let set = quote!(|line| { #(line.set(#leads, #variable[#fields].bytes());)* });
            let write = if parts[0] == Scalar::json(&serde_json::json!({})) {
                quote!(object(#set))
            } else {
                let base = self.scalar(&parts[0]);
                quote!(splice(#base, #labels, #set))
            };
            return quote!(let #variable = [#(#values),*]; out.#key; out.#write;);
        }
        let document = self.scalar(document);
        quote!(out.#key; out.document(#document);)
    }
}
