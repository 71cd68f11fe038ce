//! The `[ports]` section of the configuration.

use serde::{Deserialize, Deserializer, Serialize, de};

use model::units::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Ports that must be up, as `mlx5_0:1`.
    #[serde(deserialize_with = "port_names")]
    pub required: Vec<String>,
    /// Ports that are neither read nor judged, unless they are also required.
    #[serde(deserialize_with = "port_names")]
    pub ignore: Vec<String>,
    /// How long errors and drops count against a port.
    pub window: Span,
    /// Physical errors that a port may gather within the window.
    pub max_errors: u64,
    /// Drops of the link within the window that are not yet flapping.
    pub max_drops: u64,
    /// A port below this rate is slow, even if it was never faster.
    pub min_rate_gbps: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            required: Vec::new(),
            ignore: Vec::new(),
            window: Span::secs(600),
            max_errors: 20,
            max_drops: 2,
            min_rate_gbps: None,
        }
    }
}

impl Settings {
    pub fn requires(&self, device: &str, port: u32) -> bool {
        lists(&self.required, device, port)
    }

    pub fn ignores(&self, device: &str, port: u32) -> bool {
        lists(&self.ignore, device, port) && !self.requires(device, port)
    }

    /// The device and number of each port that is ignored.
    pub fn ignored(&self) -> Vec<(String, u32)> {
        let named = self.ignore.iter().filter_map(|name| split(name));
        named.filter(|(device, port)| self.ignores(device, *port)).map(|(device, port)| (device.into(), port)).collect()
    }
}

/// Letter case is let pass, since a required port that is not found makes the node critical.
fn lists(names: &[String], device: &str, port: u32) -> bool {
    names.iter().filter_map(|name| split(name)).any(|named| named.0.eq_ignore_ascii_case(device) && named.1 == port)
}

/// The device and the port's number. An adapter with no RDMA device goes by its PCI address: `0000:17:00.0:1`.
pub(super) fn split(name: &str) -> Option<(&str, u32)> {
    let (device, port) = name.rsplit_once(':')?;
    let device = Some(device.trim()).filter(|device| !device.is_empty() && !device.contains([' ', ',', '/', '*']))?;
    Some((device, port.trim().parse().ok().filter(|port| *port > 0)?))
}

fn port_names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(input)?;
    match names.iter().find(|name| split(name).is_none()) {
        Some(bad) => Err(de::Error::custom(format!("{bad:?} is not a port: write device and number, as \"mlx5_0:1\""))),
        None => Ok(names),
    }
}
