//! What is wrong with one port, in words and with its remedy.

use super::history::History;
use super::{Settings, speed};
use model::port_counters::{self, Role};
use model::readings::{Absence, Speed};
use model::report::port::PortFault;
use model::report::text::count;
use model::report::{EventKind, Finding, Status};
use model::units::Time;

const IF_INTENDED: &str = "if the change is intended, run `qpwatch hook clear`";

pub struct Fault {
    pub kind: PortFault,
    /// What follows the port's name.
    pub words: String,
    remedy: String,
    /// `None` where the kernel log has raised the event already.
    pub event: Option<EventKind>,
    /// Whether it is grounds to take the node out of service.
    pub drains: bool,
    /// A healthy node shows this too for a while after its boot, and this node is in that while.
    pub may_pass_after_boot: bool,
}

impl Fault {
    fn warning(kind: PortFault, words: String, remedy: String) -> Self {
        let event = match kind {
            PortFault::Down => EventKind::PortDown,
            PortFault::Flapping => EventKind::PortFlapping,
            PortFault::Errors => EventKind::PortErrors,
            PortFault::Slow => EventKind::PortSlow,
            PortFault::Adapter => EventKind::AdapterFault,
        };
        Self { kind, words, remedy, event: Some(event), drains: false, may_pass_after_boot: false }
    }

    pub fn finding(&self, port: &str, required: bool) -> Finding {
        let text = format!("port {port} {}", self.words);
        if self.may_pass_after_boot {
            return Finding::blind_spot(
                format!("{text}, but the node has only just booted"),
                "look again in 3 minutes",
            );
        }
        let status = if required && self.kind == PortFault::Down { Status::Critical } else { Status::Warning };
        Finding::new(status, false, text, &self.remedy)
    }
}

/// At most one fault of each kind, in the order of [`PortFault`].
pub fn of(port: &History, now: Time, settings: &Settings) -> Vec<Fault> {
    let last = &port.last;
    let required = settings.requires(&last.device, last.port);
    let virtual_and_gone = last.adapter.is_virtual && port.missing_since.is_some();
    if settings.ignores(&last.device, last.port) || (virtual_and_gone && !required) {
        return Vec::new();
    }
    let mut faults = Vec::new();
    let is_in_use = port.was_up || required || is_meant_to_be_up(port);
    if is_in_use {
        faults.extend(down(port, required));
        faults.extend(flapping(port, now, settings));
        faults.extend(errors(port, now, settings));
        faults.extend(slow(port, settings));
    }
    faults.extend(absent_adapter(port).or_else(|| failed_adapter(port).filter(|_| is_in_use || port.up.is_none())));
    for fault in &mut faults {
        let was_seen_working = port.was_up && !matches!(fault.kind, PortFault::Slow);
        let needs_no_waiting = required || was_seen_working || port.announced.contains(&fault.kind);
        fault.may_pass_after_boot = last.booting && !needs_no_waiting;
    }
    faults
}

/// Whether something shows that a port which has not been up since boot is no spare.
fn is_meant_to_be_up(port: &History) -> bool {
    let last = &port.last;
    // A virtual function stays in `init` until it is given a GUID.
    let has_link = last.awaits_subnet_manager() && !last.adapter.is_virtual;
    if port.missing_since.is_some() {
        return port.announced.contains(&PortFault::Down);
    }
    has_link || last.best.is_some() || port.peers.none_is_usable
}

fn ibstat(port: &History) -> String {
    format!("`ibstat {} {}`", port.last.device, port.last.port)
}

fn down(port: &History, required: bool) -> Option<Fault> {
    if !port.is_down() {
        return None;
    }
    let (condition, look) = (port.condition(), ibstat(port));
    let check_the_cable = format!("check the cable and the switch port ({look}), or list it in [ports] ignore");
    let (words, remedy) = if required {
        (condition, format!("check the cable, the switch port and the subnet manager: {look}"))
    } else if port.last.awaits_subnet_manager() {
        (condition, format!("check that a subnet manager runs and reaches this port: `sminfo`, {look}"))
    } else if port.was_up {
        (condition, check_the_cable)
    } else if port.last.best.is_some() {
        (format!("{condition}, and has been up before"), format!("{check_the_cable}; {IF_INTENDED}"))
    } else {
        (format!("{condition}, and the node has no usable port"), check_the_cable)
    };
    // Jobs on such a card use its InfiniBand port, and the other serves the site's own network.
    let is_side_port = port.last.link_layer.as_deref() == Some("Ethernet") && port.peers.infiniband_sibling_is_up;
    let drains = required || (port.was_up && !is_side_port);
    Some(Fault { drains, ..Fault::warning(PortFault::Down, words, remedy) })
}

fn replace_the_cable(port: &History) -> String {
    format!("reseat or replace the cable: {}", ibstat(port))
}

