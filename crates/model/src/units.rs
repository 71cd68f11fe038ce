//! Small values that must not be mixed up: ids, indices, instants and durations.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A process id, as the node's own pid namespace sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A queue pair's 24-bit number, unique only within one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, JsonSchema)]
#[schemars(with = "String")]
pub struct QpNum(pub u32);

impl fmt::Display for QpNum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl FromStr for QpNum {
    type Err = String;

    /// Always hexadecimal: UCX before 1.14 leaves out the `0x`.
    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        match u32::from_str_radix(digits, 16) {
            Ok(number) if number < 1 << 24 && !digits.starts_with('+') => Ok(Self(number)),
            _ => Err(format!("{text:?} is not a 24-bit hexadecimal QP number")),
        }
    }
}

impl Serialize for QpNum {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if out.is_human_readable() { out.collect_str(self) } else { out.serialize_u32(self.0) }
    }
}

impl<'de> Deserialize<'de> for QpNum {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if input.is_human_readable() {
            String::deserialize(input)?.parse().map_err(de::Error::custom)
        } else {
            u32::deserialize(input).map(Self)
        }
    }
}

/// A position in a send queue, which wraps at 65,536.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Index(pub u16);

impl Index {
    /// The last send of an mlx5 queue that has had none.
    pub const BEFORE_FIRST: Self = Self(u16::MAX);

    /// How far this index has run past `earlier`.
    pub fn past(self, earlier: Self) -> u16 {
        self.0.wrapping_sub(earlier.0)
    }

    pub fn back(self, steps: u16) -> Self {
        Self(self.0.wrapping_sub(steps))
    }
}

/// Milliseconds since the watch began, on a clock that never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero when `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// A duration as people write it: seconds (`10`, `0.5`) or with a unit (`500ms`, `2m`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// From a report's seconds; zero for a figure that makes no sense.
    pub fn of(seconds: f64) -> Self {
        Self(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = match text.trim().parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // Lower case first, or `2M` would be two months.
            Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
        };
        span.filter(|span| *span <= Self::LONGEST).map(Self).ok_or_else(|| {
            format!("{text:?} is not a duration of up to a year: write seconds (10, 0.5) or add a unit (500ms, 2m)")
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            0..100 => write!(f, "{} s", seconds(self.0)),
            s @ 100..6000 => write!(f, "{} min", (s + 30) / 60),
            s => write!(f, "{:.1} h", s as f64 / 3600.0),
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_f64(self.0.as_secs_f64())
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a duration, such as 10, 0.5 or \"2m\"")]
        enum Written {
            Seconds(f64),
            Text(String),
        }
        match Written::deserialize(input)? {
            Written::Seconds(seconds) => seconds.to_string().parse(),
            Written::Text(text) => text.parse(),
        }
        .map_err(de::Error::custom)
    }
}

/// Seconds to one decimal, as reports give them.
pub fn seconds(span: Duration) -> f64 {
    (span.as_secs_f64() * 10.0).round() / 10.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_seconds_or_carry_a_unit() {
        for (text, millis) in
            [("10", 10_000), ("0.5", 500), ("500ms", 500), ("2m", 120_000), (" 2M ", 120_000), ("1.5s", 1500)]
        {
            assert_eq!(text.parse(), Ok(Span(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "-1", "nan", "inf", "1e30", "soon", "1,5"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn qp_numbers_are_hexadecimal_with_or_without_a_prefix() {
        assert_eq!("15".parse(), Ok(QpNum(21)));
        assert_eq!("0x1A2b".parse(), Ok(QpNum(0x1a2b)));
        for text in ["", "0x", "+1", "1000000", "0x0x1", "g"] {
            assert!(text.parse::<QpNum>().is_err(), "{text}");
        }
    }
}
