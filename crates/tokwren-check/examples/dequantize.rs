//! Reads MXFP4 blocks and then their scales from standard input, and writes the f32 weights to standard output, so that
//! other implementations can be compared with ours.

use std::io::{Read, Write, stdin, stdout};

fn main() -> anyhow::Result<()> {
    let mut packed = Vec::new();
    stdin().read_to_end(&mut packed)?;
    let (blocks, scales) = packed.split_at(packed.len() / 17 * 16);
    Ok(stdout().write_all(bytemuck::cast_slice(&tokwren::mxfp4::dequantize(blocks, scales)?))?)
}
