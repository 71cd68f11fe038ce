//! A node's answer cut into short lines, since launchers mix the long lines of different nodes.

use std::collections::BTreeMap;

const MARK: &str = "qpwatch/1 ";
/// srun forwards at most 1,024 bytes in one piece.
const PIECE: usize = 640;

/// Lines of `qpwatch/1 HOST piece|`; the last ends with a full stop instead.
pub fn wrap(host: &str, mut answer: &str) -> String {
    let mut lines = String::new();
    while !answer.is_empty() {
        let (piece, rest) = answer.split_at(answer.floor_char_boundary(PIECE));
        lines += &format!("{MARK}{host} {piece}{}\n", if rest.is_empty() { '.' } else { '|' });
        answer = rest;
    }
    lines
}

/// Each whole answer, by the name that the launcher put before its lines, or else by the node's own.
pub fn unwrap(output: &str) -> BTreeMap<String, String> {
    let (mut begun, mut whole) = (BTreeMap::<&str, String>::new(), BTreeMap::new());
    for line in output.lines() {
        let Some((label, frame)) = line.split_once(MARK) else { continue };
        let Some((host, piece)) = frame.split_once(' ') else { continue };
        let host = label.strip_suffix(": ").unwrap_or(host);
        if let Some(piece) = piece.strip_suffix('|') {
            begun.entry(host).or_default().push_str(piece);
        } else if let Some(piece) = piece.strip_suffix('.') {
            whole.insert(host.to_owned(), begun.remove(host).unwrap_or_default() + piece);
        }
    }
    whole
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(6), ..Default::default()
        })]

        #[test]
        fn mixed_answers_come_apart_and_a_cut_one_is_dropped(a in "[a|. é]{1,3000}", b in "(qpwatch/1 |x: |\\.){1,300}") {
            let cut = wrap("c", &"c".repeat(2000));
            let (first, second) = (wrap("a", &a), wrap("inner-name", &b));
            let (mut first, mut second) = (first.lines(), second.lines());
            let mut output = format!("Welcome\n{}\n", cut.lines().next().unwrap());
            for _ in 0..20 {
                output.extend(first.next().map(|line| format!("{line}\r\n")));
                output.extend(second.next().map(|line| format!("b: {line}\n")));
            }
            assert_eq!(unwrap(&output), [("a".into(), a), ("b".into(), b)].into());
        }
    }
}
