//! What a partition of the SQLite operator held after some of its reads, so that a change need not
//! replay them all.
//!
//! Points are close together near the last read, and further apart before. A change has to replay the
//! reads after it anyway, and the nearest point adds a few times as many at most. They are kept only
//! in memory: after a restart, the first replay makes them again.

use std::sync::Arc;

/// The fewest reads between two points. A point that is costly to save waits for more.
const MIN_READS: usize = 64;
/// The gap between two points may grow to this many times the reads that follow them.
const THINNING: usize = 3;

pub enum Contents {
    /// Each schema of the database.
    Image(Vec<Arc<[u8]>>),
    /// The partition's rows of each table, packed.
    Rows(Vec<Vec<Vec<u8>>>),
}

impl Contents {
    /// About how many reads take as long as saving it.
    fn cost(&self) -> usize {
        match self {
            Contents::Image(schemas) => schemas.iter().map(|schema| schema.len() / 4096).sum(),
            Contents::Rows(tables) => tables.iter().map(|rows| rows.len() / 8).sum(),
        }
    }
}

pub struct Point {
    /// The position of the last read before it.
    pub position: Vec<u8>,
    pub contents: Contents,
    /// How many reads came before it, and how many of those were set aside.
    reads: usize,
    pub rejections: usize,
}

#[derive(Default)]
pub struct SavedPoints {
    points: Vec<Point>,
    reads: usize,
}

impl SavedPoints {
    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }

    /// Forgets all that depends on the read at `position`, and gives the point to go on from.
    pub fn rewind(&mut self, position: &[u8]) -> Option<&Point> {
        self.points.retain(|point| point.position[..] < *position);
        self.reads = self.points.last().map_or(0, |last| last.reads);
        self.points.last()
    }

    /// Counts a read, and gives whether a point is due after it.
    pub fn count_read(&mut self) -> bool {
        self.reads += 1;
        self.reads
            >= self
                .points
                .last()
                .map_or(MIN_READS, |last| last.reads + MIN_READS.max(last.contents.cost()))
    }

    pub fn add(&mut self, position: &[u8], contents: Contents, rejections: usize) {
        self.points.push(Point {
            position: position.to_vec(),
            contents,
            reads: self.reads,
            rejections,
        });
        for at in (0..self.points.len() - 1).rev() {
            let (before, after) = (
                at.checked_sub(1).map_or(0, |before| self.points[before].reads),
                self.points[at + 1].reads,
            );
            if after - before <= THINNING * (self.reads - after) {
                self.points.remove(at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_points_are_kept_and_one_is_near_any_change() {
        const READS: usize = 1_000_000;
        let mut saved = SavedPoints::default();
        for read in 1..=READS {
            saved
                .count_read()
                .then(|| saved.add(&read.to_be_bytes(), Contents::Rows(Vec::new()), 0));
        }
        assert!(saved.points.len() < 16, "{}", saved.points.len());
        for later in [1, 100, 3_000, 50_000, 200_000] {
            let replayed =
                READS - saved.rewind(&(READS - later).to_be_bytes()).map_or(0, |point| point.reads);
            assert!(
                (later..=(THINNING + 1) * later + MIN_READS).contains(&replayed),
                "{replayed} for {later}"
            );
        }
    }
}
