//! The types that a recording stores, and their one conversion to and from the model.
//!
//! Their names are the format. So are those of the raw values in them: a source's, and `model::readings`.

use jiff::Timestamp;
use model::evidence::{self, Evidence, ProcId};
use model::observation;
use model::readings::{ActivityReading, AdapterFault, CallReading, PortReading, RankFacts};
use model::report::{Finding, KernelQp, TreeAccess, Visibility, Workload};
use model::units::{Pid, QpNum, Span};
use serde::{Deserialize, Serialize};
use sources::{CombinedRead, ReadResult, ucx};

use crate::watch::Input;

#[derive(Serialize, Deserialize)]
pub struct Rules {
    host: String,
    epoch: Timestamp,
    watch: Settings,
    ports: detect::ports::Settings,
    check: Option<Span>,
    job: Option<String>,
}

/// The keys of `[watch]` on which a verdict depends.
#[derive(Serialize, Deserialize)]
struct Settings {
    interval: Span,
    stuck_after: Span,
    quiet_after: Span,
    gpu_quiet_after: Span,
    unpolled_warn_after: Option<Span>,
    accept: Vec<Visibility>,
    never_quiet: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Record {
    Found(ProcId, Facts),
    Left(ProcId),
    Searched(Vec<Finding>),
    #[serde(rename = "Look")]
    Ucx(ProcId, UcxRead),
    Combined(ProcId, Box<CombinedRead>),
    Failed(ProcId, Trouble),
    Silent(ProcId),
    Activity(ProcId, ActivityReading),
    Call(ProcId, CallReading),
    Ports(Vec<PortReading>),
    AdapterFault(AdapterFault),
    DeviceQps(String, Vec<(Pid, KernelQp)>),
    KernelQp(ProcId, String, QpNum, Option<KernelQp>),
    KernelSilent(String),
    Tick,
}

#[derive(Serialize, Deserialize)]
pub struct UcxRead {
    /// Format 1 has this in place of `Record::Failed`.
    #[serde(default, skip_serializing)]
    trouble: Option<Trouble>,
    #[serde(flatten)]
    read: ucx::TreeRead,
}

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pid: Pid,
    alive: bool,
    owner: Workload,
    command: Option<String>,
    rank: Option<u32>,
    #[serde(default)]
    as_rank: RankFacts,
    ucx: bool,
    other_rdma: bool,
    devices: Vec<String>,
    #[serde(default)]
    ports: Vec<String>,
    stopped: bool,
    access: Access,
}

#[derive(Serialize, Deserialize)]
enum Access {
    Tree { source: TreeAccess, path: String, mount: u32 },
    Nothing,
    Stale,
    OptedOut(String),
    Hidden,
}

#[derive(Serialize, Deserialize)]
pub enum Trouble {
    Disconnected,
    Unmounted,
    Refused(String),
    NoReader,
}

impl From<detect::Rules> for Rules {
    fn from(detect::Rules { host, epoch, watch, ports, check, job }: detect::Rules) -> Self {
        let detect::Settings {
            interval,
            stuck_after,
            quiet_after,
            gpu_quiet_after,
            unpolled_warn_after,
            accept,
            never_quiet,
        } = watch;
        let watch =
            Settings { interval, stuck_after, quiet_after, gpu_quiet_after, unpolled_warn_after, accept, never_quiet };
        Self { host, epoch, watch, ports, check, job }
    }
}

impl From<Rules> for detect::Rules {
    fn from(Rules { host, epoch, watch, ports, check, job }: Rules) -> Self {
        let Settings { interval, stuck_after, quiet_after, gpu_quiet_after, unpolled_warn_after, accept, never_quiet } =
            watch;
        let watch = detect::Settings {
            interval,
            stuck_after,
            quiet_after,
            gpu_quiet_after,
            unpolled_warn_after,
            accept,
            never_quiet,
        };
        Self { host, epoch, watch, ports, check, job }
    }
}

