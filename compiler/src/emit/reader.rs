//! Readers and checks as Rust: straight-line code that expects each member in sorted order.

use flowc_runtime::json::{Types, text};
use flowc_runtime::spec::dataflow::{Field, Merge};
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};

use super::scalar::bytes;
use super::{Module, number, variant};
use crate::ir::Check;
use crate::plan::{SourcePlan, Use};

pub fn types(types: Types) -> TokenStream {
    let mut names: Vec<_> =
        types.names().iter().map(|name| format_ident!("{}", name.to_uppercase())).collect();
    match types {
        Types::ANY => names = vec![format_ident!("ANY")],
        _ if names.is_empty() => names.push(format_ident!("NONE")),
        _ => {}
    }
    quote!(#(Types::#names)|*)
}

fn merge(rule: &Merge) -> TokenStream {
    let name = variant(rule);
    let Merge::Members(members) = rule else { return quote!(Merge::#name) };
    let (labels, rules): (Vec<_>, Vec<_>) =
        members.iter().map(|(label, rule)| (bytes(label), merge(rule))).unzip();
    quote!(Merge::Members(Vec::from([#((#labels.to_vec(), #rules)),*])))
}

impl Module<'_> {
    /// Adds a source's reader, and gives the expression that describes the source.
    pub fn source(&mut self, name: &str, source: &SourcePlan) -> TokenStream {
        let mut check = source.check.clone();
        for member in &source.members {
            let anything = Check {
                types: if check.open { Types::ANY } else { Types::NONE },
                ..Check::ANYTHING
            };
            check.properties.entry(member.clone()).or_insert((anything, false));
        }
        let (function, body) =
            (self.names.fresh(&format!("read_{name}")), self.object(&check, &source.members));
        let rest = refinements(&check);
        self.items.push(quote! {
            fn #function<'a>(scan: &mut Scanner<'a>, schema: &Schema, members: &mut Captured<'a>) -> Option<&'a [u8]> {
                #body #rest
            }
        });
        let SourcePlan { members, keeps_arrival, .. } = source;
        let uses = source.uses.iter().map(|Use { derivation, to_write, fields, document }| {
            let (derivation, fields) = (number(*derivation), fields.iter().copied().map(number));
            quote!(Use { derivation: #derivation, to_write: #to_write, fields: &[#(#fields),*], document: #document })
        });
        let fields = source.fields.iter().map(|Field { member, coercion }| {
            let coercion = coercion
                .as_ref()
                .map(variant)
                .map_or(quote!(None), |name| quote!(Some(Coercion::#name)));
            let member = number(*member);
            quote!(Field { member: #member, coercion: #coercion })
        });
        let (id, merge) =
            (number(source.id), merge(source.merge.as_ref().unwrap_or(&Merge::Replace)));
        quote! {
            Source {
                id: #id,
                read: #function,
                members: &[#(#members),*],
                fields: &[#(#fields),*],
                uses: &[#(#uses),*],
                keeps_arrival: #keeps_arrival,
                merge: #merge
            }
        }
    }

    /// The function that makes one of the plan's checks.
    pub fn check_function(&mut self, index: usize) -> Ident {
        if let Some(function) = self.checks.get(&index) {
            return function.clone();
        }
        let (name, check) = &self.plan.checks[index];
        let body = self.value(name, check);
        let function = self.scanning_function(&format!("check_{name}_field"), &body);
        self.checks.insert(index, function.clone());
        function
    }

    fn scanning_function(&mut self, name: &str, body: &TokenStream) -> Ident {
        let function = self.names.fresh(name);
        self.items.push(quote! {
            fn #function<'a>(scan: &mut Scanner<'a>, schema: &Schema) -> Option<&'a [u8]> { #body }
        });
        function
    }

    /// Statements that scan an object, and then an expression that gives its text.
    fn object(&mut self, check: &Check, captured: &[String]) -> TokenStream {
        let open = check.open;
        let members = check.properties.iter().map(|(name, (member, required))| {
            let (label, value) = (bytes(&text::label(name)), self.value(name, member));
            let read = match captured.iter().position(|other| other == name).map(number) {
                Some(slot) => quote!(members[#slot] = Some(#value?);),
                None => quote!(#value?;),
            };
            if *required {
                quote!(object.require(scan, #label)?; #read)
            } else {
                quote!(if object.seek(scan, #label)? { #read })
            }
        });
        quote! {
            let start = scan.position();
            let mut object = scan.object(#open)?;
            #(#members)*
            object.finish(scan)?;
            Some(scan.since(start))
        }
    }

    /// An expression that scans one value, and gives its text if it passes.
    fn value(&mut self, name: &str, check: &Check) -> TokenStream {
        let (mut left, mut arms) = (check.types, Vec::new());
        if left.overlaps(Types::OBJECT) && (!check.properties.is_empty() || !check.open) {
            let body = self.object(check, &[]);
            let function = self.scanning_function(&format!("check_{name}_object"), &body);
            arms.push((quote!(b'{'), quote!(#function(scan, schema))));
            left = left - Types::OBJECT;
        }
        if let Some(items) = check.items.as_ref().filter(|_| left.overlaps(Types::ARRAY)) {
            let item = self.value(&format!("{name}_item"), items);
            arms.push((quote!(b'['), quote!(scan.array(|scan| #item))));
            left = left - Types::ARRAY;
        }
        let others = match (types(left), check.format.as_ref().map(variant)) {
            (types, Some(format)) => quote!(scan.formatted(#types, Format::#format)),
            _ if left == Types::ANY => quote!(scan.any()),
            (types, None) => quote!(scan.value(#types)),
        };
        let scan = match &arms[..] {
            [] => others,
            [(_, only)] if left == Types::NONE => only.clone(),
            _ => {
                let (firsts, scans): (Vec<_>, Vec<_>) = arms.into_iter().unzip();
                quote!((match scan.peek()? { #(#firsts => #scans,)* _ => #others }))
            }
        };
        let refinements = refinements(check);
        quote!(#scan #refinements)
    }
}

/// Calls on an `Option` of a value's text that apply the rest of a check.
fn refinements(check: &Check) -> TokenStream {
    let listed = check.values.as_ref().map(|values| {
        let values: Vec<_> = values.iter().map(|value| bytes(value)).collect();
        if values.is_empty() {
            quote!(.filter(|_| false))
        } else {
            quote!(.filter(|text| matches!(*text, #(#values)|*)))
        }
    });
    let nodes = check.general.iter().copied().map(number);
    quote!(#listed #(.filter(|text| schema.accepts(#nodes, text)))*)
}
