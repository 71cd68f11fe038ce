//! The load on links where paths collide, counted where each collision first happens.
//!
//! Every path starts with a share of 1. A link's load is the sum of its paths' shares, and a load above 1 divides them.
//! Loads are rounded down, so only exact fractions will do: three thirds must be 1.

use num_rational::{BigRational, Ratio};
use num_traits::{CheckedAdd, CheckedDiv, One, ToPrimitive};

const END: u32 = u32::MAX;

/// Working space, kept from stage to stage.
#[derive(Default)]
pub struct Shares {
    /// For each link, the start of a chain in `entries`.
    first: Vec<u32>,
    /// A colliding path's number, and the next entry of the same link.
    entries: Vec<(u32, u32)>,
    values: Vec<(u32, u32)>,
}

impl Shares {
    /// Each link of a path that meets another, with its load rounded down. Links are visited in the order of their numbers.
    pub fn values(&mut self, paths: &[Vec<u32>], counts: &[u32]) -> &[(u32, u32)] {
        self.first.clear();
        self.first.resize(counts.len(), END);
        self.entries.clear();
        let mut colliding = 0;
        for path in paths.iter().filter(|path| path.iter().any(|link| counts[*link as usize] > 1)) {
            for link in path {
                let next = std::mem::replace(&mut self.first[*link as usize], self.entries.len() as u32);
                self.entries.push((colliding, next));
            }
            colliding += 1;
        }
        if self.divide::<Ratio<u64>>(colliding).is_none() {
            self.divide::<BigRational>(colliding);
        }
        &self.values
    }

    /// `None` when the fractions outgrow `F`.
    fn divide<F: Clone + One + PartialEq + CheckedAdd + CheckedDiv + ToPrimitive>(&mut self, paths: u32) -> Option<()> {
        self.values.clear();
        let mut shares = vec![F::one(); paths as usize];
        for (link, first) in (0..).zip(&self.first).filter(|(_, first)| **first != END) {
            let entry = |at: u32| self.entries.get(at as usize);
            let mut users =
                std::iter::successors(entry(*first), |(_, next)| entry(*next)).map(|(path, _)| *path as usize);
            let all = users.clone();
            let own = shares[users.next()?].clone();
            let load = users.try_fold(own, |load, path| load.checked_add(&shares[path]))?;
            let value = load.to_u32()?;
            if value > 0 && !load.is_one() {
                for path in all {
                    shares[path] = shares[path].checked_div(&load)?;
                }
            }
            self.values.push((link, value));
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(paths: &[Vec<u32>]) -> Vec<u32> {
        let mut counts = vec![0; 100];
        paths.iter().flatten().for_each(|link| counts[*link as usize] += 1);
        Shares::default().values(paths, &counts).iter().map(|(_, value)| *value).collect()
    }

    #[test]
    fn ten_tenths_fill_the_next_link_exactly() {
        assert_eq!(values(&vec![vec![0, 1]; 10]), [10, 1]);
    }

    #[test]
    fn fractions_beyond_64_bits_stay_exact() {
        // One path of each crowd goes on to link 20, whose load is the sum of 1/p: 1.68. All of them then fill link 21.
        let primes = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53];
        let crowd =
            |(link, size): (u32, u32)| (0..size).map(move |n| if n == 0 { vec![link, 20, 21] } else { vec![link] });
        let paths: Vec<_> = (0..).zip(primes).flat_map(crowd).collect();
        assert_eq!(values(&paths), [&primes[..], &[1, 1]].concat());
    }
}
