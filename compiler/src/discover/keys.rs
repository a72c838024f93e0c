//! Proposes a key for a sample: the likeliest few fields that tell its rows apart.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use heck::ToSnakeCase;
use serde_json::Value;

/// How many fields are tracked, and how many of the likeliest are tried in pairs and in threes.
const FOLLOWED: usize = 32;
const COMBINED: usize = 6;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Create,
    Update,
    Delete,
}

/// A field that every document so far has had a value in.
struct Field {
    name: String,
    /// A penalty for a name or a first value that does not look like a key's.
    doubt: usize,
    hashes: Vec<u64>,
}

pub struct Candidates {
    table: String,
    fields: Vec<Field>,
    operations: Vec<Operation>,
    hasher: RandomState,
}

fn doubt(table: &str, name: &str, value: &Value) -> usize {
    const MARKS: [&str; 12] =
        ["id", "key", "pk", "uuid", "guid", "code", "sku", "no", "nr", "number", "line", "seq"];
    let name = name.to_snake_case();
    let (stem, last) = name.rsplit_once('_').unwrap_or(("", &name));
    match MARKS.iter().position(|mark| *mark == last) {
        Some(0) if stem.is_empty() => 1,
        Some(_) if !stem.is_empty() && table.to_snake_case().starts_with(stem) => 2,
        Some(_) => 3,
        None if value.is_number() => 7,
        None => 8,
    }
}

impl Candidates {
    pub fn new(table: &str) -> Candidates {
        Candidates {
            table: table.into(),
            fields: Vec::new(),
            operations: Vec::new(),
            hasher: RandomState::new(),
        }
    }

    pub fn observe(&mut self, document: &Value, op: Option<&str>) {
        if self.operations.is_empty() {
            let field = |(name, value): (&String, _)| Field {
                name: name.clone(),
                doubt: doubt(&self.table, name, value),
                hashes: Vec::new(),
            };
            self.fields = document.as_object().into_iter().flatten().map(field).collect();
            self.fields.sort_by_key(|field| field.doubt);
            self.fields.truncate(FOLLOWED);
        }
        self.operations.push(match op {
            Some("u") => Operation::Update,
            Some("d") => Operation::Delete,
            _ => Operation::Create,
        });
        self.fields.retain_mut(|field| {
            let value = &document[&field.name];
            field.hashes.push(self.hasher.hash_one(value));
            !value.is_null()
        });
    }

    /// How many updates and deletions would find no row, if these `fields` were the key. `None` if two rows would
    /// be made with one key.
    fn misses(&self, fields: &[&Field]) -> Option<usize> {
        let (mut live, mut misses) = (HashSet::new(), 0);
        let has_creations = self.operations.contains(&Operation::Create);
        for (row, operation) in self.operations.iter().enumerate() {
            let key =
                fields.iter().fold(0, |key: u64, field| key.rotate_left(21) ^ field.hashes[row]);
            match operation {
                Operation::Create => live.insert(key).then_some(())?,
                Operation::Update => misses += usize::from(live.insert(key) && has_creations),
                Operation::Delete => misses += usize::from(!live.remove(&key)),
            }
        }
        Some(misses)
    }

    /// The names of the key, and whether it tells the rows apart. Only fields that `may_be_key` are tried.
    pub fn propose(&self, may_be_key: impl Fn(&str) -> bool) -> Option<(Vec<String>, bool)> {
        let fields = Vec::from_iter(self.fields.iter().filter(|field| may_be_key(&field.name)));
        let combined = &fields[..fields.len().min(COMBINED)];
        let subset = |members: u32| {
            Vec::from_iter(
                (0..combined.len()).filter(|at| members >> at & 1 == 1).map(|at| combined[at]),
            )
        };
        let several = (1u32..1 << combined.len())
            .filter(|members| (2..=3).contains(&members.count_ones()))
            .map(subset);
        let mut keys = Vec::from_iter(fields.iter().map(|field| vec![*field]).chain(several));
        keys.sort_by_key(|key| key.iter().map(|field| field.doubt).sum::<usize>());

        let mut best: Option<(usize, &Vec<&Field>)> = None;
        for key in &keys {
            if let Some(misses) =
                self.misses(key).filter(|misses| best.is_none_or(|(fewest, _)| *misses < fewest))
            {
                best = Some((misses, key));
            }
            if best.is_some_and(|(misses, _)| misses == 0) {
                break;
            }
        }
        let key = best.map(|(_, key)| key).or(keys.first())?;
        Some((key.iter().map(|field| field.name.clone()).collect(), best.is_some()))
    }
}
