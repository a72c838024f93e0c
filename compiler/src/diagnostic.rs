//! Errors and warnings, each with its place in the user's files.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub file: usize,
    pub range: Range<usize>,
}

/// The text of every file that was read.
#[derive(Default)]
pub struct Sources(Vec<(String, String)>);

impl Sources {
    pub fn add(&mut self, name: String, text: String) -> usize {
        self.0.push((name, text));
        self.0.len() - 1
    }

    pub fn text(&self, file: usize) -> &str {
        &self.0[file].1
    }

    /// `file:line`.
    pub fn describe(&self, span: &Span) -> String {
        let (name, text) = &self.0[span.file];
        format!(
            "{name}:{}",
            1 + text.bytes().take(span.range.start).filter(|byte| *byte == b'\n').count()
        )
    }

    pub fn render(&self, diagnostic: &Diagnostic, renderer: &Renderer) -> String {
        let level = if diagnostic.is_error { Level::ERROR } else { Level::WARNING };
        let snippet = diagnostic.span.as_ref().map(|span| {
            let (name, text) = &self.0[span.file];
            let start = text.floor_char_boundary(span.range.start);
            let line_end =
                text[start..].find(['\r', '\n']).map_or(text.len(), |length| start + length);
            let end = text.ceil_char_boundary(span.range.end.clamp(start, line_end));
            Snippet::source(text).path(name).annotation(AnnotationKind::Primary.span(start..end))
        });
        let help = diagnostic.help.as_ref().map(|help| Level::HELP.message(help));
        renderer.render(&[Group::with_title(level.primary_title(&diagnostic.message))
            .elements(snippet)
            .elements(help)])
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub is_error: bool,
    pub message: String,
    pub span: Option<Span>,
    pub help: Option<String>,
}

impl Diagnostic {
    pub fn error(message: impl fmt::Display) -> Self {
        Diagnostic { is_error: true, message: message.to_string(), span: None, help: None }
    }

    pub fn warning(message: impl fmt::Display) -> Self {
        Diagnostic { is_error: false, ..Diagnostic::error(message) }
    }

    #[must_use]
    pub fn at(self, span: &Span) -> Self {
        Diagnostic { span: Some(span.clone()), ..self }
    }

    #[must_use]
    pub fn help(self, help: impl fmt::Display) -> Self {
        Diagnostic { help: Some(help.to_string()), ..self }
    }

    /// Suggests the one of `known` that is nearest to `found`, if any is near.
    #[must_use]
    pub fn suggest<S: AsRef<str>>(self, found: &str, known: impl IntoIterator<Item = S>) -> Self {
        let distance = |name: &S| {
            strsim::damerau_levenshtein(&found.to_lowercase(), &name.as_ref().to_lowercase())
        };
        match known
            .into_iter()
            .min_by_key(distance)
            .filter(|name| distance(name) <= (found.len() / 3).max(1))
        {
            Some(nearest) => self.help(format!("did you mean `{}`?", nearest.as_ref())),
            None => self,
        }
    }
}

/// What has been found wrong so far. Checking goes on after an error, so that one run shows them all.
#[derive(Default)]
pub struct Report {
    pub sources: Sources,
    pub diagnostics: Vec<Diagnostic>,
}

impl Report {
    pub fn add(&mut self, diagnostic: Diagnostic) {
        if !self.diagnostics.contains(&diagnostic) {
            self.diagnostics.push(diagnostic);
        }
    }

    pub fn ok<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        result.map_err(|diagnostic| self.add(diagnostic)).ok()
    }

    pub fn errors(&self) -> usize {
        self.diagnostics.iter().filter(|diagnostic| diagnostic.is_error).count()
    }

    /// Renders the diagnostics, and forgets them.
    pub fn drain(&mut self, colour: bool) -> String {
        let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
        self.diagnostics
            .drain(..)
            .map(|diagnostic| self.sources.render(&diagnostic, &renderer) + "\n\n")
            .collect()
    }
}

/// Text that stands in a file, either by itself or as a YAML scalar.
#[derive(Clone, Debug)]
pub struct Text {
    pub content: String,
    pub span: Span,
}

impl Text {
    /// Where a part of the content stands. YAML changes a scalar's white space but, escapes aside,
    /// nothing else, so the other characters are matched up in order.
    pub fn locate(&self, sources: &Sources, part: Range<usize>) -> Span {
        let raw = &sources.text(self.span.file)[self.span.range.start..];
        let mut written = raw.char_indices();
        let (mut start, mut end) = (None, 0);
        for (offset, wanted) in self.content.char_indices().filter(|(_, c)| !c.is_whitespace()) {
            let Some((at, found)) = written.find(|(_, c)| *c == wanted) else { break };
            if offset >= part.end && start.is_some() {
                break;
            }
            start = start.or((offset >= part.start).then_some(at));
            end = at + found.len_utf8();
        }
        let base = self.span.range.start;
        Span {
            file: self.span.file,
            range: base + start.unwrap_or(end.saturating_sub(1))..base + end,
        }
    }
}
