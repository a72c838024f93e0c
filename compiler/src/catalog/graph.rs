//! Orders collections by what they read, and leaves out those that are not wanted.

use super::{Catalog, Collection};
use crate::diagnostic::Diagnostic;

impl Catalog {
    /// Puts each collection after those that it reads, and otherwise in order of name.
    pub(super) fn sort(&mut self) -> Result<(), Diagnostic> {
        let mut waiting = std::mem::take(&mut self.collections);
        waiting.sort_by(|a, b| {
            (a.derive.is_some(), &a.definition.name).cmp(&(b.derive.is_some(), &b.definition.name))
        });
        while !waiting.is_empty() {
            let awaited = |at: usize| {
                let transforms = waiting[at].derive.iter().flat_map(|derive| &derive.transforms);
                let sources = transforms.filter_map(|t| {
                    Some((t, waiting.iter().position(|other| other.definition.name == t.source)?))
                });
                sources.into_iter().find(|(_, source)| *source != at)
            };
            let mut path = vec![0];
            while let Some((transform, source)) = awaited(path[path.len() - 1]) {
                if let Some(start) = path.iter().position(|earlier| *earlier == source) {
                    let names: Vec<_> = path[start..]
                        .iter()
                        .chain([&source])
                        .map(|at| format!("`{}`", waiting[*at].definition.name))
                        .collect();
                    return Err(Diagnostic::error(format!(
                        "derivations form a cycle: {}",
                        names.join(" reads ")
                    ))
                    .at(&transform.source_span)
                    .help("a derivation may read itself, but not by way of another"));
                }
                path.push(source);
            }
            self.collections.push(waiting.remove(path[path.len() - 1]));
        }
        Ok(())
    }

    pub(super) fn needed_for(&self, names: &[String]) -> Result<Vec<bool>, Diagnostic> {
        if let Some(task) = self.tasks.iter().find(|task| names.contains(&task.name)) {
            let error = Diagnostic::error(format!(
                "`{}` is a {}, but --name takes a derived collection",
                task.name,
                task.role()
            ));
            return Err(error.help("`flowc run --live` runs captures and materializations"));
        }
        let (mut written, tasks) = (self.pipeline.select(names)?.written, &self.pipeline.tasks);
        let tables = tasks
            .materializations
            .iter()
            .flat_map(|task| &task.bindings)
            .chain(&tasks.default_tables);
        let feeds = tables
            .filter(|table| names.is_empty() || names.contains(&table.collection))
            .filter_map(|table| self.find(&table.feed));
        feeds.for_each(|id| written[id] = true);
        Ok(self.pipeline.writing(written).needed)
    }

    /// Which collections depend on no derivation in another language.
    pub(super) fn runnable(&mut self) -> Vec<bool> {
        for Collection { definition, derive, .. } in &self.collections {
            let Some(derive) = derive else { continue };
            let upstream =
                derive.transforms.iter().find_map(|transform| self.blocked.get(&transform.source));
            if let Some(why) = derive.unsupported.as_ref().or(upstream) {
                self.blocked.insert(definition.name.clone(), why.clone());
            }
        }
        self.collections
            .iter()
            .map(|each| !self.blocked.contains_key(&each.definition.name))
            .collect()
    }

    /// Drops the derivations that are not `needed`. Sources stay, so that their input is known.
    pub(super) fn keep(&mut self, needed: &[bool]) {
        let kept: Vec<bool> = self
            .collections
            .iter()
            .zip(needed)
            .map(|(collection, needed)| *needed || collection.derive.is_none())
            .collect();
        let (mut specs, mut details) = (kept.iter(), kept.iter());
        self.pipeline.collections.retain(|_| specs.next() == Some(&true));
        self.collections.retain(|_| details.next() == Some(&true));
        for transform in self
            .pipeline
            .collections
            .iter_mut()
            .flat_map(|c| &mut c.derivation)
            .flat_map(|d| &mut d.transforms)
        {
            transform.source = kept[..transform.source].iter().filter(|kept| **kept).count();
        }
        self.mark_needed_clocks();
        let (tasks, collections) = (&mut self.pipeline.tasks, &self.pipeline.collections);
        let runnable = tasks.materializations.iter_mut().filter(|task| task.endpoint.is_ok());
        for tables in runnable.map(|task| &mut task.bindings).chain([&mut tasks.default_tables]) {
            tables
                .retain(|table| collections.iter().any(|collection| collection.name == table.feed));
        }
    }
}
