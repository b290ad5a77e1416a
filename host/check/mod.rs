mod device_choice;

pub use device_choice::DeviceChoice;

#[derive(clap::Args)]
pub struct Args {}
pub fn run(_: &Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("not built")
}
