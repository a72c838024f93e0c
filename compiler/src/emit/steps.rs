//! Steps as Rust: each becomes a loop or a test around those after it.

use flowc_runtime::spec::dataflow::{Bound, Framed, WindowCall};
use flowc_runtime::sql::{Aggregate, SortKey};
use proc_macro2::{Ident, Literal, TokenStream};
use quote::quote;

use super::program::Body;
use super::scalar::collation;
use super::{number, variant};
use crate::ir::{AggregateCall, ColumnId, Query, Scalar, Step};

/// The code for each row of some steps.
type Continuation<'c> = &'c mut dyn FnMut(&mut Body) -> TokenStream;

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

fn bound(bound: Bound) -> TokenStream {
    let (name, argument) = match bound {
        Bound::Unbounded => return quote!(Bound::Unbounded),
        Bound::Rows(distance) | Bound::Groups(distance) => {
            (variant(&bound), Literal::i64_unsuffixed(distance))
        }
        Bound::Preceding(slot) | Bound::Following(slot) => (variant(&bound), number(slot)),
    };
    quote!(Bound::#name(#argument))
}

pub fn window_calls(calls: &[WindowCall]) -> TokenStream {
    let calls = calls.iter().map(|call| {
        let argument = match call.function {
            Framed::Total(function) => Some(aggregate(function)),
            Framed::Nth(place) => Some(quote!(#place)),
            _ => None,
        };
        let (name, argument) = (variant(&call.function), argument.map(|argument| quote!((#argument))));
        let (value, start, end) = (number(call.value), bound(call.start), bound(call.end));
        quote!(WindowCall { function: Framed::#name #argument, value: #value, start: #start, end: #end })
    });
    quote!(&[#(#calls),*])
}

impl Body<'_> {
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
            Step::Recursive { initial, branches, columns, distinct } => {
                let (queue, width) = (self.names.fresh("queue"), number(columns.len()));
                let initial = self.enqueue(initial, &queue, distinct.as_deref());
                let (patterns, rest) = (self.patterns(columns), then(self));
                let branches = self.enqueue(branches, &queue, distinct.as_deref());
                quote! {
                    let mut #queue = sql::Recursion::<#width>::default();
                    #initial
                    while let Some([#(#patterns),*]) = #queue.next(cx)? { { #rest } #branches }
                }
            }
            Step::Window { input, partition, order, calls } => {
                let (rows, results) = (self.names.fresh("windowed"), calls.columns());
                let carried = Vec::from_iter(
                    self.carried(step).into_iter().filter(|column| !results.contains(column)),
                );
                let (calls, slots) = calls.in_slots(Scalar::sort_key(order.clone()));
                let fill = self.steps(input, &mut |body| {
                    let (key, slots) = (
                        body.encoded(partition.iter().map(|(value, key)| (value, *key))),
                        body.scalars(&slots),
                    );
                    let values = carried.iter().map(|column| body.column(*column));
                    quote!(#rows.push((#key, [#(#slots),*], [#(#values),*]));)
                });
                let (calls, width) = (window_calls(&calls), number(carried.len()));
                let (carried, results, rest) =
                    (self.patterns(&carried), self.patterns(&results), then(self));
                quote! {
                    let mut #rows: Vec<(_, _, [Value; #width])> = Vec::new();
                    #fill
                    for ([#(#carried),*], [#(#results),*]) in window_over(cx, #calls, #rows) { #rest }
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

    /// Adds the rows of `branches` to the `queue` of a recursion.
    fn enqueue(
        &mut self,
        branches: &[Query],
        queue: &Ident,
        distinct: Option<&[SortKey]>,
    ) -> TokenStream {
        let row = self.names.fresh("next_row");
        let key = distinct.map_or(quote!(None), |keys| {
            let keys = keys.iter().copied().map(sort_key);
            quote!(Some(SortKey::encode(cx, &[#(#keys),*], &#row)))
        });
        let branch = |branch: &Query| {
            self.steps(&branch.steps, &mut |body| {
                let values = body.scalars(&branch.outputs);
                quote!(let #row = [#(#values),*]; #queue.push(#key, #row);)
            })
        };
        branches.iter().map(branch).collect()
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
