//! Programs as Rust functions: each step becomes a loop or a test around those after it.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::text;
use flowc_runtime::sql::{Aggregate, SortKey};
use proc_macro2::{Ident, Literal, Span, TokenStream};
use quote::quote;

use super::names::Names;
use super::scalar::{bytes, collation, labels};
use super::{Module, number, variant};
use crate::ir::{AggregateCall, ColumnId, ColumnSet, Function, Query, Scalar, Step};
use crate::plan::{Emits, Program};

/// The code for each row of some steps.
pub type Continuation<'c> = &'c mut dyn FnMut(&mut Body) -> TokenStream;

/// One function, while it is being written.
pub struct Body<'m> {
    module: &'m mut dyn FnMut(usize) -> Ident,
    pub reference: fn(usize) -> Literal,
    columns: &'m crate::ir::Columns,
    pub names: Names,
    variables: BTreeMap<ColumnId, Ident>,
    /// Columns that hold an `Outcome`, whose failure counts only where they are used.
    deferred: BTreeSet<ColumnId>,
    used: ColumnSet,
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

pub fn sort_key(key: SortKey) -> TokenStream {
    let SortKey { descending, nulls_first, .. } = key;
    let order = collation(key.collation);
    match key == SortKey::ascending(key.collation) {
        true => quote!(SortKey::ascending(#order)),
        false => {
            quote!(SortKey { collation: #order, descending: #descending, nulls_first: #nulls_first })
        }
    }
}

pub fn aggregate(function: Aggregate) -> TokenStream {
    let name = variant(&function);
    let order = if let Aggregate::Min(order) | Aggregate::Max(order) = function {
        Some(collation(order))
    } else {
        None
    };
    let order = order.map(|order| quote!((#order)));
    quote!(Aggregate::#name #order)
}

impl Body<'_> {
    fn variable(&mut self, column: ColumnId) -> Ident {
        self.variables
            .entry(column)
            .or_insert_with(|| self.names.fresh(&self.columns[column].name))
            .clone()
    }

    /// What binds a column, or ignores it if nothing uses it.
    fn pattern(&mut self, column: Option<ColumnId>) -> TokenStream {
        let Some(column) = column.filter(|column| self.used.contains(column)) else {
            return quote!(_);
        };
        self.deferred.remove(&column);
        let variable = self.variable(column);
        quote!(#variable)
    }

    fn patterns(&mut self, columns: &[ColumnId]) -> Vec<TokenStream> {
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

    pub fn steps(&mut self, steps: &[Step], then: Continuation) -> TokenStream {
        let conditions: Vec<_> = steps
            .iter()
            .map_while(
                |step| if let Step::Filter(condition) = step { Some(condition) } else { None },
            )
            .collect();
        if !conditions.is_empty() {
            let tests: Vec<_> =
                conditions.iter().map(|condition| self.condition(condition, true)).collect();
            let rest = self.steps(&steps[tests.len()..], then);
            return if rest.is_empty() {
                quote!(let _ = #(#tests)&&*;)
            } else {
                quote!(if #(#tests)&&* { #rest })
            };
        }
        match steps.split_first() {
            None => then(self),
            Some((step, rest)) => self.step(step, &mut |body| body.steps(rest, then)),
        }
    }

    fn step(&mut self, step: &Step, then: Continuation) -> TokenStream {
        match step {
            Step::Let { column, value, eager } => {
                let (code, pattern) = (self.scalar(value), self.pattern(Some(*column)));
                let deferred = !eager && value.may_fail();
                self.deferred.extend(deferred.then_some(*column));
                let rest = then(self);
                if deferred {
                    quote!(let #pattern = (|| -> Outcome<'a> { Ok(#code) })(); #rest)
                } else {
                    quote!(let #pattern = #code; #rest)
                }
            }
            Step::Each { tree, arguments, columns, item } => {
                let arguments = self.scalars(arguments);
                let item = item.filter(|item| {
                    self.used.contains(item) || !columns.iter().any(|each| self.used.contains(each))
                });
                let items = item.map(|item| {
                    (self.pattern(Some(item)), quote!(document::items(#(#arguments)*)))
                });
                let (rows, width) =
                    match (tree, columns[4..].iter().any(|column| self.used.contains(column))) {
                        (false, false) => (quote!(sql::json_each(cx, &[#(#arguments),*])?), 4),
                        (false, true) => {
                            (quote!(sql::json_table::<8>(cx, "json_each", &[#(#arguments),*])?), 8)
                        }
                        (true, _) => {
                            (quote!(sql::json_table::<8>(cx, "json_tree", &[#(#arguments),*])?), 8)
                        }
                    };
                let (patterns, rest) = (self.patterns(&columns[..width]), then(self));
                match items {
                    None => quote!(for &[#(#patterns),*] in #rows { #rest }),
                    Some((item, items)) if !columns.iter().any(|each| self.used.contains(each)) => {
                        quote!(for #item in #items { #rest })
                    }
                    Some((item, items)) => {
                        quote!(for (&[#(#patterns),*], #item) in #rows.iter().zip(#items) { #rest })
                    }
                }
            }
            Step::Unpack { list, columns, .. } => {
                let (list, patterns, rest) =
                    (self.scalar(list), self.patterns(columns), then(self));
                quote!(for [#(#patterns),*] in unpack(#list) { #rest })
            }
            Step::Optional(input) => {
                let (rows, columns) = (self.names.fresh("matches"), self.carried(step));
                let collect = self.collect(input, &rows, &columns, &[]);
                let (width, patterns, rest) =
                    (number(columns.len()), self.patterns(&columns), then(self));
                quote! {
                    #collect
                    if #rows.is_empty() { #rows.push([Value::Null; #width]); }
                    for [#(#patterns),*] in #rows { #rest }
                }
            }
            Step::Sort { input, keys } => {
                let (rows, columns) = (self.names.fresh("unsorted"), self.carried(step));
                let collect = self.collect(input, &rows, &columns, keys);
                let (patterns, rest) = (self.patterns(&columns), then(self));
                quote!(#collect for [#(#patterns),*] in sql::sort(#rows) { #rest })
            }
            Step::Union { branches, columns } => {
                let (rows, width) = (self.names.fresh("united"), number(columns.len()));
                let branch = |branch: &Query| {
                    self.steps(&branch.steps, &mut |body| {
                        let values = body.scalars(&branch.outputs);
                        quote!(#rows.push([#(#values),*]);)
                    })
                };
                let branches: Vec<_> = branches.iter().map(branch).collect();
                let (patterns, rest) = (self.patterns(columns), then(self));
                quote! {
                    let mut #rows: Vec<[Value; #width]> = Vec::new();
                    #(#branches)*
                    for [#(#patterns),*] in #rows { #rest }
                }
            }
            Step::Aggregate { input, keys, calls } => self.aggregate(input, keys, calls, then),
            Step::Distinct { input, values } => {
                let seen = self.names.fresh("seen");
                let rows = self.steps(input, &mut |body| {
                    let (key, rest) =
                        (body.encoded(values.iter().map(|(value, key)| (value, *key))), then(body));
                    quote!(if #seen.insert(#key) { #rest })
                });
                quote!(let mut #seen = sql::Distinct::default(); #rows)
            }
            Step::Limit { input, count, offset } => {
                let (label, kept, seen) =
                    (self.label("limit"), self.names.fresh("kept"), self.names.fresh("seen"));
                let (count, offset) = (self.scalar(count), self.scalar(offset));
                let rows = self.steps(input, &mut |body| {
                    let rest = then(body);
                    quote!(if #seen >= #kept.start { #rest } #seen += 1; if #seen >= #kept.end { break #label; })
                });
                quote! {
                    let (#kept, mut #seen) = (sql::limit(cx, #count, #offset)?, 0);
                    if !#kept.is_empty() { #label: { #rows } }
                }
            }
            Step::Number { input, column } => {
                let counter = self.names.fresh("counted");
                let rows = self.steps(input, &mut |body| {
                    let (pattern, rest) = (body.pattern(Some(*column)), then(body));
                    quote!(let #pattern = Value::Integer(#counter); #counter += 1; #rest)
                });
                quote!(let mut #counter = 0; #rows)
            }
            Step::Filter(_) | Step::Scan { .. } => {
                unreachable!("filters are grouped, and lowering removes scans")
            }
        }
    }

    /// The columns of a step that must be kept while its rows are gathered.
    fn carried(&self, step: &Step) -> Vec<ColumnId> {
        step.defines().into_iter().filter(|column| self.used.contains(column)).collect()
    }

    /// Gathers `columns` of each row of `input` into `rows`, beside its sort key if there are `keys`.
    fn collect(
        &mut self,
        input: &[Step],
        rows: &Ident,
        columns: &[ColumnId],
        keys: &[(Scalar, SortKey)],
    ) -> TokenStream {
        let width = number(columns.len());
        let row_type = if keys.is_empty() {
            quote!([Value; #width])
        } else {
            quote!((&[u8], [Value; #width]))
        };
        let fill = self.steps(input, &mut |body| {
            let values: Vec<_> = columns.iter().map(|column| body.column(*column)).collect();
            let key = (!keys.is_empty())
                .then(|| body.encoded(keys.iter().map(|(value, key)| (value, *key))));
            key.map_or_else(
                || quote!(#rows.push([#(#values),*]);),
                |key| quote!(#rows.push((#key, [#(#values),*]));),
            )
        });
        quote!(let mut #rows: Vec<#row_type> = Vec::new(); #fill)
    }

    fn encoded<'s>(&mut self, keys: impl Iterator<Item = (&'s Scalar, SortKey)>) -> TokenStream {
        let (values, keys): (Vec<_>, Vec<_>) =
            keys.map(|(value, key)| (self.scalar(value), sort_key(key))).unzip();
        quote!(SortKey::encode(cx, &[#(#keys),*], &[#(#values),*]))
    }

    fn aggregate(
        &mut self,
        input: &[Step],
        keys: &[(ColumnId, Scalar, SortKey)],
        calls: &[AggregateCall],
        then: Continuation,
    ) -> TokenStream {
        let (totals, groups, group) =
            (self.names.fresh("totals"), self.names.fresh("groups"), self.names.fresh("group_key"));
        let start = calls.iter().map(|call| {
            let (function, distinct) = (
                aggregate(call.function),
                call.distinct.map(collation).map(|order| quote!(.distinct(#order))),
            );
            quote!(Accumulator::new(#function) #distinct)
        });
        let (start, width) = (quote!([#(#start),*]), number(calls.len()));
        let accumulate = self.steps(input, &mut |body| {
            let values = body.scalars(keys.iter().map(|(_, value, _)| value));
            let orders = keys.iter().map(|(.., key)| sort_key(*key));
            let find = (!keys.is_empty()).then(|| {
                quote! {
                    let #group = [#(#values),*];
                    let (_, #totals) = #groups
                        .entry(SortKey::encode(cx, &[#(#orders),*], &#group))
                        .or_insert_with(|| (#group, #start));
                }
            });
            let steps = calls.iter().enumerate().map(|(index, call)| {
                let (index, arguments) = (number(index), body.scalars(&call.arguments));
                let step = quote!(#totals[#index].step(cx, &[#(#arguments),*])?;);
                let filter =
                    (call.filter != Scalar::TRUE).then(|| body.condition(&call.filter, true));
                filter.map_or(step.clone(), |filter| quote!(if #filter { #step }))
            });
            quote!(#find #(#steps)*)
        });
        let key_patterns =
            self.patterns(&keys.iter().map(|(column, ..)| *column).collect::<Vec<_>>());
        let (results, indexes) = (
            self.patterns(&calls.iter().map(|call| call.column).collect::<Vec<_>>()),
            (0..calls.len()).map(number),
        );
        let (finish, rest) =
            (quote!(#(let #results = #totals[#indexes].finish(cx)?;)*), then(self));
        if keys.is_empty() {
            return quote!(let mut #totals: [Accumulator; #width] = #start; #accumulate #finish #rest);
        }
        let key_width = number(keys.len());
        quote! {
            let mut #groups = sql::Groups::<([Value; #key_width], [Accumulator; #width])>::new();
            #accumulate
            for ([#(#key_patterns),*], #totals) in #groups.into_values() { #finish #rest }
        }
    }
}
