//! Errors and warnings, each with its place in the user's files.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::io::IsTerminal;
use std::ops::Range;
use std::sync::LazyLock;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use flowc_runtime::error::Error;
use regex::{Captures, Regex};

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

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The line and the column of a byte, each from 1.
    fn position(&self, file: usize, offset: usize) -> (usize, usize) {
        let text = self.text(file);
        let before = &text[..text.floor_char_boundary(offset)];
        (
            1 + before.matches('\n').count(),
            1 + before.chars().rev().take_while(|c| *c != '\n').count(),
        )
    }

    /// `file:line`.
    pub fn describe(&self, span: &Span) -> String {
        format!("{}:{}", self.0[span.file].0, self.position(span.file, span.range.start).0)
    }

    pub fn to_json(&self, diagnostic: &Diagnostic) -> serde_json::Value {
        let span = diagnostic.span.as_ref();
        let start = span.map(|span| self.position(span.file, span.range.start));
        let end = span.map(|span| self.position(span.file, span.range.end));
        serde_json::json!({
            "severity": if diagnostic.is_error { "error" } else { "warning" },
            "message": diagnostic.message,
            "file": span.map(|span| &self.0[span.file].0),
            "line": start.map(|(line, _)| line),
            "column": start.map(|(_, column)| column),
            "end_line": end.map(|(line, _)| line),
            "end_column": end.map(|(_, column)| column),
            "help": diagnostic.help,
            "rendered": self.render(diagnostic, &Renderer::plain()),
        })
    }

    pub fn render(&self, diagnostic: &Diagnostic, renderer: &Renderer) -> String {
        let level = if diagnostic.is_error { Level::ERROR } else { Level::WARNING };
        let snippet = diagnostic.span.as_ref().map(|span| {
            let (name, text) = &self.0[span.file];
            let start = text.floor_char_boundary(span.range.start);
            let line_end =
                text[start..].find(['\r', '\n']).map_or(text.len(), |length| start + length);
            let end = text.ceil_char_boundary(span.range.end.clamp(start, line_end));
            Snippet::source(without_secrets(text))
                .path(name)
                .annotation(AnnotationKind::Primary.span(start..end))
        });
        let help = diagnostic.help.as_ref().map(|help| Level::HELP.message(help));
        renderer.render(&[Group::with_title(level.primary_title(&diagnostic.message))
            .elements(snippet)
            .elements(diagnostic.notes.iter().map(|note| Level::NOTE.message(note)))
            .elements(help)])
    }
}

/// Masks connectors' secrets, since a snippet shows whole lines. Every byte keeps its offset.
fn without_secrets(text: &str) -> Cow<'_, str> {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = concat!(
            r#"(?i)((?:password|private_?key|secret|token)\w*["']?[ \t]*:[ \t]*)"#,
            r#"("(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|[^\s{\[][^\n]*)"#
        );
        Regex::new(pattern).expect("the pattern is a literal")
    });
    SECRET.replace_all(text, |found: &Captures| {
        format!("{}{}", &found[1], "*".repeat(found[2].len()))
    })
}

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub is_error: bool,
    pub message: String,
    pub span: Option<Span>,
    pub notes: Vec<String>,
    pub help: Option<String>,
}

impl Diagnostic {
    pub fn error(message: impl fmt::Display) -> Self {
        Diagnostic {
            is_error: true,
            message: message.to_string(),
            span: None,
            notes: Vec::new(),
            help: None,
        }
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

impl From<Error> for Diagnostic {
    fn from(error: Error) -> Self {
        match error {
            Error::Fault { message, hint } => {
                Diagnostic { help: hint, ..Diagnostic::error(message) }
            }
            other => Diagnostic::error(other),
        }
    }
}

/// Colours for a terminal, unless `NO_COLOR` is set.
pub fn renderer_for(stream: &impl IsTerminal) -> Renderer {
    match stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
    {
        true => Renderer::styled(),
        false => Renderer::plain(),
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

    /// Gives the diagnostics in the order of their places, and forgets them.
    pub fn take(&mut self) -> Vec<Diagnostic> {
        self.diagnostics
            .sort_by_key(|each| each.span.as_ref().map(|span| (span.file, span.range.start)));
        std::mem::take(&mut self.diagnostics)
    }

    pub fn drain(&mut self, renderer: &Renderer) -> String {
        self.take()
            .iter()
            .map(|diagnostic| self.sources.render(diagnostic, renderer) + "\n\n")
            .collect()
    }
}

/// Text that stands in a file, either by itself or as a YAML scalar.
#[derive(Clone, Debug)]
pub struct Text {
    pub content: String,
    pub span: Span,
    /// Where each character that is not white space starts in the content, and lies in the file.
    places: OnceCell<Vec<(usize, Range<usize>)>>,
}

impl Text {
    pub fn new(content: String, span: Span) -> Text {
        Text { content, span, places: OnceCell::new() }
    }

    /// Where a part of the content stands. YAML changes a scalar's white space but, escapes aside,
    /// nothing else, so the other characters are matched up in order.
    pub fn locate(&self, sources: &Sources, part: Range<usize>) -> Span {
        let (file, base) = (self.span.file, self.span.range.start);
        let places = self.places.get_or_init(|| {
            let mut written = sources.text(file)[base..].char_indices();
            let visible = self.content.char_indices().filter(|(_, c)| !c.is_whitespace());
            let placed = visible.map_while(|(offset, wanted)| {
                let (at, _) = written.find(|(_, c)| *c == wanted)?;
                Some((offset, base + at..base + at + wanted.len_utf8()))
            });
            placed.collect()
        });
        let before = |limit| places.partition_point(|(offset, _)| *offset < limit);
        let first = before(part.start).min(places.len().saturating_sub(1));
        let last = before(part.end).saturating_sub(1).max(first);
        let ends = places.get(first).zip(places.get(last));
        Span {
            file,
            range: ends.map_or(base..base, |((_, first), (_, last))| first.start..last.end),
        }
    }
}
