use super::Call;
use candle_core::{DType, Device, Result, Tensor};
use rowfuse::Architecture;

#[test]
fn only_what_the_kernels_cannot_follow_is_copied() -> Result<()> {
    let kernels = rowfuse::Device::simulator(Architecture::Sm90, 0);
    let x = Tensor::zeros((2, 3, 4, 6), DType::F32, &Device::Cpu)?;
    let start = Call::new(&kernels, &x).array(&x)?.address;
    let is_in_x = |address| (start..start + 4 * x.elem_count() as u64).contains(&address);
    for (view, rows_stay, heads_stay) in [
        (x.get(1)?, true, true),
        (x.narrow(3, 1, 4)?, true, true),
        (x.narrow(2, 1, 2)?, true, true),
        (x.broadcast_left(5)?, true, true),
        (x.transpose(0, 1)?.get_on_dim(2, 1)?, true, true),
        (x.transpose(1, 2)?, false, true),
        (x.t()?, false, false),
    ] {
        let mut call = Call::new(&kernels, &view);
        let found = [call.matrix(&view)?, call.heads(&view)?].map(|it| is_in_x(it.address));
        assert_eq!(found, [rows_stay, heads_stay], "{:?}", view.layout());
    }
    Ok(())
}
