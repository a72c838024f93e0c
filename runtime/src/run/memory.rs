//! `--memory`: how much of it the process may use, and who has to give way when it runs short.
//!
//! Holders of a shared document each count it in full, so their figures run high. They are heeded
//! only once the process itself has grown to a good part of the limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// How often the process's size is measured while it allocates as many bytes as the limit.
const MEASUREMENTS_PER_LIMIT: usize = 64;

/// What a frugal run allows its buffers, and its pages for as long as its state is small.
const FRUGAL_BYTES: usize = 48 << 20;

pub struct Memory {
    limit: usize,
    /// True if only a quarter of the state is kept in memory, and the rest is left to the system's
    /// file cache.
    is_frugal: bool,
    is_short: AtomicBool,
    taken_since_look: AtomicUsize,
    /// The sum of the [`Charge`]s.
    charged: AtomicUsize,
}

/// Asks `question` of the machine and of this process.
fn look<T>(question: impl FnOnce(&mut System, Pid) -> Option<T>) -> Option<T> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, wanted);
    question(&mut system, own)
}

/// Seven eighths of what the machine or the process's cgroup has.
fn default_limit() -> u64 {
    let all = look(|system, own| {
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let cgroup = system.process(own)?.cgroup_limits();
        Some(cgroup.map_or(system.total_memory(), |cgroup| cgroup.total_memory))
    });
    all.filter(|&all| all > 0).map_or(u64::MAX, |all| all / 8 * 7)
}

fn resident_bytes() -> Option<u64> {
    look(|system, own| system.process(own).map(sysinfo::Process::memory))
}

impl Memory {
    pub fn new(limit: Option<u64>) -> Arc<Memory> {
        Memory::with(limit, false)
    }

    /// The policy of a live run, which shares its machine for a long time, and to which
    /// microseconds do not matter.
    pub fn frugal() -> Arc<Memory> {
        Memory::with(None, true)
    }

    fn with(limit: Option<u64>, is_frugal: bool) -> Arc<Memory> {
        Arc::new(Memory {
            limit: limit.unwrap_or_else(default_limit).try_into().unwrap_or(usize::MAX),
            is_frugal,
            is_short: is_frugal.into(),
            taken_since_look: 0.into(),
            charged: 0.into(),
        })
    }

    /// Notes that some holder has grown by `bytes`.
    #[inline]
    pub fn take(&self, bytes: usize) {
        if !self.is_short.load(Relaxed)
            && self.taken_since_look.fetch_add(bytes, Relaxed) + bytes
                > self.limit / MEASUREMENTS_PER_LIMIT
        {
            self.taken_since_look.store(0, Relaxed);
            let is_short = resident_bytes().is_none_or(|bytes| bytes > self.limit as u64 / 3 * 2);
            self.is_short.fetch_or(is_short, Relaxed);
        }
    }

    /// How much the pages of traces may take on all workers together, if they have `state` bytes in all.
    #[inline]
    pub fn for_pages(&self, state: usize) -> usize {
        match self.is_short.load(Relaxed) {
            true => (self.limit / 5 * 2).min(self.frugal_bound(state / 4)),
            false => usize::MAX,
        }
    }

    #[inline]
    fn frugal_bound(&self, wanted: usize) -> usize {
        if self.is_frugal { wanted.max(FRUGAL_BYTES) } else { usize::MAX }
    }

    /// Less than this is never worth a file of its own.
    pub fn smallest_file(&self) -> usize {
        (self.limit / 1024).min(128 << 10)
    }
}

/// The bytes that one buffer holds for the commit in hand.
pub struct Charge {
    memory: Arc<Memory>,
    bytes: usize,
}

impl Charge {
    pub fn new(memory: &Arc<Memory>) -> Charge {
        Charge { memory: memory.clone(), bytes: 0 }
    }

    #[inline]
    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.memory.charged.fetch_add(bytes, Relaxed);
        self.memory.take(bytes);
    }

    pub fn clear(&mut self) {
        if self.bytes > 0 {
            self.memory.charged.fetch_sub(std::mem::take(&mut self.bytes), Relaxed);
        }
    }

    /// Whether the buffers hold too much, and this one enough that it should move to disk.
    #[inline]
    pub fn is_excessive(&self) -> bool {
        let allowed = (self.memory.limit / 5).min(self.memory.frugal_bound(0));
        self.bytes > allowed / 32
            && self.memory.is_short.load(Relaxed)
            && self.memory.charged.load(Relaxed) > allowed
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.clear();
    }
}
