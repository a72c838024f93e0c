//! Asks for memory before it is needed, so that the cache misses of a batch overlap.

const LINE: usize = 64;
/// The processor's own prefetcher takes over a longer read.
const MOST_LINES: usize = 16;

#[inline(always)]
pub fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    let lines = (start.addr() % LINE + size_of_val(value)).div_ceil(LINE);
    (0..lines.min(MOST_LINES)).for_each(|line| fetch(start.wrapping_add(line * LINE)));
}

#[inline(always)]
#[allow(unsafe_code, unused_variables)]
fn fetch(address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, which reads nothing and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}