impl From<Input> for Record {
    fn from(input: Input) -> Self {
        match input {
            Input::Read(id, ReadResult::Ucx(read)) => Self::Ucx(id, UcxRead { trouble: None, read }),
            Input::Read(id, ReadResult::Combined(read)) => Self::Combined(id, read),
            Input::Read(id, ReadResult::Failed(trouble)) => Self::Failed(id, trouble.into()),
            Input::Evidence(evidence) => match evidence {
                Evidence::Found(id, facts) => Self::Found(id, facts.into()),
                Evidence::Left(id) => Self::Left(id),
                Evidence::Searched(blind_spots) => Self::Searched(blind_spots),
                Evidence::Silent(id) => Self::Silent(id),
                Evidence::Activity(id, reading) => Self::Activity(id, reading),
                Evidence::Call(id, reading) => Self::Call(id, reading),
                Evidence::Ports(readings) => Self::Ports(readings),
                Evidence::AdapterFault(fault) => Self::AdapterFault(fault),
                Evidence::DeviceQps(device, qps) => Self::DeviceQps(device, qps),
                Evidence::KernelQp(id, device, number, qp) => Self::KernelQp(id, device, number, qp),
                Evidence::KernelSilent(device) => Self::KernelSilent(device),
                Evidence::Tick => Self::Tick,
            },
        }
    }
}

impl From<Record> for Input {
    fn from(record: Record) -> Self {
        let evidence = match record {
            Record::Ucx(id, UcxRead { trouble: None, read }) => return Self::Read(id, ReadResult::Ucx(read)),
            Record::Combined(id, read) => return Self::Read(id, ReadResult::Combined(read)),
            Record::Failed(id, trouble) | Record::Ucx(id, UcxRead { trouble: Some(trouble), .. }) => {
                return Self::Read(id, ReadResult::Failed(trouble.into()));
            }
            Record::Found(id, facts) => Evidence::Found(id, facts.into()),
            Record::Left(id) => Evidence::Left(id),
            Record::Searched(blind_spots) => Evidence::Searched(blind_spots),
            Record::Silent(id) => Evidence::Silent(id),
            Record::Activity(id, reading) => Evidence::Activity(id, reading),
            Record::Call(id, reading) => Evidence::Call(id, reading),
            Record::Ports(readings) => Evidence::Ports(readings),
            Record::AdapterFault(fault) => Evidence::AdapterFault(fault),
            Record::DeviceQps(device, qps) => Evidence::DeviceQps(device, qps),
            Record::KernelQp(id, device, number, qp) => Evidence::KernelQp(id, device, number, qp),
            Record::KernelSilent(device) => Evidence::KernelSilent(device),
            Record::Tick => Evidence::Tick,
        };
        Self::Evidence(evidence)
    }
}

impl From<evidence::Facts> for Facts {
    fn from(facts: evidence::Facts) -> Self {
        let evidence::Facts {
            pid,
            alive,
            owner,
            command,
            rank,
            as_rank,
            ucx,
            other_rdma,
            devices,
            ports,
            stopped,
            access,
        } = facts;
        let access = match access {
            evidence::Access::Tree { source, path, mount } => Access::Tree { source, path, mount },
            evidence::Access::Nothing => Access::Nothing,
            evidence::Access::Stale => Access::Stale,
            evidence::Access::OptedOut(why) => Access::OptedOut(why),
            evidence::Access::Hidden => Access::Hidden,
        };
        Self { pid, alive, owner, command, rank, as_rank, ucx, other_rdma, devices, ports, stopped, access }
    }
}

impl From<Facts> for evidence::Facts {
    fn from(facts: Facts) -> Self {
        let Facts { pid, alive, owner, command, rank, as_rank, ucx, other_rdma, devices, ports, stopped, access } =
            facts;
        let access = match access {
            Access::Tree { source, path, mount } => evidence::Access::Tree { source, path, mount },
            Access::Nothing => evidence::Access::Nothing,
            Access::Stale => evidence::Access::Stale,
            Access::OptedOut(why) => evidence::Access::OptedOut(why),
            Access::Hidden => evidence::Access::Hidden,
        };
        Self { pid, alive, owner, command, rank, as_rank, ucx, other_rdma, devices, ports, stopped, access }
    }
}

impl From<observation::Trouble> for Trouble {
    fn from(trouble: observation::Trouble) -> Self {
        match trouble {
            observation::Trouble::Disconnected => Self::Disconnected,
            observation::Trouble::Unmounted => Self::Unmounted,
            observation::Trouble::Refused(why) => Self::Refused(why),
            observation::Trouble::NoReader => Self::NoReader,
        }
    }
}

impl From<Trouble> for observation::Trouble {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Disconnected => Self::Disconnected,
            Trouble::Unmounted => Self::Unmounted,
            Trouble::Refused(why) => Self::Refused(why),
            Trouble::NoReader => Self::NoReader,
        }
    }
}
