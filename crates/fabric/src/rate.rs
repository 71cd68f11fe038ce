//! The width and speed of a link, as the different tools write them.

use std::fmt;

use serde::{Serialize, Serializer};

/// The speed of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

impl Speed {
    /// From a name such as `EDR`, or from the signalling rate in Gb/s, which some tools round: `25` or `25.78125 Gbps`.
    pub fn parse(text: &str) -> Option<Self> {
        // It signals at the rate of QDR, so its name follows the number.
        if text.contains("FDR10") {
            return Some(Self::Fdr10);
        }
        let word = text.split_ascii_whitespace().next()?;
        match word.split('.').next()? {
            "2" => Some(Self::Sdr),
            "5" => Some(Self::Ddr),
            "10" => Some(Self::Qdr),
            "14" => Some(Self::Fdr),
            "25" => Some(Self::Edr),
            "50" | "53" => Some(Self::Hdr),
            "100" | "106" => Some(Self::Ndr),
            "200" | "212" => Some(Self::Xdr),
            name => name.parse().ok(),
        }
    }

    /// What is left for data, rounded.
    fn gbps(self) -> u32 {
        match self {
            Self::Sdr => 2,
            Self::Ddr => 4,
            Self::Qdr => 8,
            Self::Fdr10 => 10,
            Self::Fdr => 14,
            Self::Edr => 25,
            Self::Hdr => 50,
            Self::Ndr => 100,
            Self::Xdr => 200,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub lanes: u8,
    pub speed: Speed,
}

impl Rate {
    /// From `4xHDR`, `4x HDR` or `4X 53.125 Gbps`. `None` also where a tool is older than the link, and prints `4x???`.
    pub fn parse(text: &str) -> Option<Self> {
        let (lanes, speed) = text.trim_start().split_once(['x', 'X'])?;
        Some(Self { lanes: lanes.parse().ok()?, speed: Speed::parse(speed)? })
    }

    pub fn is_below(self, other: Self) -> bool {
        self.gbps() < other.gbps()
    }

    fn gbps(self) -> u32 {
        u32::from(self.lanes) * self.speed.gbps()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.lanes, self.speed)
    }
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tools_spelling_is_read_and_an_unknown_speed_is_not_guessed() {
        for (text, meant) in [
            ("4xNDR s=4 w=2 v=4", Some("4xNDR")),
            ("4x XDR", Some("4xXDR")),
            (" 2X        53.125 Gbps Active/  LinkUp", Some("2xHDR")),
            (" 4X 10.0 Gbps (FDR10) Active/  LinkUp", Some("4xFDR10")),
            ("12x 2.5", Some("12xSDR")),
            ("4x???", None),
            (" 4X undefined (8) Active/  LinkUp", None),
        ] {
            assert_eq!(Rate::parse(text).map(|rate| rate.to_string()).as_deref(), meant, "{text}");
        }
    }
}
