//! A checkpoint in transformers' format: its config, and its safetensors files mapped into memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::TensorInfo};
use serde_json::Value;
use tokwren::DType;

use crate::{
    Error, Result,
    config::Config,
    error::require,
    tensor::{Source, Tensor},
};

struct Stored {
    file: Arc<Mmap>,
    /// Where the file's tensors begin.
    data_start: usize,
    info: TensorInfo,
}

/// A model's files, checked and mapped, but not yet on a device. They must not change while they are in use.
pub struct Checkpoint {
    pub(crate) config: Config,
    stop_ids: Vec<u32>,
    tensors: BTreeMap<String, Stored>,
}

fn fault(path: &Path, problem: impl Display) -> Error {
    Error::Checkpoint(format!("{}: {problem}", path.display()))
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_slice(&fs::read(path).map_err(|error| fault(path, error))?)
        .map_err(|error| fault(path, format!("not valid JSON: {error}")))
}

/// The files that an index lists.
fn shards(path: &Path) -> Result<BTreeSet<String>> {
    let index = read_json(path)?;
    let name = |value: &Value| {
        value.as_str().filter(|name| Path::new(name).file_name() == Some(name.as_ref())).map(str::to_owned)
    };
    let names = index["weight_map"].as_object().and_then(|map| map.values().map(name).collect());
    names.ok_or_else(|| fault(path, "weight_map must give the name of a file in the same folder for each tensor"))
}

fn map_tensors(path: &Path, tensors: &mut BTreeMap<String, Stored>) -> Result<()> {
    // SAFETY: the mapping is read-only, and the type's documentation forbids changing the file meanwhile.
    let file =
        Arc::new(File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|error| fault(path, error))?);
    let (header_bytes, metadata) = SafeTensors::read_metadata(&file).map_err(|error| match error {
        _ if file.starts_with(b"version https://git-lfs") => {
            fault(path, "a Git LFS pointer, not the weights; run `git lfs pull`")
        }
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => fault(
            path,
            format!("truncated or damaged: its {} bytes do not match its header; download it again", file.len()),
        ),
        _ => fault(path, format!("not a safetensors file: {error}")),
    })?;
    let stored = |info: &TensorInfo| Stored {
        file: file.clone(),
        data_start: size_of::<u64>() + header_bytes,
        info: info.clone(),
    };
    tensors.extend(metadata.tensors().into_iter().map(|(name, info)| (name, stored(info))));
    Ok(())
}

impl Checkpoint {
    /// Opens the checkpoint in a folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        require!(
            Checkpoint,
            folder.is_dir(),
            "{} is not a folder; a model is a folder of safetensors files, and GGUF is not supported",
            folder.display()
        );
        Self::open_with(|name| Ok(Some(folder.join(name)).filter(|path| path.exists())))
    }

    /// Opens a checkpoint whose files `find` provides by name, or reports absent. It is asked only for files that are
    /// needed, and for weights only once the config is known to be supported, so it may download them.
    pub fn open_with<E: From<Error>>(mut find: impl FnMut(&str) -> Result<Option<PathBuf>, E>) -> Result<Self, E> {
        let missing = |name: &str| {
            Error::Checkpoint(format!(
                "the model has no {name}; it must be in transformers' safetensors format, not GGUF"
            ))
        };
        let path = find("config.json")?.ok_or_else(|| missing("config.json"))?;
        let json = read_json(&path)?;
        let config = Config::new(&json).map_err(|error| fault(&path, error))?;

        let generation = find("generation_config.json")?.map(|path| read_json(&path)).transpose()?.unwrap_or_default();
        let stop = [&generation["eos_token_id"], &json["eos_token_id"]].into_iter().find(|ids| !ids.is_null());
        let stop = stop.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let stop_ids = stop.filter_map(|id| id.as_u64()?.try_into().ok()).collect();

        let mut tensors = BTreeMap::new();
        if let Some(path) = find("model.safetensors")? {
            map_tensors(&path, &mut tensors)?;
        } else {
            for name in shards(&find("model.safetensors.index.json")?.ok_or_else(|| missing("model.safetensors"))?)? {
                let absent = || Error::Checkpoint(format!("the model has no {name}, which its index lists"));
                map_tensors(&find(&name)?.ok_or_else(absent)?, &mut tensors)?;
            }
        }
        let surplus = format!("model.layers.{}.input_layernorm.weight", config.layers());
        if tensors.contains_key(&surplus) {
            return Err(
                fault(&path, format!("num_hidden_layers is {}, but the weights have more", config.layers())).into()
            );
        }
        Ok(Self { config, stop_ids, tensors })
    }

    /// The ids that end an answer.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// The longest context that the model allows.
    pub fn max_context(&self) -> usize {
        self.config.max_context
    }
}

impl Source for Checkpoint {
    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let absent = || Error::Checkpoint(format!("the weights have no tensor {name}, which config.json calls for"));
        let Stored { file, data_start, info } = self.tensors.get(name).ok_or_else(absent)?;
        require!(
            Checkpoint,
            info.shape == shape,
            "tensor {name} has shape {:?}, but config.json calls for {shape:?}",
            info.shape
        );
        let packed = name.ends_with("_blocks") || name.ends_with("_scales");
        let dtype = match (info.dtype, packed) {
            (Dtype::F32, false) => DType::F32,
            (Dtype::F16, false) => DType::F16,
            (Dtype::BF16, false) => DType::BF16,
            (Dtype::U8, true) => DType::U8,
            (other, _) => {
                return Err(Error::Checkpoint(format!(
                    "tensor {name} is {other:?}, expected {}",
                    if packed { "U8" } else { "F32, F16 or BF16" }
                )));
            }
        };
        Ok(Tensor::within(
            file.clone(),
            data_start + info.data_offsets.0..data_start + info.data_offsets.1,
            dtype,
            shape,
        ))
    }
}
