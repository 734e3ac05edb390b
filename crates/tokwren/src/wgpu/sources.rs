//! The WGSL files, built in. Each is named by its path from this folder, without `.wgsl`.

use std::{borrow::Cow, path::Path};

macro_rules! sources {
    ($($name:literal,)+) => { &[$(($name, include_str!(concat!($name, ".wgsl")))),+] };
}

const SOURCES: &[(&str, &str)] = sources![
    "attention/attend",
    "attention/cache",
    "attention/call",
    "attention/chunks",
    "attention/join",
    "attention/keys",
    "attention/layout",
    "attention/merge",
    "attention/parts",
    "attention/scores",
    "attention/slots",
    "attention/tiles/decode",
    "attention/tiles/lines",
    "attention/tiles/matrix",
    "attention/tiles/plain",
    "attention/tiles/prompts",
    "attention/tiles/steps",
    "attention/tiles/tile",
    "attention/tiles/weights",
    "attention/write_cache",
    "delta_rule/convolution",
    "delta_rule/gated_norm",
    "delta_rule/rule",
    "delta_rule/runs",
    "logits/adjust",
    "logits/candidates",
    "logits/noise",
    "logits/order",
    "logits/ranking",
    "logits/sample",
    "logits/select",
    "logits/softmax",
    "logits/top_k",
    "logits/top_k_short",
    "product/call",
    "product/decoders/decoder",
    "product/decoders/fp8",
    "product/decoders/integers",
    "product/decoders/mxfp4",
    "product/decoders/mxfp4_operands",
    "product/decoders/operands",
    "product/decoders/plain",
    "product/decoders/planes",
    "product/decoders/table",
    "product/experts/combine",
    "product/experts/down",
    "product/experts/gate_up",
    "product/experts/route",
    "product/experts/router",
    "product/experts/sigmoid",
    "product/experts/sum",
    "product/group",
    "product/groups",
    "product/into_cache",
    "product/matrix/mxfp4_rows",
    "product/matrix/narrow",
    "product/matrix/packed_rows",
    "product/matrix/plain_rows",
    "product/matrix/steps",
    "product/matrix/tile",
    "product/sort_slots",
    "product/stream",
    "product/team",
    "product/tiled",
    "rows/rows",
    "rows/swiglu",
    "rows/unpack",
    "runtime/common",
    "runtime/copy",
    "runtime/floats",
    "runtime/matrices/fragments",
    "runtime/matrices/probe",
    "runtime/matrices/quartered",
    "runtime/matrices/whole",
    "runtime/probe",
    "runtime/reduce",
    "runtime/scaling",
    "runtime/with_subgroups",
    "runtime/without_subgroups",
    "runtime/words",
];

/// A file's text. It comes from the folder that `TOKWREN_WGPU_SOURCES` names, if that is set.
pub fn read(name: &str) -> Result<Cow<'static, str>, String> {
    if let Some(folder) = std::env::var_os("TOKWREN_WGPU_SOURCES") {
        let path = Path::new(&folder).join(format!("{name}.wgsl"));
        let text = std::fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        return Ok(Cow::Owned(text));
    }
    match SOURCES.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => Ok(Cow::Borrowed(text)),
        None => Err(format!("{name}.wgsl is not listed in sources.rs")),
    }
}
