//! The kernel sources that are built in, by file name.

macro_rules! sources {
    ($($name:literal)+) => { &[$(($name, include_str!($name))),+] };
}

pub(super) const SOURCES: &[(&str, &str)] = sources! {
    "async.cuh" "attention.cuh" "attention_decode.cu" "attention_prefill.cu" "attention_rows.cuh" "attention_tile.cuh"
    "cache.cu" "cache.cuh" "candidates.cuh" "cluster.cuh" "combine.cu" "common.cuh" "epilogue.cuh" "groups.cuh"
    "merge.cu" "mma.cuh" "noise.cuh" "product.cuh" "product_narrow.cu" "product_prepare.cu" "product_stream.cu"
    "product_strips.cu" "product_tiled.cu" "rank.cuh" "route.cu" "rows.cu" "sample.cu" "select.cuh" "softmax.cu"
    "softmax_short.cu" "top_k.cu" "weights.cuh" "wgmma.cuh"
};
