//! The CUDA files, by their paths from the folder `cuda/`. That is also how they include each other.

use std::{borrow::Cow, fs, io, path::Path};

macro_rules! built_in {
    ($($path:literal,)+) => { &[$(($path, include_str!(concat!("../", $path)))),+] };
}

const BUILT_IN: &[(&str, &str)] = built_in![
    "attention/call.cuh",
    "attention/decode/attend.cu",
    "attention/decode/finish.cuh",
    "attention/decode/join.cu",
    "attention/decode/line.cuh",
    "attention/decode/partial.cuh",
    "attention/decode/team.cuh",
    "attention/destination.cuh",
    "attention/four.cuh",
    "attention/heads.cuh",
    "attention/hopper/attend.cu",
    "attention/hopper/consumer.cuh",
    "attention/hopper/item.cuh",
    "attention/hopper/join.cu",
    "attention/hopper/producer.cuh",
    "attention/hopper/ring.cuh",
    "attention/hopper/schedule.cuh",
    "attention/hopper/softmax.cuh",
    "attention/hopper/source.cuh",
    "attention/latent/attend.cu",
    "attention/latent/gatherer.cuh",
    "attention/latent/ring.cuh",
    "attention/latent/scorer.cuh",
    "attention/latent/source.cuh",
    "attention/latent/start.cuh",
    "attention/merge.cu",
    "attention/operands.cuh",
    "attention/prefill.cu",
    "attention/rows.cuh",
    "attention/sequence.cuh",
    "attention/split_unit.cuh",
    "attention/sums.cuh",
    "attention/tile.cuh",
    "attention/wide/attend.cu",
    "attention/wide/item.cuh",
    "attention/wide/join.cu",
    "attention/wide/keys.cuh",
    "attention/wide/products.cuh",
    "attention/wide/schedule.cuh",
    "attention/wide/slice.cuh",
    "attention/wide/softmax.cuh",
    "attention/write_cache.cu",
    "delta_rule/call.cuh",
    "delta_rule/chunk.cuh",
    "delta_rule/chunks.cu",
    "delta_rule/convolution.cu",
    "delta_rule/gated_norm.cu",
    "delta_rule/rule.cu",
    "delta_rule/runs.cuh",
    "delta_rule/tiles.cuh",
    "logits/adjust.cu",
    "logits/bit_set.cuh",
    "logits/block.cuh",
    "logits/buckets.cuh",
    "logits/candidates.cuh",
    "logits/estimate.cuh",
    "logits/heat.cuh",
    "logits/loaded_chunk.cuh",
    "logits/noise.cuh",
    "logits/part.cuh",
    "logits/race.cuh",
    "logits/rank.cuh",
    "logits/sample.cu",
    "logits/select.cuh",
    "logits/softmax.cu",
    "logits/softmax_share.cuh",
    "logits/softmax_short.cu",
    "logits/sort.cuh",
    "logits/statistics.cuh",
    "logits/top_k.cu",
    "logits/top_k.cuh",
    "logits/top_k_short.cu",
    "logits/whole_row.cuh",
    "primitives/async.cuh",
    "primitives/bulk.cuh",
    "primitives/cluster.cuh",
    "primitives/common.cuh",
    "primitives/convert.cuh",
    "primitives/kernel.cuh",
    "primitives/maths.cuh",
    "primitives/mma.cuh",
    "primitives/pipeline.cuh",
    "primitives/predicated.cuh",
    "primitives/prefetch.cuh",
    "primitives/tensor.cuh",
    "primitives/types.cuh",
    "primitives/vector.cuh",
    "primitives/warp.cuh",
    "primitives/wgmma.cuh",
    "primitives/wgmma_shared.cuh",
    "primitives/wgmma_widths.cuh",
    "product/call.cuh",
    "product/combine.cu",
    "product/decoders/decoder.cuh",
    "product/decoders/fp8.cuh",
    "product/decoders/integers.cuh",
    "product/decoders/mxfp4.cuh",
    "product/decoders/packed.cuh",
    "product/decoders/plain.cuh",
    "product/decoders/row_major.cuh",
    "product/decoders/shifted.cuh",
    "product/epilogue.cuh",
    "product/grouping.cuh",
    "product/hopper/consumer.cuh",
    "product/hopper/multiply.cu",
    "product/hopper/patch.cuh",
    "product/hopper/patch_results.cuh",
    "product/hopper/patches.cu",
    "product/hopper/producers.cuh",
    "product/hopper/ring.cuh",
    "product/hopper/sums.cuh",
    "product/hopper/tour.cuh",
    "product/narrow.cu",
    "product/operands.cuh",
    "product/parts.cuh",
    "product/prepare.cu",
    "product/routing/group_ids.cu",
    "product/routing/group_logits.cu",
    "product/routing/groups.cuh",
    "product/routing/route.cu",
    "product/routing/router.cuh",
    "product/routing/routes.cuh",
    "product/splits.cuh",
    "product/stream.cu",
    "product/stream_inputs.cuh",
    "product/strips.cu",
    "product/tile.cuh",
    "product/tiled.cu",
    "product/unpack.cu",
    "rows/rows.cu",
    "rows/swiglu.cuh",
    "runtime/download.cu",
    "runtime/probe.cu",
    "runtime/twin.cuh",
];

#[derive(Hash)]
pub struct File {
    pub path: String,
    pub text: Cow<'static, str>,
}

impl File {
    /// From the folder `TOKWREN_CUDA_SOURCES` if that is set, and the built-in one if not.
    fn read(path: &str) -> io::Result<Self> {
        let text = match std::env::var_os("TOKWREN_CUDA_SOURCES") {
            Some(folder) => fs::read_to_string(Path::new(&folder).join(path))?.into(),
            None => {
                let (_, text) = BUILT_IN.iter().find(|(known, _)| *known == path).ok_or(io::ErrorKind::NotFound)?;
                Cow::from(*text)
            }
        };
        Ok(Self { path: path.to_owned(), text })
    }

    fn includes(&self) -> impl Iterator<Item = &str> {
        self.text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next())
    }
}

/// Some files and all that they include, but no others, so that an edit recompiles only the kernels that it touches.
pub fn with_includes(paths: &[&str]) -> Result<Vec<File>, String> {
    let mut files: Vec<File> = Vec::new();
    let mut wanted: Vec<String> = paths.iter().map(|&path| path.to_owned()).collect();
    while let Some(path) = wanted.pop() {
        if files.iter().any(|file| file.path == path) {
            continue;
        }
        let file = File::read(&path).map_err(|error| format!("cannot read {path}: {error}"))?;
        wanted.extend(file.includes().map(str::to_owned));
        files.push(file);
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cuda_files(folder: &Path) -> usize {
        let mut count = 0;
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                count += cuda_files(&path);
            } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
                count += 1;
            }
        }
        count
    }

    #[test]
    fn every_file_is_built_in() {
        assert_eq!(BUILT_IN.len(), cuda_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cuda")));
    }

    #[test]
    fn every_header_is_included_by_a_kernel_or_named_by_the_host() {
        let is_root = |path: &&str| path.ends_with(".cu") || path.contains("/decoders/") || path.ends_with("twin.cuh");
        let roots: Vec<_> = BUILT_IN.iter().map(|&(path, _)| path).filter(is_root).collect();
        let used = with_includes(&roots).unwrap();
        for (path, _) in BUILT_IN {
            assert!(used.iter().any(|file| file.path == *path), "nothing includes {path}");
        }
    }
}
