use super::Measured;
pub(super) fn step<B: tokwren::Backend>(_: &B, _: serde_json::Value) -> anyhow::Result<Measured> {
    anyhow::bail!("later")
}
pub(super) fn prompt<B: tokwren::Backend>(_: &B, _: serde_json::Value) -> anyhow::Result<Measured> {
    anyhow::bail!("later")
}
