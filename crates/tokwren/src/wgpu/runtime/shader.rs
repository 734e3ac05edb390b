//! Puts a kernel's whole shader together: its declarations, its own file, and the files that it includes.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
};

use super::{device::Device, grid::Grid, kernel::Kernel, preprocess, variant::Variant};

/// Adds what every kernel has. `common.wgsl` lists it.
pub fn with_entry_point(kernel: Kernel, device: &Device, grid: Grid) -> Kernel {
    let Kernel { threads, workgroups, .. } = kernel;
    let kernel = kernel
        .include("runtime/common")
        .constant("THREADS", threads)
        .constant("THREAD_BITS", threads.ilog2() as usize)
        .arg("nan", f32::NAN)
        .arg("negative_infinity", f32::NEG_INFINITY)
        .arg("workgroups", workgroups)
        .arg("grid_width", grid.width)
        // It stays the last, for `Launch::starting_at`.
        .arg("first_workgroup", 0);
    match device.subgroup {
        Some(subgroup) => kernel
            .include("runtime/with_subgroups")
            .constant("LEAST_SUBGROUP", subgroup.least)
            .constant("MOST_SUBGROUP", subgroup.most),
        None => kernel.include("runtime/without_subgroups"),
    }
}

/// The shader, in plain WGSL. It is also written to the folder that `TOKWREN_WGPU_DUMP` names, if that is set.
pub fn assemble(variant: &Variant) -> Result<String, String> {
    let mut files = variant.includes.clone();
    files.push(variant.name);
    let written = preprocess::with_includes(&files)?;
    check_listed(variant, &written)?;
    let whole = preprocess::with_extensions_first(&(variant.declarations() + &written));
    let text = preprocess::unrolled(&whole)?;
    if let Some(folder) = std::env::var_os("TOKWREN_WGPU_DUMP") {
        dump(folder.as_ref(), variant.name, &text)?;
    }
    Ok(text)
}

/// No name may come from nowhere: whatever is declared for a shader, the comments that open its files must list.
fn check_listed(variant: &Variant, text: &str) -> Result<(), String> {
    let listed = listed_names(text);
    let constants = variant.constants.iter().map(|(name, _)| name.to_string());
    let args = variant.args.iter().map(|field| format!("args.{}", field.name));
    let tensors = variant.tensors.iter().map(|tensor| tensor.name.to_string());
    for name in constants.chain(args).chain(tensors) {
        if !listed.contains(&name.as_str()) {
            return Err(format!("its launcher declares `{name}`, which the top of no file lists"));
        }
    }
    Ok(())
}

/// The names on lines of the form `//   one, another   what they mean`.
fn listed_names(text: &str) -> Vec<&str> {
    let mut listed = Vec::new();
    for line in text.lines() {
        if let Some(entry) = line.strip_prefix("//   ")
            && let Some((names, _meaning)) = entry.split_once("  ")
        {
            listed.extend(names.split(", "));
        }
    }
    listed
}

/// The shaders of `logits/softmax` are written as `logits-softmax-HASH.wgsl`.
fn dump(folder: &Path, name: &str, text: &str) -> Result<(), String> {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let path = folder.join(format!("{}-{:016x}.wgsl", name.replace('/', "-"), hasher.finish()));
    std::fs::write(&path, text).map_err(|error| format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_no_file_lists_is_refused() {
        let kernel = Kernel::new("kernel", 1, 1).constant("LANES", 8).arg("low", 0.0).arg("high", 1.0);
        let variant = Variant::of(&kernel, &[], 0);
        let constants = "//   LANES  the threads of a team, up to args.high\n";
        assert_eq!(check_listed(&variant, &format!("{constants}//   args.low, args.high  the limits")), Ok(()));
        let error = check_listed(&variant, &format!("{constants}//   args.low  the limit")).unwrap_err();
        assert!(error.contains("`args.high`"), "{error}");
    }
}
