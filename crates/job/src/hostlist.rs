//! Lists of hosts as Slurm, pdsh and ClusterShell write them: `n[01-04,07],login`.

use std::collections::HashSet;

use anyhow::{Context, ensure};

const MOST_HOSTS: usize = 100_000;

/// The hosts in order, each once.
pub fn expand(list: &str) -> anyhow::Result<Vec<String>> {
    let mut inside = false;
    let patterns = list.split(|c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c.is_whitespace())
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        let room = MOST_HOSTS - hosts.len();
        hosts.extend(expand_one(pattern, room).with_context(|| format!("cannot read the hosts {pattern:.100}"))?);
    }
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.clone()));
    Ok(hosts)
}

/// A host's name without its domain. An address has none.
pub fn short_name(host: &str) -> &str {
    match host.split_once('.') {
        Some((name, _domain)) if host.parse::<std::net::Ipv4Addr>().is_err() => name,
        _ => host,
    }
}

/// Also keeps a name from passing for a flag of ssh.
fn is_host_name(text: &str) -> bool {
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    text.len() <= 255 && starts_well && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn expand_one(pattern: &str, room: usize) -> anyhow::Result<Vec<String>> {
    ensure!(pattern.split('[').count() <= 8, "too many brackets");
    let (mut hosts, mut rest) = (vec![String::new()], pattern);
    while let Some((stem, bracket)) = rest.split_once('[') {
        let (ranges, after) = bracket.split_once(']').context("a bracket is not closed")?;
        let mut numbers = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let ends = low.parse::<u32>().ok().zip(high.parse::<u32>().ok());
            let (first, last) = ends
                .filter(|(first, last)| first <= last && low.len() <= 10)
                .with_context(|| format!("{range:.30} is not a number or a rising range"))?;
            let count = numbers.len() + (last - first) as usize + 1;
            ensure!(count * hosts.len() <= room, "more than {MOST_HOSTS} hosts");
            numbers.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
        }
        ensure!(stem.len() <= 255, "a name is too long");
        hosts =
            hosts.iter().flat_map(|host| numbers.iter().map(move |number| format!("{host}{stem}{number}"))).collect();
        rest = after;
    }
    ensure!(hosts.len() <= room, "more than {MOST_HOSTS} hosts");
    for host in &mut hosts {
        host.push_str(rest);
        ensure!(is_host_name(host), "that is not a host name");
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_multiply() {
        assert_eq!(expand("n[08-10,3], login n3\r\n").unwrap(), ["n08", "n09", "n10", "n3", "login"]);
        assert_eq!(expand("r[1-2]c[1-2]-ib").unwrap(), ["r1c1-ib", "r1c2-ib", "r2c1-ib", "r2c2-ib"]);
    }

    #[test]
    fn malformed_or_huge_lists_are_refused() {
        for list in ["n[1-", "n[2-1]", "n[]", "n1]", "-oProxyCommand=x", "a;b", "n[1-4000000000]", "a[1-999]b[1-999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(6), ..Default::default()
        })]

        #[test]
        fn whatever_is_accepted_reads_back_the_same(list in "[n0-3,\\[\\]-]{0,12}") {
            if let Ok(hosts) = expand(&list) {
                assert_eq!(expand(&hosts.join(",")).unwrap(), hosts);
            }
        }
    }
}
