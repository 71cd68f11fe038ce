//! Whether a port is slower than it was, or than it should be.

use super::Settings;
use super::history::History;

/// A single lane is a normal link only from this rate on, as on a port that is split into planes.
const LEAST_SINGLE_LANE_GBPS: f64 = 100.0;

/// What the port's link falls short in.
pub fn link_shortfall(port: &History, settings: &Settings) -> Option<String> {
    let rate = port.last.rate_gbps?;
    let wanted = port.best.rate_gbps.max(settings.min_rate_gbps.unwrap_or_default());
    if rate < wanted {
        return Some(format!("{rate} Gb/s instead of {wanted}"));
    }
    // A site that names its lowest rate has said what it expects.
    if settings.min_rate_gbps.is_some() {
        return None;
    }
    if let Some(usual) = port.peers.alike_rate_gbps.filter(|usual| rate < *usual) {
        return Some(format!("{rate} Gb/s, while like adapters have {usual}"));
    }
    // For Ethernet the kernel makes up a width and a speed that give the rate.
    let mode = port.last.link_mode.as_ref().filter(|_| port.last.is_infiniband())?;
    let lost_lanes = mode.starts_with("1X") && rate < LEAST_SINGLE_LANE_GBPS;
    let lowest_speed = mode.ends_with("SDR");
    (lost_lanes || lowest_speed).then(|| format!("its link came up as {mode}, at {rate} Gb/s"))
}

/// What the adapter's PCIe link falls short in.
pub fn pcie_shortfalls(port: &History) -> Vec<String> {
    let (last, best) = (&port.last, &port.best);
    let mut losses = Vec::new();
    if let Some(width) = last.pcie_width.filter(|width| *width < best.pcie_width) {
        losses.push(format!("PCIe x{width} instead of x{}", best.pcie_width));
    }
    if let Some(speed) = last.pcie_speed_gts.filter(|speed| *speed < best.pcie_speed_gts) {
        losses.push(format!("PCIe {speed} GT/s instead of {}", best.pcie_speed_gts));
    }
    if losses.is_empty() {
        losses.extend(pcie_bottleneck(port));
    }
    losses
}

/// A PCIe link below what the card can do is a fault only if it cannot carry the port's rate.
fn pcie_bottleneck(port: &History) -> Option<String> {
    let last = &port.last;
    let (width, speed, rate) = (last.pcie_width?, last.pcie_speed_gts?, last.rate_gbps?);
    let max_width = last.pcie_max_width.unwrap_or(width);
    let max_speed = last.pcie_max_speed_gts.unwrap_or(speed);
    // Below 8 GT/s, PCIe sends 10 bits for 8; from there on, 130 for 128.
    let efficiency = if speed < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    let links = (1 + port.peers.other_pcie_links) as f64;
    let capacity = f64::from(width) * speed * efficiency * links;
    let is_reduced = width < max_width || speed < max_speed;
    (is_reduced && capacity < rate).then(|| {
        format!(
            "PCIe x{width} at {speed} GT/s carries {capacity:.0} of its {rate} Gb/s \
             (the adapter can do x{max_width} at {max_speed} GT/s)"
        )
    })
}
