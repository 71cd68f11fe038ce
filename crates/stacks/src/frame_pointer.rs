//! The frame pointer of a sleeping thread, which the kernel does not show.
//!
//! A function that keeps one sets it in its prologue, and then moves the stack pointer by amounts that the prologue
//! shows. That fails for a frame of varying size, and the stack then ends there.

const END_BRANCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
const PUSH_RBP: &[u8] = &[0x55];
const MOVE_RSP_TO_RBP: &[u8] = &[0x48, 0x89, 0xe5];
/// An optimising compiler puts other instructions among those of the prologue.
const PROLOGUE_BYTES: usize = 48;

/// How many bytes a function reserves below the registers that it has pushed.
pub fn reserved_bytes(code: &[u8]) -> Option<u64> {
    let code = code.strip_prefix(END_BRANCH).unwrap_or(code).strip_prefix(PUSH_RBP)?;
    let prologue = &code[..code.len().min(PROLOGUE_BYTES)];
    let start = prologue.windows(MOVE_RSP_TO_RBP.len()).position(|bytes| bytes == MOVE_RSP_TO_RBP)?;
    let reserved = (start..prologue.len()).find_map(|at| match prologue[at..] {
        // `sub $bytes, %rsp` in its short and its long form, and `add $-128, %rsp`.
        [0x48, 0x83, 0xec, bytes, ..] => Some(bytes.into()),
        [0x48, 0x81, 0xec, a, b, c, d, ..] => Some(u32::from_le_bytes([a, b, c, d]).into()),
        [0x48, 0x83, 0xc4, 0x80, ..] => Some(128),
        _ => None,
    });
    Some(reserved.unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prologue_gives_the_size_of_the_frame() {
        assert_eq!(reserved_bytes(&[0x55, 0x48, 0x89, 0xe5, 0x53, 0x48, 0x83, 0xec, 0x28, 0x90]), Some(0x28));
        assert_eq!(reserved_bytes(&[0x55, 0x48, 0x89, 0xe5, 0x48, 0x81, 0xec, 0, 0x10, 0, 0]), Some(0x1000));
        assert_eq!(reserved_bytes(&[0xf3, 0x0f, 0x1e, 0xfa, 0x55, 0x48, 0x89, 0xe5, 0xe8]), Some(0));
        assert_eq!(reserved_bytes(&[0x53, 0x48, 0x83, 0xec, 0x10]), None);
    }
}
