//! Generated inputs, in the formats that OpenSM and ibqueryerrors write.

use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::path::Path;

/// Ports of a switch in each direction.
const HALF: usize = 18;

/// A balanced tree of 36-port switches. With one pod it has two levels and 648 hosts; with 36, three and 11,664.
pub struct Tree {
    pub pods: usize,
}

#[derive(Clone, Copy)]
enum Node {
    Host(usize),
    Leaf(usize),
    Spine(usize),
    Core(usize),
}

impl Tree {
    fn leaves_per_pod(&self) -> usize {
        if self.pods == 1 { 2 * HALF } else { HALF }
    }

    pub fn hosts(&self) -> usize {
        self.pods * self.leaves_per_pod() * HALF
    }

    /// In the order of their LIDs.
    fn nodes(&self) -> impl Iterator<Item = Node> + Clone {
        let cores = if self.pods == 1 { 0 } else { HALF * HALF };
        let switches = (0..self.hosts() / HALF).map(Node::Leaf).chain((0..self.pods * HALF).map(Node::Spine));
        (0..self.hosts()).map(Node::Host).chain(switches).chain((0..cores).map(Node::Core))
    }

    fn lid(&self, node: Node) -> usize {
        let (hosts, leaves) = (self.hosts(), self.hosts() / HALF);
        1 + match node {
            Node::Host(n) => n,
            Node::Leaf(n) => hosts + n,
            Node::Spine(n) => hosts + leaves + n,
            Node::Core(n) => hosts + leaves + self.pods * HALF + n,
        }
    }

    /// Ports count from 0 here, with the downward ones first.
    fn peer(&self, node: Node, port: usize) -> (Node, usize) {
        let width = self.leaves_per_pod();
        match node {
            Node::Host(n) => (Node::Leaf(n / HALF), n % HALF),
            Node::Leaf(n) if port < HALF => (Node::Host(n * HALF + port), 0),
            Node::Leaf(n) => (Node::Spine(n / width * HALF + port - HALF), n % width),
            Node::Spine(n) if port < width => (Node::Leaf(n / HALF * width + port), HALF + n % HALF),
            Node::Spine(n) => (Node::Core(n % HALF * HALF + port - HALF), n / HALF),
            Node::Core(n) => (Node::Spine(port * HALF + n / HALF), HALF + n % HALF),
        }
    }

    /// The way up is chosen by the digits of the destination, which is what balances a shift.
    fn route(&self, switch: Node, host: usize) -> usize {
        let (leaf, width) = (host / HALF, self.leaves_per_pod());
        match switch {
            Node::Leaf(n) if n == leaf => host % HALF,
            Node::Host(_) | Node::Leaf(_) => HALF + host % HALF,
            Node::Spine(n) if n / HALF == leaf / width => leaf % width,
            Node::Spine(_) => HALF + leaf % HALF,
            Node::Core(_) => leaf / width,
        }
    }

    fn end(&self, (node, port): (Node, usize)) -> String {
        let (kind, ports) = if let Node::Host(_) = node { ("CA", 1) } else { ("SW", 2 * HALF) };
        let (lid, port) = (self.lid(node), port + 1);
        format!(
            "{{ {kind} Ports:{ports:02X} SystemGUID:{lid:016x} NodeGUID:{lid:016x} PortGUID:{lid:016x} VenID:000000 \
             DevID:0000 Rev:000000A1 {{{kind}{lid}}} LID:{lid:04X} PN:{port:02X} }}"
        )
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let create = |name| File::create(dir.join(name)).map(BufWriter::new);
        let (mut cables, mut tables) = (create("opensm-subnet.lst")?, create("opensm.fdbs")?);
        let mut order = create("opensm-ftree-ca-order.dump")?;
        let lids: Vec<_> = self.nodes().map(|node| format!("0x{:04X} : ", self.lid(node))).collect();
        let ports: Vec<_> = (1..=2 * HALF).map(|port| format!("{port:03}  : 03   : yes\n")).collect();
        for node in self.nodes() {
            let is_host = matches!(node, Node::Host(_));
            for port in 0..if is_host { 1 } else { 2 * HALF } {
                writeln!(
                    cables,
                    "{} {} PHY=4x LOG=ACT SPD=25",
                    self.end((node, port)),
                    self.end(self.peer(node, port))
                )?;
            }
            let lid = self.lid(node);
            if is_host {
                writeln!(order, "{lid:#06x}\tCA{lid}")?;
                continue;
            }
            writeln!(tables, "dump_ucast_routes: Switch {lid:#018x}\nLID    : Port : Hops : Optimal")?;
            for (index, lid) in lids.iter().enumerate() {
                // Entries for switches are read but never followed.
                let port = if index < self.hosts() { self.route(node, index) } else { 0 };
                tables.write_all(lid.as_bytes())?;
                tables.write_all(ports[port].as_bytes())?;
            }
        }
        [cables, tables, order].iter_mut().try_for_each(Write::flush)?;
        std::fs::write(dir.join("opensm.log"), "ftree tables configured on all switches\nSUBNET UP\n")
    }
}

/// Switches of 40 ports with two errors on each port, as `--report-port` prints them, with or without `--data`.
pub fn errors(path: &Path, ports: usize, data: bool) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let traffic = " [PortXmitData == 5000000000001008 (17.764PB)] [PortRcvData == 2448 (9.562KB)] \
                   [PortXmitPkts == 16 (16.000)] [PortRcvPkts == 34 (34.000)]";
    let traffic = if data { traffic } else { "" };
    for switch in 0..ports / 40 {
        let guid = 0xb859_9f03_0000_0000 + switch;
        writeln!(
            out,
            "Errors for {guid:#x} \"leaf{switch}\"\n   GUID {guid:#x} port ALL: [SymbolErrorCounter == 820]"
        )?;
        for port in 1..=40 {
            let host = switch * 40 + port;
            writeln!(
                out,
                "   GUID {guid:#x} port {port}: [SymbolErrorCounter == {port}] [PortXmitWait == {host}]{traffic}\n       \
                 Link info: {switch:6}{port:4}[  ] ==( 4X      25.78125 Gbps Active/  LinkUp)==>  {host:#018x} {host:6}    \
                 1[  ] \"node{host} mlx5_0\" ( )"
            )?;
        }
    }
    let nodes = ports + ports / 40;
    writeln!(out, "\n## Summary: {nodes} nodes checked, {} bad nodes found", ports / 40)?;
    writeln!(out, "##          {} ports checked, {ports} ports have errors beyond threshold", 2 * ports)?;
    writeln!(out, "## Thresholds: \n## Suppressed:")?;
    out.flush()
}
