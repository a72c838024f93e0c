//! Looks at sixteen bytes at a time.

use wide::i8x16;

#[derive(Clone, Copy)]
pub struct Block(i8x16);

impl Block {
    #[inline(always)]
    pub fn new(bytes: &[u8; 16]) -> Block {
        Block(i8x16::from_array(bytes.map(u8::cast_signed)))
    }

    /// The start of `text`, if it is long enough.
    #[inline(always)]
    pub fn first(text: &[u8]) -> Option<Block> {
        text.first_chunk().map(Block::new)
    }

    #[inline(always)]
    fn equal_to(self, byte: u8) -> i8x16 {
        self.0.simd_eq(i8x16::splat(byte.cast_signed()))
    }

    /// Where the first byte is that cannot stand for itself in a string, or that is not ASCII.
    #[inline(always)]
    pub fn first_special(self) -> Option<usize> {
        // As signed bytes, controls and non-ASCII are both less than a space.
        first_of(self.0.simd_lt(i8x16::splat(0x20)) | self.equal_to(b'"') | self.equal_to(b'\\'))
    }

    #[inline(always)]
    pub fn first_non_digit(self) -> Option<usize> {
        first_of(self.0.simd_lt(i8x16::splat(0x30)) | self.0.simd_gt(i8x16::splat(0x39)))
    }
}

/// Where `byte` is in `text`. If it is frequent, this is quicker than `memchr`, which starts anew at each.
#[inline]
pub fn places_of(byte: u8, text: &[u8]) -> impl Iterator<Item = usize> {
    let (blocks, rest) = text.as_chunks();
    let in_block = move |(number, block)| {
        let mut bits = Block::new(block).equal_to(byte).to_bitmask();
        (0..bits.count_ones()).map(move |_| {
            let place = bits.trailing_zeros();
            bits &= bits - 1;
            16 * number + place as usize
        })
    };
    let in_rest = (text.len() - rest.len()..text.len()).filter(move |at| text[*at] == byte);
    blocks.iter().enumerate().flat_map(in_block).chain(in_rest)
}

/// The length of the well-formed array or object at the start of `text`.
pub fn container_len(text: &[u8]) -> usize {
    let (mut at, mut depth, mut in_string, mut escaped) = (0, 0usize, 0, 0);
    loop {
        let block = Block::first(&text[at..]).unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..text.len() - at].copy_from_slice(&text[at..]);
            Block::new(&padded)
        });
        let mut backslashes = block.equal_to(b'\\').to_bitmask() & !escaped;
        while backslashes != 0 {
            let next = 2 << backslashes.trailing_zeros();
            escaped |= next;
            backslashes &= (backslashes - 1) & !next;
        }
        // Each bit becomes the parity of the quotes up to it.
        let quotes = (block.equal_to(b'"').to_bitmask() & !escaped) ^ in_string;
        let strings = [1, 2, 4, 8].iter().fold(quotes, |bits, shift| bits ^ bits << shift);
        // A square bracket is one bit away from a brace.
        let braces = Block(block.0 | i8x16::splat(0x20));
        let opening = braces.equal_to(b'{').to_bitmask();
        let mut brackets = (opening | braces.equal_to(b'}').to_bitmask()) & !strings;
        while brackets != 0 {
            let place = brackets.trailing_zeros();
            depth = depth + 2 * (opening >> place & 1) as usize - 1;
            if depth == 0 {
                return at + place as usize + 1;
            }
            brackets &= brackets - 1;
        }
        (at, in_string, escaped) = (at + 16, strings >> 15 & 1, escaped >> 16);
    }
}

#[inline(always)]
fn first_of(matches: i8x16) -> Option<usize> {
    let mask = matches.to_bitmask();
    (mask != 0).then(|| mask.trailing_zeros() as usize)
}

/// How many leading bytes are ASCII that needs no escape.
#[inline(always)]
pub fn plain_prefix(text: &[u8]) -> usize {
    let mut at = 0;
    while let Some(block) = Block::first(&text[at..]) {
        if let Some(special) = block.first_special() {
            return at + special;
        }
        at += 16;
    }
    plain_tail(text, at)
}

/// As [`plain_prefix`], given that the first `at` bytes are plain and under 16 follow.
fn plain_tail(text: &[u8], at: usize) -> usize {
    if let Some(last) = text.last_chunk() {
        return text.len() - 16 + Block::new(last).first_special().unwrap_or(16);
    }
    let plain = |byte: &&u8| matches!(byte, 0x20..0x80) && !matches!(byte, b'"' | b'\\');
    at + text[at..].iter().take_while(plain).count()
}

/// As `text.contains(&byte)`, which is slow for short text.
#[inline(always)]
pub fn contains(text: &[u8], byte: u8) -> bool {
    let Some(last) = text.last_chunk() else { return text.contains(&byte) };
    let blocks = text.as_chunks().0.iter().map(Block::new);
    blocks.fold(Block::new(last).equal_to(byte), |found, block| found | block.equal_to(byte)).any()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_depends_on_where_the_blocks_fall() {
        for (padding, awkward) in (0..40).flat_map(|length| {
            ["]", "\\", "\"}", "\\\\\"[", "é"].map(|text| ("x".repeat(length), text))
        }) {
            let string = format!("{padding}{awkward}");
            let container = serde_json::json!([{&string: [&string, {}]}, awkward]).to_string();
            for rest in ["", ",[1]]", ",\"]}\\\\ and a good deal more\"]"] {
                assert_eq!(container_len(format!("{container}{rest}").as_bytes()), container.len());
            }
            assert_eq!(
                plain_prefix(string.as_bytes()),
                padding.len() + usize::from(awkward == "]")
            );
            assert_eq!(contains(string.as_bytes(), b'\\'), awkward.contains('\\'));
        }
    }
}
