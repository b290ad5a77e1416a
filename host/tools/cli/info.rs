//! `rowfuse info`: the device, the driver, the embedded PTX, and what is missing.

use crate::{
    Architecture, Device, DeviceInfo, Error,
    catalog::{is_built_for, library_modules},
    tools::{
        console::Console,
        device_choice::{DeviceChoice, no_ptx_for},
    },
};
use anyhow::Result;
use indicatif::BinaryBytes;
use rowfuse_device::Module;
use std::process::ExitCode;
use tool_kernels::{bench, guide};

#[derive(clap::Args)]
pub struct Args {
    /// The device to describe: cuda:N for one GPU of several, or sim
    #[arg(long, default_value = "cuda")]
    device: DeviceChoice,
    /// List every kernel entry
    #[arg(short, long)]
    verbose: bool,
    /// Print the PTX of one entry and nothing else. ROWFUSE_ARCH chooses the architecture
    #[arg(long, value_name = "ENTRY", conflicts_with = "verbose")]
    ptx: Option<String>,
}

/// Having no GPU is something to report, so it is no error.
pub fn run(args: &Args) -> Result<ExitCode> {
    let opened = match args.device {
        DeviceChoice::Sim => args.device.open(None),
        gpu => Device::cuda(gpu.ordinal()),
    };
    let device = match opened {
        Err(error @ Error::Invalid { .. }) => return Err(error.into()),
        opened => opened,
    };
    let in_use = device
        .as_ref()
        .ok()
        .map(|device| device.info().architecture);
    let architecture = in_use.or(Architecture::from_environment()?);
    let (architecture, modules) = (architecture.unwrap_or(Architecture::Sm90), modules());
    let console = Console::default();
    if let Some(entry) = &args.ptx {
        let Some(module) = modules.iter().find(|module| module.name == entry) else {
            anyhow::bail!("there is no entry {entry:?}; `rowfuse info -v` lists them");
        };
        let ptx = architecture.ptx_of(module);
        if ptx.is_empty() {
            anyhow::ensure!(is_built_for(architecture), no_ptx_for(architecture));
            anyhow::bail!("{entry} has no PTX for {architecture}");
        }
        console.print(ptx.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }

    let mut facts = vec![("rowfuse", env!("CARGO_PKG_VERSION").to_owned())];
    match &device {
        Ok(device) => facts.extend(describe(device.info(), device.free_bytes()?)),
        Err(_) => facts.push((
            "device",
            "none; `bench` and `check` can run on the CPU simulator".into(),
        )),
    }
    facts.push(("kernel build", crate::BUILD.into()));
    for architecture in [Architecture::Sm90, Architecture::Sm80] {
        let mark = if in_use == Some(architecture) {
            ", in use"
        } else {
            ""
        };
        facts.push(("embedded PTX", describe_ptx(architecture) + mark));
    }
    facts.push(("missing", missing(&device)));
    if args.verbose {
        let describe = |module: &&Module| {
            format!(
                "{} ({})",
                module.name,
                BinaryBytes(architecture.ptx_bytes_of(module) as u64)
            )
        };
        facts.extend(modules.iter().map(|module| ("entry", describe(module))));
    }
    for (name, fact) in facts {
        console.print(&format!("{name:16} {fact}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Every entry in the program, by name.
fn modules() -> Vec<&'static Module> {
    let own = [
        bench::ceiling::MODULES,
        bench::data::MODULES,
        bench::unfused::MODULES,
        guide::MODULES,
    ];
    let own = own.into_iter().flatten().copied().flatten().copied();
    let mut all: Vec<_> = library_modules().chain(own).collect();
    all.sort_by_key(|module| module.name);
    all.dedup_by_key(|module| module.name);
    all
}

fn describe(info: &DeviceInfo, free_bytes: usize) -> [(&'static str, String); 6] {
    let size = |bytes: usize| BinaryBytes(bytes as u64);
    let (major, minor) = info.compute_capability;
    let driver = info
        .driver_version
        .map(|(major, minor)| format!("CUDA {major}.{minor}"));
    [
        (
            "device",
            format!("{}, compute capability {major}.{minor}", info.name),
        ),
        ("multiprocessors", info.multiprocessors.to_string()),
        (
            "memory",
            format!("{}, {} free", size(info.memory_bytes), size(free_bytes)),
        ),
        (
            "bandwidth",
            format!("{} GB/s", info.memory_bandwidth / 1_000_000_000),
        ),
        ("L2 cache", size(info.l2_bytes).to_string()),
        ("driver", driver.unwrap_or("none".into())),
    ]
}

fn describe_ptx(architecture: Architecture) -> String {
    let modules = modules();
    let length = |module: &&Module| architecture.ptx_bytes_of(module);
    let bytes: usize = modules.iter().map(length).sum();
    if !is_built_for(architecture) {
        return format!("{architecture}: none; a release build has it, or ROWFUSE_PTX=all");
    }
    let first = architecture.ptx_of(modules[0]);
    let mut lines = first.lines();
    let version = lines
        .find_map(|line| line.strip_prefix(".version "))
        .unwrap_or("unknown");
    format!(
        "{architecture}: {} entries, {}, ISA {version}",
        modules.len(),
        BinaryBytes(bytes as u64)
    )
}

fn missing(device: &crate::Result<Device>) -> String {
    match device.as_ref().map(|device| device.info().architecture) {
        Ok(Architecture::Sm80) => {
            "clusters and dependent launch, which the sm_80 kernels lack".into()
        }
        Ok(_) => "nothing".into(),
        Err(Error::NoDevice { reason }) => format!("a usable GPU: {reason}"),
        Err(error) => format!("a usable GPU: {error}"),
    }
}
