//! `rowfuse info`: the device, the driver, the embedded PTX, and what is missing.

use super::console::Console;
use crate::{
    Architecture, Device, DeviceInfo, Error,
    backend::ptx::{self, KERNEL_BUILD},
};
use anyhow::Result;
use indicatif::BinaryBytes;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// List every kernel entry
    #[arg(short, long)]
    verbose: bool,
    /// Print the PTX of one entry and nothing else. ROWFUSE_ARCH chooses the architecture
    #[arg(long, value_name = "ENTRY", conflicts_with = "verbose")]
    ptx: Option<String>,
}

/// Having no GPU is something to report, so it is no error.
pub fn run(args: &Args) -> Result<ExitCode> {
    let device = match Device::cuda(0) {
        Err(error @ Error::Invalid { .. }) => return Err(error.into()),
        opened => opened,
    };
    let in_use = device
        .as_ref()
        .ok()
        .map(|device| device.info().architecture);
    let architecture = in_use.or(crate::device::architecture_from_environment()?);
    let modules = ptx::modules(architecture.unwrap_or(Architecture::Sm90));
    let console = Console::default();
    if let Some(entry) = &args.ptx {
        let Some(module) = modules.iter().find(|module| module.entry == entry) else {
            anyhow::bail!("there is no entry {entry:?}; `rowfuse info -v` lists them");
        };
        console.print(module.text.trim_end())?;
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
    facts.push(("kernel build", KERNEL_BUILD.into()));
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
        let describe = |module: &ptx::Ptx| {
            format!(
                "{} ({})",
                module.entry,
                BinaryBytes(module.text.len() as u64)
            )
        };
        facts.extend(modules.iter().map(|module| ("entry", describe(module))));
    }
    for (name, fact) in facts {
        console.print(&format!("{name:16} {fact}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(info: &DeviceInfo, free_bytes: usize) -> [(&'static str, String); 5] {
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
        ("L2 cache", size(info.l2_bytes).to_string()),
        ("driver", driver.unwrap_or_default()),
    ]
}

fn describe_ptx(architecture: Architecture) -> String {
    let modules = ptx::modules(architecture);
    let bytes: usize = modules.iter().map(|module| module.text.len()).sum();
    let mut lines = modules.iter().flat_map(|module| module.text.lines());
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
        Ok(Architecture::Sm90) => "nothing".into(),
        Ok(Architecture::Sm80) => {
            "clusters and dependent launch, which the sm_80 kernels lack".into()
        }
        Err(Error::NoDevice { reason }) => format!("a usable GPU: {reason}"),
        Err(error) => format!("a usable GPU: {error}"),
    }
}
