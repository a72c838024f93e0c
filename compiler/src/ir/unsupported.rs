//! The refusal that sends a derivation to the SQLite operator.

/// Why a derivation cannot be lowered.
#[derive(Clone, Debug)]
pub struct Unsupported {
    pub reason: String,
    pub rewrite: Option<&'static str>,
    /// The indexes of the transform and of the statement that could not be lowered.
    pub at: Option<(usize, usize)>,
}

impl Unsupported {
    pub fn mixed_affinity() -> Self {
        Unsupported::new("a column of its compound has an affinity in only some branches, and SQLite's plan decides which counts")
            .rewrite("CAST that column to one type in every branch")
    }

    pub fn new(reason: impl Into<String>) -> Self {
        Unsupported { reason: reason.into(), rewrite: None, at: None }
    }

    #[must_use]
    pub fn rewrite(self, rewrite: &'static str) -> Self {
        Unsupported { rewrite: Some(rewrite), ..self }
    }

    #[must_use]
    pub fn at(self, transform: usize, statement: usize) -> Self {
        Unsupported { at: self.at.or(Some((transform, statement))), ..self }
    }
}

pub type Lowered<T> = Result<T, Unsupported>;

pub fn unsupported<T>(reason: impl Into<String>) -> Lowered<T> {
    Err(Unsupported::new(reason))
}
