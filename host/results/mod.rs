#[derive(clap::Args)]
pub struct CompareArgs {}
pub fn compare(_: &CompareArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("not built")
}
#[derive(clap::Args)]
pub struct PlotArgs {}
pub fn plot(_: &PlotArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("not built")
}
