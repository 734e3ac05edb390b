//! Translates WGSL files to Metal's language as wgpu would, and holds them to Apple's limits. It needs no Mac.
//! `TOKWREN_WGPU_DUMP` collects the files.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use naga::{
    AddressSpace, Module, TypeInner,
    back::msl,
    valid::{Capabilities, ModuleInfo, ValidationFlags, Validator},
};
use rayon::prelude::*;

const METAL_VERSION: (u8, u8) = (2, 4);
const CAPABILITIES: Capabilities = Capabilities::SUBGROUP
    .union(Capabilities::SHADER_FLOAT16)
    .union(Capabilities::COOPERATIVE_MATRIX)
    .union(Capabilities::IMMEDIATES);

/// What a shader takes of a device.
#[derive(Clone, Copy, Debug, Default)]
struct Needs {
    threads: u32,
    workgroup_bytes: u32,
    buffers: u32,
}

/// As wgpu reports them. It keeps two of Metal's 31 buffers for itself.
const APPLE: Needs = Needs { threads: 1024, workgroup_bytes: 32 << 10, buffers: 29 };
/// Metal gives each variable in workgroup memory a multiple of this.
const WORKGROUP_ALIGNMENT: u32 = 16;
/// What matrices need of the arrays that they are loaded from and stored to.
const MATRIX_ALIGNMENT: u32 = 16;
/// The back end binds one more buffer than a shader declares.
const UNDECLARED_BUFFERS: u32 = 1;

impl Needs {
    fn of(module: &Module, info: &ModuleInfo) -> Result<Self> {
        let entry_point = module.entry_points.first().context("it has no entry point")?;
        let threads = entry_point.workgroup_size.iter().product();
        let mut needs = Self { threads, workgroup_bytes: 0, buffers: UNDECLARED_BUFFERS };
        for (handle, variable) in module.global_variables.iter() {
            if variable.binding.is_some() || variable.space == AddressSpace::Immediate {
                needs.buffers += 1;
            }
            let is_used = !info.get_entry_point(0)[handle].is_empty();
            if variable.space == AddressSpace::WorkGroup && is_used {
                let bytes = module.types[variable.ty].inner.size(module.to_ctx());
                needs.workgroup_bytes += bytes.next_multiple_of(WORKGROUP_ALIGNMENT);
            }
        }
        Ok(needs)
    }

    fn are_within(self, most: Self) -> bool {
        self.threads <= most.threads && self.workgroup_bytes <= most.workgroup_bytes && self.buffers <= most.buffers
    }

    fn most_of_both(self, other: Self) -> Self {
        Self {
            threads: self.threads.max(other.threads),
            workgroup_bytes: self.workgroup_bytes.max(other.workgroup_bytes),
            buffers: self.buffers.max(other.buffers),
        }
    }
}

/// NVIDIA's driver packs the variables of workgroup memory, and then takes the arrays of matrices to be aligned.
fn check_alignment_of_matrices(module: &Module) -> Result<()> {
    if !module.types.iter().any(|(_, ty)| matches!(ty.inner, TypeInner::CooperativeMatrix { .. })) {
        return Ok(());
    }
    for (_, variable) in module.global_variables.iter() {
        let bytes = module.types[variable.ty].inner.size(module.to_ctx());
        ensure!(
            variable.space != AddressSpace::WorkGroup || bytes.is_multiple_of(MATRIX_ALIGNMENT),
            "`{}` has {bytes} bytes, and beside matrices it needs a multiple of {MATRIX_ALIGNMENT}",
            variable.name.as_deref().unwrap_or_default()
        );
    }
    Ok(())
}

fn translate(path: &Path) -> Result<Needs> {
    let source = fs::read_to_string(path)?;
    let module = naga::front::wgsl::parse_str(&source).map_err(|error| anyhow!(error.emit_to_string(&source)))?;
    let info = Validator::new(ValidationFlags::all(), CAPABILITIES).validate(&module)?;
    check_alignment_of_matrices(&module)?;
    let needs = Needs::of(&module, &info)?;
    ensure!(needs.are_within(APPLE), "it has {needs:?}, and Apple's GPUs allow {APPLE:?}");
    let options = msl::Options { lang_version: METAL_VERSION, force_loop_bounding: false, ..Default::default() };
    let (metal, translation) = msl::write_string(&module, &info, &options, &Default::default())?;
    for entry_point in translation.entry_point_names {
        entry_point?;
    }
    fs::write(path.with_extension("metal"), metal)?;
    Ok(needs)
}

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    ensure!(!paths.is_empty(), "give the WGSL files to translate");
    let all_needs = paths.par_iter().map(|path| translate(path.as_ref()).with_context(|| path.clone()));
    let most = all_needs.try_reduce(Needs::default, |one, other| Ok(one.most_of_both(other)))?;
    eprintln!("{} shaders translated to Metal, with at most {most:?}", paths.len());
    Ok(())
}
