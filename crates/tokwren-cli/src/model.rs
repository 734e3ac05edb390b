//! From the model's flags to a running engine.

use anyhow::{Result, anyhow};
use tokwren::{Backend, DType};
use tokwren_engine::{Checkpoint, Engine, Error, Options, Quantize};

use crate::{
    arguments::{self, KvDtype},
    files::ModelFiles,
};

pub struct Model {
    pub files: ModelFiles,
    pub checkpoint: Checkpoint,
    pub options: Options,
}

impl Model {
    pub fn open(arguments: &arguments::Model) -> Result<Self> {
        let (files, mut options) = (ModelFiles::new(&arguments.model)?, Options::default());
        options.context = arguments.context;
        options.quantize = arguments.quantize.map(|arguments::Quantize::Mxfp4| Quantize::Mxfp4);
        options.kv_dtype = match arguments.kv_dtype {
            KvDtype::Bf16 => DType::BF16,
            KvDtype::F16 => DType::F16,
            KvDtype::F32 => DType::F32,
            KvDtype::E4m3 => DType::E4M3,
            KvDtype::E5m2 => DType::E5M2,
        };
        Ok(Self { checkpoint: Checkpoint::open_with(|file| files.find(file))?, files, options })
    }

    pub fn load<'b, B: Backend>(&self, backend: &'b mut B) -> Result<Engine<'b, B>> {
        Engine::load(backend, &self.checkpoint, &self.options).map_err(|error| self.explain(error))
    }

    /// Adds the flags that would help.
    pub fn explain(&self, error: Error) -> anyhow::Error {
        let most = self.checkpoint.max_context();
        match error {
            Error::TooLong { tokens, .. } if tokens <= most => {
                anyhow!("the input is too long: {error}; --context allows up to {most}")
            }
            Error::TooLong { .. } => anyhow!("the input is too long: {error}, and this model's limit is {most}"),
            Error::TooLarge { .. } | Error::Backend(tokwren::Error::OutOfMemory { .. }) => {
                anyhow!("{error}; try a smaller --context, or --kv-dtype e4m3")
            }
            other => other.into(),
        }
    }
}
