//! The port counters that are worth reading, and what each one means.

/// What a counter's growth says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount)]
pub enum Role {
    /// Errors on the port's own link: a cable, a connector or a transceiver.
    Physical,
    /// The link went down.
    Drops,
    /// This side sent again, for want of an answer or because the peer missed a packet.
    Retries,
    /// A QP ran out of retries, and failed.
    GaveUp,
    /// The peer had no receive buffer.
    NotReady,
    Sent,
    Received,
    /// Words of four bytes, either way.
    Data,
    /// Congestion, and errors that began elsewhere: shown, never judged.
    Shown,
}

/// In `ports/N/counters`, where the InfiniBand specification fixes names and widths. They stick at their maximum.
pub const STANDARD: &[(&str, Role, u32)] = &[
    ("symbol_error", Role::Physical, 16),
    ("link_error_recovery", Role::Physical, 8),
    ("port_rcv_errors", Role::Physical, 16),
    ("local_link_integrity_errors", Role::Physical, 4),
    ("excessive_buffer_overrun_errors", Role::Physical, 4),
    ("link_downed", Role::Drops, 8),
    ("port_rcv_remote_physical_errors", Role::Shown, 16),
    ("port_xmit_discards", Role::Shown, 16),
    ("port_xmit_wait", Role::Shown, 32),
    ("port_xmit_packets", Role::Sent, 32),
    ("port_rcv_packets", Role::Received, 32),
    ("port_xmit_data", Role::Data, 32),
    ("port_rcv_data", Role::Data, 32),
];

/// In `ports/N/hw_counters`, where each driver has its own names.
pub const DRIVER: &[(&str, Role)] = &[
    // mlx5
    ("local_ack_timeout_err", Role::Retries),
    ("packet_seq_err", Role::Retries),
    ("implied_nak_seq_err", Role::Retries),
    ("roce_adp_retrans", Role::Retries),
    ("rnr_nak_retry_err", Role::NotReady),
    ("req_transport_retries_exceeded", Role::GaveUp),
    ("req_cqe_error", Role::Shown),
    ("resp_cqe_error", Role::Shown),
    ("out_of_buffer", Role::Shown),
    ("out_of_sequence", Role::Shown),
    ("duplicate_request", Role::Shown),
    ("np_cnp_sent", Role::Shown),
    ("rp_cnp_handled", Role::Shown),
    // Soft-RoCE
    ("completer_retry_err", Role::Retries),
    ("rcvd_seq_err", Role::Retries),
    ("rcvd_rnr_err", Role::NotReady),
    ("send_rnr_err", Role::Shown),
    ("retry_exceeded_err", Role::GaveUp),
    ("retry_rnr_exceeded_err", Role::Shown),
    ("out_of_seq_request", Role::Shown),
    ("link_downed", Role::Drops),
    ("sent_pkts", Role::Sent),
    ("rcvd_pkts", Role::Received),
    // EFA and Broadcom
    ("retrans_timeout_events", Role::Retries),
    ("to_retransmits", Role::Retries),
    ("seq_err_naks_rcvd", Role::Retries),
    ("rnr_naks_rcvd", Role::NotReady),
    ("max_retry_exceeded", Role::GaveUp),
    ("tx_pkts", Role::Sent),
    ("rx_pkts", Role::Received),
    // Intel
    ("RetransSegs", Role::Retries),
    ("cnpSent", Role::Shown),
    ("cnpHandled", Role::Shown),
];

/// In the `statistics` of a RoCE port's network interface, which is where Ethernet counts damaged frames.
pub const ETHERNET: &[(&str, Role)] = &[("rx_crc_errors", Role::Physical)];

/// These count only once a threshold in the hardware is passed, so a single one is a fault.
pub const SEVERE: &[&str] = &["local_link_integrity_errors", "excessive_buffer_overrun_errors"];

pub fn role(name: &str) -> Option<Role> {
    let standard = STANDARD.iter().map(|&(name, role, _)| (name, role));
    standard.chain(DRIVER.iter().chain(ETHERNET).copied()).find(|known| known.0 == name).map(|known| known.1)
}

/// Whether the counter can show no more growth until it is reset.
pub fn is_full(name: &str, value: u64) -> bool {
    STANDARD.iter().any(|&(known, _, bits)| known == name && value == (1 << bits) - 1)
}
