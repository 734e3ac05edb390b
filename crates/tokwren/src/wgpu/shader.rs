//! Puts a kernel's WGSL together. Two things are added to the language: a line `#include name` brings in `name.wgsl`
//! once, and `@unroll for i in N { … }` repeats its body with `i` as a constant, which keeps arrays in registers.

use std::{
    borrow::Cow,
    fmt::Write,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::Path,
};

use super::{
    device::Device,
    kernel::{Kernel, Scalar},
};
use crate::{Error, Result};

macro_rules! sources {
    ($($name:ident)+) => { &[$((stringify!($name), include_str!(concat!(stringify!($name), ".wgsl")))),+] };
}

const SOURCES: &[(&str, &str)] = sources!(
    attention attention_merge attention_rows cache combine common copy formats merge moe_down moe_gate_up noise product
    product_stream product_tiled rank ranking reduce route rows sample select softmax stream top_k top_k_short weights
    words
);

/// All that tells one variant of a kernel from another. `read_only` has a flag for each tensor.
pub(super) fn declarations(kernel: &Kernel, read_only: &[bool]) -> String {
    let (mut fields, mut text, mut binding) = (String::new(), format!("const THREADS = {}u;\n", kernel.threads), 1);
    for (name, value) in &kernel.constants {
        _ = writeln!(text, "const {name} = {value};");
    }
    for (tensor, &read_only) in kernel.tensors.iter().zip(read_only) {
        _ = write!(fields, "{}: Layout, ", tensor.name);
        text += &tensor.declare(binding, read_only);
        binding += tensor.bindings();
    }
    for (name, value) in &kernel.args {
        _ = write!(fields, "{name}: {}, ", value.word().0);
    }
    text + &format!("struct Args {{ {fields}}}\n")
}

/// The entry point, and the two functions that `reduce.wgsl` needs of the device.
fn entry(device: &Device) -> String {
    let (builtin, size, reach, shuffle) = match &device.subgroup {
        None => ("", "1u", "1u".into(), "own"),
        Some(sizes) => (
            "@builtin(subgroup_size) size: u32",
            "size",
            match (sizes.start(), sizes.end()) {
                (least, most) if least == most => format!("{least}u"),
                (least, _) => format!("max({least}u, subgroup)"),
            },
            "subgroupShuffleXor(own, offset)",
        ),
    };
    format!(
        "var<private> subgroup: u32;
fn shuffle_reach() -> u32 {{ return {reach}; }}
fn shuffle(own: vec4u, offset: u32) -> vec4u {{ return {shuffle}; }}
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) index: u32, {builtin}) {{
  subgroup = {size};
  thread = index;
  let workgroup = place.y * args.grid_width + place.x;
  if workgroup < args.workgroups {{ run(workgroup); }}
}}
"
    )
}

/// A file, from the folder that `TOKWREN_WGPU_SOURCES` names if it is set.
fn source(name: &str) -> Result<Cow<'static, str>, String> {
    match std::env::var_os("TOKWREN_WGPU_SOURCES") {
        Some(folder) => std::fs::read_to_string(Path::new(&folder).join(format!("{name}.wgsl"))).ok().map(Cow::Owned),
        None => SOURCES.iter().find(|(known, _)| *known == name).map(|(_, text)| Cow::Borrowed(*text)),
    }
    .ok_or_else(|| format!("{name}.wgsl could not be read"))
}

fn include(name: &str, included: &mut Vec<String>, text: &mut String) -> Result<(), String> {
    if included.iter().all(|known| known != name) {
        included.push(name.into());
        for line in source(name)?.lines() {
            match line.strip_prefix("#include ") {
                Some(other) => include(other, included, text)?,
                None => _ = writeln!(text, "{line}"),
            }
        }
    }
    Ok(())
}

/// Expands each `@unroll`, whose count is a number or one of `constants`.
fn unrolled(mut text: &str, constants: &[(&str, Scalar)]) -> Result<String, String> {
    let mut done = String::new();
    while let Some((before, rest)) = text.split_once("@unroll for ") {
        let malformed = || format!("cannot unroll `for {}`", rest.lines().next().unwrap_or_default());
        let (index, rest) = rest.split_once(" in ").ok_or_else(malformed)?;
        let (count, rest) = rest.split_once(" {").ok_or_else(malformed)?;
        let constant = constants.iter().find(|(name, _)| *name == count).map(|(_, value)| value.word().1);
        let count = constant.or(count.parse().ok()).ok_or_else(malformed)?;
        let mut depth = 1;
        let closes = |c: char| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth == 0
        };
        let (body, after) = rest.split_once(closes).ok_or_else(malformed)?;
        let body = unrolled(body, constants)?;
        done += before;
        done.extend((0..count).map(|value| format!("{{ const {index} = {value}u;{body}}}")));
        text = after;
    }
    Ok(done + text)
}

/// A kernel's whole shader. It is also written to the folder that `TOKWREN_WGPU_DUMP` names, if that is set.
pub(super) fn assemble(device: &Device, kernel: &Kernel, declarations: &str) -> Result<String> {
    let assemble = || {
        let (mut text, mut included) = (entry(device) + declarations, Vec::new());
        ["common", kernel.name].iter().try_for_each(|name| include(name, &mut included, &mut text))?;
        let thread_bits = ("THREAD_BITS", Scalar::Count(kernel.threads.ilog2()));
        let text = unrolled(&text, &[&kernel.constants[..], &[thread_bits]].concat())?;
        if let Some(folder) = std::env::var_os("TOKWREN_WGPU_DUMP") {
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&text);
            let path = Path::new(&folder).join(format!("{}-{hash:016x}.wgsl", kernel.name));
            std::fs::write(&path, &text).map_err(|error| format!("{}: {error}", path.display()))?;
        }
        Ok(text)
    };
    assemble().map_err(|log| Error::Compile { kernel: kernel.name.into(), log })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loops_unroll_within_each_other() {
        let text = "a @unroll for i in N { @unroll for j in 1 { if i { j } } } b";
        let copy = |i| format!("{{ const i = {i}u; {{ const j = 0u; if i {{ j }} }} }}");
        assert_eq!(unrolled(text, &[("N", Scalar::Count(2))]).unwrap(), format!("a {}{} b", copy(0), copy(1)));
        assert!(unrolled(text, &[]).unwrap_err().contains("for i in N"));
    }
}