fn flapping(port: &History, now: Time, settings: &Settings) -> Option<Fault> {
    let drops = port.recent_drops(now, settings);
    (drops > settings.max_drops).then(|| {
        let words = format!("flaps: {} within {}", count(drops, "drop"), settings.window);
        let drains = port.was_up || settings.requires(&port.last.device, port.last.port);
        Fault { drains, ..Fault::warning(PortFault::Flapping, words, replace_the_cable(port)) }
    })
}

fn errors(port: &History, now: Time, settings: &Settings) -> Option<Fault> {
    let errors = port.recent_errors(now, settings);
    let is_over_limit = errors > settings.max_errors;
    if is_over_limit || port.has_recent_severe_errors(now, settings) {
        let grown =
            port.growth.iter().filter(|(name, sum)| **sum > 0 && port_counters::role(name) == Some(Role::Physical));
        let names = grown.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        let words = format!("gathered {} within {} ({names})", count(errors, "physical error"), settings.window);
        let drains = is_over_limit && (port.was_up || settings.requires(&port.last.device, port.last.port));
        return Some(Fault { drains, ..Fault::warning(PortFault::Errors, words, replace_the_cable(port)) });
    }
    let counts_faults = |name: &str| matches!(port_counters::role(name), Some(Role::Physical | Role::Drops));
    let full =
        port.last.counters.iter().filter(|(name, total)| counts_faults(name) && port_counters::is_full(name, **total));
    let names: Vec<_> = full.map(|(name, _)| name.as_str()).collect();
    (!names.is_empty()).then(|| {
        let words = format!("has counted errors up to the maximum, so new ones go unseen ({})", names.join(", "));
        let (device, number) = (&port.last.device, port.last.port);
        let remedy = format!("check the cable, then reset the counters: `perfquery -R -C {device} -P {number}`");
        Fault::warning(PortFault::Errors, words, remedy)
    })
}

fn slow(port: &History, settings: &Settings) -> Option<Fault> {
    let last = &port.last;
    // A port with no link shows a default rate, which means nothing.
    if port.is_down() && !last.awaits_subnet_manager() || port.up.is_none() || port.missing_since.is_some() {
        return None;
    }
    let (mut losses, mut remedies) = (Vec::new(), Vec::new());
    if let Some(loss) = speed::link_shortfall(port, settings) {
        losses.push(loss);
        remedies.push(format!("reseat the cable, and check the switch port's speed: {}", ibstat(port)));
    }
    let pcie = speed::pcie_shortfalls(port);
    if !pcie.is_empty() {
        losses.extend(pcie);
        let which = last.adapter.address.as_ref().map(|address| format!(" -s {address}")).unwrap_or_default();
        remedies.push(format!("reseat the adapter, or give it a faster slot: `lspci -vv{which}`"));
    }
    let mut present = Speed::default();
    present.raise_to(last);
    if last.best.is_some() && !losses.is_empty() && present != port.best {
        remedies.push(IF_INTENDED.into());
    }
    if let Some(bond) = last.bond.as_ref().filter(|bond| !bond.down.is_empty()) {
        let members = count(bond.members.into(), "member");
        losses.push(format!("{} has no link on {}, of its {members}", bond.name, bond.down.join(" and ")));
        remedies.push(format!("check that member's cable and switch port: `cat /proc/net/bonding/{}`", bond.name));
    }
    (!losses.is_empty())
        .then(|| Fault::warning(PortFault::Slow, format!("is slow: {}", losses.join(", ")), remedies.join("; ")))
}

fn absent_adapter(port: &History) -> Option<Fault> {
    let address = port.last.adapter.address.as_deref().unwrap_or("?");
    let look = format!("see `dmesg | grep {address}`");
    let (why, remedy) = match port.last.absence.as_ref()? {
        Absence::Moved => return None,
        Absence::NoDevice(driver) => (
            format!("is bound to {driver}, which has made no RDMA device of it"),
            format!("{look}, and whether the RDMA modules are loaded; reload the driver, or power-cycle the node"),
        ),
        Absence::NoDriver => ("has no driver".into(), format!("{look}; power-cycle the node")),
        Absence::LeftBus => ("has left the PCI bus".into(), format!("reseat or replace the adapter; {IF_INTENDED}")),
    };
    Some(Fault::warning(PortFault::Adapter, format!("is missing: the adapter at {address} {why}"), remedy))
}

fn failed_adapter(port: &History) -> Option<Fault> {
    if let Some(line) = &port.last.logged_fault {
        let words = format!("is on an adapter with a fault; the kernel logged: {line}");
        let remedy = "see `dmesg`; unless the adapter recovers, reload its driver or power-cycle the node".into();
        // A line that is logged while qpwatch runs raises its own event.
        let event = (port.points.len() <= 1).then_some(EventKind::AdapterFault);
        return Some(Fault { event, ..Fault::warning(PortFault::Adapter, words, remedy) });
    }
    (port.last.lacks_verbs && port.missing_since.is_none()).then(|| {
        let words = "has no uverbs device, so no program can open it".into();
        Fault::warning(PortFault::Adapter, words, "`modprobe ib_uverbs`, and see `dmesg`".into())
    })
}
