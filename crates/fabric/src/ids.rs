//! How nodes and ports are named.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A node's description or mapped name: free text, shared by all its ports.
pub type Name = Arc<str>;

/// A node's or port's GUID. A number, since the tools differ on leading zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(pub u64);

impl Guid {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        u64::from_str_radix(digits, 16).ok().map(Self)
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl Serialize for Guid {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        // By hand, as the formatter pads with one write for each zero and a large report has 400,000 GUIDs.
        let mut text = *b"0x0000000000000000";
        for (place, digit) in text[2..].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(self.0 >> (4 * place)) as usize & 15];
        }
        out.serialize_str(str::from_utf8(&text).map_err(serde::ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for Guid {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(input)?).ok_or_else(|| de::Error::custom("expected a hexadecimal GUID"))
    }
}

/// A port's number, or the sum over a switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortNum(pub u8);

impl PortNum {
    pub const ALL: Self = Self(255);
}

impl fmt::Display for PortNum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::ALL { f.write_str("all") } else { self.0.fmt(f) }
    }
}

impl Serialize for PortNum {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if *self == Self::ALL { out.serialize_str("all") } else { out.serialize_u8(self.0) }
    }
}

impl<'de> Deserialize<'de> for PortNum {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(input)? {
            word if word == "all" => Ok(Self::ALL),
            number => u8::deserialize(number).map(Self).map_err(de::Error::custom),
        }
    }
}

/// One end of a cable. The GUID is the port's, which on a switch is the same for every port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub guid: Guid,
    pub node: Name,
    pub port: PortNum,
}

impl End {
    pub fn key(&self) -> (Guid, PortNum) {
        (self.guid, self.port)
    }

    /// For a table. The GUID is there since many nodes keep the description that they left the factory with.
    pub fn cells(&self) -> [String; 2] {
        [self.to_string(), self.guid.to_string()]
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.node, self.port)
    }
}
